"""The native take that turns a child's bfloat16 into float32."""

from __future__ import annotations

import numpy as np

from rowlane._compile.addresses import data_of, words_at
from rowlane._compile.copying import fence
from rowlane._compile.kernel import always_inline, inline
from rowlane._compile.lanes import LANES, convert, load, load_one, store, store_one, stream
from rowlane._compile.native import NativeFunction, keep_alive, record_at, words
from rowlane._compile.vector import CACHE_LINE
from rowlane._stores.cpu import DONE, LISTS, UNCHECKED
from rowlane._stores.views.cpu import CHILD, call_take

PLAN = words(*CHILD, "outputs", "output_count", "streamed_rows", "tile_rows", "tile_bytes")
"""A take of at least `streamed_rows` goes by tiles. It has no ragged outputs."""
OUTPUT = words("size", "is_ragged", "is_bfloat16")
"""With the bytes that the child gives for a row, or for an item."""
_LINE_VALUES = CACHE_LINE // 4


@always_inline
def _widen_one(target: int, source: int, at: int) -> None:
    store_one(target + 4 * at, 4, load_one(source + 2 * at, 2) << 16)


@always_inline
def _widen_in_place(values: int, count: int) -> None:
    """From the end, so that no value is overwritten before it is read."""
    whole = count - count % LANES
    for at in range(count - 1, whole - 1, -1):
        _widen_one(values, values, at)
    for at in range(whole - LANES, -1, -LANES):
        store(values + 4 * at, 4, load(values + 2 * at, 2) << 16)


@always_inline
def _widen_past_cache(target: int, source: int, count: int) -> None:
    """The `target` is aligned to its values. Only its whole lines are streamed."""
    first = min(-target % CACHE_LINE // 4, count)
    stop = count - (count - first) % _LINE_VALUES
    for at in range(first):
        _widen_one(target, source, at)
    for at in range(first, stop, LANES):
        stream(target + 4 * at, convert(load(source + 2 * at, 2) << 16, np.uint32))
    for at in range(stop, count):
        _widen_one(target, source, at)


@inline
def _take_in_place(plan: np.void, indices: int, count: int, outputs: int, fetch_time: int) -> int:
    """The child fills the first half of each output that is to be widened."""
    status = call_take(plan, indices, count, outputs, fetch_time)
    for at in range(plan["output_count"] if status == DONE else 0):
        output = record_at(plan["outputs"], at, OUTPUT)
        values, length = words_at(outputs)[at], count
        if output["is_ragged"]:
            lists = record_at(values, 0, LISTS)
            values, length = lists["values"], lists["needed"]
        if output["is_bfloat16"]:
            _widen_in_place(values, length * output["size"] // 2)
    return status


@NativeFunction
def take(context: int, indices: int, count: int, outputs: int, fetch_time: int) -> int:
    """For a large one, the child fills a tile in the cache, and no line of the output is read."""
    plan = record_at(context, 0, PLAN)
    if count < plan["streamed_rows"]:
        return _take_in_place(plan, indices, count, outputs, fetch_time)
    output_count, status = plan["output_count"], DONE
    own = np.empty(output_count + plan["tile_bytes"] // 8 + 1, np.int64)  # and then the tile
    for first in range(0, count, plan["tile_rows"]):
        rows, free = min(plan["tile_rows"], count - first), data_of(own) + 8 * output_count
        for at in range(output_count):
            output = record_at(plan["outputs"], at, OUTPUT)
            if output["is_bfloat16"]:
                own[at], free = free, free + rows * output["size"]
            else:
                own[at] = words_at(outputs)[at] + first * output["size"]
        latest = call_take(plan, indices + 8 * first, rows, data_of(own), fetch_time)
        status = status if latest == DONE else latest
        if status != DONE and status != UNCHECKED:  # or each tile would ask for its blocks in turn
            break
        for at in range(output_count if status == DONE else 0):
            output = record_at(plan["outputs"], at, OUTPUT)
            if output["is_bfloat16"]:
                target = words_at(outputs)[at] + 2 * first * output["size"]
                _widen_past_cache(target, own[at], rows * output["size"] // 2)
    fence()
    keep_alive(own)
    return status
