"""A take that stays in the cache, on one core, in a thousand turns against NumPy."""

import numpy as np

import rowlane as rl
from benchmarks import data
from benchmarks.results import ratio
from benchmarks.suites.packing import assert_same
from rowlane._bench.clicks import FEATURES
from rowlane._bench.timing import take_turns

ROWS, BATCH_SIZE, TURNS = 20_000, 8000, 1000


def run(preset):
    dataset = rl.open(data.clicks_parquet(ROWS))
    rows, decoded = dataset.pack(FEATURES), dataset.read(FEATURES)
    indices = np.random.default_rng(0).permutation(ROWS)[:BATCH_SIZE]
    out = {name: array[indices] for name, array in decoded.items()}
    assert_same(rows.take(indices), out)
    runs = {
        "rowlane": lambda: rows.take(indices, out=out),
        "numpy": lambda: [
            array.take(indices, 0, out[name], "clip") for name, array in decoded.items()
        ],
    }
    seconds = take_turns(runs, TURNS, warm_each_turn=True)
    # Medians of 100 turns: the gate wants a few steady samples.
    medians = {
        name: np.median(np.reshape(times, (-1, 100)), axis=1).tolist()
        for name, times in seconds.items()
    }
    yield ratio("in_cache.take.speedup", medians["numpy"], medians["rowlane"])
