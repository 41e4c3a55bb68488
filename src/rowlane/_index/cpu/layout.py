"""Reduces two arrays of any rank and strides to what the loops handle: planes of dense rows."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from rowlane._compile.kernel import inline
from rowlane._index.operands import Axis, merged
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


def layouts(table: Array, batch: Array) -> Iterator[Layout]:
    """Covers two arrays that differ only in their first axis. Nearly always, one layout does."""
    size = table.itemsize
    if table.ndim == 2 and table.strides[1] == batch.strides[1] == size:  # the usual case, quickly
        ends = address(table), table.strides[0], address(batch), batch.strides[0]
        yield Layout(*ends, size * table.shape[1], 1, 0, 0)
        return
    axes = map(Axis, table.shape[1:], table.strides[1:], batch.strides[1:])
    (size, _, _), *strided = merged(
        Axis(size, 1, 1), sorted(axes, key=lambda one: abs(one.in_table))
    )
    *outer, planes = sorted(strided) or [Axis(1, 0, 0)]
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
