"""Arrow IPC, as a file (Feather) or as a stream saved to a file."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import pyarrow as pa

from rowlane._formats.reader import (
    BATCH_BYTES,
    BATCH_ROWS,
    FileReader,
    Request,
    batch_rows,
    batches_of,
    runs,
)
from rowlane._formats.source_file import SourceFile
from rowlane.trace._spans import stage

_CONTINUATION = b"\xff" * 4
_TRAILER = 10  # the footer's size, and the magic
_FARTHEST_ROOT = 64
_BATCHES_A_PART = 4  # of rows so large that bytes bound a batch


def is_stream(head: bytes, size: int) -> bool:
    """Before Arrow 0.15 a stream had no mark, and began with its schema's size and root."""
    length, root = _number(head[:4]), _number(head[4:8])
    is_old = 4 <= root <= _FARTHEST_ROOT and root < length < size and not (length % 4 or root % 4)
    return head.startswith(_CONTINUATION) or is_old


def _number(data: bytes) -> int:
    return int.from_bytes(data, "little")


class IpcReader(FileReader):
    format = "Arrow IPC"

    def __init__(self, file: SourceFile, *, seekable: bool) -> None:
        super().__init__(file)
        self._seekable = seekable
        self._overlay: tuple[int, bytes] | None = None
        with file.open() as stream:
            try:
                self.schema = self._open(stream, []).schema
            except pa.ArrowNotImplementedError:
                self._disguise_wide_integers()
                self.schema = self._open(stream, []).schema
            # Only the batches know their lengths, and one column is enough to ask them.
            counts = [batch.num_rows for batch in self._batches(stream, self.schema.names[:1])]
        rows = batch_rows(sum(counts), file.size // _BATCHES_A_PART)
        self._runs = runs(counts, rows) if seekable else [range(len(counts))]
        self.part_rows = [sum(counts[run.start : run.stop]) for run in self._runs]

    def _disguise_wide_integers(self) -> None:
        from rowlane._formats import wide_integers

        with self.file.ranges() as ranges:
            if self._seekable:
                size = _number(ranges.read_at(self.file.size - _TRAILER, 4))
                start, disguise = self.file.size - _TRAILER - size, wide_integers.in_footer
            else:
                head = ranges.read_at(0, 8)
                size = 8 + _number(head[4:]) if head[:4] == _CONTINUATION else 4 + _number(head[:4])
                start, disguise = 0, wide_integers.in_message
            metadata, self.unavailable = disguise(ranges.read_at(start, size), self.name)
        self._overlay = start, metadata

    def _open(
        self, stream: pa.NativeFile, fields: list[int], threads: bool = False
    ) -> pa.ipc.RecordBatchFileReader | pa.RecordBatchReader:
        stream.seek(0)
        if self._overlay is not None:
            stream = pa.PythonFile(_Overlaid(stream, *self._overlay), "r")
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=threads)
        return (pa.ipc.open_file if self._seekable else pa.ipc.open_stream)(stream, options=options)

    def _batches(
        self,
        stream: pa.NativeFile,
        columns: list[str],
        run: range | None = None,
        threads: bool = False,
    ) -> Iterable[pa.RecordBatch]:
        reader = self._open(stream, [self.schema.names.index(name) for name in columns], threads)
        if not self._seekable:
            return reader
        return map(reader.get_batch, range(reader.num_record_batches) if run is None else run)

    def _decode(self, part: int, request: Request) -> Iterator[pa.RecordBatch]:
        pending: list[pa.RecordBatch] = []
        rows = size = 0
        with self.file.open() as stream:
            batches = iter(
                self._batches(stream, request.columns, self._runs[part], request.threads)
            )
            while True:
                with stage("decompress"):  # all that IPC needs, if anything
                    batch = next(batches, None)
                if batch is None:
                    break
                with stage("decode"):
                    batch.validate(full=True)  # IPC hands over offsets exactly as they are stored
                pending.append(batch)
                rows, size = rows + batch.num_rows, size + batch.get_total_buffer_size()
                if rows >= BATCH_ROWS // 4 or size >= BATCH_BYTES:
                    yield from batches_of(pa.Table.from_batches(pending))
                    pending, rows, size = [], 0, 0
        if pending:
            yield from batches_of(pa.Table.from_batches(pending))


class _Overlaid:
    """A file in which some bytes read as others."""

    def __init__(self, stream: pa.NativeFile, start: int, data: bytes) -> None:
        self._stream, self._start, self._data = stream, start, data
        self.seek, self.tell, self.closed = stream.seek, stream.tell, False

    def read(self, size: int | None = None) -> bytes:
        at, data = self._start - self.tell(), self._stream.read(size)
        first, stop = max(at, 0), min(at + len(self._data), len(data))
        if first >= stop:
            return data
        return data[:first] + self._data[first - at : stop - at] + data[stop:]

    def close(self) -> None:
        """The stream's owner closes it."""
