"""The native take that expands sparse features."""

from __future__ import annotations

import numpy as np

from rowlane._compile.addresses import data_of, fill_bytes, words_at
from rowlane._compile.copying import copy_bytes, fence, stream_bytes
from rowlane._compile.kernel import always_inline, inline
from rowlane._compile.lanes import WORD, load_one, store_one
from rowlane._compile.native import NativeFunction, keep_alive, record_at, words
from rowlane._compile.vector import CACHE_LINE
from rowlane._stores.cpu import DONE, LISTS, OUTSIDE, TOO_SMALL
from rowlane._stores.views.cpu import CHILD, LISTS_BYTES, call_take

EXPANDED = words(*CHILD, "output_count", "matrices", "matrix_count", "most_row_bytes")
MATRIX = words("output", "positions", "width", "size", "blank", "items_a_row")
"""The child's outputs for its values and positions. A `blank` is an address, or 0 for zeros."""
SPARE_ROWS = 4
STREAMED_BYTES, STREAMED_ROWS, STREAMED_ROW_BYTES = 3 << 19, 8, 1 << 11
"""So large an output leaves the cache anyway. If its rows are long, they are written past it."""


@inline
def _make_blank(row: int, matrix: np.void) -> None:
    if matrix["blank"]:
        copy_bytes(row, matrix["blank"], matrix["width"] * matrix["size"])
    else:
        fill_bytes(row, 0, matrix["width"] * matrix["size"])


@always_inline
def _scatter(row: int, width: int, positions: int, values: int, count: int, size: int) -> bool:
    """Says whether all lie within the row."""
    for at in range(count):
        position = words_at(positions)[at]
        if np.uint64(position) >= np.uint64(width):
            return False
        store_one(row + position * size, size, load_one(values + at * size, size))
    return True


@always_inline
def _erase(row: int, blank: int, positions: int, count: int, size: int) -> None:
    for at in range(count):
        place = words_at(positions)[at] * size
        store_one(row + place, size, load_one(blank + place, size) if blank else 0)


@always_inline
def _expand_sized(
    matrix: np.void, lists: int, count: int, out: int, staging: int, size: int
) -> int:
    """Streamed rows are put together in the `staging` row, where only their entries change."""
    values, positions = record_at(lists, 0, LISTS), record_at(lists, 1, LISTS)
    offsets, width, row_bytes = words_at(values["offsets"]), matrix["width"], matrix["width"] * size
    is_large = count >= STREAMED_ROWS and count * row_bytes >= STREAMED_BYTES
    is_streamed = is_large and row_bytes >= STREAMED_ROW_BYTES
    for number in range(count):
        row, first, stop = out + number * row_bytes, offsets[number], offsets[number + 1]
        places, own = positions["values"] + first * WORD, values["values"] + first * size
        target = staging if is_streamed else row
        if number == 0 or not is_streamed:
            _make_blank(target, matrix)
        is_paired = words_at(positions["offsets"])[number + 1] == stop
        if not (is_paired and _scatter(target, width, places, own, stop - first, size)):
            return OUTSIDE
        if is_streamed:
            stream_bytes(row, staging, row_bytes, staging)
            _erase(staging, matrix["blank"], places, stop - first, size)
    fence()
    return DONE


@inline
def _expand(matrix: np.void, lists: int, count: int, out: int, staging: int) -> int:
    if matrix["size"] == 4:  # a constant gives the usual size loops of its own
        return _expand_sized(matrix, lists, count, out, staging, 4)
    return _expand_sized(matrix, lists, count, out, staging, matrix["size"])


@inline
def _share_out(memory: int, lists: int, matrices: int, count: int) -> None:
    """A matrix's positions get the room that its values have."""
    for number in range(2 * matrices):
        one, room = record_at(lists, number, LISTS), record_at(lists, number & -2, LISTS)["room"]
        one["offsets"], one["values"] = memory, memory + WORD * (count + 1)
        one["room"], one["needed"], memory = room, 0, one["values"] + WORD * room


@NativeFunction
def take_expanded(context: int, indices: int, count: int, outputs: int, fetch_time: int) -> int:
    """The child takes the lists into scratch memory, and all else into the caller's outputs."""
    plan = record_at(context, 0, EXPANDED)
    matrices, output_count = plan["matrix_count"], plan["output_count"]
    header = np.empty(output_count + matrices * (1 + 2 * LISTS_BYTES // WORD), np.int64)
    own = data_of(header)
    lists = own + WORD * (output_count + matrices)  # each matrix's values, and then its positions
    copy_bytes(own, outputs, WORD * output_count)
    for number in range(matrices):
        matrix = record_at(plan["matrices"], number, MATRIX)
        header[matrix["output"]] = lists + 2 * number * LISTS_BYTES
        header[matrix["positions"]] = lists + (2 * number + 1) * LISTS_BYTES
        room = matrix["items_a_row"] * (count + count // 4 + SPARE_ROWS)
        record_at(lists, 2 * number, LISTS)["room"] = room
    while True:
        size = 0
        for number in range(matrices):
            size += 2 * WORD * (count + 1 + record_at(lists, 2 * number, LISTS)["room"])
        memory = np.empty(size + CACHE_LINE + plan["most_row_bytes"], np.uint8)
        _share_out(data_of(memory), lists, matrices, count)
        staging = (data_of(memory) + size + CACHE_LINE) & -CACHE_LINE
        status, has_grown = call_take(plan, indices, count, own, fetch_time), False
        for number in range(matrices):
            matrix = record_at(plan["matrices"], number, MATRIX)
            values = record_at(lists, 2 * number, LISTS)
            needed = max(values["needed"], record_at(lists, 2 * number + 1, LISTS)["needed"])
            if status == DONE:
                out = words_at(outputs)[matrix["output"]]
                status = _expand(matrix, header[matrix["output"]], count, out, staging)
            elif needed > count * matrix["width"]:
                status = OUTSIDE
            elif needed > values["room"]:
                values["room"], has_grown = needed, True
        keep_alive(memory)
        if status != TOO_SMALL or not has_grown:
            keep_alive(header)
            return status
