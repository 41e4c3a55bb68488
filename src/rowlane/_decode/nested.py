"""Lists and structs of planned columns."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from rowlane._decode.columns import Numbers, Planned, indices, numbers_to_arrow, positions
from rowlane._decode.plan import DamagedError, DecodePlan
from rowlane._decode.run import ChunkPlan, RowNumbers, evaluate
from rowlane._system.memory import Array

MOST_REPEATED_ITEMS = 1 << 26
"""Lists may overlap, but a few bytes must not ask for all of the memory that way."""


class _Nested(Planned):
    def __init__(self, kind: pa.DataType, length: int, valid: Planned | None) -> None:
        super().__init__(kind, length)
        self.valid = valid

    def _present(self, rows: RowNumbers) -> pa.Buffer | None:
        if self.valid is None:
            return None
        flags = self.valid.to_arrow(rows)
        return (pa.concat_arrays([flags]) if flags.offset else flags).buffers()[1]


class Struct(_Nested):
    def __init__(
        self, kind: pa.DataType, length: int, fields: Sequence[Planned], valid: Planned | None
    ) -> None:
        super().__init__(kind, length, valid)
        self.fields = fields

    def to_arrow(self, rows: RowNumbers, encoded: bool = False) -> pa.Array:
        children = [field.to_arrow(rows, encoded) for field in self.fields]
        kind = pa.struct(
            field.with_type(child.type) for field, child in zip(self.type, children, strict=True)
        )
        return pa.Array.from_buffers(kind, len(rows), [self._present(rows)], children=children)


class FixedLists(_Nested):
    def __init__(
        self, kind: pa.DataType, length: int, items: Planned, valid: Planned | None
    ) -> None:
        super().__init__(kind, length, valid)
        self.items = items

    def to_arrow(self, rows: RowNumbers, encoded: bool = False) -> pa.Array:
        size = self.type.list_size
        if isinstance(self.items, Numbers):
            items = numbers_to_arrow([(0, self.items)], rows, size)
        elif isinstance(rows, range):
            items = self.items.to_arrow(range(rows.start * size, rows.stop * size), encoded)
        else:
            items = _take(self.items, (rows[:, None] * size + np.arange(size)).ravel(), encoded)
        kind = pa.list_(self.type.value_field.with_type(items.type), size)
        return pa.Array.from_buffers(kind, len(rows), [self._present(rows)], children=[items])


class VariableLists(_Nested):
    def __init__(
        self,
        kind: pa.DataType,
        items: Planned,
        starts: DecodePlan,
        sizes: DecodePlan | None,
        valid: Planned | None,
    ) -> None:
        """Without `sizes`, each list ends where the next starts, so `starts` has one more."""
        super().__init__(kind, starts.length - (sizes is None), valid)
        self._items, self._starts, self._sizes = items, starts, sizes

    def _extents(self, rows: RowNumbers) -> tuple[Array, Array]:
        if self._sizes is None and isinstance(rows, range):
            bounds = evaluate([ChunkPlan(0, self._starts)], range(rows.start, rows.stop + 1))
            starts, sizes = bounds[:-1], bounds[1:] - bounds[:-1]
        else:
            starts = evaluate([ChunkPlan(0, self._starts)], rows)
            if self._sizes is None:
                sizes = evaluate([ChunkPlan(-1, self._starts)], rows) - starts
            else:
                sizes = evaluate([ChunkPlan(0, self._sizes)], rows)
        room = self._items.length
        if any(
            one.view(np.uint64).max(initial=0) > room for one in (starts, sizes, starts + sizes)
        ):
            raise DamagedError("a list lies outside its items")
        if sizes.sum(dtype=float) > min(room + MOST_REPEATED_ITEMS, 2**31 - 1):
            raise DamagedError("its lists hold more items than one batch can")
        return starts, sizes

    def to_arrow(self, rows: RowNumbers, encoded: bool = False) -> pa.Array:
        starts, sizes = self._extents(rows)
        offsets = np.zeros(len(rows) + 1, np.int32)
        np.cumsum(sizes, out=offsets[1:])
        shifts = starts - offsets[:-1]
        if (shifts == shifts[:1]).all():
            first = int(starts[0]) if len(rows) else 0
            items = self._items.to_arrow(range(first, first + int(offsets[-1])), encoded)
        else:
            wanted = positions(range(offsets[-1])) + np.repeat(shifts, sizes)
            items = _take(self._items, wanted, encoded)
        kind = pa.list_(self.type.value_field.with_type(items.type))
        buffers = [self._present(rows), pa.py_buffer(offsets)]
        return pa.Array.from_buffers(kind, len(rows), buffers, children=[items])


def _take(column: Planned, rows: Array, encoded: bool) -> pa.Array:
    """Rows in any order."""
    if (rows[1:] > rows[:-1]).all():
        return column.to_arrow(rows, encoded)
    low, high = int(rows.min()), int(rows.max())
    if high - low < 2 * len(rows):
        return column.to_arrow(range(low, high + 1), encoded).take(indices(rows - low))
    distinct, order = np.unique(rows, return_inverse=True)
    return column.to_arrow(distinct, encoded).take(indices(order))
