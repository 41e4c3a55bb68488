"""Reading Parquet into matrices, and the time and memory that packing takes."""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq

import rowlane as rl
from benchmarks import data
from benchmarks.results import Result, duration, fastest, ratio
from rowlane._bench.clicks import FEATURES
from rowlane._bench.timing import take_turns

# Anonymous memory is the heap of every allocator. The rest of the resident set is mapped files.
PACK_AND_WATCH = """
import json, re, sys, threading, time
from pathlib import Path
import rowlane as rl
from rowlane._bench.clicks import FEATURES

def watch():
    global peak
    while True:
        status = Path("/proc/self/status").read_text()
        peak = max(peak, int(re.search(r"RssAnon:\\s*(\\d+)", status)[1]))
        time.sleep(0.01)

peak = 0
threading.Thread(target=watch, daemon=True).start()
rl.open(sys.argv[1]).pack(FEATURES, path=sys.argv[2])
print(json.dumps(peak / 1024))
"""


def polars_matrices(frame):
    return {
        "dense": frame.select(pl.col("^i.*$").cast(pl.Float32).fill_null(0)).to_numpy(order="c"),
        "ids": frame.select(pl.col("^c.*$")).to_numpy(order="c"),
        "label": frame["label"].to_numpy(),
    }


def assert_same(ours, theirs):
    for name, array in theirs.items():
        assert (ours[name].shape, ours[name].dtype) == (array.shape, array.dtype), name
        assert ours[name].tobytes() == array.tobytes(), name


def run(preset):
    path = data.clicks_parquet(preset.rows)
    peers = {
        "polars": lambda: polars_matrices(pl.read_parquet(path)),
        "polars_by_columns": lambda: polars_matrices(pl.read_parquet(path, parallel="columns")),
    }
    assert_same(rl.open(path).read(FEATURES), peers["polars"]())
    runs = {"rowlane": lambda: rl.open(path).read(FEATURES), **peers}
    seconds = take_turns(runs, preset.rounds, warm_each_turn=True)
    yield ratio("read.parquet.speedup", fastest(seconds, peers), seconds["rowlane"])
    yield duration("read.parquet.rowlane", seconds["rowlane"])
    yield duration("read.parquet.polars", fastest(seconds, peers))

    with tempfile.TemporaryDirectory(dir=data.FOLDER) as folder:
        target = Path(folder, "rows")
        for rows in filter(None, (preset.rows, preset.large_rows)):
            name, rounds = (
                f"pack.clicks_{rows / 1e6:g}m",
                preset.rounds if rows == preset.rows else 3,
            )
            yield from time_packing(name, data.clicks_parquet(rows), target, rows, rounds)
            if sys.platform == "linux":
                target.unlink()
                command = [sys.executable, "-c", PACK_AND_WATCH, data.clicks_parquet(rows), target]
                peak = json.loads(
                    subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
                )
                yield Result(f"{name}.peak_heap", peak, "MiB", higher_is_better=False)


def time_packing(name, source, target, rows, rounds):
    def pack():
        target.unlink(missing_ok=True)
        assert len(rl.open(source).pack(FEATURES, path=target)) == rows

    runs = {"pack": pack, "read_table": lambda: pq.read_table(source)}
    seconds = take_turns(runs, rounds, warm_each_turn=True)
    yield ratio(
        f"{name}.in_read_tables", seconds["pack"], seconds["read_table"], higher_is_better=False
    )
    per_row = statistics.median(seconds["pack"]) / rows * 1e9
    yield Result(f"{name}.time_a_row", per_row, "ns", higher_is_better=False)
