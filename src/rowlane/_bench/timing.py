"""Timing that a noisy machine cannot tilt: the contenders take turns."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping

from rowlane._progress import progress


def take_turns(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int,
    *,
    warm_each_turn: bool = False,
    tidy: Callable[[], object] = lambda: None,
) -> dict[str, list[float]]:
    """Each contender's seconds in each round, after a round that is not counted.

    `warm_each_turn` runs each twice a turn and counts the second, for work whose time depends on
    memory that the contender before it has just freed. `tidy` follows every run, and is not timed.
    """
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    with progress("Timing", rounds + 1) as advance:
        for _ in range(rounds + 1):
            for name, run in contenders.items():
                if warm_each_turn:
                    run()
                    tidy()
                start = time.perf_counter()
                run()
                seconds[name].append(time.perf_counter() - start)
                tidy()
            advance(1)
    return {name: values[1:] for name, values in seconds.items()}


def speedup(ours: list[float], theirs: list[float]) -> float:
    """The median of the ratios within rounds, where both sides met the same machine."""
    return statistics.median(peer / own for own, peer in zip(ours, theirs, strict=True))
