"""Fuzzes the Vortex reader, guided by the coverage of its Python.

    pip install atheris
    python fuzz/vortex_file.py CORPUS_FOLDER -max_total_time=600

An input fails on any error but ours, a crash, 10 seconds, or more than 4 GiB.
"""

import os
import sys
import tempfile
import types
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
os.environ["ROWLANE_THREADS"] = "1"

import vortex_fuzz

from rowlane._decode import columns, nested, plan
from rowlane._formats import vortex


def instrument(modules):
    for module in modules:
        for value in vars(module).values():
            members = vars(value).values() if isinstance(value, type) else [value]
            for member in members:
                if isinstance(member, types.FunctionType) and member.__module__ == module.__name__:
                    atheris.instrument_func(member)


def main():
    corpus = Path(sys.argv[1])
    corpus.mkdir(exist_ok=True)
    # Not the kernels: Numba cannot compile instrumented code.
    ours = [module for name, module in sys.modules.items() if name.startswith(vortex.__name__)]
    instrument([columns, nested, plan, *(one for one in ours if ".cpu" not in one.__name__)])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "fuzzed")

        def test_one(data):
            path.write_bytes(data)
            vortex_fuzz.exercise(path)

        for number, seed in enumerate(vortex_fuzz.seeds()):
            (corpus / f"seed-{number}").write_bytes(seed)
            test_one(seed)  # compiles, which takes longer than an input may
        vortex_fuzz.limit_memory()
        atheris.Setup([*sys.argv, "-timeout=10", "-rss_limit_mb=4096", "-max_len=8192"], test_one)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
