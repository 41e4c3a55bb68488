"""Decoded columns that wait to be packed, as narrow tiles. Each tile knows its range."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rowlane._decode import cpu_narrow
from rowlane._decode.cpu_narrow import COLUMN, MATRIX, TILE, VECTOR, WRITER
from rowlane._decode.plan import BLOCK
from rowlane._system.memory import Array, address
from rowlane._system.recycling import pooled

STRETCH_BYTES = 1 << 18
"""The rows of a wide matrix are read once for each column, so so many must stay in the cache."""
LEAST_TILE_ROWS = 64
_BYTES = np.dtype(np.uint8)


class Narrow(NamedTuple):
    """Tiles of the same rows follow one another, and the rows ascend."""

    tiles: Array
    data: Array
    """With a vector to spare, which kernels may read."""

    @property
    def nbytes(self) -> int:
        return self.tiles.nbytes + self.data.nbytes


def column_kinds(numbers: Sequence[int], dtypes: Sequence[np.dtype[np.generic]]) -> Array:
    """Integers count by their value, and floats by their bits as a signed integer."""
    kinds = []
    for number, dtype in zip(numbers, dtypes, strict=True):
        bits, is_signed = 8 * dtype.itemsize % 64, dtype.kind in "if"
        kinds.append((number, 2**bits - 1, is_signed << bits - 1) if bits else (number, -1, 0))
    return np.array(kinds, COLUMN)


class NarrowWriter:
    """Room for `rows` of some columns from row `first` on, in at most `stretches` tiles each."""

    def __init__(self, kinds: Array, first: int, rows: int, stretches: int) -> None:
        row_bytes = int(np.bitwise_count(kinds["mask"].view(np.uint64)).sum()) // 8
        self._tiles = np.empty(stretches * len(kinds), TILE)
        self._kinds, self._data = kinds, pooled((rows * row_bytes + VECTOR,), _BYTES)
        state = address(kinds), first, address(self._tiles), 0, address(self._data), 0
        self._state = np.array([state], WRITER)
        self.address = address(self._state)

    def finish(self) -> Narrow:
        (state,) = self._state
        tiles = self._tiles[: state["tile_count"]].copy()
        return Narrow(tiles, self._data[: state["data_size"] + VECTOR])


def from_matrices(matrices: Sequence[Array], kinds: Array, first: int = 0) -> Narrow:
    """Every column of contiguous arrays that are equally long. `kinds` has an entry for each."""
    rows = len(matrices[0])
    widths = [one.size // max(rows, 1) for one in matrices]
    widest = max(width * one.itemsize for width, one in zip(widths, matrices, strict=True))
    tile_rows = min(BLOCK, max(LEAST_TILE_ROWS, STRETCH_BYTES // max(widest, 1) & -8))
    writer = NarrowWriter(kinds, first, rows, -(-rows // tile_rows))
    described = [
        (address(one), one.itemsize, width) for one, width in zip(matrices, widths, strict=True)
    ]
    cpu_narrow.append_matrices(writer.address, np.array(described, MATRIX), rows, tile_rows)
    return writer.finish()
