"""Exact sums of values that come with their columns, as the entries of a sparse matrix do.

A sum is one long integer in the units of `moments`, and its digits carry only when it is read.
"""

from __future__ import annotations

import numpy as np

from rowlane._compile.hashing import high_product
from rowlane._compile.kernel import always_inline, kernel
from rowlane._system.memory import Array, frozen

DIGIT_BITS = 24
"""Which leaves a word room for the carries of 2**39 rows."""
SPECIAL = 0x7FF  # the exponent field of NaN and the infinities
_COUNT, _TOTAL = 0, 1
_SQUARES = _TOTAL + (SPECIAL + 64) // DIGIT_BITS + 1
_END = _SQUARES + 2 * (SPECIAL + 64) // DIGIT_BITS + 1
_DIGIT = np.uint64(2**DIGIT_BITS - 1)


@always_inline
def _add_word(digits: Array, column: int, word: np.uint64, shift: int, times: int) -> None:
    place, offset = shift // DIGIT_BITS, shift % DIGIT_BITS
    while word:
        digits[place, column] += np.int64(word << np.uint64(offset) & _DIGIT) * times
        word, place, offset = word >> np.uint64(DIGIT_BITS - offset), place + 1, 0


@kernel
def _add_up(bits: Array, columns: Array, repeats: Array, digits: Array) -> bool:
    """Says if a value is infinite."""
    for at in range(len(bits)):
        column, times = columns[at], repeats[at] if len(repeats) else 1
        field, fraction = bits[at] >> 52 & SPECIAL, bits[at] & 2**52 - 1
        if field == SPECIAL:
            if times and not fraction:
                return True
            continue
        significand, exponent = np.uint64(fraction | min(field, 1) << 52), max(field, 1)
        digits[_COUNT, column] += times
        shift = _TOTAL * DIGIT_BITS + exponent
        _add_word(digits, column, significand, shift, -times if bits[at] < 0 else times)
        shift = _SQUARES * DIGIT_BITS + 2 * exponent
        _add_word(digits, column, significand * significand, shift, times)
        _add_word(digits, column, high_product(significand, significand), shift + 64, times)
    return False


class ScatteredSums:
    """For one thread at a time."""

    def __init__(self, width: int) -> None:
        self._digits = np.zeros((_END, width), np.int64)  # only those in use take memory

    def add(self, values: Array, columns: Array, repeats: Array | None) -> bool:
        """Of float64. It skips NaN, and says if a value is infinite."""
        counts = np.empty(0, np.int64) if repeats is None else repeats
        bits, places = frozen(values).view(np.int64), frozen(columns.astype(np.int64, copy=False))
        return _add_up(bits, places, frozen(counts), self._digits)

    def sums(self) -> list[list[int]]:
        """For each column: the count, and the sums of the values and of their squares."""
        each = np.zeros((3, self._digits.shape[1]), object)
        for own, digits in zip(each, np.split(self._digits, [_TOTAL, _SQUARES]), strict=True):
            for place in np.flatnonzero(digits.any(axis=1)).tolist():
                own += digits[place].astype(object) << DIGIT_BITS * place
        return list(each.T.tolist())
