"""Bags of embeddings and their gradients. No tensor has a row for each index."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from rowlane._index.gpu.adding import LISTED_ITEMS, Terms, add, add_sorted, new_keys
from rowlane._index.gpu.rows import allocate, flat
from rowlane._index.gpu.tiles import (
    ASSERTING,
    NO_ROW,
    assert_in_range,
    load_wide,
    own_tile,
    rows_at,
    store_rounded,
    sum_type,
    tile_columns,
    tile_count,
    tile_grid,
)
from rowlane._index.operands import NO_PADDING, Bags, check_bag_count
from rowlane._torch.gpu import launch
from rowlane._types import Tensor
from rowlane.trace._device import device_span

TILE, MOST_ITEMS = 512, 128
"""Small, because a tile takes as many steps as its longest bag."""
_VARYING = ["rows", "count", "bags", "padding", "indices", "bounds", "weights"]
"""A Loader's lists begin anywhere in their memory, and each alignment would compile anew."""


def sum_bags(table: Tensor, bags: Bags) -> Tensor:
    indices, bounds, weights, padding, is_mean = _dense(bags)
    (rows, width), count = table.shape, bounds.shape[0] - 1
    out, sizes = allocate(table, (count, width)), _tile_sizes(width)
    listed = indices, indices.shape[0], bounds, count, weights, padding
    arguments = *_matrix(table), rows, width, *listed, out, is_mean, *sizes
    with device_span("sum_bags", table.device, {"indices": indices.shape[0], "width": width}):
        launch(add_bags, tile_grid(count, width, *sizes), table.device, *arguments, **ASSERTING)
    return out


def dense_gradient(gradient: Tensor, bags: Bags, rows: int) -> Tensor:
    keys, terms = _items(bags, gradient, rows)
    out = allocate(gradient, (rows, gradient.shape[1]), is_zeroed=True)
    if keys.numel() and gradient.numel():
        add(out, gradient.resolve_neg(), keys, terms)
    return out


def sparse_gradient(gradient: Tensor, bags: Bags, rows: int) -> tuple[Tensor, Tensor]:
    """It synchronises, to learn how many rows there are."""
    keys, terms = _items(bags, gradient, rows)
    details = {"strategy": "sorted", "indices": keys.shape[0], "width": gradient.shape[1]}
    with device_span("scatter_add", gradient.device, details):
        keys, order = keys.sort(stable=True)
        distinct, runs = keys.unique_consecutive(return_inverse=True)
        if distinct[:1].tolist() == [NO_ROW.value]:
            distinct, runs = distinct[1:], runs - 1
        out = allocate(gradient, (distinct.shape[0], gradient.shape[1]), is_zeroed=True)
        if out.numel():
            add_sorted(out, gradient.resolve_neg(), runs, order, terms)
    return distinct.long(), out


def bag_dots(table: Tensor, gradient: Tensor, bags: Bags) -> Tensor:
    (rows, width), sizes = table.shape, _tile_sizes(table.shape[1])
    keys, terms = _items(bags, gradient, rows)
    count, out = keys.shape[0], allocate(table, keys.shape)
    arguments = *_matrix(table), *_matrix(gradient), width, keys, terms.picks, count, out, *sizes
    launch(dot_rows, (tile_count(count, sizes[0]),), table.device, *arguments)
    return out


