"""The kernels of `scatter_add`.

Each number of the table is read and written once, by one program, after its terms have been added
up in an order that depends on the indices alone. So there is no atomic, and one rounding.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rowlane._index.gpu.layout import Matrices, matrices
from rowlane._index.gpu.tiles import (
    ASSERTING,
    NO_ROW,
    assert_in_range,
    load_wide,
    offsets_of,
    own_tile,
    rows_at,
    store_rounded,
    sum_type,
    tile_columns,
    tile_count,
    tile_grid,
)
from rowlane._torch.gpu import launch
from rowlane.trace._device import device_span

FEW = 4096
"""Up to this many indices are each compared with all others, which takes one launch and no sort."""
TILE, WARPS = 4096, 8
FEW_ITEMS, FEW_COLUMNS, FEW_PROGRAMS = 16, 128, 1024
"""Programs that share out columns repeat the comparisons, so they do that only to fill the GPU."""
RUN_ITEMS, RUN_COLUMNS = 256, 64
LISTED_ITEMS = 512
COMPARED, SEARCHED = tl.constexpr(256), tl.constexpr(1024)


class Terms(NamedTuple):
    """What is added for item `at`: `batch[picks[at]] * scales[at]`."""

    picks: Tensor | None = None
    scales: Tensor | None = None


OWN_ROWS = Terms()


def add(table: Tensor, batch: Tensor, indices: Tensor, terms: Terms = OWN_ROWS) -> None:
    """`table[indices[at]] += ` each term, for memory that lies apart. uint8 stands for bool.

    Indices that come with picks are from `new_keys`, and NO_ROW is skipped among them.
    """
    count, rows, is_listed = indices.shape[0], table.shape[0], terms.picks is not None
    details = {"indices": count, "width": batch.numel() // batch.shape[0]}
    details["strategy"] = "compared" if count <= FEW else "sorted"
    with device_span("scatter_add", table.device, details):
        if count <= FEW:
            for given in matrices(table, batch):
                _add_compared(given, indices, rows, 0 if is_listed else rows, terms)
            return
        keys = indices if is_listed else new_keys(indices, rows)
        if not is_listed:
            grid, arguments = (tile_count(count, LISTED_ITEMS),), (indices, count, rows, keys)
            launch(list_rows, grid, table.device, *arguments, LISTED_ITEMS, **ASSERTING)
        keys, order = keys.sort(stable=True)
        add_sorted(table, batch, keys, order, terms)


def new_keys(indices: Tensor, rows: int) -> Tensor:
    """Room for each index's row or NO_ROW, no wider than need be, since they get sorted."""
    return torch.empty_like(indices, dtype=torch.int32 if rows <= 2**31 else torch.int64)


def add_sorted(table: Tensor, batch: Tensor, keys: Tensor, order: Tensor, terms: Terms) -> None:
    """`table[keys[at]] += ` the term of item `order[at]`, for ascending keys."""
    for given in matrices(table, batch):
        _add_runs(given, keys, order, terms)


