"""The time, memory and threads that packing takes, and the bytes that it gives."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import unittest.mock
from pathlib import Path

import pyarrow.parquet as pq

import rowlane as rl
from benchmarks import data
from benchmarks.results import Result, ratio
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
PACK_OFTEN = """
import sys, time
from pathlib import Path
import rowlane as rl
from benchmarks.suites.packing import discard
from rowlane._bench.clicks import FEATURES

def pack():
    rl.open(sys.argv[1]).pack(FEATURES, path=sys.argv[2])

def sampled_pack():
    start = time.perf_counter()
    pack()
    return time.perf_counter() - start

pack()
seconds = 0
for _ in range(int(sys.argv[3])):
    discard(Path(sys.argv[2]))
    seconds += sampled_pack()
Path(sys.argv[2]).with_name("seconds").write_text(str(seconds))
"""
SAMPLES_A_SECOND = 500


def polars_matrices(frame):
    import polars as pl  # `make gpu` runs without it

    return {
        "dense": frame.select(pl.col("^i.*$").cast(pl.Float32).fill_null(0)).to_numpy(order="c"),
        "ids": frame.select(pl.col("^c.*$")).to_numpy(order="c"),
        "label": frame["label"].to_numpy(),
    }


def assert_same(ours, theirs):
    for name, array in theirs.items():
        assert (ours[name].shape, ours[name].dtype) == (array.shape, array.dtype), name
        assert ours[name].tobytes() == array.tobytes(), name


def discard(pack):
    """Once the disk has it, so that it slows no later turn."""
    if pack.exists():
        with pack.open() as file:
            os.fsync(file.fileno())
        pack.unlink()


def time_packing(name, source, target, rows, rounds):
    def pack():
        assert len(rl.open(source).pack(FEATURES, path=target)) == rows

    runs = {"pack": pack, "read_table": lambda: pq.read_table(source)}
    seconds = take_turns(runs, rounds, warm_each_turn=True, tidy=lambda: discard(target))
    yield ratio(
        f"{name}.in_read_tables", seconds["pack"], seconds["read_table"], higher_is_better=False
    )
    per_row = statistics.median(seconds["pack"]) / rows * 1e9
    yield Result(f"{name}.time_a_row", per_row, "ns", higher_is_better=False)


def peak_heap(name, source, target):
    command = [sys.executable, "-c", PACK_AND_WATCH, source, target]
    peak = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    discard(target)
    return Result(f"{name}.peak_heap", peak, "MiB", higher_is_better=False)


def two_threads(name, source, target, rounds):
    def pack_on(threads):
        def pack():
            with unittest.mock.patch.dict(os.environ, ROWLANE_THREADS=threads):
                rl.open(source).pack(FEATURES, path=target)

        return pack

    runs = {threads: pack_on(threads) for threads in "12"}
    seconds = take_turns(runs, rounds, warm_each_turn=True, tidy=lambda: discard(target))
    return ratio(f"{name}.two_threads.speedup", seconds["1"], seconds["2"])


def share_with_gil(name, source, target, rounds):
    """py-spy keeps just the samples in which a thread holds the GIL."""
    stacks, spy = (
        target.with_name("stacks"),
        shutil.which("py-spy", path=Path(sys.executable).parent),
    )
    options = "--gil", "--nonblocking", f"--rate={SAMPLES_A_SECOND}", "--format=raw"
    program = sys.executable, "-c", PACK_OFTEN, source, target, str(rounds)
    command = [spy, "record", *options, "--output", stacks, "--", *program]
    subprocess.run(command, env=os.environ | {"ROWLANE_THREADS": "1"}, capture_output=True)
    discard(target)
    lines = [one for one in stacks.read_text().splitlines() if "sampled_pack" in one]
    held = sum(int(one.rpartition(" ")[2]) for one in lines) / SAMPLES_A_SECOND
    share = held / float(target.with_name("seconds").read_text())
    return Result(f"{name}.share_with_gil", 100 * share, "%", higher_is_better=False)


def from_matrices(source):
    dataset = rl.open(source)
    matrices = dataset.read(FEATURES)
    packs = rl.open(matrices).pack(list(matrices)), rl.open(dataset.to_arrow()).pack(FEATURES)
    assert_same(packs[0].take(range(len(dataset))), matrices)
    share = packs[0].nbytes / packs[1].nbytes
    return Result("pack.matrices.bytes_against_columns", share, "x", "count", False)


def run(preset):
    with tempfile.TemporaryDirectory(dir=data.FOLDER) as folder:
        target = Path(folder, "rows")
        for rows in filter(None, (preset.rows, preset.large_rows)):
            name, rounds = (
                f"pack.clicks_{rows / 1e6:g}m",
                preset.rounds if rows == preset.rows else 3,
            )
            sources = {"parquet": data.clicks_parquet(rows), "vortex": data.clicks_vortex(rows)}
            yield from time_packing(name, sources["parquet"], target, rows, rounds)
            for kind, source in sources.items():
                yield two_threads(f"{name}.{kind}", source, target, rounds)
                if sys.platform == "linux":
                    yield peak_heap(f"{name}.{kind}", source, target)
                    yield share_with_gil(f"{name}.{kind}", source, target, rounds)
    yield from_matrices(data.clicks_parquet(preset.rows))
