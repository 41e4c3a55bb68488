"""Tables of very many columns: the time to the first batch, and how long Ctrl-C waits in it."""

import signal
import time

import numpy as np

import rowlane as rl
from benchmarks.results import Result, duration, ratio

ROWS, BATCH_SIZE, ROUNDS = 500, 100, 3
SEPARATE, STACKED = (125, 1000, 3000), 10_000
TICK_SECONDS = 0.01


def column(rng, number):
    """Counts, noise, prices with nulls and sparse ids in turn, so that every codec is used."""
    prices = rng.integers(0, 10 ** rng.integers(3, 6), ROWS) / 100
    return [
        rng.integers(0, 2 ** rng.integers(1, 40), ROWS),
        rng.normal(size=ROWS),
        np.where(rng.random(ROWS) < 0.1, np.nan, prices),
        rng.choice(rng.integers(0, 2**50, rng.integers(2, 50)), ROWS),
    ][number % 4]


def first_batch(rng, count, *, stacked=False):
    """The seconds that it takes on a new layout, and the longest that a signal waits meanwhile."""
    columns = {f"c{number}": column(rng, number) for number in range(count)}
    stack = {"all": rl.stack([rl.column(name, dtype="float64") for name in columns])}
    rows = rl.open(columns).pack(stack if stacked else list(columns))
    ticks = [time.perf_counter()]
    handler = signal.signal(signal.SIGALRM, lambda *_: ticks.append(time.perf_counter()))
    signal.setitimer(signal.ITIMER_REAL, TICK_SECONDS, TICK_SECONDS)
    try:
        batch = next(iter(rl.Loader(rows, BATCH_SIZE, shuffle=False)))
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
    ticks.append(time.perf_counter())
    expected = np.column_stack(list(columns.values()))[:BATCH_SIZE]
    np.testing.assert_array_equal(np.column_stack(list(batch.values())), expected)
    return ticks[-1] - ticks[0], np.diff(ticks).max()


def run(preset):
    rng = np.random.default_rng(0)
    first_batch(rng, 4)  # loads the kernels that every layout needs
    cases = {f"separate_{count}": [] for count in SEPARATE}
    for _ in range(ROUNDS):
        for count in SEPARATE:
            cases[f"separate_{count}"].append(first_batch(rng, count))
    cases[f"stacked_{STACKED}"] = [first_batch(rng, STACKED, stacked=True)]
    seconds = {name: [total for total, _ in rounds] for name, rounds in cases.items()}
    for name, rounds in cases.items():
        yield duration(f"wide.{name}.first_batch", seconds[name])
        longest = float(max(wait for _, wait in rounds))
        yield Result(f"wide.{name}.longest_wait", longest, "s", higher_is_better=False)
    many, few = seconds["separate_1000"], seconds["separate_125"]
    yield ratio("wide.separate_1000.against_125", many, few, higher_is_better=False)
