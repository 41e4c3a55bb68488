"""The first epoch, packing and later epochs on several numbers of threads, beside their peers.

Each number has a process that is held to as many processors, because Polars fixes its threads when
it is imported, and a Loader always has a worker. The processes take turns.
"""

import collections
import contextlib
import functools
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import rowlane as rl
from benchmarks import data
from benchmarks.gpu import machine
from benchmarks.gpu.figures import OURS, NotMeasuredError, of_rounds, speedup
from benchmarks.gpu.inputs import is_installed
from benchmarks.gpu.processes import seconds_left
from benchmarks.suites.packing import assert_same, discard, polars_matrices
from rowlane._bench.clicks import FEATURES
from rowlane._bench.shuffle import check_epoch, loader_epoch, numpy_epoch, shuffled_batches
from rowlane._queue.parallel import map_parts

BATCH_SIZE, TILE_ROWS = 4096, 8192

_contests: dict[str, dict] = {}
"""In each process: the contenders of each measure."""


def by_pyarrow(path: Path) -> dict:
    """Threads fill the matrices in tiles that fit the cache."""
    table = pq.read_table(path)
    names = {"dense": "i", "ids": "c"}
    columns = {name: [one for one in table.column_names if one[0] == names[name]] for name in names}
    dense = np.empty((len(table), len(columns["dense"])), np.float32)
    matrices = {"dense": dense, "ids": np.empty((len(table), len(columns["ids"])), np.int64)}

    def fill(start):
        tile = table.slice(start, TILE_ROWS)
        for name, matrix in matrices.items():
            for at, column in enumerate(map(tile.column, columns[name])):
                filled = column.fill_null(0) if column.null_count else column
                matrix[start : start + TILE_ROWS, at] = filled.to_numpy()

    map_parts(fill, range(0, len(table), TILE_ROWS))
    return matrices | {"label": table["label"].to_numpy()}


def by_polars(path: Path, parallel: str) -> dict:
    import polars as pl

    return polars_matrices(pl.read_parquet(path, parallel=parallel))


def first_epochs(path: Path, target: Path, threads: int) -> dict:
    readers = {"pyarrow": by_pyarrow}
    for way in ("row_groups", "columns") if is_installed("polars") else ():
        readers[f"Polars by {way}"] = functools.partial(by_polars, parallel=way)
    decoded = rl.open(path).read(FEATURES)
    check_epoch(rl.open(path).pack(FEATURES, path=target), decoded, BATCH_SIZE)
    discard(target)
    for reader in readers.values():
        assert_same(decoded, reader(path))
    batches = shuffled_batches(len(decoded["label"]), BATCH_SIZE)

    def peer(reader):
        return lambda: numpy_epoch(list(reader(path).values()), batches, threads)()

    return {
        OURS: lambda: loader_epoch(rl.open(path).pack(FEATURES, path=target), BATCH_SIZE)(),
        **{name: peer(reader) for name, reader in readers.items()},
    }


def prepare(processors: list[int], path: Path, first_path: Path, target: Path) -> None:
    """Runs and checks every contender, which also warms it up."""
    threads = len(processors)
    if sys.platform == "linux":
        os.sched_setaffinity(0, processors)
    os.environ.update(ROWLANE_THREADS=str(threads), POLARS_MAX_THREADS=str(threads))
    pa.set_cpu_count(threads)
    rows, decoded = rl.open(path).pack(FEATURES, path=target), rl.open(path).read(FEATURES)
    check_epoch(rows, decoded, BATCH_SIZE)
    target.rename(target.with_suffix(".kept"))
    batches = shuffled_batches(len(rows), BATCH_SIZE)
    _contests["later_epochs"] = {
        OURS: loader_epoch(rl.open_packed(target.with_suffix(".kept")), BATCH_SIZE),
        "np.take": numpy_epoch(list(decoded.values()), batches, threads),
    }
    _contests["packing"] = {
        OURS: lambda: rl.open(path).pack(FEATURES, path=target),
        "pq.read_table": lambda: pq.read_table(path),
    }
    _contests["first_epoch"] = first_epochs(first_path, target, threads)
    for _ in range(2):  # by then the layout's own unpack has been compiled
        _contests["later_epochs"][OURS]()


def take_turn(measure: str, target: Path) -> dict[str, float]:
    seconds = {}
    for name, run in _contests[measure].items():
        start = time.perf_counter()
        run()
        seconds[name] = time.perf_counter() - start
        discard(target)
    return seconds


def rounds_that_fit(most: int):
    for _ in range(most):
        before = seconds_left()
        yield
        if (left := seconds_left()) < 1.5 * (before - left):
            return


def measure(sizes):
    """Gives its figures anew after each round, so that a slow machine only has fewer rounds."""
    processors = [number for _, number in machine.places()]
    counts = [count for count in sizes.threads if count <= len(processors)]
    rows = {"later_epochs": sizes.rows, "packing": sizes.rows}
    rows["first_epoch"] = sizes.first_epoch_rows
    paths = data.clicks_parquet(sizes.rows), data.clicks_parquet(sizes.first_epoch_rows)
    seconds = collections.defaultdict(lambda: collections.defaultdict(list))
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        spawn, targets = multiprocessing.get_context("spawn"), {}
        pools = {count: stack.enter_context(ProcessPoolExecutor(1, spawn)) for count in counts}
        prepared = []
        for count, pool in pools.items():  # side by side, on other processors where there are any
            own, targets[count] = (2 * processors)[count : 2 * count], Path(folder, str(count))
            prepared.append(pool.submit(prepare, own, *paths, targets[count]))
        for one in prepared:
            one.result()
        for _ in rounds_that_fit(sizes.rounds):
            for name, count in itertools.product(rows, counts):
                own, turn = (
                    seconds[name, count],
                    pools[count].submit(take_turn, name, targets[count]),
                )
                for who, elapsed in turn.result().items():
                    own[who].append(elapsed)
                yield speedup(f"{name}.{count}", own, rows[name])
                yield of_rounds(f"{name}.{count}.of_one", seconds[name, 1][OURS], own[OURS], "")
    if len(counts) < len(sizes.threads):
        raise NotMeasuredError(f"the machine has {len(processors)} processors")
