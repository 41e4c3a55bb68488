"""Splits the time of a Parquet batch into reading, decompressing and decoding, for traces.

pyarrow does all three in one call. Reads can be timed. To estimate the decompression, a sample of
the pages is decompressed a second time.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from rowlane._formats.reader import SourceFile, trace_read
from rowlane.trace import _recorder
from rowlane.trace._events import now, text
from rowlane.trace._spans import past_span, stage

SAMPLE_EVERY = 8
_HEADER_BYTES = 4096
_CODECS = {"LZ4": "lz4_raw"}  # the others have the same name in both places
# Thrift's compact protocol, and the fields of a PageHeader.
_STOP, _BOOLS, _INTEGERS, _BINARY, _STRUCT = 0, (1, 2), (4, 5, 6), 8, 12
_SIZE, _STORED_SIZE, _DICTIONARY_HEADER, _V2_HEADER = 2, 3, 7, 8
_V2_LEVEL_SIZES, _V2_IS_COMPRESSED = (5, 6), 7


class BatchTimer:
    def __init__(self, file: SourceFile) -> None:
        self._file, self._reading, self._bytes = file, 0, 0

    def on_read(self, start: int, stop: int, size: int) -> None:
        if self._file.is_local:
            self._reading, self._bytes = self._reading + stop - start, self._bytes + size
        else:  # read ahead on pyarrow's threads
            trace_read(start, stop, size)

    def traced(
        self, batches: Iterator[pa.RecordBatch], groups: Iterable[Any], leaves: list[int]
    ) -> Iterator[pa.RecordBatch]:
        """Emits a batch's three totals one after another, though in truth they interleave."""
        file, spent, rows = self._file, 0.0, 0
        with stage("estimate"), file.filesystem.open_input_file(file.path) as stream:
            for group in groups if file.is_local else ():
                rows += group.num_rows
                spent += sum(
                    _decompression_nanoseconds(stream, group.column(leaf)) for leaf in leaves
                )
        while True:
            start, self._reading, self._bytes = now(), 0, 0
            if (batch := next(batches, None)) is None:
                return
            if (recorder := _recorder.active) is not None:
                stop, read = now(), start + self._reading
                decompressed = min(read + int(spent * batch.num_rows / max(rows, 1)), stop - 2)
                if self._bytes:
                    trace_read(start, read, self._bytes)
                if decompressed > read + 1:
                    past_span(recorder, "decompress", read + 1, decompressed, estimated=True)
                past_span(
                    recorder,
                    "decode",
                    decompressed + 1,
                    stop,
                    file=text(file.name),
                    rows=batch.num_rows,
                )
            yield batch


def _decompression_nanoseconds(stream: pa.NativeFile, chunk: Any) -> float:
    """0 if there is nothing to decompress, or no way to tell."""
    if chunk.compression == "UNCOMPRESSED":
        return 0
    dictionary_time = sampled_time = sampled_bytes = data_bytes = 0
    try:
        codec = pa.Codec(_CODECS.get(chunk.compression, chunk.compression))
        for number, (at, stored, size, is_dictionary) in enumerate(_pages(stream, chunk)):
            data_bytes += size * (not is_dictionary)
            if number < 2 or number % SAMPLE_EVERY == 0:
                body = stream.read_at(stored, at)
                start = now()
                codec.decompress(body, size)
                if is_dictionary:
                    dictionary_time += now() - start
                else:
                    sampled_time, sampled_bytes = sampled_time + now() - start, sampled_bytes + size
    except (pa.ArrowException, OSError, LookupError, TypeError, ValueError, RuntimeError):
        return 0  # whether the file is damaged is for the reader to say
    return dictionary_time + sampled_time * data_bytes / max(sampled_bytes, 1)


def _pages(stream: pa.NativeFile, chunk: Any) -> Iterator[tuple[int, int, int, bool]]:
    """Where each page's compressed bytes lie, their size before and after, and its kind."""
    at = chunk.dictionary_page_offset or chunk.data_page_offset
    end = at + chunk.total_compressed_size
    while at < end:
        head = stream.read_at(min(_HEADER_BYTES, end - at), at)
        rest = iter(head)
        header = _struct(rest)
        at += len(head) - operator.length_hint(rest)
        stored, size, details = header[_STORED_SIZE], header[_SIZE], header.get(_V2_HEADER, {})
        if not 0 <= stored <= end - at or not 0 <= size <= chunk.total_uncompressed_size:
            raise ValueError("a page leaves its chunk")
        levels = sum(details.get(field, 0) for field in _V2_LEVEL_SIZES)
        if details.get(_V2_IS_COMPRESSED, True) and size > levels:
            yield at + levels, stored - levels, size - levels, _DICTIONARY_HEADER in header
        at += stored


def _struct(data: Iterator[int]) -> dict[int, Any]:
    fields: dict[int, Any] = {}
    field = 0
    while (tag := next(data)) != _STOP:
        field, kind = field + (tag >> 4), tag & 15
        if kind in _BOOLS:
            fields[field] = kind == _BOOLS[0]
        elif kind in _INTEGERS:
            fields[field] = (zigzag := _varint(data)) >> 1 ^ -(zigzag & 1)
        elif kind == _STRUCT:
            fields[field] = _struct(data)
        elif kind == _BINARY:
            for _ in range(_varint(data)):
                next(data)
        else:
            raise ValueError("page headers have no such field")
    return fields


def _varint(data: Iterator[int]) -> int:
    value = shift = 0
    while (byte := next(data)) >= 128:
        value, shift = value | (byte & 127) << shift, shift + 7
    return value | byte << shift
