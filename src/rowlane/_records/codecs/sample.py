"""What codecs are proposed from. They see values as int64, and a float by its bits."""

from __future__ import annotations

import numpy as np

from rowlane._compile.kernel import kernel
from rowlane._compile.lanes import LANES
from rowlane._records.codecs.tallies import Extremes, integers
from rowlane._system.memory import Array


class Sample:
    """Some of a column's values, or none."""

    def __init__(self, values: Array, fill_bits: int | None) -> None:
        self.dtype, self.size = values.dtype, len(values)
        ordered = np.sort(integers(values)).astype(np.int64, copy=False)
        distinct, counts = np.empty((2, self.size + LANES), np.int64)
        count, self.singles, mode = _count_runs(ordered, distinct, counts)
        self.distinct, self.counts = distinct[:count], counts[:count]
        """In ascending order. Kernels may read a vector past the last value."""
        self.extremes = Extremes(int(ordered[0]), int(ordered[-1])) if count else Extremes(0, 0)
        self.mode = int(distinct[mode]) if count else None
        self.fill = fill_bits
        """What a null becomes."""
        if fill_bits is not None:
            self.fill = int(
                integers(np.array([fill_bits], f"u{values.itemsize}").view(self.dtype))[0]
            )

    def place_of(self, value: int | None) -> int | None:
        """Among the distinct values."""
        at = 0 if value is None else int(self.distinct.searchsorted(value))
        return at if at < len(self.distinct) and self.distinct[at] == value else None


def as_table(values: Array, dtype: np.dtype[np.generic]) -> Array:
    """The bits that these integers have in their own type, as uint64."""
    return values.view(np.uint64) & np.uint64(256**dtype.itemsize - 1)


@kernel
def _count_runs(ordered: Array, distinct: Array, counts: Array) -> tuple[int, int, int]:
    """Returns how many values differ, how many come just once, and which comes most often."""
    count = singles = mode = start = 0
    for at in range(1, len(ordered) + 1):
        if at == len(ordered) or ordered[at] != ordered[start]:
            distinct[count], counts[count] = ordered[start], at - start
            singles += at - start == 1
            mode = count if at - start > counts[mode] else mode
            count, start = count + 1, at
    return count, singles, mode
