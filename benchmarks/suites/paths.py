"""Every way through the Loader: its speed against the plain shuffle, and how long a loop waits."""

import collections
import statistics
import time

import numpy as np
import pyarrow as pa

import rowlane as rl
from benchmarks import data
from benchmarks.results import Result, rate, ratio
from rowlane._bench.clicks import FEATURES
from rowlane._bench.timing import take_turns

BATCH_SIZE, STEP_SECONDS, WAITING_ROUNDS = 4096, 2e-3, 3


def run(preset):
    dataset = rl.open(data.clicks_parquet(preset.rows))
    rows, table = dataset.pack(FEATURES), dataset.to_arrow()
    order = np.random.default_rng(0).permutation(len(rows))
    loaders = {
        "plain": rl.Loader(rows, BATCH_SIZE),
        "order": rl.Loader(rows, BATCH_SIZE, order=lambda epoch: order),
        "transform": rl.Loader(rows, BATCH_SIZE, transform=lambda batch, rng: batch),
        "block": rl.Loader(rows, BATCH_SIZE, shuffle="block"),
        "tensors": rl.Loader(rows, BATCH_SIZE, device="cpu"),
        **{f"packs_{n}": rl.Loader(in_packs(table, n, rows), BATCH_SIZE) for n in (100, 365)},
    }
    expected = dataset.read(rows.features)["ids"].sum(0)
    for loader in loaders.values():
        assert np.array_equal(sum(np.asarray(batch["ids"]).sum(0) for batch in loader), expected)
    epochs = {name: lambda one=one: collections.deque(one, 1) for name, one in loaders.items()}
    seconds = take_turns(epochs, preset.rounds)
    for name, times in seconds.items():
        yield rate(f"paths.{name}", len(rows), times)
        if name != "plain":
            yield ratio(f"paths.{name}.against_plain", seconds["plain"], times)

    del loaders["transform"]
    loaders["ragged"] = rl.Loader(histories(len(rows) // 10), BATCH_SIZE // 8)
    for name, loader in loaders.items():
        shares = [100 * waiting_share(loader) for _ in range(WAITING_ROUNDS)]
        yield Result(f"paths.{name}.waiting", statistics.median(shares), "%", "info", False, shares)


def in_packs(table, count, like):
    bounds = np.linspace(0, len(table), count + 1).astype(int)
    days = map(table.slice, bounds, np.diff(bounds))
    return rl.concat(rl.open(day).pack(like.features) for day in days)


def histories(rows):
    rng = np.random.default_rng(0)
    offsets = np.cumsum([0, *rng.integers(0, 200, rows)])
    seen = pa.LargeListArray.from_arrays(offsets, rng.integers(0, 2**24, offsets[-1]))
    return rl.open(pa.table({"seen": seen})).pack(["seen"])


def waiting_share(loader):
    """Of a whole epoch, with its start, under a loop whose steps never let go of the GIL."""
    start, working = time.perf_counter(), 0.0
    for _ in loader:
        began = time.perf_counter()
        while (now := time.perf_counter()) < began + STEP_SECONDS:
            pass
        working += now - began
    return 1 - working / (time.perf_counter() - start)
