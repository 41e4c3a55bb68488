"""Reduces two tensors of any rank and strides to what the kernels handle: a pair of matrices."""

from __future__ import annotations

from typing import NamedTuple

from rowlane._index.operands import Axis, merged
from rowlane._types import Tensor


class Matrices(NamedTuple):
    """A table, and the batch that has one row for each index. Kernels begin with these arguments.

    Column `c` of a row lies at `c * step`. With a `plane`, as for `x[:, indices, :]`, it lies at
    `c // plane * plane_step + c % plane * step`. All count elements.
    """

    table: Tensor
    table_stride: int
    table_step: int
    table_plane_step: int | None
    batch: Tensor
    batch_stride: int
    batch_step: int
    batch_plane_step: int | None
    width: int
    plane: int | None


def matrices(table: Tensor, batch: Tensor) -> list[Matrices]:
    """Covers two tensors that differ only in their first axis. Nearly always, one pair does."""
    ours, theirs, shape = table.stride(), batch.stride(), table.shape
    within = (axis for axis in map(Axis, shape[1:], ours[1:], theirs[1:]) if axis.length != 1)
    first_axis, *others = sorted(within, key=lambda axis: axis.in_table) or [Axis(1, 1, 1)]
    axes = merged(first_axis, others)
    if len(axes) > 2:
        shortest = min(range(1, len(shape)), key=shape.__getitem__)
        pairs = zip(table.unbind(shortest), batch.unbind(shortest), strict=True)
        return [one for pair in pairs for one in matrices(*pair)]
    width, table_step, batch_step = axes[0]
    plane = table_plane_step = batch_plane_step = None
    if len(axes) == 2:
        plane, (planes, table_plane_step, batch_plane_step) = width, axes[1]
        width *= planes
    first = table, ours[0], table_step, table_plane_step
    return [Matrices(*first, batch, theirs[0], batch_step, batch_plane_step, width, plane)]


def may_overlap(first: Tensor, second: Tensor) -> bool:
    """Whether the storages of two tensors do."""
    ours, theirs = first.untyped_storage(), second.untyped_storage()
    return -theirs.nbytes() < theirs.data_ptr() - ours.data_ptr() < ours.nbytes()
