"""A file's footer. pyarrow makes the schema of it, and a kernel a table of its column chunks."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rowlane._compile.native import Native
from rowlane._formats import wide_integers
from rowlane._formats.parquet.cpu import records, spec, thrift
from rowlane._formats.parquet.cpu.thrift import ABSENT, path
from rowlane._formats.source_file import SourceFile
from rowlane._lazy import cached_property
from rowlane._system import zstd
from rowlane._system.memory import Array, address

_USUAL_BYTES = 1 << 16
_TRAILER = 8  # the footer's size, and the magic
_INDEXED_PAGE_BYTES = 12  # about what an offset index takes for each

_CHUNK = 4, 1  # in the list of row groups, in the list of columns
_DESCRIPTION = *_CHUNK, 3


class _Claims(thrift.Picked):
    offset_index_bytes: int = path(*_CHUNK, 5)
    encryption: int = path(*_CHUNK, 8)
    type: int = path(*_DESCRIPTION, 1)
    codec: int = path(*_DESCRIPTION, 4)
    slots: int = path(*_DESCRIPTION, 5)
    size: int = path(*_DESCRIPTION, 6)
    stored: int = path(*_DESCRIPTION, 7)
    data_offset: int = path(*_DESCRIPTION, 9)
    dictionary_offset: int = path(*_DESCRIPTION, 11)
    pages: int = path(*_DESCRIPTION, 13, 3)
    repetition_levels: int = path(*_DESCRIPTION, 16, 2)  # the lengths of histograms
    definition_levels: int = path(*_DESCRIPTION, 16, 3)


class Footer:
    def __init__(self, file: SourceFile) -> None:
        self._file_size, self._tail = file.size, _read_tail(file)
        self.unavailable: dict[str, str] = {}
        try:
            opened = pq.ParquetFile(pa.BufferReader(self._tail))
        except pa.ArrowNotImplementedError:
            tail, self.unavailable = wide_integers.in_parquet(self._tail.to_pybytes(), file.name)
            opened = pq.ParquetFile(pa.BufferReader(tail))
        self.metadata, self.schema = opened.metadata, opened.schema_arrow
        self.leaves: pq.ParquetSchema = opened.schema
        self.int96_unit = "ns"
        groups = list(map(self.metadata.row_group, range(self.metadata.num_row_groups)))
        self.group_rows = [group.num_rows for group in groups]
        self.group_bytes = [group.total_byte_size for group in groups]
        if min(self.group_rows, default=0) < 0:
            raise ValueError("a row group has a negative number of rows")
        if any(group.num_columns != self.metadata.num_columns for group in groups):
            raise ValueError("a row group has other columns than the schema")

    def read_int96_as(self, unit: str) -> None:
        tail = pa.BufferReader(self._tail)
        opened = pq.ParquetFile(tail, metadata=self.metadata, coerce_int96_timestamp_unit=unit)
        self.int96_unit, self.schema = unit, opened.schema_arrow

    @cached_property
    def claims(self) -> Array:
        """What it says of each chunk, by leaf and row group. A claim may be ABSENT, or absurd."""
        claims = np.empty((len(self.group_rows), self.metadata.num_columns), _Claims.dtype)
        data = np.frombuffer(self._tail.to_pybytes() + bytes(records.SLACK), np.uint8)
        start, end = address(data), address(data) + self._tail.size - _TRAILER
        pick = Native(thrift.pick, _Claims.paths)
        if pick(start, end, path(*_CHUNK), address(claims), claims.size) == thrift.MALFORMED:
            raise ValueError("its footer is malformed")
        return claims.T

    @cached_property
    def chunks(self) -> Array:
        """By leaf and row group."""
        claims = self.claims
        chunks = np.empty(claims.shape, records.Chunk.dtype)
        for name in "stored", "codec", "slots":
            chunks[name] = claims[name]
        chunks["offset"] = claims["data_offset"] - self.dictionary_bytes
        chunks["rows"] = self.group_rows
        return chunks

    @cached_property
    def dictionary_bytes(self) -> Array:
        """As stored, by leaf and row group. It is 0 where a writer did not say."""
        first, second = self.claims["dictionary_offset"], self.claims["data_offset"]
        return np.where((first > 0) & (first < second), second - first, 0)

    @cached_property
    def has_zstd(self) -> bool:
        """Whether a chunk needs libzstd, and that can be had."""
        return spec.ZSTD in self.claims["codec"] and zstd.is_available()

    @cached_property
    def is_plausible(self) -> Array:
        """For each chunk: whether it lies in the file, with a codec that the page loop has."""
        chunks = self.chunks
        offset, stored, codec = chunks["offset"], chunks["stored"], chunks["codec"]
        has_codec = (codec == spec.UNCOMPRESSED) | (codec == spec.SNAPPY)
        has_codec |= (codec == spec.ZSTD) & self.has_zstd
        is_inside = (offset >= 0) & (stored >= 0) & (stored <= self._file_size - offset)
        return has_codec & is_inside & (self.claims["encryption"] == ABSENT)

    @cached_property
    def page_counts(self) -> Array:
        """A guess for each chunk, which is 1 where the footer gives no hint."""
        listed = np.maximum(self.claims["pages"], 1) - (self.dictionary_bytes > 0)
        indexed = self.claims["offset_index_bytes"] // _INDEXED_PAGE_BYTES
        return np.maximum(np.maximum(listed, indexed), 1)


def _read_tail(file: SourceFile) -> pa.Buffer:
    """The footer and its trailer. If that cannot be, pyarrow gets enough to say what is wrong."""
    with file.ranges() as ranges:
        size = min(file.size, _USUAL_BYTES)
        tail = ranges.read_at(file.size - size, size)
        whole = int.from_bytes(tail[-_TRAILER:-4], "little") + _TRAILER
        if not tail.endswith(b"PAR1") or whole > file.size:
            return pa.py_buffer(tail)
        if whole > size:
            return ranges.buffer_at(file.size - whole, whole)
    return pa.py_buffer(tail[-whole:])
