"""Values as points on a grid of integers, which is what `for` and `scaled` count along."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rowlane._records import cpu
from rowlane._records.cpu import OFF_GRID
from rowlane._system.memory import Array, bits, frozen


def integers(values: Array) -> Array:
    """Integers by their value, and floats by their bits. Past int64, they wrap."""
    if values.dtype.kind == "f" or values.itemsize == 8:
        return values.view(f"i{values.itemsize}")
    return bits(values) if values.dtype.kind == "b" else values


def patterns(values: Array) -> Array:
    """The bits of values, as a table holds them."""
    return bits(values).astype(np.uint64)


class Grid(NamedTuple):
    """Point p stands for the integer `origin + p * step`, or for that over `10**exponent`."""

    exponent: int | None = None
    origin: int = 0
    step: int = 1

    def points(self, values: Array) -> Array:
        """Each value's point, or OFF_GRID. The result may be a view of `values`."""
        if self.exponent is not None:
            distance = np.empty(len(values), np.int64)
            cpu.scale(frozen(values), 10.0**self.exponent, self.origin, distance)
        elif self == Grid():
            return integers(values)
        else:
            distance = np.subtract(integers(values), self.origin, dtype=np.int64)
        if self.step == 1:
            return distance
        points = distance // self.step
        on_grid = (points * self.step == distance) & (distance != OFF_GRID)
        return points if on_grid.all() else np.where(on_grid, points, OFF_GRID)

    def codes(self, values: Array) -> Array:
        """As `points`, counting only upwards: a field may span more than half of all integers."""
        if self.exponent is not None or self.step == 1:
            return self.points(values)
        distance = np.subtract(integers(values), self.origin, dtype=np.int64).view(np.uint64)
        codes = distance // self.step
        return np.where(codes * self.step == distance, codes, cpu.TOO_WIDE)

    def integer_at(self, point: int) -> int:
        return (self.origin + point * self.step + 2**63) % 2**64 - 2**63
