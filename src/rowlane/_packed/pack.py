"""Values to records."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from rowlane._errors import DataError
from rowlane._features.keys import ABSENT, IntegerIndex
from rowlane._native.memory import Array, bits, frozen
from rowlane._packed import cpu
from rowlane._packed.grid import Grid, integers
from rowlane._packed.layout import Field, Record


class Packer:
    def __init__(self, record: Record) -> None:
        self._record = record
        fields = (field for group in record.groups for field in group.fields)
        self._indexes = {field: IntegerIndex(field.table) for field in fields if len(field.table)}

    def pack(self, values: Mapping[str, list[Array]], rows: int) -> Array:
        """`[rows, size]` bytes, from an array for each field of each feature."""
        record = self._record
        words = np.zeros((-(-record.packed_size // 8), rows), np.uint64)
        bulk = []
        for group in record.groups:
            columns, starts = values[group.feature], record.starts[group.feature]
            for field, column, start in zip(group.fields, columns, starts, strict=True):
                if group.is_bulk:
                    bulk.append((start // 8, column))
                elif column.size:
                    codes = self._codes(field, column.reshape(-1), group.feature)
                    codes = frozen(codes.reshape(rows, group.count))
                    seen = (
                        cpu.deposit(codes, start, field.width, words)
                        if field.width
                        else codes.max()
                    )
                    if int(seen) >> field.width:
                        raise changed(group.feature)
        flat = np.empty(rows * record.size + 8, np.uint8)
        cpu.words_to_records(words, record.size, flat)
        records = flat[:-8].reshape(rows, record.size)
        for first, column in bulk if rows else ():
            raw = np.ascontiguousarray(column).reshape(rows, -1).view(np.uint8)
            records[:, first : first + raw.shape[1]] = raw
        return records

    def _codes(self, field: Field, values: Array, feature: str) -> Array:
        if field.codec == "raw":
            return bits(values).astype(np.uint64, copy=False)
        if field.codec == "dict":
            return self._indexes[field].find(bits(values)).view(np.uint64)  # ABSENT is too wide
        grid = Grid(field.exponent if field.codec == "scaled" else None)
        if field.step == 1:
            whole = integers(values) if grid.exponent is None else grid.points(values)
            codes = np.subtract(whole, field.reference, dtype=np.int64).view(np.uint64)
        else:
            codes = (
                grid._replace(origin=field.reference, step=field.step)
                .points(values)
                .view(np.uint64)
            )
        if len(field.table) == 0:
            return codes
        rows = np.flatnonzero(codes >= field.first_table_code)
        entries = self._indexes[field].find(bits(values).take(rows))
        if entries.min(initial=0) == ABSENT:
            raise changed(feature)
        codes[rows] = entries + field.first_table_code
        return codes


def changed(feature: str) -> DataError:
    return DataError(f"the values of {feature!r} changed while they were being packed. Pack again.")
