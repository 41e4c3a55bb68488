"""The kernel of `scatter_add`, and its choice of strategy.

Every strategy gives each number of the table to one thread, which adds to it in the order of the
indices. So all give the same bits as a plain loop, and none needs a sort or an atomic.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from rowlane._compile.addresses import stack_words, words_at
from rowlane._compile.intrinsics import call_program
from rowlane._compile.kernel import inline, kernel
from rowlane._compile.vector import CACHE_LINE
from rowlane._index.cpu.copying import work_of
from rowlane._index.cpu.indices import (
    TILE,
    IndexList,
    are_in_range,
    check_parts,
    list_rows,
    row_at,
    without_negatives,
)
from rowlane._index.cpu.layout import Layout, planes_together
from rowlane._system.fork_join import MOST_THREADS, Threads, in_parts, share_of, useful_threads

STRATEGIES = "direct", "scalar", "rows", "columns"
DIRECT, SCALAR, ROWS, COLUMNS = range(4)
BAD_INDEX = -1

SAMPLE = 64
WIDE_COLUMN = 8192
"""Threads share out rows that give each this many bytes by columns, whatever the indices."""
HOT_COLUMN, HOT_CACHED_COLUMN, CACHED_BATCH = 4096, 256, 4 << 20
"""The same for hot rows. From memory, less than a page brings a neighbour's columns with it."""
_LISTS = 3 * TILE
_GOLDEN = np.uint32(0x9E3779B1)


class Terms(NamedTuple):
    """What is added for index `at`: `batch[picks[at]] * scales[at]`. Either address may be 0."""

    loop: int
    item_size: int
    picks: int
    scales: int


class _AddArguments(NamedTuple):
    terms: Terms
    layout: Layout
    indices: IndexList
    strategy: int


@kernel
def add_rows(terms: Terms, layout: Layout, indices: IndexList, threads: Threads) -> int:
    """Adds the batch to the table and gives the strategy, or BAD_INDEX with nothing written."""
    checkers = useful_threads(threads, indices.length * indices.item_size)
    if not check_parts(without_negatives(indices), checkers, threads):
        indices = without_negatives(indices)
    elif not are_in_range(indices):
        return BAD_INDEX
    workers = useful_threads(threads, work_of(indices.length, layout.size, layout.planes))
    strategy, parts = _choose(layout, indices, workers)
    if parts == 1:
        strategy = SCALAR if layout.size == terms.item_size else DIRECT
    _add_parts(_AddArguments(terms, layout, indices, strategy), parts, threads)
    return strategy


@inline
def _choose(layout: Layout, indices: IndexList, threads: int) -> tuple[int, int]:
    """A strategy, and into how many parts it splits the work."""
    if threads == 1:
        return DIRECT, 1
    if layout.planes > 1 and planes_together(layout) == 1:
        return COLUMNS, min(threads, layout.planes)
    if layout.size >= threads * WIDE_COLUMN:
        return COLUMNS, threads
    if layout.size * layout.planes < CACHE_LINE:  # adding it costs less than finding its owner
        return DIRECT, 1
    # With hot rows, the busiest owner sets the pace. Columns are even, but there may be few.
    is_cached = indices.length * layout.size <= CACHED_BATCH
    columns = max(1, min(threads, layout.size // (HOT_CACHED_COLUMN if is_cached else HOT_COLUMN)))
    if _busiest_owner(layout, indices, threads) * columns > 0.85 * SAMPLE:
        return COLUMNS, columns
    return ROWS, threads


@inline
def _busiest_owner(layout: Layout, indices: IndexList, parts: int) -> int:
    """How many of an evenly spaced sample of the indices go to the part that gets the most."""
    loads, shift, most = words_at(stack_words(MOST_THREADS)), _block_shift(layout), 0
    for part in range(parts):
        loads[part] = 0
    for step in range(SAMPLE):
        owner = _owner(row_at(indices, step * indices.length // SAMPLE), shift, parts)
        loads[owner] += 1
        most = max(most, loads[owner])
    return most


@inline
def _block_shift(layout: Layout) -> int:
    """Narrow rows have one owner for a block of them, so that threads share few cache lines."""
    shift = 0
    while max(1, abs(layout.table_stride)) << shift < 4 * CACHE_LINE:
        shift += 1
    return shift


@inline
def _owner(row: int, shift: int, parts: int) -> int:
    """Hashed, since ids that are ranked by frequency would crowd into the first of some ranges."""
    mixed = np.uint32(np.uint32(row >> shift) * _GOLDEN)
    return np.int64(mixed) * parts >> 32  # type: ignore[return-value]


@inline
def _list_own(
    given: _AddArguments, first: int, count: int, part: int, parts: int, lists: int
) -> int:
    """Lists the rows, picks and scales of a tile that are one part's, and counts them."""
    rows, picks, scales = words_at(lists), words_at(lists + 8 * TILE), words_at(lists + 16 * TILE)
    listed = words_at(list_rows(given.indices, first, count, lists + 16 * TILE))
    shift, own = _block_shift(given.layout), 0
    for start in range(0, count, 64):
        # Whose row comes next cannot be predicted, so it is marked in vector code, not branched on.
        marks = np.uint64(0)
        for bit in range(min(64, count - start)):
            is_own = _owner(listed[start + bit], shift, parts) == part
            marks |= np.uint64(is_own) << np.uint64(bit)
        while marks:
            at = start + int(np.int64(trailing_zeros(marks)))
            rows[own], picks[own] = listed[at], first + at
            own, marks = own + 1, marks & (marks - np.uint64(1))
    for at in range(own if given.terms.scales else 0):
        scales[at] = words_at(given.terms.scales)[picks[at]]
    for at in range(own if given.terms.picks else 0):
        picks[at] = words_at(given.terms.picks)[picks[at]]
    return own


@in_parts
def _add_parts(given: _AddArguments, part: int, parts: int) -> int:
    terms, layout, indices, strategy = given
    together, lists = planes_together(layout), stack_words(_LISTS)
    is_large = int(terms.picks == 0 and indices.length * layout.batch_stride > CACHED_BATCH)
    (left, right), (low, high) = (0, layout.size), (0, layout.planes)
    if strategy == COLUMNS and layout.planes > 1 and together == 1:
        low, high = share_of(layout.planes, part, parts)
    elif strategy == COLUMNS:
        left, right = share_of(-(-layout.size // CACHE_LINE), part, parts)
        left, right = left * CACHE_LINE, min(right * CACHE_LINE, layout.size)

    for first_plane in range(low, high, together):
        for first in range(0, indices.length, TILE):
            count = min(TILE, indices.length - first)
            if strategy == ROWS:
                count = _list_own(given, first, count, part, parts, lists)
                rows, picks, scales = lists, lists + 8 * TILE, lists + 16 * TILE
            else:
                rows = list_rows(indices, first, count, lists)
                picks = terms.picks + 8 * first if terms.picks else 0
                scales = terms.scales + 8 * first
            batch = layout.batch + left + (0 if picks else first * layout.batch_stride)
            for plane in range(first_plane, first_plane + together):
                table = layout.table + left + plane * layout.table_plane
                target = table, layout.table_stride, indices.rows, rows, count
                source = batch + plane * layout.batch_plane, layout.batch_stride, right - left
                call_program(terms.loop, (*target, *source, picks, scales, is_large))
    return 0
