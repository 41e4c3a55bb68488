"""The seam between formats and everything above them, and what all file formats share."""

from __future__ import annotations

import abc
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from types import MappingProxyType
from typing import NamedTuple

import pyarrow as pa
import pyarrow.fs

from rowlane._decode.batch import AnyBatch
from rowlane._errors import ArgumentError
from rowlane._features import bfloat16
from rowlane._formats.outages import Outage
from rowlane._formats.source_file import SourceFile
from rowlane._lazy import cached_property
from rowlane._system.memory import Array

BATCH_ROWS = 1 << 16
BATCH_BYTES = 32 << 20
_SAMPLED_ROWS = 1024
_LARGE_CHUNK_BYTES = 256 << 10
REMOTE_BATCHES_A_CHECK = 8  # a check is a request, which takes longer than decoding a batch


class Request(NamedTuple):
    """What to decode, and how."""

    columns: list[str]
    threads: bool = False
    """Whether cores are to spare, so that one part may use several."""
    encoded: bool = False
    """Whether strings may come with a dictionary, and a batch as a plan to decode it."""
    batch_rows: int = BATCH_ROWS
    """A hint: fewer for a caller that may stop early, more for one that has memory to spare."""


class RowsInFile(NamedTuple):
    """Where a column lies whose every row is its numbers, end to end."""

    offset: int
    stride: int
    is_swapped: bool


def not_in_place(reason: str) -> ArgumentError:
    return ArgumentError(
        f"in_place takes local, uncompressed arrays that are stored row by row, but {reason}. Use "
        "dataset.pack(names), which takes any data."
    )


class Reader(abc.ABC):
    """A table in parts, each of which decodes without the others."""

    name: str
    format = "Arrow"
    schema: pa.Schema
    part_rows: list[int]
    picks_rows = False
    """Whether it has `take`, which decodes just the rows that it is asked for."""
    unavailable: Mapping[str, str] = MappingProxyType({})
    """Columns of the schema that cannot be read, each with the error for whoever asks for it."""
    remarks: Mapping[str, str] = MappingProxyType({})
    """Why some columns are text, for whoever expects numbers or times of them."""
    unstored: Collection[str] = ()
    """Columns that are no data of its own, as pandas' unnamed index. Globs skip them."""
    integers: Collection[str] = ()
    """Columns that it holds as integers, though its schema has other files' floats."""
    nan_is_null = False
    """Whether its owner takes NaN for null, as pandas does. Features that are fitted on it do."""
    files: Sequence[SourceFile] = ()
    """Those that its rows come from."""
    has_shapes = False
    """Whether its fixed-size lists are the axes of arrays, which never widen to plain lists."""
    is_uneven = False
    """Whether its columns differ in length. Then it has no parts, and only `holding` gives rows."""

    def holding(self, columns: Collection[str]) -> Reader:
        """The one table within it that has these columns. Equal tables are the same object."""
        return self

    def identity(self) -> object:
        """JSON that is equal only for equal rows, for a cache key. None if there is none."""
        return None

    def expect_microseconds(self) -> None:  # noqa: B027
        """Before any read: the unit for times that are stored without one, as INT96 are."""

    def prepare(self) -> None:  # noqa: B027
        """Work for all threads that its parts wait for. It comes before any of them is read."""

    @abc.abstractmethod
    def read(self, part: int, request: Request) -> Iterator[AnyBatch]:
        """The rows of one part, in batches of bounded size that are safe to read unchecked."""

    def take(self, rows: Array, request: Request) -> Iterator[AnyBatch]:
        """As `read`, for some ascending rows of any parts."""
        raise NotImplementedError

    def in_place(self, path: Sequence[str]) -> RowsInFile:
        """Of a column of numbers, or of a field of one, in its one local file."""
        raise not_in_place(
            f"{self.name!r} is {self.format}" if self.files else f"{self.name} lies in no file"
        )

    @cached_property
    def part_starts(self) -> list[int]:
        return [0, *itertools.accumulate(self.part_rows)]


