"""From a new process to the first batch, in units of importing Numba and pyarrow."""

import os
import subprocess
import sys
import tempfile

from benchmarks import data
from benchmarks.results import duration, ratio
from rowlane._bench.timing import take_turns

SMALL_ROWS = 10_000
FIRST_BATCH = """
import sys
import rowlane as rl

features = {
    "dense": rl.stack("i*", dtype="float32", fill=0),
    "ids": rl.stack("c*", dtype="int64"),
    "label": "label",
}
batch = next(iter(rl.Loader(rl.open(sys.argv[1]).pack(features), batch_size=4096)))
assert batch["ids"].shape == (4096, 26)
"""


def python(*arguments, **settings):
    subprocess.run([sys.executable, "-c", *arguments], check=True, env=os.environ | settings)


def run(preset):
    large, small = data.clicks_parquet(preset.rows), data.clicks_parquet(SMALL_ROWS)

    def with_nothing_compiled():
        with tempfile.TemporaryDirectory() as empty:
            python(FIRST_BATCH, small, NUMBA_CACHE_DIR=empty, ROWLANE_CACHE=empty)

    runs = {
        "imports": lambda: python("import numba, pyarrow.dataset"),
        "warm": lambda: python(FIRST_BATCH, large),
        "cold": with_nothing_compiled,
    }
    seconds = take_turns(runs, rounds=5)
    for case in ("warm", "cold"):
        yield ratio(
            f"startup.{case}.in_imports", seconds[case], seconds["imports"], higher_is_better=False
        )
        yield duration(f"startup.{case}.time", seconds[case])
