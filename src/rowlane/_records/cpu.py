"""The CPU kernel for packing."""

from __future__ import annotations

import numpy as np

from rowlane._compile.intrinsics import item_at, prefetch, store_u64
from rowlane._compile.kernel import inline, kernel
from rowlane._compile.vector import CACHE_LINE
from rowlane._system.memory import Array

TILE_ROWS = 256
FIELD_CODES = np.dtype(
    [(name, np.int64) for name in ("address", "item_size", "base", "count", "bit", "width")]
)
"""Where a field's encoded integers lie, and where in a record they go."""


@inline
def _load_codes(field: np.void, first: int, like: np.unsignedinteger, codes: Array) -> None:
    address, base, stride = field["address"], field["base"], field["count"]
    if stride == 1:  # the same loop, which this lets LLVM vectorise
        for row in range(len(codes)):
            codes[row] = type(like)(item_at(address, first + row, like) - type(like)(base))
    else:
        for row in range(len(codes)):
            codes[row] = type(like)(item_at(address, first + row * stride, like) - type(like)(base))


@kernel
def pack(fields: Array, rows: int, size: int, words: Array, records: Array) -> int:
    """Writes records of `size` bytes. Returns the first field with too wide a code, or -1.

    `words[k, row]` is word k of a record in the current tile, so that each field of a tile is one
    vector operation. The last record's last word may run over by seven bytes.
    """
    buffer = np.empty(TILE_ROWS, np.uint64)
    for first in range(0, rows, TILE_ROWS):
        codes = buffer[: min(TILE_ROWS, rows - first)]
        for k in range(len(words)):
            for row in range(TILE_ROWS):
                words[k, row] = 0
        for number in range(len(fields)):
            field = fields[number]
            count, width, item_size = field["count"], field["width"], field["item_size"]
            if count == 1:  # there are more streams than the hardware follows
                for line in range(0, TILE_ROWS * item_size, CACHE_LINE):
                    prefetch(field["address"] + (first + TILE_ROWS) * item_size + line)
            for item in range(count):
                at = first * count + item
                if item_size == 8:
                    _load_codes(field, at, np.uint64(0), codes)
                elif item_size == 4:
                    _load_codes(field, at, np.uint32(0), codes)
                elif item_size == 2:
                    _load_codes(field, at, np.uint16(0), codes)
                else:
                    _load_codes(field, at, np.uint8(0), codes)
                bit = field["bit"] + item * width
                word, shift, seen = np.uint64(bit >> 6), np.uint64(bit & 63), np.uint64(0)
                for row in range(len(codes)):
                    seen |= codes[row]
                    words[word, row] |= codes[row] << shift
                if width < 64 and seen >> np.uint64(width):
                    return number
                if (bit & 63) + width > 64:
                    for row in range(len(codes)):
                        words[word + np.uint64(1), row] |= codes[row] >> (np.uint64(64) - shift)
        for row in range(len(codes)):
            for k in range(len(words) - 1):
                store_u64(records, (first + row) * size + 8 * k, words[k, row])
    return -1