def _add_compared(given: Matrices, indices: Tensor, rows: int, wrap: int, terms: Terms) -> None:
    count, columns = indices.shape[0], tile_columns(given.width, FEW_COLUMNS)
    down = tile_count(count, FEW_ITEMS)
    grid = down, min(tile_count(given.width, columns), tile_count(FEW_PROGRAMS, down))
    sizes = FEW_ITEMS, min(TILE // columns, SEARCHED.value), columns
    arguments = *given, indices, count, rows, wrap, *terms, *sizes
    launch(add_compared, grid, indices.device, *arguments, num_warps=WARPS, **ASSERTING)


def _add_runs(given: Matrices, keys: Tensor, order: Tensor | None, terms: Terms) -> None:
    """Each launch leaves the runs at the edges of its tiles to the next, until one tile is left."""
    count, width, columns = keys.shape[0], given.width, tile_columns(given.width, RUN_COLUMNS)
    items = min(TILE // columns, RUN_ITEMS)
    edge_keys = keys.new_empty(2 * tile_count(count, items))
    edges = keys.new_empty((edge_keys.shape[0], width), dtype=sum_type(given.table.dtype))
    arguments = *given, keys, count, order, *terms, edge_keys, edges, items, columns
    grid = tile_grid(count, width, items, columns)
    launch(add_runs, grid, keys.device, *arguments, num_warps=WARPS)
    if count > items:
        of_edges = Matrices(*given[:4], edges, width, 1, given.plane, width, given.plane)
        _add_runs(of_edges, edge_keys, None, OWN_ROWS)


@triton.jit
def _load_terms(
    source: tl.tensor,
    stride: tl.tensor,
    in_row: tl.tensor,
    at: tl.tensor,
    is_wanted: tl.tensor,
    picks: tl.tensor,
    scales: tl.tensor,
) -> tl.tensor:
    """A row of terms for each item. `source` points at some columns of the batch's first row."""
    pick = at.to(tl.int64)
    if picks is not None:
        pick = tl.load(picks + at, is_wanted, other=0)
    terms = load_wide(source + pick[:, None] * stride, is_wanted[:, None] & in_row)
    if scales is not None:
        terms *= tl.load(scales + at, is_wanted, other=0)[:, None]
    return terms


@triton.jit
def _add_to(target: tl.tensor, sums: tl.tensor, mask: tl.tensor) -> None:
    total = load_wide(target, mask) + sums
    if target.dtype.element_ty == tl.uint8:
        total = total != 0
    tl.debug_barrier()  # in a small tile several threads read each number, and none may come late
    store_rounded(target, total, mask)


@triton.jit(do_not_specialize=["count", "rows", "wrap"])
def add_compared(
    table: tl.tensor,
    table_stride: tl.tensor,
    table_step: tl.tensor,
    table_plane_step: tl.tensor,
    batch: tl.tensor,
    batch_stride: tl.tensor,
    batch_step: tl.tensor,
    batch_plane_step: tl.tensor,
    width: tl.tensor,
    plane: tl.tensor,
    indices: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    wrap: tl.tensor,
    picks: tl.tensor,
    scales: tl.tensor,
    ITEMS: tl.constexpr,
    STRETCH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A row belongs to the first item that names it, which adds the terms of the others too."""
    # Items are dealt out in turn, because hot rows all have their first among the earliest.
    own = tl.program_id(0) + tl.arange(0, ITEMS) * tl.num_programs(0)
    row = rows_at(indices, own, own < count, rows, wrap)
    first, last = _first_and_last(indices, count, rows, wrap, row)
    is_owner = (row != NO_ROW) & (first == own)
    is_alone, is_repeated = is_owner & (last == own), is_owner & (last > own)

    left = tl.program_id(1).to(tl.int64)
    while left * COLUMNS < width:
        columns = (left * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        in_row = columns < width
        target = table + offsets_of(columns, table_step, table_plane_step, plane)
        source = batch + offsets_of(columns, batch_step, batch_plane_step, plane)
        terms = _load_terms(source, batch_stride, in_row, own, is_alone, picks, scales)
        _add_to(target + row[:, None] * table_stride, terms, is_alone[:, None] & in_row)

        owner = tl.min(tl.where(is_repeated, own, count))
        while owner < count:
            its_row = tl.max(tl.where(own == owner, row, NO_ROW))
            its_last = tl.max(tl.where(own == owner, last, 0))
            sums, start = tl.zeros((STRETCH, COLUMNS), terms.dtype), owner
            while start <= its_last:
                at = start + tl.arange(0, STRETCH)
                is_same = rows_at(indices, at, at <= its_last, rows, wrap) == its_row
                sums += _load_terms(source, batch_stride, in_row, at, is_same, picks, scales)
                ahead = start + STRETCH + tl.arange(0, SEARCHED)
                is_next = rows_at(indices, ahead, ahead <= its_last, rows, wrap) == its_row
                start = tl.min(tl.where(is_next, ahead, start + STRETCH + SEARCHED))
            _add_to(target + its_row * table_stride, tl.sum(sums, 0, keep_dims=True), in_row)
            owner = tl.min(tl.where(is_repeated & (own > owner), own, count))
        left += tl.num_programs(1)
    if picks is None:
        assert_in_range((row != NO_ROW) | (own >= count))


@triton.jit
def _first_and_last(
    indices: tl.tensor, count: tl.tensor, rows: tl.tensor, wrap: tl.tensor, row: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """For each of these rows, the first and the last item that names it."""
    last = tl.zeros((row.shape[0], COMPARED), tl.int32)
    first, start = last + count, 0
    while start < count:
        at = start + tl.arange(0, COMPARED)
        is_same = rows_at(indices, at, at < count, rows, wrap)[None, :] == row[:, None]
        first = tl.where(is_same, tl.minimum(first, at[None, :]), first)
        last = tl.where(is_same, at[None, :], last)
        start += COMPARED
    return tl.min(first, 1), tl.max(last, 1)


@triton.jit(do_not_specialize=["count", "rows"])
def list_rows(
    indices: tl.tensor, count: tl.tensor, rows: tl.tensor, keys: tl.tensor, ITEMS: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * ITEMS + tl.arange(0, ITEMS)
    row = rows_at(indices, at, at < count, rows, rows)
    tl.store(keys + at, row, at < count)
    assert_in_range((row != NO_ROW) | (at >= count))


@triton.jit(do_not_specialize=["count"])
def add_runs(
    table: tl.tensor,
    table_stride: tl.tensor,
    table_step: tl.tensor,
    table_plane_step: tl.tensor,
    batch: tl.tensor,
    batch_stride: tl.tensor,
    batch_step: tl.tensor,
    batch_plane_step: tl.tensor,
    width: tl.tensor,
    plane: tl.tensor,
    keys: tl.tensor,
    count: tl.tensor,
    order: tl.tensor,
    picks: tl.tensor,
    scales: tl.tensor,
    edge_keys: tl.tensor,
    edges: tl.tensor,
    ITEMS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sums the runs of equal keys within a tile, so every program has the same work at any skew.

    A tile's first and last run may go on in its neighbours. Their sums become two items of `edges`.
    """
    tile, columns = own_tile(width, COLUMNS)
    first, last = tile * ITEMS, tl.minimum(tile * ITEMS + ITEMS, count) - 1
    at, in_row = first + tl.arange(0, ITEMS), columns < width
    row = tl.load(keys + at, at <= last, other=NO_ROW).to(tl.int64)
    item = at
    if order is not None:
        item = tl.load(order + at, at <= last, other=0)
    source = batch + offsets_of(columns, batch_step, batch_plane_step, plane)
    terms = _load_terms(source, batch_stride, in_row, item, row != NO_ROW, picks, scales)
    sums = _running_sums(terms, keys + first, row)

    ends_run = (row != NO_ROW) & (row != tl.load(keys + at + 1, at < last, other=NO_ROW))
    first_row, last_row = tl.load(keys + first), tl.load(keys + last)
    is_edge = tl.where(count > ITEMS, (row == first_row) | (row == last_row), False)
    target = table + offsets_of(columns, table_step, table_plane_step, plane)
    _add_to(target + row[:, None] * table_stride, sums, (ends_run & ~is_edge)[:, None] & in_row)

    edge = 2 * tile + (row == last_row).to(tl.int64)
    tl.store(edges + edge[:, None] * width + columns, sums, (ends_run & is_edge)[:, None] & in_row)
    if first_row == last_row:
        tl.store(edges + 2 * tile * width + columns, 0, in_row)
    if tl.min(columns) == 0:
        tl.store(edge_keys + 2 * tile, first_row)
        tl.store(edge_keys + 2 * tile + 1, last_row)


@triton.jit
def _running_sums(sums: tl.tensor, keys: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Each item's sum with those before it in its run. Every step doubles how many that covers."""
    place, reach = tl.arange(0, row.shape[0]), 1
    is_joined = _is_joined(keys, row, place - reach)
    while tl.max(is_joined.to(tl.int32)) != 0:
        before = tl.broadcast_to(tl.maximum(place - reach, 0)[:, None], sums.shape)
        sums = tl.where(is_joined[:, None], tl.gather(sums, before, 0) + sums, sums)
        reach *= 2
        is_joined = _is_joined(keys, row, place - reach)
    return sums


@triton.jit
def _is_joined(keys: tl.tensor, row: tl.tensor, place: tl.tensor) -> tl.tensor:
    exists = (row != NO_ROW) & (place >= 0)
    return exists & (tl.load(keys + place, exists, other=NO_ROW) == row)
