"""Gather and scatter-add along any axis, for operands whose shapes and types have been checked."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from rowlane._index.gpu.adding import add
from rowlane._index.gpu.layout import matrices, may_overlap
from rowlane._index.gpu.tiles import (
    ASSERTING,
    NO_ROW,
    assert_in_range,
    offsets_of,
    own_tile,
    rows_at,
    tile_columns,
    tile_grid,
)
from rowlane._index.operands import batch_shape, check_broadcast
from rowlane._torch.gpu import launch
from rowlane._torch.tensors import mark_written
from rowlane.trace._device import device_span

TILE, MOST_ITEMS = 2048, 512
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def allocate(like: Tensor, shape: Sequence[int], *, is_zeroed: bool = False) -> Tensor:
    return (torch.zeros if is_zeroed else torch.empty)(shape, dtype=like.dtype, device=like.device)


def gather(
    table: Tensor, indices: Tensor, out: Tensor | None = None, axis: int = 0, from_end: bool = True
) -> Tensor:
    if out is None:
        result = allocate(table, batch_shape(table, indices, axis))
    elif out.is_contiguous() and not (may_overlap(out, table) or may_overlap(out, indices)):
        mark_written(result := out)
    else:
        return out.copy_(gather(table, indices, None, axis, from_end))
    if size := result.numel():
        listed, rows, device = flat(indices), table.shape[axis], table.device
        count, source = listed.shape[0], _resolved(table)
        pair = [_bits(one) for one in _by_index(source, result, indices, axis)]
        with device_span("gather", device, {"indices": count, "width": size // count}):
            for given in matrices(*pair):
                columns = tile_columns(given.width, TILE)
                items = min(TILE // columns, MOST_ITEMS)
                grid = tile_grid(count, given.width, items, columns)
                arguments = *given, listed, count, rows, rows * from_end, items, columns
                launch(copy_rows, grid, device, *arguments, **ASSERTING)
    return result


def scatter_add(table: Tensor, indices: Tensor, values: Tensor, axis: int = 0) -> None:
    shape, listed, values = batch_shape(table, indices, axis), flat(indices), _resolved(values)
    if may_overlap(table, listed):
        listed = listed.clone()
    if may_overlap(table, values):
        values = values.clone()
    if values.shape != shape:
        check_broadcast(tuple(values.shape), shape)
        values = values.expand(shape)
    if values.numel():
        target, batch = map(_addable, _by_index(table, values, indices, axis))
        add(target, batch, listed)
    mark_written(table)


def _resolved(tensor: Tensor) -> Tensor:
    return tensor.resolve_conj().resolve_neg() if tensor.is_neg() or tensor.is_conj() else tensor


def flat(tensor: Tensor) -> Tensor:
    return _resolved(tensor if tensor.ndim == 1 else tensor.reshape(-1)).contiguous()


def _by_index(table: Tensor, batch: Tensor, indices: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Both with the indexed axis first, and the batch with its axes of indices made one."""
    if indices.ndim != 1:
        batch = batch.reshape(*table.shape[:axis], indices.numel(), *table.shape[axis + 1 :])
    return (table.movedim(axis, 0), batch.movedim(axis, 0)) if axis else (table, batch)


def _bits(tensor: Tensor) -> Tensor:
    tensor = torch.view_as_real(tensor) if tensor.itemsize not in _BITS else tensor
    return tensor.view(_BITS[tensor.itemsize])


def _addable(tensor: Tensor) -> Tensor:
    """Unsigned integers add as signed ones do, and complex numbers as pairs of floats."""
    if tensor.is_floating_point():
        return tensor
    if tensor.is_complex():
        return torch.view_as_real(tensor)
    return tensor.view(torch.uint8) if tensor.dtype is torch.bool else _bits(tensor)


@triton.jit(do_not_specialize=["count", "rows", "wrap"])
def copy_rows(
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
    ITEMS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`batch[at] = table[indices[at]]`."""
    tile, columns = own_tile(width, COLUMNS)
    at = tile * ITEMS + tl.arange(0, ITEMS)
    row = rows_at(indices, at, at < count, rows, wrap)
    mask = (row != NO_ROW)[:, None] & (columns < width)
    source = table + offsets_of(columns, table_step, table_plane_step, plane)
    target = batch + offsets_of(columns, batch_step, batch_plane_step, plane)
    values = tl.load(source + row[:, None] * table_stride, mask)
    tl.store(target + at[:, None] * batch_stride, values, mask)
    assert_in_range((row != NO_ROW) | (at >= count))
