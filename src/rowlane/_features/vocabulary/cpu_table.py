"""A hash table over an array of distinct keys, at five to ten bytes a key.

The table is lines of 32-bit slots. A slot is zero, or holds a key's number under a tag of its hash.
A key lies in the first line from its home on that had room. One vector comparison searches a line,
so a full table is about as fast as an empty one. Keys stay in the order in which they came: the
common ones lie together in the cache, and no table is ever filled in the order of another's hashes.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numba import int64, uint64

from rowlane._compile.copying import copy_bytes
from rowlane._compile.hashing import LINE_SLOTS, claim_slot, slots_matching, trailing_zeros
from rowlane._compile.intrinsics import prefetch
from rowlane._compile.kernel import always_inline, inline, kernel
from rowlane._features.vocabulary.cpu_words import MIXERS, ONE, Keys, is_long, same_key, text_of
from rowlane._system.memory import Array

MOST_KEYS = 2**31
TILE = 256
AHEAD = 24
LANES = 4

_LINE, _HALF, _ZERO = np.uint64(LINE_SLOTS), np.uint64(32), np.uint64(0)
_ALL, _IN_USE = np.uint64(2**32 - 1), np.uint64(2**31)


class Table(NamedTuple):
    slots: Array
    tag_mask: np.uint64
    """The bits of a slot that no number needs."""
    keys: Keys


class Numbering(NamedTuple):
    """What a key's number is reported as: `first + step * number`."""

    first: int
    step: int


@inline
def _hash(word: np.uint64) -> np.uint64:
    mixed = word * MIXERS[0]
    return (mixed ^ (mixed >> _HALF)) * MIXERS[1]


