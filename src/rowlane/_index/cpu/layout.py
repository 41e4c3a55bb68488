"""Reduces two arrays of any rank and strides to what the loops handle: planes of dense rows."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from rowlane._compile.kernel import inline
from rowlane._system.memory import Array, address


class Layout(NamedTuple):
    """A table, and the batch that has one row for each index. All but `planes` is in bytes.

    In plane `p`, row `r` of the table is the `size` bytes at `table + r * table_stride +
    p * table_plane`. So `x[:, indices]` has a plane for each `x[p]`, and a transposed table one for
    each column.
    """

    table: int
    table_stride: int
    batch: int
    batch_stride: int
    size: int
    planes: int
    table_plane: int
    batch_plane: int


class _Axis(NamedTuple):
    length: int
    in_table: int
    in_batch: int


def layouts(table: Array, batch: Array) -> Iterator[Layout]:
    """Covers two arrays that differ only in their first axis. Nearly always, one layout does."""
    size = table.itemsize
    if table.ndim == 2 and table.strides[1] == batch.strides[1] == size:  # the usual case, quickly
        size *= table.shape[1]
        yield Layout(
            address(table), table.strides[0], address(batch), batch.strides[0], size, 1, 0, 0
        )
        return
    given = zip(table.shape[1:], table.strides[1:], batch.strides[1:], strict=True)
    axes = [_Axis(size, 1, 1)]
    for axis in sorted(map(_Axis._make, given), key=lambda axis: abs(axis.in_table)):
        length, in_table, in_batch = axes[-1]
        if (axis.in_table, axis.in_batch) == (length * in_table, length * in_batch):
            axes[-1] = _Axis(length * axis.length, in_table, in_batch)
        elif axis.length != 1:
            axes.append(axis)
    size = axes[0].length
    *outer, planes = sorted(axes[1:]) or [_Axis(1, 0, 0)]
    for position in itertools.product(*(range(axis.length) for axis in outer)):
        table_start, batch_start = address(table), address(batch)
        for at, axis in zip(position, outer, strict=True):
            table_start += at * axis.in_table
            batch_start += at * axis.in_batch
        yield Layout(table_start, table.strides[0], batch_start, batch.strides[0], size, *planes)


@inline
def planes_together(layout: Layout) -> int:
    """How many planes to visit for each tile of indices: all, if they share cache lines."""
    is_table_woven = abs(layout.table_plane) < abs(layout.table_stride)
    is_batch_woven = 0 < abs(layout.batch_plane) < abs(layout.batch_stride)
    return layout.planes if is_table_woven or is_batch_woven else 1