class FileReader(Reader):
    """Checks what a format decodes before anything relies on it."""

    def __init__(self, file: SourceFile) -> None:
        self.file, self.files, self.name = file, [file], file.name

    def identity(self) -> object:
        return self.file.identity()

    @abc.abstractmethod
    def _decode(self, part: int, request: Request) -> Iterator[AnyBatch]: ...

    def read(self, part: int, request: Request) -> Iterator[AnyBatch]:
        self.file.check_unchanged()
        remaining = self.part_rows[part]
        with self.file.reading():
            for batch in self._checked(self._decode_patiently(part, request)):
                remaining -= batch.num_rows
                if remaining < 0:
                    break
                yield batch
            if remaining:
                raise ValueError("its data and its footer disagree on the number of rows")

    def _checked(self, batches: Iterator[AnyBatch]) -> Iterator[AnyBatch]:
        """Gives no batch until the file is known to have been the same after it was read."""
        at_once = 1 if self.file.is_local else REMOTE_BATCHES_A_CHECK
        while held := list(itertools.islice(batches, at_once)):
            self.file.check_unchanged()
            while held:
                yield held.pop(0)

    def _decode_patiently(self, part: int, request: Request) -> Iterator[AnyBatch]:
        """A library cannot go on after a failed read, so the part begins anew."""
        given, outage = 0, Outage(self.name)
        while True:
            decoded = 0
            try:
                for batch in self._decode(part, request):
                    known, decoded = given - decoded, decoded + batch.num_rows
                    if known < batch.num_rows:
                        yield batch[known:] if known else batch
                        given, outage = decoded, Outage(self.name)
                return
            except Exception as error:
                outage.endure(error)


def batch_rows(rows: int, size: int, wanted: int = BATCH_ROWS) -> int:
    """How many rows to decode at once, if `rows` of them take `size` bytes."""
    most_bytes = BATCH_BYTES * max(1, wanted // BATCH_ROWS)
    return max(1, min(wanted, most_bytes * rows // max(size, 1)))


def runs(row_counts: Sequence[int], at_least: int) -> list[range]:
    """Groups neighbours, so that many tiny row groups or batches cost no more than one large."""
    grouped, first, rows = [], 0, 0
    for stop, count in enumerate(row_counts, 1):
        rows += count
        if rows >= at_least or stop == len(row_counts):
            grouped.append(range(first, stop))
            first, rows = stop, 0
    return grouped


def size_of(data: Array | pa.Array | pa.ChunkedArray | pa.Table) -> int:
    """In bytes. Before version 24 pyarrow cannot say for views, so they are estimated."""
    with suppress(pa.ArrowTypeError):
        return data.nbytes
    table = pa.table(data if isinstance(data, pa.Table) else {"": data})
    with suppress(pa.ArrowTypeError):  # a view of lists stays one
        sample = table[:_SAMPLED_ROWS]
        size = sum(one.cast(with_plain_layouts(one.type)).nbytes for one in sample.columns)
        return size * len(table) // max(len(sample), 1)
    return table.get_total_buffer_size()


def batches_of(table: pa.Table) -> Iterator[pa.RecordBatch]:
    """A table in batches of the usual size, copied only where its chunks are small."""
    step = batch_rows(table.num_rows, size := size_of(table))
    are_large = size > _LARGE_CHUNK_BYTES * sum(column.num_chunks for column in table.columns)
    for start in range(0, table.num_rows, step):
        window = table.slice(start, step)
        batches = window.to_batches()
        are_kept = are_large or len(batches) <= 2
        yield from batches if are_kept else window.combine_chunks().to_batches()


def with_plain_layouts(kind: pa.DataType) -> pa.DataType:
    """The type without string views and run ends, which pyarrow can neither filter nor take."""
    if pa.types.is_primitive(kind):
        return kind
    if isinstance(kind, pa.BaseExtensionType):
        if bfloat16.is_alike(kind):
            return bfloat16.TYPE
        storage = with_plain_layouts(kind.storage_type)
        return kind if storage == kind.storage_type else storage
    if pa.types.is_run_end_encoded(kind):
        return with_plain_layouts(kind.value_type)
    if kind in (pa.string_view(), pa.binary_view()):
        return pa.string() if kind == pa.string_view() else pa.binary()
    if kind.num_fields == 0 and not pa.types.is_dictionary(kind):
        return kind

    def plain(field: pa.Field) -> pa.Field:
        return field.with_type(with_plain_layouts(field.type))

    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, with_plain_layouts(kind.value_type), kind.ordered)
    if pa.types.is_struct(kind):
        return pa.struct(map(plain, kind))
    if pa.types.is_map(kind):
        return pa.map_(plain(kind.key_field), plain(kind.item_field), kind.keys_sorted)
    is_list_view = isinstance(kind, pa.ListViewType | pa.LargeListViewType)
    if pa.types.is_large_list(kind) or (
        is_list_view and plain(kind.value_field) != kind.value_field
    ):
        return pa.large_list(plain(kind.value_field))
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.list_(plain(kind.value_field), getattr(kind, "list_size", -1))
    return kind
