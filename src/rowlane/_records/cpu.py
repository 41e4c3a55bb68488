"""CPU kernels for packing, and for the offsets of ragged fields."""

from __future__ import annotations

from typing import Any

import numpy as np

from rowlane._compile.intrinsics import item_at, prefetch, store_u64
from rowlane._compile.kernel import inline, kernel
from rowlane._compile.vector import CACHE_LINE, EXACT_INTEGERS
from rowlane._features.cpu import ABSENT, find_integer
from rowlane._system.memory import Array

OFF_GRID = -(2**63)
TOO_WIDE = np.uint64(2**64 - 1)
TILE_ROWS = 256
MEMBER_SHIFT = 44
"""In a concatenation, a list's start holds the number of its pack from this bit on."""
SOURCE = np.dtype(
    [(name, np.int64) for name in ("address", "item_size", "reference", "count", "bit", "width")]
)
"""A field's values. Its codes are those, less `reference`, in `item_size` bytes."""


@kernel
def scale(values: Array, power: float, origin: int, out: Array) -> None:
    """`round(value * power) - origin`, or OFF_GRID if dividing would not restore every bit."""
    shift = np.float64(origin)
    for row in range(len(values)):
        value = values[row]
        scaled = np.rint(np.float64(value) * power)
        is_small = abs(scaled) < EXACT_INTEGERS  # false for NaN
        is_minus_zero = (value == 0) & np.signbit(value)
        is_exact = is_small & (values.dtype.type(scaled / power) == value) & ~is_minus_zero
        out[row] = np.int64(scaled - shift if is_exact else np.float64(OFF_GRID))


@kernel
def divert(codes: Array, first_table_code: int, values: Array, slots: Array) -> None:
    """Gives each value whose code is out of range the code of its table entry, or one too wide."""
    limit, marker, marker_code = np.uint64(first_table_code), values.dtype.type(0), TOO_WIDE
    for start in range(0, len(codes), TILE_ROWS):
        tile, own = codes[start : start + TILE_ROWS], values[start : start + TILE_ROWS]
        # A table's first entry may be frequent, so once it is known it needs no branch.
        missing = 0
        for row in range(len(tile)):
            is_out = tile[row] >= limit
            missing += is_out & ((own[row] != marker) | (marker_code == TOO_WIDE))
            tile[row] = marker_code if is_out else tile[row]
        for row in range(len(tile) if missing else 0):
            if tile[row] >= limit:
                entry = find_integer(slots, np.uint64(own[row]))
                tile[row] = TOO_WIDE if entry == ABSENT else limit + np.uint64(entry)
                if entry == 0:
                    marker, marker_code = own[row], limit


@inline
def _load_codes(source: Any, first: int, stride: int, like: Any, codes: Array) -> None:
    address, reference = source["address"], source["reference"]
    if stride == 1:  # the same loop, which this lets LLVM vectorise
        for row in range(len(codes)):
            codes[row] = type(like)(item_at(address, first + row, like) - type(like)(reference))
    else:
        for row in range(len(codes)):
            value = item_at(address, first + row * stride, like)
            codes[row] = type(like)(value - type(like)(reference))


@kernel
def pack(sources: Array, rows: int, size: int, words: Array, records: Array) -> int:
    """Writes records of `size` bytes. Returns the first source with too wide a code, or -1.

    `words[k, row]` is word k of a record in the current tile, so that each field of a tile is one
    vector operation. The last record's last word may run over by seven bytes.
    """
    buffer = np.empty(TILE_ROWS, np.uint64)
    for first in range(0, rows, TILE_ROWS):
        codes = buffer[: min(TILE_ROWS, rows - first)]
        for k in range(len(words)):
            for row in range(TILE_ROWS):
                words[k, row] = 0
        for number in range(len(sources)):
            source = sources[number]
            count, width, item_size = source["count"], source["width"], source["item_size"]
            if count == 1:  # there are more streams than the hardware follows
                for line in range(0, TILE_ROWS * item_size, CACHE_LINE):
                    prefetch(source["address"] + (first + TILE_ROWS) * item_size + line)
            for item in range(count):
                at = first * count + item
                if item_size == 8:
                    _load_codes(source, at, count, np.uint64(0), codes)
                elif item_size == 4:
                    _load_codes(source, at, count, np.uint32(0), codes)
                elif item_size == 2:
                    _load_codes(source, at, count, np.uint16(0), codes)
                else:
                    _load_codes(source, at, count, np.uint8(0), codes)
                bit = source["bit"] + item * width
                word, shift, seen = np.uint64(bit >> 6), np.uint64(bit & 63), np.uint64(0)
                for row in range(len(codes)):
                    seen |= codes[row]
                    words[word, row] |= codes[row] << shift
                if width < 64 and seen >> np.uint64(width):
                    return number
                for row in range(len(codes) if (bit & 63) + width > 64 else 0):
                    words[word + np.uint64(1), row] |= codes[row] >> (np.uint64(64) - shift)
        for row in range(len(codes)):
            for k in range(len(words) - 1):
                store_u64(records, (first + row) * size + 8 * k, words[k, row])
    return -1


@kernel
def list_offsets(spans: Array, heap_rows: int, offsets: Array) -> bool:
    """Sums the lengths of (start, length) rows. False if a list leaves the heap."""
    offsets[0] = 0
    for row in range(len(spans)):
        start, length = spans[row, 0], spans[row, 1]
        if start < 0 or length < 0 or length > heap_rows - start or offsets[row] > 2**62 - length:
            return False
        offsets[row + 1] = offsets[row] + length
    return True


@kernel
def lists_fit(spans: Array, heap_rows: Array) -> bool:
    """Whether each (start, length) of a concatenation ends within the heap of its own pack."""
    for row in range(len(spans)):
        member, start = divmod(spans[row, 0], 1 << MEMBER_SHIFT)
        if not 0 <= member < len(heap_rows) or spans[row, 1] > heap_rows[member] - start:
            return False
    return True