def _tile_sizes(width: int) -> tuple[int, int]:
    columns = tile_columns(width, TILE)
    return min(TILE // columns, MOST_ITEMS), columns


def _matrix(tensor: Tensor) -> tuple[Tensor | int, ...]:
    tensor = tensor.resolve_neg()
    return tensor, *tensor.stride()


def _dense(bags: Bags) -> tuple[Tensor, Tensor, Tensor | None, int, bool]:
    """With bounds, and with every list contiguous."""
    indices, bounds, weights, padding, is_mean = bags
    if bounds is None:
        bounds = torch.arange(indices.shape[0] + 1, device=indices.device)
    check_bag_count(bounds.shape[0])
    weights = None if weights is None else flat(weights)
    return flat(indices), flat(bounds), weights, padding, is_mean


def _items(bags: Bags, gradient: Tensor, rows: int) -> tuple[Tensor, Terms]:
    """For each index: its row if it counts, its bag, and its share of that bag's gradient."""
    indices, bounds, weights, padding, is_mean = _dense(bags)
    count, bag_count = indices.shape[0], gradient.shape[0]
    check_bag_count(bounds.shape[0], bag_count)
    keys, owners = new_keys(indices, rows), torch.empty_like(indices, dtype=torch.int64)
    scales = paddings = None
    if is_mean or weights is not None:
        scales = torch.empty_like(indices, dtype=sum_type(gradient.dtype))
    if is_mean and padding != NO_PADDING:
        paddings = torch.nn.functional.pad((indices == padding).cumsum(0), (1, 0))
    listed = indices, count, bounds, bag_count, weights, padding, paddings
    arguments = rows, *listed, keys, owners, scales, is_mean, LISTED_ITEMS
    launch(list_items, (tile_count(count, LISTED_ITEMS),), indices.device, *arguments)
    return keys, Terms(owners, scales)


@triton.jit(do_not_specialize=_VARYING)
def add_bags(
    table: tl.tensor,
    stride: tl.tensor,
    step: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    indices: tl.tensor,
    count: tl.tensor,
    bounds: tl.tensor,
    bags: tl.tensor,
    weights: tl.tensor,
    padding: tl.tensor,
    out: tl.tensor,
    IS_MEAN: tl.constexpr,
    BAGS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Adds up each bag of a tile in the order of its indices."""
    tile, columns = own_tile(width, COLUMNS)
    bag, in_row = tile * BAGS + tl.arange(0, BAGS), columns < width
    at = tl.load(bounds + bag, bag < bags, other=0).to(tl.int64)
    stop = tl.load(bounds + bag + 1, bag < bags, other=0).to(tl.int64)
    is_sound = (at >= 0) & (at <= stop) & (stop <= count) & ((bag > 0) | (at == 0))
    tl.device_assert(is_sound, "rowlane: offsets must start at 0, and rise within the indices")
    stop = tl.where(is_sound, stop, at)

    WIDE: tl.constexpr = tl.float64 if table.dtype.element_ty == tl.float64 else tl.float32
    sums, sizes = tl.zeros((BAGS, COLUMNS), WIDE), tl.zeros((BAGS,), tl.int64)
    is_in_range, steps = is_sound, tl.max(stop - at)
    while steps > 0:
        row = rows_at(indices, at, at < stop, rows, 0)
        is_in_range &= (row != NO_ROW) | (at >= stop)
        counts = (row != NO_ROW) & (row != padding)
        terms = load_wide(table + row[:, None] * stride + columns * step, counts[:, None] & in_row)
        if weights is not None:
            terms *= load_wide(weights + at, counts).to(WIDE)[:, None]
        sums, sizes = sums + terms, sizes + counts.to(tl.int64)
        at, steps = at + 1, steps - 1
    if IS_MEAN:  # Triton's float32 division is approximate
        sums = (sums.to(tl.float64) / tl.maximum(sizes, 1).to(tl.float64)[:, None]).to(WIDE)
    store_rounded(out + bag[:, None] * width + columns, sums, (bag < bags)[:, None] & in_row)
    assert_in_range(is_in_range)


@triton.jit(do_not_specialize=_VARYING)
def list_items(
    rows: tl.tensor,
    indices: tl.tensor,
    count: tl.tensor,
    bounds: tl.tensor,
    bags: tl.tensor,
    weights: tl.tensor,
    padding: tl.tensor,
    paddings: tl.tensor,
    keys: tl.tensor,
    owners: tl.tensor,
    scales: tl.tensor,
    IS_MEAN: tl.constexpr,
    ITEMS: tl.constexpr,
) -> None:
    """`paddings[at]` is how many of the indices before `at` are padding."""
    at = tl.program_id(0).to(tl.int64) * ITEMS + tl.arange(0, ITEMS)
    bag, left = tl.zeros((ITEMS,), tl.int64), bags
    while left > 1:  # finds the last bag that starts at or before each item
        half = left // 2
        bag += tl.where(tl.load(bounds + bag + half) <= at, half, 0)
        left -= half
    start = tl.load(bounds + bag).to(tl.int64)
    stop = tl.load(bounds + bag + 1, bag < bags, other=0).to(tl.int64)
    in_bag = (start >= 0) & (start <= at) & (at < stop) & (stop <= count)
    row = rows_at(indices, at, in_bag, rows, 0)
    tl.store(keys + at, tl.where(row == padding, NO_ROW, row), at < count)
    tl.store(owners + at, bag, at < count)
    if scales is not None:
        share = tl.full((ITEMS,), 1, tl.float64)
        if weights is not None:
            share = load_wide(weights + at, in_bag).to(tl.float64)
        if IS_MEAN:
            size = stop - start
            if paddings is not None:
                size -= tl.load(paddings + stop, in_bag, 0) - tl.load(paddings + start, in_bag, 0)
            share /= tl.maximum(size, 1).to(tl.float64)
        tl.store(scales + at, share, at < count)


@triton.jit(do_not_specialize=["count"])
def dot_rows(
    table: tl.tensor,
    table_stride: tl.tensor,
    table_step: tl.tensor,
    batch: tl.tensor,
    batch_stride: tl.tensor,
    batch_step: tl.tensor,
    width: tl.tensor,
    keys: tl.tensor,
    picks: tl.tensor,
    count: tl.tensor,
    out: tl.tensor,
    ITEMS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`out[at] = dot(table[keys[at]], batch[picks[at]])`."""
    at = tl.program_id(0).to(tl.int64) * ITEMS + tl.arange(0, ITEMS)
    row = tl.load(keys + at, at < count, other=NO_ROW).to(tl.int64)[:, None]
    pick = tl.load(picks + at, at < count, other=0)[:, None]
    WIDE: tl.constexpr = tl.float64 if table.dtype.element_ty == tl.float64 else tl.float32
    sums, left = tl.zeros((ITEMS, COLUMNS), WIDE), tl.zeros((), tl.int64)
    while left * COLUMNS < width:
        columns = (left * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        mask = (row != NO_ROW) & (columns < width)
        ours = load_wide(table + row * table_stride + columns * table_step, mask)
        sums += ours * load_wide(batch + pick * batch_stride + columns * batch_step, mask)
        left += 1
    store_rounded(out + at, tl.sum(sums, 1), at < count)
