"""The columns of one part that pyarrow decodes, a few pages of each at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rowlane._errors import DataError
from rowlane._features import arrow
from rowlane._formats.parquet.calls import share_out
from rowlane._formats.parquet.footer import Footer
from rowlane._formats.parquet.parts import Part
from rowlane._formats.reader import Request
from rowlane._formats.source_file import SourceFile
from rowlane._queue.parallel import map_parts
from rowlane._system.threads import thread_count
from rowlane.trace import _recorder
from rowlane.trace._spans import stage

_READ_BUFFER_BYTES = 1 << 16
_TRACED_READ_BYTES = 1 << 20  # a traced read takes the GIL, so there must be fewer
_SMALL_DICTIONARY_BYTES = 1 << 18  # writers give up on a dictionary at about four times this
_MILLISECONDS_THAT_FIT = 2**63 // 10**6
_VALUE_BYTES = {"INT32": 4, "FLOAT": 4, "BOOLEAN": 1}


class ForeignColumns:
    def __init__(
        self,
        file: SourceFile,
        footer: Footer,
        part: Part,
        columns: Mapping[str, range],
        request: Request,
    ) -> None:
        """`columns` gives the leaves of each."""
        self._file, self._footer, self._part, self._columns = file, footer, part, columns
        self._shares = thread_count() if request.threads else 1
        largest = max(part.groups, key=footer.group_rows.__getitem__)
        claims, dictionaries = footer.claims[:, largest], footer.dictionary_bytes[:, largest]
        sizes, stored, slots = (
            np.maximum(claims[one], 0).tolist() for one in ("size", "stored", "slots")
        )
        physical = {
            leaf: footer.leaves.column(leaf).physical_type
            for own in columns.values()
            for leaf in own
        }
        decoded = (max(sizes[at], slots[at] * _VALUE_BYTES.get(physical[at], 8)) for at in physical)
        self.row_bytes = sum(decoded) / max(footer.group_rows[largest], 1)
        self._costs = [sum(sizes[at] + slots[at] for at in own) for own in columns.values()]
        self._times = [leaf for leaf, name in physical.items() if name == "INT96"]
        self._encoded = [
            leaf
            for name, (leaf, *_) in columns.items()
            if request.encoded
            and footer.schema.field(name).type in (pa.string(), pa.large_string())
            and 0 < int(dictionaries[leaf]) * sizes[leaf] < _SMALL_DICTIONARY_BYTES * stored[leaf]
        ]

    def batches(self, rows: int) -> Iterator[pa.RecordBatch]:
        """Of at most that many rows."""
        if (unit := self._footer.int96_unit) == "ns" and self._times:
            for coarse in self._batches(rows, self._times, "ms"):
                self._check_nanoseconds_fit(coarse)
        columns = list(self._columns.values())
        streams = [
            self._batches(rows, [leaf for own in columns[share] for leaf in own], unit)
            for share in share_out(self._costs, self._shares)
        ]
        yield from streams[0] if len(streams) == 1 else _side_by_side(streams)

    def _batches(self, rows: int, leaves: list[int], int96_unit: str) -> Iterator[pa.RecordBatch]:
        """pyarrow can begin only with a row group, so it decodes the rows before the part too."""
        is_traced, part, first = _recorder.active is not None, self._part, 0
        with self._file.open(reads_ahead=True) as stream:
            reader = pq.ParquetFile(
                stream,
                metadata=self._footer.metadata,
                read_dictionary=self._encoded,
                buffer_size=_TRACED_READ_BYTES if is_traced else _READ_BUFFER_BYTES,
                pre_buffer=not self._file.is_local,
                coerce_int96_timestamp_unit=int96_unit,
                page_checksum_verification=True,
            ).reader
            batches = reader.iter_batches(rows, part.groups, leaves, use_threads=False)
            while first < part.rows.stop:
                with stage("decode", lambda: {"file": self._file.name}):
                    batch = next(batches, None)
                if batch is None:
                    return
                if first + batch.num_rows > part.rows.start:
                    yield batch[max(part.rows.start - first, 0) : part.rows.stop - first]
                first += batch.num_rows

    def _check_nanoseconds_fit(self, coarse: pa.RecordBatch) -> None:
        """pyarrow reads INT96 as nanoseconds, and lets those outside 1677 to 2262 wrap around."""
        file = self._file.name
        for name, column in zip(coarse.schema.names, coarse.columns, strict=True):
            for times in _leaf_arrays(column):
                if abs(arrow.numbers(times.drop_null())).max(initial=0) >= _MILLISECONDS_THAT_FIT:
                    raise DataError(
                        f"column {name!r} of {file!r} has INT96 times outside the years 1677 "
                        "to 2262. Read them in a coarser unit: rl.open(pyarrow.parquet.read_table("
                        f"{file!r}, coerce_int96_timestamp_unit='us'))"
                    )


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


def _leaf_arrays(array: pa.Array) -> Iterator[pa.Array]:
    array = arrow.decoded(array)
    if array.type.num_fields == 0:
        yield array
    else:
        for child in array.flatten() if pa.types.is_struct(array.type) else [array.values]:
            yield from _leaf_arrays(child)
