"""Values to records."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from rowlane._errors import DataError
from rowlane._features.keys import IntegerIndex
from rowlane._records import cpu
from rowlane._records.grid import Grid
from rowlane._records.layout import Field, Record
from rowlane._system.memory import Array, address, bits, frozen
from rowlane.trace._spans import stage


class MisfitError(DataError):
    """A value is not among those that the layout was made for."""

    def __init__(self, feature: str) -> None:
        super().__init__(f"the values of {feature!r} changed while they were packed. Pack again.")


class Packer:
    def __init__(self, record: Record) -> None:
        self._record = record
        fields = (field for group in record.groups for field in group.fields)
        self._indexes = {field: IntegerIndex(field.table) for field in fields if len(field.table)}

    def pack(self, values: Mapping[str, list[Array]], rows: int) -> Array:
        """`[rows, size]` bytes, from an array for each field of each feature."""
        with stage("encode", lambda: {"rows": rows}):
            return self._pack(values, rows)

    def _pack(self, values: Mapping[str, list[Array]], rows: int) -> Array:
        record = self._record
        bulk, sources, owners = [], [], []
        for group in record.groups:
            columns, starts = values[group.feature], record.starts[group.feature]
            for field, column, start in zip(group.fields, columns, starts, strict=True):
                if group.is_bulk:
                    bulk.append((start // 8, column))
                elif column.size:
                    codes, reference = self._codes(field, frozen(column).reshape(-1))
                    sources.append(
                        (address(codes), codes.itemsize, reference, group.count, start, field.width)
                    )
                    owners.append((group.feature, codes))
        # One word more, where a field of no bits may lie.
        words = np.empty((-(-record.packed_size // 8) + 1, cpu.TILE_ROWS), np.uint64)
        flat = np.empty(rows * record.size + 8, np.uint8)
        if (misfit := cpu.pack(np.array(sources, cpu.SOURCE), rows, record.size, words, flat)) >= 0:
            raise MisfitError(owners[misfit][0])
        records = flat[:-8].reshape(rows, record.size)
        for first, column in bulk if rows else ():
            raw = np.ascontiguousarray(column).reshape(rows, -1).view(np.uint8)
            records[:, first : first + raw.shape[1]] = raw
        return records

    def _codes(self, field: Field, values: Array) -> tuple[Array, int]:
        """Integers, and what to take from them to get the codes."""
        if field.codec == "dict":
            return self._indexes[field].find(bits(values)), 0  # ABSENT is too wide
        if field.codec != "scaled" and field.step == 1 and len(field.table) == 0:
            return values, field.reference
        exponent = field.exponent if field.codec == "scaled" else None
        codes = Grid(exponent, field.reference, field.step).codes(values)
        if len(field.table):
            codes = codes.astype(np.int64, copy=not codes.flags.writeable).view(np.uint64)
            cpu.divert(codes, field.first_table_code, bits(values), self._indexes[field].slots)
        return codes, 0
