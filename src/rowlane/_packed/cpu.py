"""CPU kernels for packing, and for the offsets of ragged fields."""

from __future__ import annotations

import numpy as np

from rowlane._native.kernel import kernel, store_u64
from rowlane._native.memory import Array
from rowlane._native.vector import EXACT_INTEGERS

OFF_GRID = -(2**63)
TILE_ROWS = 256


@kernel
def scale(values: Array, power: float, out: Array) -> None:
    """`round(value * power)` where dividing by `power` restores every bit, and else OFF_GRID."""
    for row in range(len(values)):
        value = values[row]
        scaled = np.rint(np.float64(value) * power)
        is_small = abs(scaled) < EXACT_INTEGERS  # false for NaN
        is_minus_zero = (value == 0) & np.signbit(value)
        is_exact = is_small & (values.dtype.type(scaled / power) == value) & ~is_minus_zero
        out[row] = np.int64(scaled if is_exact else np.float64(OFF_GRID))


@kernel
def deposit(codes: Array, first_bit: int, width: int, words: Array) -> np.uint64:
    """ORs `codes[row, :]` into the bits of record `row`, and returns the OR of all codes.

    `words[k, row]` is word k of a record, so that one field of many rows is a vector operation.
    """
    rows, count = codes.shape
    flat, seen = codes.reshape(-1), np.uint64(0)
    for item in range(len(flat)):
        seen |= flat[item]
    tile = rows if count == 1 else TILE_ROWS
    for first in range(0, rows, tile):
        for item in range(count):
            word, shift = divmod(first_bit + item * width, 64)
            column = flat[first * count + item :]
            low = words[word, first : first + tile]
            for row in range(len(low)):
                low[row] |= column[np.uint64(row * count)] << np.uint64(shift)
            if shift + width > 64:
                high = words[word + 1, first : first + tile]
                for row in range(len(high)):
                    high[row] |= column[np.uint64(row * count)] >> np.uint64(64 - shift)
    return seen


@kernel
def words_to_records(words: Array, size: int, records: Array) -> None:
    """Lays records of `size` bytes end to end. The last word may run over by seven bytes."""
    for row in range(words.shape[1]):
        for word in range(words.shape[0]):
            store_u64(records, row * size + 8 * word, words[word, row])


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
