"""The kernel of `gather`."""

from __future__ import annotations

from typing import NamedTuple

from rowlane._compile.addresses import stack_words
from rowlane._compile.intrinsics import call_program
from rowlane._compile.kernel import inline, kernel
from rowlane._index.cpu.indices import TILE, IndexList, list_rows, without_negatives
from rowlane._index.cpu.layout import Layout, planes_together
from rowlane._system.fork_join import Threads, in_parts, share_of, useful_threads

UNCACHED = 32 << 20
"""A result of this many bytes would not stay in the cache anyway."""
ROW_COST = 32
"""Finding a row takes about as long as moving this many bytes."""
TEAM_SHARE = 128 << 10
"""A copy needs no plan, so it pays to use torch's threads as soon as each gets this much work."""


class _CopyArguments(NamedTuple):
    loop: int
    layout: Layout
    indices: IndexList


@inline
def work_of(count: int, size: int, planes: int) -> int:
    """A call's cost in bytes, by which it gets threads."""
    return count * planes * (size + ROW_COST)


@kernel
def copy_rows(loop: int, layout: Layout, indices: IndexList, threads: Threads) -> int:
    """Fills the batch from the table. Gives 1, with the batch unfinished, if an index is bad."""
    work, (count, openmp) = work_of(indices.length, layout.size, layout.planes), threads
    parts = count if openmp and work >= count * TEAM_SHARE else useful_threads(threads, work)
    for attempt in without_negatives(indices), indices:
        if not _copy_parts(_CopyArguments(loop, layout, attempt), parts, threads):
            return 0
    return 1


@in_parts
def _copy_parts(given: _CopyArguments, part: int, parts: int) -> int:
    loop, layout, indices = given
    together, buffer = planes_together(layout), stack_words(TILE)
    is_large = int(indices.length * layout.planes * layout.size >= UNCACHED)
    (start, stop), (low, high) = (0, indices.length), (0, layout.planes)
    if together == 1 and layout.planes > indices.length:
        low, high = share_of(layout.planes, part, parts)
    else:
        start, stop = share_of(indices.length, part, parts)
    for first_plane in range(low, high, together):
        for first in range(start, stop, TILE):
            count = min(TILE, stop - first)
            listed = list_rows(indices, first, count, buffer)
            for plane in range(first_plane, first_plane + together):
                table = layout.table + plane * layout.table_plane
                out = layout.batch + plane * layout.batch_plane + first * layout.batch_stride
                source = table, layout.table_stride, indices.rows, listed, count
                if call_program(loop, (*source, out, layout.batch_stride, layout.size, is_large)):
                    return 1
    return 0
