"""Instructions a row, counted by Callgrind. They repeat almost exactly on a busy machine.

Callgrind sees AVX2 code only, and no memory stalls or sleeps; the ratios cover those.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import data
from benchmarks.results import Result

ROWS = 20_000
# One CPU for the compile cache inside and outside Valgrind, under which compiling takes minutes.
SETTINGS = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "",
    "NUMBA_CACHE_DIR": str(data.FOLDER / "numba"),
    "PYTHONHASHSEED": "0",
    "ROWLANE_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


def run(preset):
    if shutil.which("valgrind") is None or os.uname().machine != "x86_64":
        print("Instruction counts are left out: they need Valgrind, on x86-64.", file=sys.stderr)
        return
    program = [
        sys.executable,
        Path(__file__).with_name("instructions_child.py"),
        data.clicks_parquet(ROWS),
    ]
    options = {"env": os.environ | SETTINGS, "check": True, "stdout": subprocess.PIPE, "text": True}
    subprocess.run(program, **options)
    with tempfile.TemporaryDirectory() as folder:
        callgrind = [
            "valgrind",
            "-q",
            "--tool=callgrind",
            "--instr-atstart=no",
            "--dump-before=getppid",
        ]
        command = [*callgrind, f"--callgrind-out-file={folder}/counts", *program, "--count"]
        cases = subprocess.run(command, **options).stdout.split()
        for number, case in enumerate(cases, 1):
            name, units = case.split("=")
            dump = Path(folder, f"counts.{2 * number}").read_text()
            total = int(re.search(r"^(?:totals|summary): (\d+)", dump, re.MULTILINE)[1])
            yield Result(f"instructions.{name}", total / int(units), "instructions", "count", False)
