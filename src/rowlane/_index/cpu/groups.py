"""Sums over groups of rows, held in registers and rounded once.

A bag is such a group. So are all the values for one row of a table, once the indices are sorted:
that gives coalesced gradients, and the float32 sums of the 16-bit floats.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rowlane._index.cpu.copying import work_of
from rowlane._index.cpu.layout import Layout, layouts
from rowlane._index.cpu.loops import fixed_size, sum_loop
from rowlane._native.addresses import words_at
from rowlane._native.intrinsics import call_program
from rowlane._native.kernel import inline, kernel
from rowlane._native.memory import Array, address
from rowlane._native.team import Team, share_of, shared, team_for, useful_threads

DIGIT_BITS = 11


class Groups(NamedTuple):
    """Group `g` sums `source[picks[at]] * scales[at]`, for `at` from `bounds[g]` to the next.

    `picks` and `bounds` are contiguous int64, and `scales` is contiguous float64.
    """

    picks: Array
    bounds: Array
    scales: Array | None = None


class _Job(NamedTuple):
    loop: int
    layout: Layout
    source_rows: int
    picks: int
    scales: int
    bounds: int
    groups: int
    rows: int


def sum_groups(
    target: Array,
    source: Array,
    groups: Groups,
    dtype: str,
    *,
    onto_rows: Array | None = None,
    is_mean: bool = False,
) -> None:
    """Writes each group's sum to its row of `target`, or adds it to the distinct `onto_rows`."""
    picks, bounds, scales = groups
    if target.size == 0:
        return
    kind = {
        "is_scaled": scales is not None,
        "is_mean": is_mean,
        "is_onto_rows": onto_rows is not None,
    }
    lists = address(picks), optional_address(scales), address(bounds), len(bounds) - 1
    for layout in layouts(target, source):
        loop = sum_loop(dtype, fixed_size(layout.size), **kind)
        job = _Job(loop, layout, len(source), *lists, optional_address(onto_rows))
        work = work_of(len(picks) + len(bounds), layout.size, layout.planes)
        _sum(job, work, team_for(work))


def optional_address(array: Array | None) -> int:
    return 0 if array is None else address(array)


@kernel
def _sum(job: _Job, work: int, team: Team) -> None:
    _sum_parts(job, useful_threads(team, work), team)


@inline
def _first_group(job: _Job, cost: int) -> int:
    """The first group that has at least `cost` items and groups before it."""
    low, high = 0, job.groups
    while low < high:
        middle = (low + high) // 2
        if words_at(job.bounds)[middle] + middle < cost:
            low = middle + 1
        else:
            high = middle
    return low


@shared
def _sum_parts(job: _Job, part: int, parts: int) -> int:
    layout = job.layout
    start, stop = share_of(words_at(job.bounds)[job.groups] + job.groups, part, parts)
    first, last = _first_group(job, start), _first_group(job, stop)
    table = layout.table + (0 if job.rows else first * layout.table_stride)
    items = job.picks, job.scales, job.bounds + 8 * first, last - first
    for plane in range(layout.planes):
        source = layout.batch + plane * layout.batch_plane, layout.batch_stride, job.source_rows
        target = table + plane * layout.table_plane, layout.table_stride, job.rows + 8 * first
        call_program(job.loop, (*source, *items, *target, layout.size))
    return 0


def by_row(
    indices: Array, rows: int, picks: Array | None = None, scales: Array | None = None
) -> tuple[Array, Groups]:
    """The distinct rows that checked indices name, ascending, and each one's items in order."""
    keys, order = indices.astype(np.int64), np.arange(len(indices))
    spare_keys, spare_order = np.empty_like(keys), np.empty_like(order)
    _count_from_start(keys, rows)
    # As few passes of a radix sort as will do, with no more buckets than there are indices.
    bits = (rows - 1).bit_length()
    passes = -(-bits // max(4, min(DIGIT_BITS, len(keys).bit_length())))
    for number in range(passes):
        width = -(-bits // passes)
        starts = np.zeros(1 << width, np.int64)
        _sort_by_digit(keys, order, number * width, starts, spare_keys, spare_order)
        keys, order, spare_keys, spare_order = spare_keys, spare_order, keys, order
    bounds = np.empty(len(keys) + 1, np.int64)
    count = _find_runs(keys, spare_keys, bounds)
    return spare_keys[:count].copy(), Groups(
        order if picks is None else picks.take(order),
        bounds[: count + 1],
        None if scales is None else scales.take(order),
    )


@kernel
def _count_from_start(keys: Array, rows: int) -> None:
    """Also keeps them in range: another thread may have changed the indices since their check."""
    for at in range(len(keys)):
        keys[at] = max(0, min(rows - 1, keys[at] + (keys[at] >> 63 & rows)))


@kernel
def _sort_by_digit(
    keys: Array, order: Array, shift: int, starts: Array, new_keys: Array, new_order: Array
) -> None:
    mask, total = len(starts) - 1, 0
    for key in keys:
        starts[key >> shift & mask] += 1
    for digit in range(len(starts)):
        starts[digit], total = total, total + starts[digit]
    for at in range(len(keys)):
        digit = keys[at] >> shift & mask
        place = np.uint64(starts[digit])
        new_keys[place], new_order[place] = keys[at], order[at]
        starts[digit] += 1


@kernel
def _find_runs(keys: Array, distinct: Array, bounds: Array) -> int:
    count, previous = 0, -1
    for at in range(len(keys)):
        distinct[count], bounds[count] = keys[at], at
        count += keys[at] != previous
        previous = keys[at]
    bounds[count] = len(keys)
    return count
