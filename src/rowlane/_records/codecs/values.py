"""What codecs learn of a column's values: a sample, their extremes, the distinct ones."""

from __future__ import annotations

from typing import NamedTuple, Self

import numpy as np

from rowlane._records.codecs.field import NO_TABLE, width_for
from rowlane._system.memory import Array, bits

MAX_TABLE = 1 << 16  # entries; more would not stay in the cache while rows stream through it


def integers(values: Array) -> Array:
    """Integers by their value, and floats by their bits. Past int64, they wrap."""
    if values.dtype.kind == "f" or values.itemsize == 8:
        return values.view(f"i{values.itemsize}")
    return bits(values) if values.dtype.kind == "b" else values


class Extremes(NamedTuple):
    low: int
    high: int

    @classmethod
    def of(cls, values: Array) -> Self:
        """Of `integers(values)`. Both are 0 if there are none."""
        whole = integers(values)
        return cls(int(whole.min()), int(whole.max())) if len(whole) else cls(0, 0)

    @property
    def width(self) -> int:
        return width_for(self.high - self.low + 1)

    def including(self, low: int, high: int) -> Extremes:
        return Extremes(min(self.low, low), max(self.high, high))


class Sample:
    """Some of a column's values, or none. `fill` has the bits of what a null becomes."""

    def __init__(self, values: Array, fill: int | None) -> None:
        self.values, self.fill, self.extremes = values, fill, Extremes.of(values)
        self.distinct_bits, self.counts = np.unique(bits(values), return_counts=True)


class DistinctBits:
    """A set of bit patterns that gives up when it outgrows a table."""

    def __init__(self) -> None:
        self._arrays: list[Array] = [NO_TABLE]
        self._held = self.added = 0
        self.overflowed = False

    def add(self, values: Array) -> None:
        self.added += len(values)
        if len(values) and not self.overflowed:
            self._arrays.append(bits(values).astype(np.uint64))
            self._held += len(values)
            if self._held > 2 * MAX_TABLE:
                self.sorted()

    def sorted(self) -> Array:
        """Merges what was added. `overflowed` is up to date only after this."""
        merged = np.sort(np.concatenate(self._arrays))
        is_first = np.ones(len(merged), bool)
        is_first[1:] = merged[1:] != merged[:-1]
        merged = merged[is_first]
        self.overflowed |= len(merged) > MAX_TABLE
        self._arrays, self._held = [NO_TABLE if self.overflowed else merged], len(merged)
        return self._arrays[0]

    def findings(self) -> Array:
        held = self.sorted()
        return np.append(np.array([self.added, self.overflowed], np.uint64), held)

    def absorb(self, findings: Array) -> None:
        (added, overflowed), held = findings[:2].tolist(), findings[2:]
        self.add(held)
        self.added += added - len(held)
        self.overflowed |= bool(overflowed)