@inline
def _home(table: Table, hashed: np.uint64) -> np.uint64:
    """The first slot of the line where the search begins."""
    return ((hashed >> _HALF) * (uint64(len(table.slots)) // _LINE) >> _HALF) * _LINE


@inline
def _tag(table: Table, hashed: np.uint64) -> np.uint64:
    return (hashed | _IN_USE) & table.tag_mask


@inline
def _next_line(table: Table, line: np.uint64) -> np.uint64:
    return line + _LINE if line + _LINE < uint64(len(table.slots)) else _ZERO


@inline
def _prefetch_item(array: Array, index: np.uint64) -> None:
    prefetch(int64(array.ctypes.data) + int64(index) * array.itemsize)


@always_inline
def _search(table: Table, keys: Keys, row: np.uint64) -> tuple[bool, np.uint64]:
    """Whether the key is there; and its number if so, or else the slot that it would take."""
    word = keys.words[row]
    line, tag = _home(table, _hash(word)), _tag(table, _hash(word))
    while True:
        matches = slots_matching(table.slots, line, table.tag_mask, tag)
        while matches:
            number = uint64(table.slots[line + trailing_zeros(matches)]) ^ tag
            if same_key(keys, row, table.keys, number):
                return True, number
            matches &= matches - ONE
        free = slots_matching(table.slots, line, _ALL, _ZERO)
        if free:
            return False, line + trailing_zeros(free)
        line = _next_line(table, line)


@always_inline
def _guess(table: Table, keys: Keys, rows: Array, numbers: Array, doubts: Array) -> int:
    """Numbers a tile's keys by the first match in their home lines. The table holds some key.

    Returns how many that fails for, whose places it lists in `doubts`. No branch depends on a key,
    so that many cache misses overlap.
    """
    count, known = uint64(len(rows)), table.keys
    for at in range(count):
        numbers[at] = _hash(keys.words[uint64(rows[at])])
    for at in range(min(count, uint64(AHEAD))):
        _prefetch_item(table.slots, _home(table, numbers[at]))
    for at in range(count):
        _prefetch_item(table.slots, _home(table, numbers[at + uint64(AHEAD)]))
        line = _home(table, numbers[at])
        matches = slots_matching(table.slots, line, table.tag_mask, _tag(table, numbers[at]))
        slot = uint64(table.slots[line + trailing_zeros(matches) % _LINE])
        numbers[at] = slot & ~table.tag_mask & (_ZERO - uint64(matches != 0))
        _prefetch_item(known.words, numbers[at])
    if len(keys.offsets) and len(known.offsets):
        for at in range(count):
            text, length = text_of(known, numbers[at])
            prefetch(text)
            prefetch(text + length - 1)
    doubted = _ZERO
    for at in range(count):
        is_same = same_key(keys, uint64(rows[at]), known, numbers[at])
        doubts[doubted] = at
        doubted += uint64(not is_same)
    return int64(doubted)


@kernel
def find_keys(table: Table, keys: Keys, first_id: int, ids: Array) -> None:
    """Each key's number plus `first_id`, or one less than `first_id`. The table holds some key."""
    numbers, doubts = np.empty(TILE + AHEAD, np.uint64), np.empty(TILE, np.uint64)
    rows = np.empty(TILE, np.int64)
    for first in range(0, len(ids), TILE):
        tile = ids[first : first + TILE]
        for at in range(len(tile)):
            rows[at] = first + at
        for doubt in range(_guess(table, keys, rows[: len(tile)], numbers, doubts)):
            is_known, number = _search(table, keys, uint64(rows[doubts[doubt]]))
            numbers[doubts[doubt]] = number if is_known else ~_ZERO
        for at in range(len(tile)):
            tile[at] = int64(numbers[at]) + first_id


@always_inline
def _append(known: Keys, number: np.uint64, keys: Keys, row: np.uint64) -> bool:
    """False if there is no room."""
    if number == uint64(len(known.words)):
        return False
    if len(known.offsets):
        text, length = text_of(keys, row) if is_long(keys, keys.words[row]) else (0, 0)
        start = known.offsets[number]
        if start + length > len(known.data):
            return False
        copy_bytes(int64(known.data.ctypes.data) + start, text, length)
        known.offsets[number + ONE] = start + length
    known.words[number] = keys.words[row]
    return True


@kernel
def count_keys(
    table: Table,
    size: int,
    counts: Array,
    keys: Keys,
    rows: Array,
    weights: Array,
    numbering: Numbering,
    ids: Array,
) -> tuple[int, int]:
    """Adds the weights of some rows, or else 1, to their keys' counts, and gives those rows ids.

    It stops where the table lacks room. Returns the rows that are done, and the table's new size.
    """
    numbers, doubts = np.empty(TILE + AHEAD, np.uint64), np.empty(TILE, np.uint64)
    for first in range(0, len(rows), TILE):
        tile = rows[first : first + TILE]
        if size:
            doubted = _guess(table, keys, tile, numbers, doubts)
        else:
            doubted = len(tile)
            for at in range(doubted):
                doubts[at] = at
        for doubt in range(doubted):
            row = uint64(tile[doubts[doubt]])
            is_known, found = _search(table, keys, row)
            if not is_known:
                if not _append(table.keys, uint64(size), keys, row):
                    return first, size
                table.slots[found] = _tag(table, _hash(keys.words[row])) | uint64(size)
                found, size = uint64(size), size + 1
            numbers[doubts[doubt]] = found
        for at in range(len(tile)):
            row = uint64(tile[at])
            counts[numbers[at]] += weights[row] if len(weights) else 1
            ids[row] = numbering.first + numbering.step * int64(numbers[at])
    return len(rows), size


@kernel
def place_keys(table: Table, first: int, stop: int) -> None:
    """Gives slots to some of its keys. Threads may do so at once, even for the same keys."""
    words = table.keys.words
    for number in range(uint64(first), uint64(stop)):
        later = words[min(number + uint64(AHEAD), uint64(stop - 1))]
        _prefetch_item(table.slots, _home(table, _hash(later)))
        line, slot = _home(table, _hash(words[number])), _tag(table, _hash(words[number])) | number
        while True:
            # Slots fill from the left, so this finds the key if another thread has placed it.
            fitting = slots_matching(table.slots, line, _ALL, _ZERO)
            fitting |= slots_matching(table.slots, line, _ALL, slot)
            at = line + trailing_zeros(fitting)
            if not fitting:
                line = _next_line(table, line)
            elif claim_slot(table.slots, at, slot) or table.slots[at] == slot:
                break


@kernel
def pick_shards(words: Array, rows: Array, shards: int, picks: Array) -> None:
    """By other bits than those that place a key within its shard."""
    for at in range(len(rows)):
        mixed = _hash(words[uint64(rows[at])]) * MIXERS[0]
        picks[at] = (mixed >> _HALF) * uint64(shards) >> _HALF


@kernel
def group_rows(picks: Array, rows: Array, starts: Array, grouped: Array) -> None:
    """Puts each row at the next place of the group that it has picked."""
    places = starts.astype(np.uint64)
    for at in range(len(picks)):
        grouped[places[picks[at]]] = rows[at]
        places[picks[at]] += ONE


@kernel
def count_codes(codes: Array, counts: Array) -> None:
    """Adds to one row of `counts`, or to LANES in turn, so that a common code need not wait.

    A code beyond a row counts as its last.
    """
    flat, width = counts.reshape(-1), uint64(counts.shape[1])
    stride = width if len(counts) == LANES else _ZERO
    whole = len(codes) - len(codes) % LANES
    for first in range(0, whole, LANES):
        for lane in range(LANES):
            code = min(uint64(codes[uint64(first + lane)]), width - ONE)
            flat[uint64(lane) * stride + code] += 1
    for at in range(whole, len(codes)):
        flat[min(uint64(codes[at]), width - ONE)] += 1
