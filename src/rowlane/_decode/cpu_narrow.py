"""Keeps decoded values as narrow tiles: each less its tile's least, in as few bytes as suffice."""

from __future__ import annotations

import numpy as np

from rowlane._compile.addresses import stack_words
from rowlane._compile.intrinsics import prefetch
from rowlane._compile.kernel import always_inline, inline, kernel
from rowlane._compile.lanes import (
    LANES,
    greatest_lane,
    least_lane,
    load,
    load_one,
    repeat,
    store,
    store_one,
    where,
)
from rowlane._compile.native import record_at, words
from rowlane._compile.vector import CACHE_LINE
from rowlane._decode.plan import BLOCK
from rowlane._system.memory import Array

WORD, VECTOR = 8, 8 * LANES
TILE_WORDS = BLOCK + LANES

TILE = words("column", "first", "count", "low", "high", "size", "offset")
"""Up to BLOCK rows of a column. Each value less `low` takes `size` bytes, which may be none."""
COLUMN = words("number", "mask", "sign")
"""A lane's bits within `mask` are the value, and `sign` is its sign bit, or 0."""
WRITER = words("columns", "tiles", "tile_count", "data", "data_size")
"""Where tiles go, and how many have."""
MATRIX = words("address", "size", "width")
"""Contiguous rows of `width` values, of `size` bytes each."""


@always_inline
def _extremes(lanes: int, count: int, mask: int, sign: int) -> tuple[int, int]:
    """It also extends the signs, and fills the last vector up with the first value."""
    store(lanes + count * WORD, WORD, repeat(load_one(lanes, WORD)))
    least = greatest = ((load(lanes, WORD) & mask) ^ sign) - sign
    for at in range(lanes, lanes + count * WORD, VECTOR):
        values = ((load(at, WORD) & mask) ^ sign) - sign
        store(at, WORD, values)
        least = where(values < least, values, least)
        greatest = where(values > greatest, values, greatest)
    return least_lane(least), greatest_lane(greatest)


@always_inline
def _narrow(lanes: int, count: int, low: int, out: int, size: int) -> None:
    for at in range(0, count, LANES):
        store(out + at * size, size, load(lanes + at * WORD, WORD) - low)


@inline
def append(writer: int, column: int, first: int, count: int, lanes: int) -> None:
    """Adds one tile. It overwrites `lanes`, and a vector more."""
    state = record_at(writer, 0, WRITER)
    kind = record_at(state.columns, column, COLUMN)
    low, high = _extremes(lanes, count, kind.mask, kind.sign)
    span, out = np.uint64(high) - np.uint64(low), state.data + state.data_size
    size = 8 if span >= 2**32 else 4 if span >= 2**16 else 2 if span >= 2**8 else int(span > 0)
    # A constant size makes a loop of its own for each.
    if size == 8:
        _narrow(lanes, count, low, out, 8)
    elif size == 4:
        _narrow(lanes, count, low, out, 4)
    elif size == 2:
        _narrow(lanes, count, low, out, 2)
    elif size == 1:
        _narrow(lanes, count, low, out, 1)
    tile = record_at(state.tiles, state.tile_count, TILE)
    tile.column, tile.first, tile.count = kind.number, first, count
    tile.low, tile.high, tile.size, tile.offset = low, high, size, state.data_size
    state.tile_count += 1
    state.data_size += count * size


@always_inline
def _load_column(source: int, stride: int, count: int, lanes: int, size: int) -> None:
    whole = count & -LANES if stride == size else 0
    for row in range(0, whole, LANES):
        store(lanes + row * WORD, WORD, load(source + row * size, size))
    for row in range(whole, count):
        store_one(lanes + row * WORD, WORD, load_one(source + row * stride, size))


@kernel
def append_matrices(writer: int, matrices: Array, rows: int, tile_rows: int) -> None:
    """Adds the tiles of every column of each matrix in turn, for one stretch of rows at a time."""
    lanes = stack_words(TILE_WORDS)
    for first in range(0, rows, tile_rows):
        count, column = min(tile_rows, rows - first), 0
        for matrix in matrices:
            size, stride = matrix.size, matrix.size * matrix.width
            for item in range(matrix.width):
                source = matrix.address + first * stride + item * size
                # There are more streams than the hardware follows.
                ahead = matrix.address + (first + count) * stride + item * count * size
                for line in range(ahead, ahead + count * size, CACHE_LINE):
                    prefetch(line)
                if size == 8:
                    _load_column(source, stride, count, lanes, 8)
                elif size == 4:
                    _load_column(source, stride, count, lanes, 4)
                else:
                    _load_column(source, stride, count, lanes, size)
                append(writer, column, first, count, lanes)
                column += 1
