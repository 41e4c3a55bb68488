"""What a suite reports."""

import statistics
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Result:
    """`kind` is "ratio" (interleaved, to a peer), "count" (exact or nearly so) or "info".

    Bare times and rates are "info": they follow the machine's mood, and never fail the gate.
    """

    name: str
    value: float
    unit: str
    kind: str = "info"
    higher_is_better: bool = True
    samples: list[float] = field(default_factory=list)


def ratio(name: str, above: list[float], below: list[float], *, higher_is_better=True) -> Result:
    """The median ratio of two contenders' times within each round."""
    samples = [first / second for first, second in zip(above, below, strict=True)]
    return Result(name, statistics.median(samples), "x", "ratio", higher_is_better, samples)


def rate(name: str, rows: int, seconds: list[float]) -> Result:
    return Result(name, rows / statistics.median(seconds) / 1e6, "M rows/s")


def duration(name: str, seconds: list[float], unit: str = "s") -> Result:
    value = statistics.median(seconds) * {"s": 1, "us": 1e6}[unit]
    return Result(name, value, unit, higher_is_better=False)


def fastest(seconds: dict[str, list[float]], names) -> list[float]:
    """The times of the best of several peers."""
    return min((seconds[name] for name in names), key=statistics.median)
