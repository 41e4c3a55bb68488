"""What a part reports."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.results import fastest, ratio

OURS = "rowlane"


class NotMeasuredError(Exception):
    """The machine lacks something that the rest of a part needs."""


class Figure(NamedTuple):
    name: str
    value: float | None
    note: str = ""
    samples: Sequence[float] = ()


def of_rounds(name: str, theirs: list[float], ours: list[float], note: str) -> Figure:
    result = ratio(name, theirs, ours)
    return Figure(name, result.value, note, result.samples)


def speedup(name: str, seconds: dict[str, list[float]], rows: int) -> Figure:
    """Ours against the best of the others, with the rate of each."""
    rates = (f"{who} {rows / statistics.median(own) / 1e6:.4g}" for who, own in seconds.items())
    best = fastest(seconds, seconds.keys() - {OURS})
    return of_rounds(name, best, seconds[OURS], f"M rows/s: {', '.join(rates)}")
