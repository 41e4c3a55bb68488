"""The take of rows that lie in mapped arrays, of which each feature has one in every shard."""

from __future__ import annotations

import numpy as np

from rowlane._compile.addresses import stack_words, words_at
from rowlane._compile.copying import copy_bytes, fence, stream_bytes
from rowlane._compile.intrinsics import clock, prefetch
from rowlane._compile.kernel import always_inline, inline
from rowlane._compile.native import NativeFunction, record_at, words
from rowlane._compile.vector import CACHE_LINE
from rowlane._stores.cpu import DONE

PLAN = words("stops", "guesses", "guess_bits", "columns", "column_count")
"""`stops` has where each shard ends. Row r lies in `guesses[r >> guess_bits]` or later."""
COLUMN = words("arrays", "row_bytes", "item_bytes", "has_swapped")
ARRAY = words("origin", "stride", "is_swapped")
"""Row r of all shards lies at `origin + r * stride`, if it is this one's."""
TILE_ROWS = 256
AHEAD_ROWS, AHEAD_BYTES = 32, 4 << 10
LEAST_STREAMED_ROW_BYTES, LEAST_STREAMED_BYTES = 512, 1 << 20
STREAMED_AHEAD_BYTES, BURST_ROWS = 8 << 10, 16


@always_inline
def _copy_rows(target: int, sources: int, count: int, size: int) -> None:
    ahead = max(1, min(AHEAD_ROWS, AHEAD_BYTES // size))
    for row in range(-ahead, count):
        if row + ahead < count:
            upcoming = words_at(sources)[row + ahead]
            for line in range(
                upcoming & -CACHE_LINE, upcoming + min(size, AHEAD_BYTES), CACHE_LINE
            ):
                prefetch(line)
        if row >= 0:
            copy_bytes(target + row * size, words_at(sources)[row], size)


@inline
def _stream_rows(target: int, sources: int, count: int, size: int) -> None:
    ahead = max(1, STREAMED_AHEAD_BYTES // size)
    for row in range(count):
        if row % BURST_ROWS == 0:
            # Small files have small pages, and their addresses resolve sooner side by side.
            for later in range(row + ahead if row else 0, min(row + ahead + BURST_ROWS, count)):
                prefetch(words_at(sources)[later])
                prefetch(words_at(sources)[later] + size - 1)
        upcoming = words_at(sources)[min(row + ahead, count - 1)]
        stream_bytes(target + row * size, words_at(sources)[row], size, upcoming)
    fence()


@inline
def _reverse_items(start: int, size: int, item_bytes: int) -> None:
    spare = stack_words(1)
    for item in range(start, start + size, item_bytes):
        copy_bytes(spare, item, item_bytes)
        for byte in range(item_bytes):
            copy_bytes(item + byte, spare + item_bytes - 1 - byte, 1)


@inline
def _take_column(
    column: np.void, rows: int, shards: int, count: int, target: int, total: int
) -> None:
    sources, size = stack_words(TILE_ROWS), column["row_bytes"]
    for row in range(count):
        array = record_at(column["arrays"], words_at(shards)[row], ARRAY)
        words_at(sources)[row] = array.origin + words_at(rows)[row] * array.stride
    if size >= LEAST_STREAMED_ROW_BYTES and size * total >= LEAST_STREAMED_BYTES:
        _stream_rows(target, sources, count, size)
    elif size == 8:  # a constant size makes the copy one instruction
        _copy_rows(target, sources, count, 8)
    elif size == 4:
        _copy_rows(target, sources, count, 4)
    elif size > 0:
        _copy_rows(target, sources, count, size)
    for row in range(count if column["has_swapped"] else 0):
        if record_at(column["arrays"], words_at(shards)[row], ARRAY).is_swapped:
            _reverse_items(target + row * size, size, column["item_bytes"])


@NativeFunction
def take(context: int, indices: int, count: int, outputs: int, fetch_time: int) -> int:
    plan, shards = record_at(context, 0, PLAN), stack_words(TILE_ROWS)
    began = clock() if fetch_time else 0
    for first in range(0, count, TILE_ROWS):
        rows, own = indices + 8 * first, min(TILE_ROWS, count - first)
        for at in range(own):
            row = words_at(rows)[at]
            shard = words_at(plan.guesses)[row >> plan.guess_bits]
            while words_at(plan.stops)[shard] <= row:
                shard += 1
            words_at(shards)[at] = shard
        for number in range(plan.column_count):
            column = record_at(plan.columns, number, COLUMN)
            target = words_at(outputs)[number] + first * column.row_bytes
            _take_column(column, rows, shards, own, target, count)
    if fetch_time:
        words_at(fetch_time)[0] += clock() - began
    return DONE
