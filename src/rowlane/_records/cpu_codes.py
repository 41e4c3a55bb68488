"""Finds the codes of a tile's values, for the kernels that survey them and that pack them."""

from __future__ import annotations

import numpy as np

from rowlane._compile.addresses import data_of, words_at
from rowlane._compile.choosing import choose
from rowlane._compile.intrinsics import call_program, prefetch
from rowlane._compile.kernel import always_inline, kernel
from rowlane._compile.lanes import (
    LANES,
    VECTOR,
    WORD,
    count_lanes,
    least_lane,
    load,
    repeat,
    store,
    where,
)
from rowlane._compile.native import NativeFunction, record_at, words
from rowlane._compile.records import Record
from rowlane._decode.cpu_narrow import TILE_WORDS, Tile, float_bits
from rowlane._system.memory import Array


class Coding(Record):
    """How a field finds a value's code.

    A point less the `reference`, times `inverse` and rotated right by `shift`, is that distance
    over the step. It is the code if it is below `limit`, which it never is if there was a
    remainder. Otherwise the value is looked for in the `table`, whose codes begin at `table_code`.
    Its first entry, the `marker`, may be frequent.
    """

    to_points: int
    context: int
    counts_whole_numbers: bool
    reference: int
    inverse: int
    shift: int
    limit: int
    is_verbatim: bool
    table: int
    table_bits: int
    table_code: int
    has_marker: bool
    marker: int
    width: int


SLOT = words("key", "entry")
OFF_GRID = -(2**63)
"""The point of a value that has none."""
EMPTY = -1

_RUN = 4 * LANES  # values that share a branch; a tile is a whole number of runs
_VALUES, CODES, MISSED = (number * TILE_WORDS * WORD for number in range(3))
"""Places in the scratch memory of `find_codes`."""
SCRATCH_WORDS = 3 * TILE_WORDS + LANES
_SPREAD = np.uint64(0x9E3779B97F4A7C15)


@always_inline
def _home(table_bits: int, key: int) -> int:
    mixed = np.uint64(key) * _SPREAD
    return int(np.int64(mixed >> np.uint64(64 - table_bits)))


@always_inline
def _slot_of(table: int, table_bits: int, key: int) -> np.record:
    """The key's own, or the empty one where it would go."""
    at = _home(table_bits, key)
    while record_at(table, at, SLOT).key != key and record_at(table, at, SLOT).entry != EMPTY:
        at = (at + 1) & ((1 << table_bits) - 1)
    return record_at(table, at, SLOT)


@kernel
def index_table(keys: Array, slots: Array, table_bits: int) -> None:
    """Enters distinct keys into `2**table_bits` slots, of which one must stay empty."""
    for slot in slots:
        slot.key, slot.entry = 0, EMPTY
    for entry in range(len(keys)):
        slot = _slot_of(data_of(slots), table_bits, keys[entry])
        slot.key, slot.entry = keys[entry], entry


@always_inline
def _widen_from(source: int, size: int, count: int, addend: int, out: int) -> None:
    for at in range(0, count, LANES):
        store(out + at * WORD, WORD, load(source + at * size, size) + addend)


@always_inline
def _widen(source: int, size: int, count: int, addend: int, out: int) -> None:
    # A constant size makes a loop of its own for each.
    if size == 8:
        _widen_from(source, 8, count, addend, out)
    elif size == 4:
        _widen_from(source, 4, count, addend, out)
    elif size == 2:
        _widen_from(source, 2, count, addend, out)
    elif size == 1:
        _widen_from(source, 1, count, addend, out)
    else:
        for at in range(out, out + count * WORD, VECTOR):
            store(at, WORD, repeat(addend))


@always_inline
def fits_as_it_is(coding: Coding, tile: Tile) -> bool:
    """Whether the tile's range shows that every code is just the value less the reference."""
    if coding.is_verbatim:
        return not tile.float_size
    if tile.float_size:
        low, high, is_own_point = tile.base, tile.top, coding.counts_whole_numbers
    else:
        low, high, is_own_point = tile.low, tile.high, not coding.to_points
    if not is_own_point or coding.inverse != 1 or coding.shift or low < coding.reference:
        return False
    return bool(np.uint64(high) - np.uint64(coding.reference) < np.uint64(coding.limit))


@always_inline
def _divide(coding: Coding, points: int, count: int, codes: int) -> None:
    """Afterwards `codes` has points that are as if the reference were 0, and the step 1."""
    reference, inverse, shift = coding.reference, coding.inverse, coding.shift
    for at in range(0, count * WORD, VECTOR):
        own = load(points + at, WORD)
        product = (own - reference) * inverse
        quotients = (product >> shift) | (product << (63 - shift) << 1)
        if coding.to_points:
            quotients = where(own == OFF_GRID, repeat(-1), quotients)
        store(codes + at, WORD, quotients)


