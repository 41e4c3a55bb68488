"""Parquet, through pyarrow, a few pages of each column at a time."""

from __future__ import annotations

import functools
import io
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from rowlane._errors import DataError
from rowlane._features import arrow
from rowlane._formats.reader import BATCH_ROWS, FileReader, Request, SourceFile, batch_rows, runs
from rowlane._lazy import cached_property
from rowlane._queue.parallel import map_parts
from rowlane._system.threads import thread_count
from rowlane.trace import _recorder
from rowlane.trace._spans import stage

_READ_BUFFER_BYTES = 1 << 16
_TRACED_READ_BYTES = 1 << 20  # a traced read takes the GIL, so there must be fewer
_SMALL_DICTIONARY_BYTES = 1 << 18  # writers give up on a dictionary at about four times this
_MILLISECONDS_THAT_FIT = 2**63 // 10**6
_VALUE_BYTES = {"INT32": 4, "FLOAT": 4, "BOOLEAN": 1}


class ParquetReader(FileReader):
    format = "Parquet"

    def __init__(self, file: SourceFile) -> None:
        super().__init__(file)
        with file.open() as stream:
            opened = pq.ParquetFile(stream)
            self._metadata, self.schema = opened.metadata, opened.schema_arrow
        groups = range(self._metadata.num_row_groups)
        counts = [self._metadata.row_group(group).num_rows for group in groups]
        if min(counts, default=0) < 0:
            raise ValueError("a row group has a negative number of rows")
        self._groups = runs(counts, BATCH_ROWS)
        self.part_rows = [sum(counts[run.start : run.stop]) for run in self._groups]

    @cached_property
    def _leaves(self) -> dict[str, range]:
        """The physical columns of each column. By name, "a.b" could mean a column or a field."""
        leaves, first = {}, 0
        for field in self.schema:
            leaves[field.name] = range(first, first := first + _leaf_count(field.type))
        return leaves

    @cached_property
    def _row_groups(self) -> list[pq.RowGroupMetaData]:
        """Asking one for a damaged column aborts the process, so a reader first goes over them all.

        It does so to plan its reads, and raises properly.
        """
        numbers, source = range(self._metadata.num_row_groups), _Unreadable(self.file.size)
        try:
            opened = pq.ParquetFile(source, metadata=self._metadata, pre_buffer=True)
            next(opened.iter_batches(1, numbers, use_threads=False), None)
        except (OSError, pa.ArrowException):
            if not source.was_read:
                raise
        return [self._metadata.row_group(number) for number in numbers]

    def bounds(self, column: str) -> tuple[int, int] | None:
        leaf, extremes = self._leaves[column][0], []
        with self.file.reading():
            for group in self._row_groups:
                statistics = group.column(leaf).statistics
                if statistics is None or not statistics.has_min_max:
                    return None
                extremes += [statistics.min, statistics.max]
        return (min(extremes), max(extremes)) if extremes else None

    def _decode(self, part: int, request: Request) -> Iterator[pa.RecordBatch]:
        groups = self._groups[part]
        largest = max(
            self._row_groups[groups.start : groups.stop], key=lambda group: group.num_rows
        )
        chunks = {name: list(map(largest.column, self._leaves[name])) for name in request.columns}
        size = sum(_decoded_size(chunk) for own in chunks.values() for chunk in own)
        rows = batch_rows(largest.num_rows, size, request.batch_rows)
        encoded = [
            self._leaves[name][0]
            for name in request.columns
            if request.encoded
            and self.schema.field(name).type in (pa.string(), pa.large_string())
            and _has_small_dictionary(chunks[name][0])
        ]
        times = [
            leaf
            for name in request.columns
            for leaf, chunk in zip(self._leaves[name], chunks[name], strict=True)
            if chunk.physical_type == "INT96"
        ]

        batches = functools.partial(self._batches, groups, rows, encoded)
        for coarse in batches(times, "ms") if times else ():
            self._check_nanoseconds_fit(coarse)
        shares = _share_out(chunks, thread_count() if request.threads else 1)
        streams = [batches([leaf for name in one for leaf in self._leaves[name]]) for one in shares]
        yield from streams[0] if len(streams) == 1 else _side_by_side(streams)

    def _batches(
        self,
        groups: range,
        rows: int,
        encoded: list[int],
        leaves: list[int],
        int96_unit: str = "ns",
    ) -> Iterator[pa.RecordBatch]:
        is_traced = _recorder.active is not None
        with self.file.open() as stream:
            reader = pq.ParquetFile(
                stream,
                metadata=self._metadata,
                read_dictionary=encoded,
                buffer_size=_TRACED_READ_BYTES if is_traced else _READ_BUFFER_BYTES,
                pre_buffer=not self.file.is_local,
                coerce_int96_timestamp_unit=int96_unit,
                page_checksum_verification=True,
            ).reader
            batches = reader.iter_batches(rows, groups, leaves, use_threads=False)
            while True:
                with stage("decode", lambda: {"file": self.name}):
                    batch = next(batches, None)
                if batch is None:
                    return
                yield batch

    def _check_nanoseconds_fit(self, coarse: pa.RecordBatch) -> None:
        """pyarrow reads INT96 as nanoseconds, and lets those outside 1677 to 2262 wrap around."""
        for name, column in zip(coarse.schema.names, coarse.columns, strict=True):
            for times in _leaf_arrays(column):
                if abs(arrow.numbers(times.drop_null())).max(initial=0) >= _MILLISECONDS_THAT_FIT:
                    raise DataError(
                        f"column {name!r} of {self.name!r} has INT96 times outside the years 1677 "
                        "to 2262. Read them in a coarser unit: rl.open(pyarrow.parquet.read_table("
                        f"{self.name!r}, coerce_int96_timestamp_unit='us'))"
                    )


