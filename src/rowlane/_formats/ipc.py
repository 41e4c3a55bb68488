"""Arrow IPC, as a file (Feather) or as a stream saved to a file."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import pyarrow as pa

from rowlane._formats.reader import BATCH_ROWS, FileReader, Request, SourceFile, batches_of, runs
from rowlane.trace._spans import stage


class IpcReader(FileReader):
    format = "Arrow IPC"

    def __init__(self, file: SourceFile, *, seekable: bool) -> None:
        super().__init__(file)
        self._seekable = seekable
        with file.open() as stream:
            self.schema = self._open(stream, []).schema
            # Only the batches know their lengths, and one column is enough to ask them.
            counts = [batch.num_rows for batch in self._batches(stream, self.schema.names[:1])]
        self._runs = runs(counts, BATCH_ROWS) if seekable else [range(len(counts))]
        self.part_rows = [sum(counts[run.start : run.stop]) for run in self._runs]

    def _open(
        self, stream: pa.NativeFile, fields: list[int], threads: bool = False
    ) -> pa.ipc.RecordBatchFileReader | pa.RecordBatchReader:
        stream.seek(0)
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
        rows = 0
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
                rows += batch.num_rows
                if rows >= BATCH_ROWS // 4:
                    yield from batches_of(pa.Table.from_batches(pending))
                    pending, rows = [], 0
        if pending:
            yield from batches_of(pa.Table.from_batches(pending))
