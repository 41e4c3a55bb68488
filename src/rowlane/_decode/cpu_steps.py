"""Each step of a plan, on one tile. `plan.py` says what they compute.

A tile is the address of its 64-bit lanes. Steps work in whole vectors, so they may write `SLACK`
lanes past the last row. They read no byte outside their data, whatever values it holds.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from rowlane._decode import plan
from rowlane._decode.plan import BLOCK
from rowlane._native.kernel import always_inline, inline
from rowlane._native.lanes import (
    LANES,
    any_lane,
    convert,
    lane_numbers,
    load,
    load_one,
    repeat,
    store,
    store_one,
    view,
    where,
)

STEP_FIELDS = "op", "size", "width", "start", "a", "b", "data", "keys", "table", "entries"
STEP = np.dtype([(name, np.int64) for name in STEP_FIELDS])
"""A `plan.Step` with addresses in place of its data and tables."""

WORD, VECTOR = 8, 8 * LANES
STRIP = 16  # this many neighbours share their place in a FastLanes word, whatever its size
SLACK = 2 * STRIP
PACKED_ROW = BLOCK // 8
FASTLANES_ORDER = 0o73516240  # 0 4 2 6 1 5 3 7, from the right
FLOAT32_INFINITY, FLOAT64_INFINITY = 0xFF << 23, 0x7FF << 52


class Wanted(NamedTuple):
    """`count` rows of a chunk: those from `first`, or else `first` plus each of the `picks`."""

    first: int
    count: int  # type: ignore[assignment]
    picks: int
    """The address of ascending integers, or 0."""


@always_inline
def get(words: int, index: int) -> Any:
    return load_one(words + index * WORD, WORD)


@always_inline
def put(words: int, index: int, value: Any) -> None:
    store_one(words + index * WORD, WORD, value)


@always_inline
def _row(wanted: Wanted, at: int) -> Any:
    return wanted.first + (get(wanted.picks, at) if wanted.picks else at)


@always_inline
def _place(row: int, size: int, width: int) -> tuple[int, int]:
    """The byte at which the word with a row's first bit lies, and that bit."""
    block, within, size_log = row >> 10, row & BLOCK - 1, trailing_zeros(size)
    lane = within & (PACKED_ROW >> size_log) - 1
    strip = (within & 127) - lane >> 4
    bit = (8 * (FASTLANES_ORDER >> 3 * strip & 7) + (within >> 7)) * width
    return (block * width + (bit >> size_log + 3)) * PACKED_ROW + lane * size, bit & 8 * size - 1


@always_inline
def _unpack_words(step: Any, size: int, wanted: Wanted, tile: int) -> None:
    data, width, reference = step.data, step.width, step.a
    mask = np.int64(~np.uint64(0) >> np.uint64(64 - width))
    singles = wanted.count if wanted.picks else min(wanted.count, -wanted.first & STRIP - 1)
    for at in range(singles):
        offset, shift = _place(_row(wanted, at), size, width)
        field = np.uint64(load_one(data + offset, size)) >> np.uint64(shift)
        if shift + width > 8 * size:
            field |= np.uint64(load_one(data + offset + PACKED_ROW, size) << 8 * size - shift)
        put(tile, at, (field & np.uint64(mask)) + np.uint64(reference))
    for at in range(singles, wanted.count, STRIP):
        offset, shift = _place(wanted.first + at, size, width)
        for lane in range(0, STRIP, LANES):
            words = data + offset + lane * size
            fields = load(words, size) >> shift
            if shift + width > 8 * size:
                fields = fields | load(words + PACKED_ROW, size) << 8 * size - shift
            store(tile + (at + lane) * WORD, WORD, (fields & mask) + reference)


@inline
def _unpack(step: Any, wanted: Wanted, tile: int) -> None:
    # A constant size makes a loop of its own for each.
    if step.size == 1:
        _unpack_words(step, 1, wanted, tile)
    elif step.size == 2:
        _unpack_words(step, 2, wanted, tile)
    elif step.size == 4:
        _unpack_words(step, 4, wanted, tile)
    else:
        _unpack_words(step, 8, wanted, tile)


