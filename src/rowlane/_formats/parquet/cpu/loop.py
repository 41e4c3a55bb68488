"""The page loop, which decodes some rows of many leaves in one call."""

from __future__ import annotations

import numpy as np

from rowlane._compile.addresses import fill_bytes, on_stack, words_at
from rowlane._compile.choosing import permute
from rowlane._compile.copying import copy_bytes
from rowlane._compile.intrinsics import call_program
from rowlane._compile.kernel import inline, spliced
from rowlane._compile.lanes import LANES, convert, load, load_one, store, store_one
from rowlane._compile.native import NativeFunction, record_at
from rowlane._formats.parquet.cpu import records as r
from rowlane._formats.parquet.cpu.pages import begin_page, load_page
from rowlane._formats.parquet.cpu.records import CURSOR, PAGE, WORKER, Cursor, Record

_CURSOR_BYTES = CURSOR.itemsize
_ONES = 0x0101010101010101


@inline
def _spread(dense: int, valid: int, count: int, out: int, size: int) -> None:
    """Gives each valid item the next of the dense values, and a null the value before it."""
    last = dense - size
    copy_bytes(last, out - size, size)
    for first in range(0, count, LANES):
        flags = load_one(valid + first, 8) & _ONES
        last += (flags & 1) * size
        # In the product, each byte counts the valid items after the first, up to its own.
        counts = int(np.int64(np.uint64(flags & ~1) * np.uint64(_ONES)))
        places, values = convert(load(on_stack((counts,)), 1), np.uint32), load(last, size)
        spread = convert(permute(convert(values, np.uint32), places), np.int64)
        if size == 8:
            highs = permute(convert(values >> 32, np.uint32), places)
            spread = spread | convert(highs, np.int64) << 32
        store(out + first * size, size, spread)
        last += (counts >> 56) * size


@inline
def _read_piece(cursor: Cursor, place: int) -> int:
    """Some slots of the open page, up to the goal."""
    piece, output, functions = cursor.piece, cursor.output, words_at(cursor.index.functions)
    most = r.PIECE if cursor.leaf.item_level else min(r.PIECE, cursor.goal - cursor.row)
    piece.slots = piece.rows = piece.items = piece.values = min(cursor.slots_left, most)
    status = call_program(functions[r.READ_LEVELS], (place,)) if cursor.leaf.value_level else r.DONE
    if status:
        return status
    out, valid = output.values + output.items * output.size, output.valid + output.items
    nulls = piece.items - piece.values
    dense = cursor.scratch + r.DENSE if nulls else out
    if piece.values:
        status = call_program(functions[cursor.page.encoding], (place, piece.values, dense))
        if status:
            return status
        cursor.are_values_new = False
    if nulls:
        _spread(dense, valid, piece.items, out, output.size)
        if output.nulls == 0:
            fill_bytes(output.valid, 1, output.items)
    elif output.nulls:
        fill_bytes(valid, 1, piece.items)
    cursor.row, cursor.slots_left = cursor.row + piece.rows, cursor.slots_left - piece.slots
    output.items, output.nulls = output.items + piece.items, output.nulls + nulls
    cursor.is_page_new = False
    return r.DONE


@inline
def _is_wanted(page: Record, cursor: Cursor) -> bool:
    return page.slots > 0 and (page.kind == r.DICTIONARY_PAGE) == (cursor.reads_dictionaries != 0)


@spliced
def _advance(cursor: Cursor, place: int, worker: Record) -> int:
    """Reads on to the goal. If the output has no room for a piece, the cursor stays before it."""
    saved, index = worker.scratch + r.SAVED, cursor.index
    while cursor.row < cursor.goal or cursor.leaf.item_level:  # a list ends where the next begins
        if cursor.slots_left:
            copy_bytes(saved, place, _CURSOR_BYTES)
            status = _read_piece(cursor, place)
            if status:
                copy_bytes(place, saved, _CURSOR_BYTES)
                return r.DONE if status == r.AT_GOAL else status
            continue
        if cursor.next_page == index.page_count:
            return r.DONE if cursor.row == cursor.goal else r.BAD_ROWS
        page = record_at(index.pages, cursor.next_page, PAGE)
        if _is_wanted(page, cursor):
            if page.first_row != r.UNKNOWN and page.first_row != cursor.row:
                return r.BAD_ROWS
            if page.begins_chunk and cursor.row == cursor.goal:
                break
            cursor.page = page
            status = load_page(cursor, worker)
            if status or not begin_page(cursor):
                return status or r.BAD_LEVELS
        cursor.next_page += 1
    return r.DONE


@inline
def _leap(cursor: Cursor) -> None:
    """Passes over the pages that are known to lie before the output's first row."""
    for number in range(cursor.next_page, cursor.index.page_count):
        page = record_at(cursor.index.pages, number, PAGE)
        if _is_wanted(page, cursor) and page.first_row > cursor.row:
            if page.first_row > cursor.output.start:
                break
            cursor.next_page, cursor.slots_left, cursor.row = number, 0, page.first_row


@inline
def _aim(cursor: Cursor, goal: int) -> None:
    """Empties the output, for the rows from the cursor's to the goal."""
    cursor.first_row, cursor.goal, output = cursor.row, goal, cursor.output
    output.items = output.nulls = output.text_size = 0
    store_one(output.values - 8, 8, 0)


@NativeFunction
def decode(own: int, cursors: int, first: int, end: int) -> int:
    """Fills the outputs of some cursors, whose rows lie ahead of them, and gives a status.

    A call that needs more room can be repeated, once it has that.
    """
    worker = record_at(own, 0, WORKER)
    for number in range(first, end):
        cursor, worker.cursor = record_at(cursors, number, CURSOR), number
        start, stop, cursor.scratch = cursor.output.start, cursor.output.stop, worker.scratch
        if cursor.row == cursor.goal < start:
            _leap(cursor)
            _aim(cursor, cursor.row)
        while True:
            status = _advance(cursor, cursors + number * _CURSOR_BYTES, worker)
            if status:
                return status
            if cursor.goal == stop:
                break
            # The rows before the start are decoded too, and then overwritten.
            _aim(cursor, min(start, cursor.row + stop - start) if cursor.row < start else stop)
        if cursor.leaf.item_level:
            if stop == cursor.index.rows and cursor.slots_left:
                return r.BAD_ROWS
            store_one(cursor.output.offsets + 4 * (stop - start), 4, cursor.output.items)
    return r.DONE