class _Unreadable(io.BytesIO):
    """A file with a size, and no bytes."""

    def __init__(self, size: int) -> None:
        self._size, self.was_read = size, False

    def tell(self) -> int:
        return self._size

    def read(self, size: int | None = None, /) -> bytes:
        self.was_read = True
        return b""


def _decoded_size(chunk: pq.ColumnChunkMetaData) -> int:
    as_numbers = chunk.num_values * _VALUE_BYTES.get(chunk.physical_type, 8)
    return max(chunk.total_uncompressed_size, as_numbers)


def _share_out(chunks: dict[str, list[pq.ColumnChunkMetaData]], count: int) -> list[list[str]]:
    """Columns in groups that take about equally long to decode."""
    costs = {
        name: sum(one.total_uncompressed_size + one.num_values for one in own)
        for name, own in chunks.items()
    }
    shares: list[list[str]] = [[] for _ in range(min(count, len(chunks)))]
    loads = [0] * len(shares)
    for name in sorted(costs, key=costs.__getitem__, reverse=True):
        lightest = loads.index(min(loads))
        shares[lightest].append(name)
        loads[lightest] += costs[name]
    return shares


def _side_by_side(streams: list[Iterator[pa.RecordBatch]]) -> Iterator[pa.RecordBatch]:
    """Joins the columns of several streams of the same rows, which decode in parallel."""
    heads = [pa.record_batch({})] * len(streams)

    def decode(number: int) -> pa.RecordBatch | None:
        return heads[number] if heads[number].num_rows else next(streams[number], None)

    while True:
        heads = map_parts(decode, range(len(streams)))
        if any(head is None for head in heads):
            return
        rows = min(head.num_rows for head in heads)
        arrays = [column for head in heads for column in head[:rows].columns]
        yield pa.record_batch(arrays, [name for head in heads for name in head.schema.names])
        heads = [head[rows:] for head in heads]


def _has_small_dictionary(chunk: pq.ColumnChunkMetaData) -> bool:
    if not chunk.has_dictionary_page:
        return False
    stored = chunk.data_page_offset - chunk.dictionary_page_offset
    return (
        stored * chunk.total_uncompressed_size
        < _SMALL_DICTIONARY_BYTES * chunk.total_compressed_size
    )


def _leaf_count(kind: pa.DataType) -> int:
    if isinstance(kind, pa.BaseExtensionType):
        return _leaf_count(kind.storage_type)
    return sum(_leaf_count(kind.field(at).type) for at in range(kind.num_fields)) or 1


def _leaf_arrays(array: pa.Array) -> Iterator[pa.Array]:
    array = arrow.decoded(array)
    if array.type.num_fields == 0:
        yield array
    else:
        for child in array.flatten() if pa.types.is_struct(array.type) else [array.values]:
            yield from _leaf_arrays(child)
