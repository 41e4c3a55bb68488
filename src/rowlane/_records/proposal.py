"""What a sample suggests for a field: a grid, the range that nearly all values lie in, a marker."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rowlane._records.cpu import OFF_GRID
from rowlane._records.grid import Grid
from rowlane._records.layout import MAX_EXPONENT, width_for
from rowlane._system.memory import Array, bits

TAIL = 1 / 1000  # the share of a sample, at each end, that may be outliers


class Proposal(NamedTuple):
    grid: Grid
    low: int
    high: int
    """Nearly all points lie from `low` to `high`."""
    marker: int | None
    """The bits of a value that may be frequent yet far from the rest, such as NaN or a fill."""

    @property
    def width(self) -> int:
        return width_for(self.high - self.low + 1)


def propose(sample: Array, distinct: Array, counts: Array, fill: int | None) -> Proposal:
    """The grid on which a sample is narrowest. `distinct` and `counts` describe its bits."""
    markers: list[int | None] = [None]
    if counts.max(initial=0) > TAIL * len(sample):
        markers.append(int(distinct[counts.argmax()]))
    if fill is not None and fill not in markers and fill in distinct:
        markers.append(fill)
    proposals = []
    for marker in markers:
        rest = sample if marker is None else sample[bits(sample) != marker]
        for grid in (Grid(), *_decimal_grid(rest)) if len(rest) else ():
            if (window := _window(grid, rest)) is not None:
                proposals.append(Proposal(*window, fill if marker is None else marker))
    return min(proposals, key=lambda one: one.width, default=Proposal(Grid(), 0, 0, fill))


def _decimal_grid(sample: Array) -> list[Grid]:
    """The fewest decimal places that hold nearly all of a float sample."""
    if sample.dtype in (np.float32, np.float64):
        for exponent in range(MAX_EXPONENT + 1):
            grid = Grid(exponent)
            if all(
                np.mean(grid.points(some) == OFF_GRID) <= limit
                for some, limit in ((sample[:64], 0.5), (sample, 2 * TAIL))
            ):
                return [grid]
    return []


def _window(grid: Grid, sample: Array) -> tuple[Grid, int, int] | None:
    """The coarsest form of a grid for all but a sample's tails, and their range on it."""
    points = grid.points(sample).astype(np.int64)
    points = points[points != OFF_GRID]
    if len(points) == 0:
        return None
    tail = int(TAIL * len(points))
    low, high = int(np.partition(points, tail)[tail]), int(np.partition(points, ~tail)[~tail])
    step = 1
    if high - low < 2**63:
        for some in (points[:64], points):  # nearly always the first few show that there is no step
            step = int(np.gcd.reduce(some[(low <= some) & (some <= high)] - low))
            if step == 1:
                break
    if step > 1:
        return grid._replace(origin=low, step=step), 0, (high - low) // step
    return grid, low, high
