"""Reduces two tensors of any rank and strides to what the kernels handle: a pair of matrices."""

from __future__ import annotations

from typing import Any, NamedTuple


class Matrices(NamedTuple):
    """A table, and the batch that has one row for each index. Kernels begin with these arguments.

    Column `c` of a row lies at `c * step`. With a `plane`, as for `x[:, indices, :]`, it lies at
    `c // plane * plane_step + c % plane * step`. All count elements.
    """

    table: Any
    table_stride: int
    table_step: int
    table_plane_step: int | None
    batch: Any
    batch_stride: int
    batch_step: int
    batch_plane_step: int | None
    width: int
    plane: int | None


class _Axis(NamedTuple):
    length: int
    in_table: int
    in_batch: int


def matrices(table: Any, batch: Any) -> list[Matrices]:
    """Covers two tensors that differ only in their first axis. Nearly always, one pair does."""
    ours, theirs, shape = table.stride(), batch.stride(), table.shape
    axes: list[_Axis] = []
    for axis in sorted(range(1, len(shape)), key=ours.__getitem__):
        length, in_table, in_batch = axes[-1] if axes else (0, -1, -1)
        if axes and (ours[axis], theirs[axis]) == (length * in_table, length * in_batch):
            axes[-1] = _Axis(length * shape[axis], in_table, in_batch)
        elif shape[axis] != 1:
            axes.append(_Axis(shape[axis], ours[axis], theirs[axis]))
    if len(axes) > 2:
        shortest = min(range(1, len(shape)), key=shape.__getitem__)
        pairs = zip(table.unbind(shortest), batch.unbind(shortest), strict=True)
        return [one for pair in pairs for one in matrices(*pair)]
    width, table_step, batch_step = axes[0] if axes else (1, 1, 1)
    plane = table_plane_step = batch_plane_step = None
    if len(axes) == 2:
        plane, (planes, table_plane_step, batch_plane_step) = width, axes[1]
        width *= planes
    first = table, ours[0], table_step, table_plane_step
    return [Matrices(*first, batch, theirs[0], batch_step, batch_plane_step, width, plane)]


def may_overlap(first: Any, second: Any) -> bool:
    """Whether the storages of two tensors do."""
    ours, theirs = first.untyped_storage(), second.untyped_storage()
    return -theirs.nbytes() < theirs.data_ptr() - ours.data_ptr() < ours.nbytes()
