"""Values to records."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from rowlane._errors import DataError
from rowlane._records import cpu
from rowlane._records.layout import Record
from rowlane._system.memory import Array, address, frozen


class MisfitError(DataError):
    """A value is not among those that the layout was made for."""

    def __init__(self, feature: str) -> None:
        super().__init__(f"the values of {feature!r} changed while they were packed. Pack again.")


def pack_records(record: Record, values: Mapping[str, list[Array]], rows: int) -> Array:
    """`[rows, size]` bytes, from an array for each field of each feature."""
    bulk, encoded, owners = [], [], []
    for group in record.groups:
        columns, starts = values[group.feature], record.starts[group.feature]
        is_bulk = group.is_bulk
        for field, column, bit in zip(group.fields, columns, starts, strict=True):
            if is_bulk:
                bulk.append((bit // 8, column))
            elif column.size:
                codes, base = field.encode(frozen(column).reshape(-1))
                encoded.append(
                    (address(codes), codes.itemsize, base, group.count, bit, field.width)
                )
                owners.append((group.feature, codes))  # which keeps the codes alive
    # One word more, where a field of no bits may lie.
    words = np.empty(((record.packed_size + 7) // 8 + 1, cpu.TILE_ROWS), np.uint64)
    flat = np.empty(rows * record.size + 8, np.uint8)
    misfit = cpu.pack(np.array(encoded, cpu.FIELD_CODES), rows, record.size, words, flat)
    if misfit >= 0:
        raise MisfitError(owners[misfit][0])
    records = flat[:-8].reshape(rows, record.size)
    for first, column in bulk if rows else ():
        raw = np.ascontiguousarray(column).reshape(rows, -1).view(np.uint8)
        records[:, first : first + raw.shape[1]] = raw
    return records
