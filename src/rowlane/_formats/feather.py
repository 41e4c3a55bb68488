"""Feather's first version, which is not Arrow IPC.

pyarrow is about to drop it, and its reader trusts the footer, so that damage kills the process.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rowlane._formats.flat_tables import U8, U32, U64, FlatTable
from rowlane._formats.ranges import Ranges
from rowlane._formats.reader import FileReader, Request, batch_rows
from rowlane._formats.source_file import SourceFile

_TRAILER = 8  # the footer's size, and the magic
_NUMBERS = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float double"
_TEXTS = {11: pa.string(), 12: pa.binary(), 17: pa.large_string(), 18: pa.large_binary()}
_TYPES = dict(enumerate(map(pa.type_for_alias, _NUMBERS.split()))) | _TEXTS
_UNITS = "s", "ms", "us", "ns"
_CATEGORY, _TIMESTAMP, _DATE, _TIME = range(1, 5)


class _Stored(NamedTuple):
    """A bitmap if it has nulls, offsets if it is text, and values. Each is padded to 8 bytes."""

    type: pa.DataType
    offset: int
    length: int
    null_count: int
    size: int

    @classmethod
    def of(cls, table: FlatTable, file_size: int) -> _Stored:
        numbers = [table.number(field, U64) for field in (2, 3, 4, 5)]
        if (code := table.number(0, U8)) not in _TYPES or table.number(1, U8):
            raise ValueError("a column has an unknown type or encoding")
        stored = cls(_TYPES[code], *numbers)
        if stored.offset + stored.size > file_size or stored.length > 8 * stored.size:
            raise ValueError("a column does not fit in the file")
        return stored

    def read(self, ranges: Ranges, start: int, stop: int) -> pa.Array:
        """`start` is a multiple of 8."""

        def section(at: int, bits: int, first: int, last: int) -> pa.Buffer:
            low, high = at + first * bits // 8, at + _bytes(last * bits)
            if not at <= low <= high <= self.size:
                raise ValueError("a column's values lie outside it")
            return ranges.buffer_at(self.offset + low, high - low)

        buffers = [section(0, 1, start, stop) if self.null_count else None]
        at = _padded(self.length) if self.null_count else 0
        if self.type in _TEXTS.values():
            bits = 32 if self.type in (pa.string(), pa.binary()) else 64
            offsets = np.frombuffer(section(at, bits, start, stop + 1), f"<i{bits // 8}")
            at += _padded(bits * (self.length + 1))
            text = section(at, 8, int(offsets[0]), int(offsets[-1]))
            buffers += pa.py_buffer(offsets - offsets[0]), text
        else:
            buffers.append(section(at, self.type.bit_width, start, stop))
        array = pa.Array.from_buffers(self.type, stop - start, buffers)
        array.validate(full=True)
        return array


def _bytes(bits: int) -> int:
    return (bits + 7) // 8


def _padded(bits: int) -> int:
    return (bits + 63) // 64 * 8


class _Column(NamedTuple):
    field: pa.Field
    values: _Stored
    categories: _Stored | None

    @classmethod
    def of(cls, table: FlatTable, file_size: int) -> _Column:
        values, categories = _Stored.of(table.table(1), file_size), None
        kind, meaning = values.type, table.number(2, U8)
        if meaning == _CATEGORY:
            categories = _Stored.of(table.table(3).table(0), file_size)
            kind = pa.dictionary(kind, categories.type, table.table(3).number(1, U8))
        elif meaning == _DATE:
            kind = pa.date32()
        elif meaning in (_TIMESTAMP, _TIME):
            unit = _UNITS[table.table(3).number(0, U8)]
            if meaning == _TIMESTAMP:
                kind = pa.timestamp(unit, table.table(3).raw(1).decode() or None)
            else:
                kind = pa.time32(unit) if unit in _UNITS[:2] else pa.time64(unit)
        return cls(pa.field(table.raw(0).decode(), kind), values, categories)

    def read(self, ranges: Ranges, start: int, stop: int) -> pa.Array:
        values, kind = self.values.read(ranges, start, stop), self.field.type
        if self.categories is None:
            return values.view(kind)
        categories = self.categories.read(ranges, 0, self.categories.length)
        return pa.DictionaryArray.from_arrays(values, categories, ordered=kind.ordered)


class FeatherReader(FileReader):
    format = "Feather V1"

    def __init__(self, file: SourceFile) -> None:
        super().__init__(file)
        with file.ranges() as ranges:
            trailer = ranges.read_at(file.size - _TRAILER, _TRAILER)
            (size,) = U32.unpack_from(trailer)
            if not trailer.endswith(b"FEA1") or size > file.size - _TRAILER:
                raise ValueError("it has no footer")
            footer = FlatTable(ranges.read_at(file.size - _TRAILER - size, size))
        columns = [_Column.of(table, file.size) for table in footer.tables(2)]
        rows = footer.number(1, U64) if columns else 0
        if footer.number(3, U32) != 2 or any(one.values.length != rows for one in columns):
            raise ValueError("its footer is of an unknown version, or disagrees with itself")
        self._columns = {column.field.name: column for column in columns}
        self.schema = pa.schema([column.field for column in columns])
        step = 8 * _bytes(batch_rows(rows, file.size))
        self.part_rows = [min(step, rows - start) for start in range(0, rows, step)]

    def _decode(self, part: int, request: Request) -> Iterator[pa.RecordBatch]:
        start, stop = self.part_starts[part : part + 2]
        with self.file.ranges() as ranges:
            arrays = [self._columns[name].read(ranges, start, stop) for name in request.columns]
        yield pa.RecordBatch.from_arrays(arrays, request.columns)