@inline
def _plain(step: Any, wanted: Wanted, tile: int) -> None:
    data, size, sign = step.data, step.size, step.a
    whole = 0 if wanted.picks else wanted.count & -LANES
    for at in range(0, whole, LANES):
        store(tile + at * WORD, WORD, (load(data + (wanted.first + at) * size, size) ^ sign) - sign)
    for at in range(whole, wanted.count):
        put(tile, at, (load_one(data + _row(wanted, at) * size, size) ^ sign) - sign)


@inline
def _bits(step: Any, wanted: Wanted, tile: int) -> None:
    data = step.data
    singles = wanted.count if wanted.picks else min(wanted.count, -wanted.first & 7)
    for at in range(singles):
        row = _row(wanted, at)
        put(tile, at, load_one(data + (row >> 3), 1) >> (row & 7) & 1)
    for at in range(singles, wanted.count, LANES):
        byte = load_one(data + (wanted.first + at >> 3), 1)
        store(tile + at * WORD, WORD, repeat(byte) >> lane_numbers() & 1)


@inline
def _sequence(step: Any, wanted: Wanted, tile: int) -> None:
    base, stride = step.a, step.b
    for at in range(0, wanted.count, LANES):
        rows = load(wanted.picks + at * WORD, WORD) if wanted.picks else lane_numbers() + at
        store(tile + at * WORD, WORD, (rows + wanted.first) * stride + base)


@always_inline
def first_above(keys: int, low: int, high: int, row: int) -> int:
    """Where `row` would go after its equals. It gallops, since the answer is often near `low`."""
    reach = 1
    while low + reach < high and get(keys, low + reach - 1) <= row:
        low, reach = low + reach, reach * 4
    reach = min(reach, high - low)
    while reach:
        half = reach >> 1
        is_beyond = get(keys, low + half) <= row
        low, reach = (low + half + 1, reach - half - 1) if is_beyond else (low, half)
    return low


@inline
def _runs(step: Any, wanted: Wanted, tile: int) -> bool:
    ends, values, run, at = step.keys, step.table, 0, 0
    while at < wanted.count:
        row = _row(wanted, at)
        run = first_above(ends, run, step.entries, row)
        if run == step.entries:
            return False
        length = (
            1 if wanted.picks else max(1, min(get(ends, run), wanted.first + wanted.count) - row)
        )
        for filled in range(at, at + length, LANES):
            store(tile + filled * WORD, WORD, repeat(get(values, run)))
        at += length
        run += not wanted.picks
    return True


@inline
def _patch(step: Any, wanted: Wanted, tile: int) -> None:
    rows, values, entries, patch = step.keys, step.table, step.entries, 0
    if wanted.picks:
        for at in range(wanted.count):
            patch = first_above(rows, patch, entries, _row(wanted, at))
            if patch and get(rows, patch - 1) == _row(wanted, at):
                put(tile, at, get(values, patch - 1))
        return
    patch = first_above(rows, 0, entries, wanted.first - 1)
    while patch < entries and wanted.first <= get(rows, patch) < wanted.first + wanted.count:
        put(tile, get(rows, patch) - wanted.first, get(values, patch))
        patch += 1


@inline
def _lookup(step: Any, count: int, tile: int) -> bool:
    table = step.table
    if not within(0, step.entries - 1, count, tile):
        return False
    for at in range(count):  # no slower than a vector gather
        put(tile, at, get(table, get(tile, at)))
    return True


@inline
def within(low: int, high: int, count: int, tile: int) -> bool:
    store(tile + count * WORD, WORD, repeat(low))
    least, greatest = repeat(low), repeat(low)
    for at in range(tile, tile + count * WORD, VECTOR):
        values = load(at, WORD)
        least = where(values < least, values, least)
        greatest = where(values > greatest, values, greatest)
    return not any_lane((least < low) | (greatest > high))