@always_inline
def _look_up(coding: Coding, values: int, count: int, out: tuple[int, int], ahead: int) -> int:
    """The codes of the values in their home slots or the next. Returns how many `rows` are open.

    No branch and no store's address depends on a slot, so many look-ups wait for memory at once.
    """
    (codes, rows), table, table_bits, open_rows = out, coding.table, coding.table_bits, 0
    last = (1 << table_bits) - 1
    for first in range(0, count, LANES):
        prefetch(ahead + first * 4)
        for row in range(first, first + LANES):
            value = words_at(values)[row]
            at = _home(table_bits, value)
            home, other = record_at(table, at, SLOT), record_at(table, (at + 1) & last, SLOT)
            entry = choose(other.key == value, other.entry, EMPTY)
            words_at(codes)[row] = choose(home.key == value, home.entry, entry)
    for first in range(0, count, LANES):
        if count_lanes(load(codes + first * WORD, WORD) == EMPTY):
            for row in range(first, min(first + LANES, count)):
                if words_at(codes)[row] == EMPTY:
                    words_at(rows)[open_rows] = row
                    open_rows += 1
    return open_rows


@always_inline
def _subtract(
    coding: Coding,
    has_marker: bool,
    given: tuple[int, int, int, int, int],
    count: int,
    out: tuple[int, int],
) -> int:
    """The codes of points, and of the marker. Returns how many `rows` it has left open."""
    (values, marker, points, reference, ahead), (codes, rows), open_rows = given, out, 0
    limit, marker_code = coding.limit, repeat(coding.table_code)
    for first in range(0, count, _RUN):
        beyond = repeat(0)
        for at in range(first * WORD, (first + _RUN) * WORD, VECTOR):
            prefetch(ahead + at // 2)
            found = load(points + at, WORD) - reference
            signs = found | (repeat(limit - 1) - found)  # negative unless it is below the limit
            if has_marker:
                is_marker = load(values + at, WORD) == marker
                found, signs = where(is_marker, marker_code, found), where(is_marker, beyond, signs)
            store(codes + at, WORD, found)
            beyond = beyond | signs
        if count_lanes(beyond < 0):
            for row in range(first, min(first + _RUN, count)):
                is_marker = has_marker & (words_at(values)[row] == marker)
                if np.uint64(words_at(codes)[row]) >= np.uint64(limit) and not is_marker:
                    words_at(rows)[open_rows] = row
                    open_rows += 1
    return open_rows


@NativeFunction
def find_codes(
    coding_at: int, tile_at: int, source: int, count: int, scratch: int, ahead: int
) -> int:
    """Of some of a tile's values. Returns how many have no code, and leaves those as `MISSED`.

    Kernels call it by its address, so that it is compiled only once.
    """
    coding, tile = Coding(coding_at), Tile(tile_at)
    codes, missed = scratch + CODES, scratch + MISSED
    values, float_size = codes if coding.is_verbatim else scratch + _VALUES, tile.float_size
    _widen(source, tile.size, count, tile.base, values)
    are_points = float_size != 0 and coding.counts_whole_numbers and coding.limit != 0
    if float_size and not are_points:
        for at in range(values, values + count * WORD, VECTOR):
            store(at, WORD, float_bits(load(at, WORD), float_size))
    if coding.is_verbatim:
        return 0
    points, reference, marker = values, coding.reference, coding.marker
    if are_points:
        store(codes, WORD, repeat(marker))
        call_program(coding.to_points, (coding.context, codes, 1, codes))
        marker = words_at(codes)[0]
    elif coding.to_points:
        call_program(coding.to_points, (coding.context, values, count, codes))
        points = codes
    if coding.inverse != 1 or coding.shift:
        _divide(coding, points, count, codes)
        points, reference = codes, 0
    given = values, marker, points, reference, ahead
    if coding.limit == 0:
        open_rows = _look_up(coding, values, count, (codes, missed), ahead)
    elif coding.has_marker and tile.low <= coding.marker <= tile.high:
        open_rows = _subtract(coding, True, given, count, (codes, missed))
    else:
        open_rows = _subtract(coding, False, given, count, (codes, missed))
    misses = 0
    for number in range(open_rows):
        row = words_at(missed)[number]
        value = words_at(values)[row]
        if are_points:
            value = least_lane(float_bits(repeat(value), float_size))
        entry = _slot_of(coding.table, coding.table_bits, value).entry
        words_at(codes)[row] = coding.table_code + entry
        if entry == EMPTY:
            words_at(missed)[misses] = value
            misses += 1
    return misses
