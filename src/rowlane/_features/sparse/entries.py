"""Some rows of a sparse matrix. A position counts through all axes of a row."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rowlane._errors import DataError
from rowlane._system.memory import Array


class Entries(NamedTuple):
    offsets: Array
    """Of int64, from 0 on."""
    positions: Array
    values: Array

    @classmethod
    def at_cells(cls, cells: Array, values: Array, rows: int, width: int) -> Entries:
        """The `cells` ascend."""
        offsets = cells.searchsorted(np.arange(rows + 1) * width)
        return cls(offsets, cells - _row_starts(offsets, width), values)

    def cells(self, width: int) -> Array:
        """Where each lies in the flat, dense rows."""
        return _row_starts(self.offsets, width) + self.positions

    def tidy(self, width: int, subject: str) -> Entries:
        """With positions that rise in each row, and no zeros. They must be in range."""
        rises = np.ones(len(self.positions) + 1, bool)
        np.greater(self.positions[1:], self.positions[:-1], out=rises[1:-1])
        rises[self.offsets] = True
        if not rises.all():
            return summed(self.cells(width), self.values, len(self.offsets) - 1, width, subject)
        if (is_kept := self.values != 0).all():
            return self
        kept = np.flatnonzero(is_kept)
        return Entries(kept.searchsorted(self.offsets), self.positions[kept], self.values[kept])


def _row_starts(offsets: Array, width: int) -> Array:
    return (np.arange(len(offsets) - 1) * width).repeat(np.diff(offsets))


def summed(cells: Array, values: Array, rows: int, width: int, subject: str) -> Entries:
    """Tidy ones, of cells in any order."""
    if not (cells[1:] > cells[:-1]).all():
        order = stable_order(cells)
        cells, values = cells[order], values[order]
        if not (is_first := np.append(True, cells[1:] != cells[:-1])).all():
            cells, sums = cells[is_first], values[is_first]
            add_up(sums, is_first.cumsum()[~is_first] - 1, values[~is_first], subject)
            values = sums
    return Entries.at_cells(cells, values, rows, width).tidy(width, subject)


def add_up(sums: Array, places: Array, values: Array, subject: str) -> None:
    """In their order and type, as SciPy does. But an integer may not wrap."""
    rough = sums.astype(np.float64) if sums.dtype.kind in "iu" else None
    with np.errstate(all="ignore"):
        np.add.at(sums, places, values)
    if rough is not None:
        np.add.at(rough, places, values.astype(np.float64))
        if len(wrapped := rough[abs(rough - sums) > 2.0 ** (8 * sums.itemsize - 1)]):
            raise DataError(
                f"{subject} has repeated entries that add up to {wrapped[0]:,.0f}, which does not "
                f"fit {sums.dtype}. Give the matrix a wider type."
            )


def stable_order(keys: Array) -> Array:
    """Of integers from 0 on. NumPy sorts words with vectors, and ten times as fast as places."""
    bits = len(keys).bit_length()
    if int(keys.max(initial=0)).bit_length() + bits > 63:
        return keys.argsort(kind="stable")
    words = np.left_shift(keys, bits, dtype=np.int64, casting="unsafe")
    words |= np.arange(len(keys))
    words.sort()
    words &= (1 << bits) - 1
    return words


def check_indices(indices: Array, length: int, subject: str, axis: str) -> None:
    if indices.dtype.kind not in "iu":
        raise malformed(subject, f"its indices are {indices.dtype}, not integers")
    for index in (indices.min(), indices.max()) if indices.size else ():
        if not 0 <= index < length:
            raise malformed(subject, f"index {index} is out of range for its {length:,} {axis}")


def malformed(subject: str, reason: str) -> DataError:
    return DataError(
        f"{subject} is a malformed sparse matrix: {reason}. Check the arrays and the shape that it "
        "was made of."
    )