@inline
def mask(valid: int, fill: int, count: int, tile: int) -> None:
    for at in range(0, count * WORD, VECTOR):
        is_null = load(valid + at, WORD) == 0
        store(tile + at, WORD, where(is_null, repeat(fill), load(tile + at, WORD)))


@always_inline
def _singles(words: Any) -> Any:
    return view(convert(words, np.uint32), np.float32)


@always_inline
def _words(singles: Any) -> Any:
    return convert(view(singles, np.uint32), np.int64)


@always_inline
def _transform(op: int, size: int, a: int, b: int, values: Any) -> Any:
    """The steps that turn each lane into another, and cannot fail."""
    if op == plan.ADD:
        return (values + a + b & repeat(-1) >> 64 - 8 * size) - b
    if op == plan.ZIGZAG:
        return values >> 1 ^ repeat(0) - (values & 1)
    if op == plan.DIVIDE:
        return view(view(values, np.float64) / view(repeat(a), np.float64), np.int64)
    if op == plan.RESIZE:
        return view(convert(_singles(values), np.float64), np.int64)
    if op == plan.ALP and size == 4:
        singles = convert(convert(values, np.int32), np.float32)
        return _words(singles * _singles(repeat(a)) * _singles(repeat(b)))
    if op == plan.ALP:
        doubles = convert(values, np.float64) * view(repeat(a), np.float64)
        return view(doubles * view(repeat(b), np.float64), np.int64)
    unsigned = view(values, np.uint64)
    if size == 4:
        return _words(convert(unsigned, np.float32) if a else convert(values, np.float32))
    return view(convert(unsigned, np.float64) if a else convert(values, np.float64), np.int64)


@inline
def _to_single(count: int, tile: int) -> bool:
    store(tile + count * WORD, WORD, repeat(0))
    overflows = repeat(0) == 1
    for at in range(tile, tile + count * WORD, VECTOR):
        doubles = load(at, WORD)
        singles = _words(convert(view(doubles, np.float64), np.float32))
        was_finite = (doubles & FLOAT64_INFINITY) < FLOAT64_INFINITY
        overflows = overflows | was_finite & ((singles & 0x7FFFFFFF) == FLOAT32_INFINITY)
        store(at, WORD, singles)
    return not any_lane(overflows)


@inline
def push(step: Any, wanted: Wanted, tile: int) -> bool:
    wanted = Wanted(wanted.first + step.start, wanted.count, wanted.picks)
    if step.op == plan.UNPACK:
        _unpack(step, wanted, tile)
    elif step.op == plan.PLAIN:
        _plain(step, wanted, tile)
    elif step.op == plan.BITS:
        _bits(step, wanted, tile)
    elif step.op == plan.SEQUENCE:
        _sequence(step, wanted, tile)
    else:
        return _runs(step, wanted, tile)
    return True


@inline
def fold(step: Any, count: int, top: int, tile: int) -> None:
    factor = step.a
    if step.op == plan.MASK:
        mask(top, step.a, count, tile)
        return
    for at in range(0, count * WORD, VECTOR):
        store(tile + at, WORD, load(tile + at, WORD) * factor + load(top + at, WORD))


@inline
def change(step: Any, wanted: Wanted, tile: int) -> bool:
    op, size, a, b, count = step.op, step.size, step.a, step.b, wanted.count
    if op == plan.LOOKUP:
        return _lookup(step, count, tile)
    if op == plan.CHECK:
        return within(a, b, count, tile)
    if op == plan.RESIZE and size == 4:
        return _to_single(count, tile)
    if op == plan.PATCH:
        _patch(step, Wanted(wanted.first + step.start, count, wanted.picks), tile)
        return True
    for at in range(tile, tile + count * WORD, VECTOR):
        store(at, WORD, _transform(op, size, a, b, load(at, WORD)))
    return True
