"""What tracing costs a shuffled epoch of the click log."""

import statistics
import tempfile
import time
import timeit
import types
from pathlib import Path

import rowlane as rl
from benchmarks import data
from benchmarks.results import Result, ratio
from rowlane._bench.clicks import FEATURES
from rowlane._bench.shuffle import loader_epoch
from rowlane._bench.timing import take_turns
from rowlane.trace import _recorder

EPOCHS_A_TURN = 4


def trace_points_passed(work) -> int:
    """How often `work` asks whether tracing is on."""
    asked = []

    class Counting(types.ModuleType):
        active = property(lambda self: asked.append(None))

    _recorder.__class__ = Counting
    try:
        work()
    finally:
        _recorder.__class__ = types.ModuleType
    return len(asked)


def run(preset):
    rows = rl.open(data.clicks_parquet(preset.rows)).pack(FEATURES)
    for case, options in ("shuffle", {}), ("transform", {"transform": lambda batch, rng: batch}):
        yield from costs(f"tracing.{case}", loader_epoch(rows, 4096, **options), 4 * preset.rounds)


def costs(name, epoch, rounds):
    def untraced():
        for _ in range(EPOCHS_A_TURN):
            epoch()

    def traced():  # with opening, encoding and closing
        with tempfile.TemporaryDirectory() as folder, rl.trace.record(Path(folder, "trace.pb")):
            untraced()

    seconds = take_turns({"off": untraced, "on": traced}, rounds)
    yield ratio(f"{name}.on_over_off", seconds["on"], seconds["off"], higher_is_better=False)

    # No timing can resolve the cost when off. So count the points, and price each as a whole span.
    a_span = (
        min(
            timeit.repeat(
                "with span('x'): pass",
                globals=vars(rl.trace),
                timer=time.perf_counter,
                number=10_000,
            )
        )
        / 10_000
    )
    share = trace_points_passed(untraced) * a_span / statistics.median(seconds["off"])
    yield Result(f"{name}.off_at_most", 100 * share, "%", higher_is_better=False)
