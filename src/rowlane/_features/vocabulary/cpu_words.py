"""Keys as 64-bit words, so that one table and one sort serve integers and texts alike.

An integer is its own word. So is a short text: its bytes from the top down, and then zeros, which
keeps the order of texts. A text is long if that would be ambiguous, because it has more than eight
bytes, ends in a zero byte, or begins with 0xFF. Its word is 0xFF and a hash, and its bytes decide.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numba import int64, uint64

from rowlane._compile.copying import copy_bytes
from rowlane._compile.hashing import byte_swapped, compare_bytes, high_product, trailing_zeros
from rowlane._compile.intrinsics import load_u64, store_u64
from rowlane._compile.kernel import always_inline, inline, kernel
from rowlane._system.memory import Array

WORD_BYTES = 8
ONE = np.uint64(1)
MIXERS = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD6E8FEB86659FD93)
_LONG = np.uint64(0xFF << 56)


class Keys(NamedTuple):
    words: Array
    offsets: Array
    """Of the texts in `data`, as int64. Empty if none is long. A short one may have no bytes."""
    data: Array
    """At least a word of bytes."""


@inline
def is_long(keys: Keys, word: np.uint64) -> bool:
    return len(keys.offsets) > 0 and bool(word >= _LONG)


@inline
def text_of(keys: Keys, row: np.uint64) -> tuple[int, int]:
    """The address and the length of a long text."""
    start = keys.offsets[row]
    return int64(keys.data.ctypes.data) + start, keys.offsets[row + ONE] - start


@always_inline
def same_key(keys: Keys, row: np.uint64, others: Keys, other_row: np.uint64) -> bool:
    is_same = keys.words[row] == others.words[other_row]
    if not (is_long(keys, keys.words[row]) & is_same):
        return is_same
    (text, length), (other, other_length) = text_of(keys, row), text_of(others, other_row)
    return length == other_length and compare_bytes(text, other, length) == 0


@inline
def leading_bytes(data: Array, start: int, length: int) -> np.uint64:
    """Up to eight bytes, from the top of a word down."""
    at = min(start, len(data) - WORD_BYTES)
    word = byte_swapped(load_u64(data, at)) << uint64(8 * (start - at) & 63)
    half = uint64(4 * min(length, WORD_BYTES))  # no one shift may be by 64
    return word & ~(~uint64(0) >> half >> half)


@inline
def _short_length(word: np.uint64) -> int:
    return WORD_BYTES - int64(trailing_zeros(word) >> uint64(3))


@inline
def _absorbed(state: np.uint64, first: np.uint64, second: np.uint64) -> np.uint64:
    left, right = first ^ MIXERS[0], second ^ state
    return left * right ^ high_product(left, right)


@inline
def _long_word(data: Array, start: int, stop: int) -> np.uint64:
    state = MIXERS[1] * uint64(stop - start + 1)
    if stop - start < WORD_BYTES:
        return _LONG | _absorbed(state, leading_bytes(data, start, stop - start), uint64(0))
    for at in range(start, stop - 16, 16):
        state = _absorbed(state, load_u64(data, at), load_u64(data, at + 8))
    return _LONG | _absorbed(state, load_u64(data, max(start, stop - 16)), load_u64(data, stop - 8))


@kernel
def words_of_texts(offsets: Array, data: Array, words: Array) -> bool:
    """Returns whether any is long."""
    has_long = False
    for row in range(uint64(len(words))):
        start, stop = int64(offsets[row]), int64(offsets[row + ONE])
        word = leading_bytes(data, start, stop - start)
        if _short_length(word) != stop - start or word >= _LONG:
            word, has_long = _long_word(data, start, stop), True
        words[row] = word
    return has_long


@kernel
def spell(keys: Keys, rows: Array, offsets: Array, data: Array) -> None:
    """Writes the texts of some rows end to end, or only their offsets if `data` is empty.

    `data` needs a word to spare.
    """
    at = offsets[0] = 0
    for place in range(len(rows)):
        row = uint64(rows[place])
        word = keys.words[row]
        if is_long(keys, word):
            text, length = text_of(keys, row)
            if len(data):
                copy_bytes(int64(data.ctypes.data) + at, text, length)
        else:
            length = _short_length(word)
            if len(data):
                store_u64(data, at, byte_swapped(word))
        at = offsets[place + 1] = at + length
