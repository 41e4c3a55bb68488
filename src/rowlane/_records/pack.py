"""Narrow tiles to records. A section's columns are numbered through its groups, in their order."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from typing import cast

import numpy as np

from rowlane._compile.lanes import LANES, WORD
from rowlane._decode.cpu_narrow import TILE_WORDS
from rowlane._decode.narrow import Narrow
from rowlane._errors import DataError
from rowlane._records import cpu, cpu_codes
from rowlane._records.coding import Coding, Codings
from rowlane._records.layout import Record
from rowlane._system.memory import Array, address
from rowlane._system.recycling import pooled
from rowlane._torch.tensors import storage_dtype

_BYTE, _WORD = np.dtype(np.uint8), np.dtype(np.int64)


class MisfitError(DataError):
    """A value is not among those that the layout was made for."""

    def __init__(self, feature: str) -> None:
        super().__init__(f"the values of {feature!r} changed while they were packed. Pack again.")


class Encoder:
    def __init__(self, record: Record, copied: Container[str] = ()) -> None:
        """The `copied` features are bulk ones, whose rows come as they are and not as tiles."""
        self._record, codings, repeats, steps, end = record, [], [], [], record.packed_size
        for group in record.groups:
            starts = record.starts[group.feature]
            for field, start in zip(group.fields, starts, strict=True):
                codings.append(Coding(field, field.plain_codes, storage_dtype(group.dtype)))
                repeats.append(group.count)
                steps.append((start, field.width))
            if group.feature not in copied and group.is_bulk:
                end = max(end, starts[0] // 8 + group.row_bytes)
        self._codings, self._lines = Codings(codings), (-(-end // WORD) + 1, TILE_WORDS)
        self._places = np.empty(sum(repeats), cpu.PLACE)
        self._places["coding"] = fields = np.arange(len(repeats)).repeat(repeats)
        items = np.arange(len(fields)) - (np.cumsum(repeats, dtype=np.int64) - repeats)[fields]
        starts, widths = np.array(steps, np.int64).reshape(-1, 2)[fields].T
        self._places["bit"] = starts + items * widths
        tables = address(self._places), address(self._codings.described)
        self._encoding = cpu.Encoding(
            *tables, cast(int, cpu_codes.find_codes.compiled.address), record.size
        )

    def encode(self, pieces: Sequence[Narrow], rows: range, copied: Mapping[str, Array]) -> Array:
        """`[len(rows), size]` bytes. The pieces of each set of columns come in order."""
        size = self._record.size
        bulk = {name: one.reshape(len(rows), -1).view(np.uint8) for name, one in copied.items()}
        is_whole = [one.shape[1] for one in bulk.values()] == [size]
        flat = pooled((0 if is_whole else (len(rows) + LANES) * size + WORD,), _BYTE)
        lines, begun = pooled(self._lines, _WORD), rows.start
        for tiles, data, own in pieces:
            if max(own.start, rows.start) < min(own.stop, rows.stop):
                within = rows.start - own.start, rows.stop - own.start, begun - own.start
                if (column := cpu.pack(tiles, data, self._encoding, within, lines, flat)) >= 0:
                    raise MisfitError(self._feature_of(column))
                begun = max(begun, own.stop)
        if is_whole:
            return next(iter(bulk.values()))
        records = flat[: len(rows) * size].reshape(len(rows), size)
        for name, values in bulk.items():
            first = self._record.starts[name][0] // 8
            records[:, first : first + values.shape[1]] = values
        return records

    def _feature_of(self, column: int) -> str:
        stops = np.cumsum([math.prod(group.shape) for group in self._record.groups])
        return self._record.groups[int(stops.searchsorted(column, "right"))].feature
