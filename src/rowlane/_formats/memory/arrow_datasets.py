"""pyarrow's datasets and scanners. pyarrow reads them, so their schemas and options all hold."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pyarrow as pa

from rowlane._errors import hiding_secrets
from rowlane._formats.memory import arrow_streams
from rowlane._formats.memory.sliced import is_a
from rowlane._formats.outages import patiently
from rowlane._formats.pandas_index import index_of
from rowlane._formats.reader import BATCH_ROWS, FileReader, Reader, Request, batch_rows, runs
from rowlane._formats.source_file import SourceFile
from rowlane._queue.parallel import map_parts
from rowlane._secrets import shown

if TYPE_CHECKING:
    import pyarrow.dataset


def accepts(source: object) -> bool:
    return is_a(source, "pyarrow.dataset", "Dataset", "Scanner")


def pieces(source: pa.dataset.Dataset | pa.dataset.Scanner) -> Iterator[Reader]:
    scanner = source.scanner() if hasattr(source, "scanner") else source
    return arrow_streams.pieces(scanner.to_reader())


def in_place(source: pa.dataset.Dataset) -> list[Reader]:
    """A reader for each file, if footers tell all of the row counts. Otherwise none."""
    if not is_a(source, "pyarrow.dataset", "FileSystemDataset"):
        return []
    try:
        fragments = list(source.get_fragments())
    except ValueError:  # it is filtered
        return []
    if not all(hasattr(one, "row_groups") and one.buffer is None for one in fragments):
        return []
    return map_parts(lambda one: _FragmentReader(one, source.schema), fragments)


class _FragmentReader(FileReader):
    format = "Parquet"

    def __init__(self, fragment: pa.dataset.ParquetFileFragment, schema: pa.Schema) -> None:
        path = fragment.path
        with hiding_secrets(path):
            super().__init__(SourceFile(fragment.filesystem, path, shown(path), path))
        with self.file.reading():
            groups, own = patiently(
                self.name, lambda: (fragment.row_groups, fragment.physical_schema)
            )
        self._fragment, self._united = fragment, schema
        # pyarrow would give nulls for an index that lives in the footer.
        lacked = {index_of(own).name} - set(own.names)
        self.schema = pa.schema([one for one in schema if one.name not in lacked], own.metadata)
        counts = [group.num_rows for group in groups]
        self._parts = [groups[run.start : run.stop] for run in runs(counts, BATCH_ROWS)]
        self.part_rows = [sum(group.num_rows for group in part) for part in self._parts]

    def identity(self) -> None:
        """The dataset's options cannot all be listed, and any of them may change the rows."""

    def _decode(self, part: int, request: Request) -> Iterator[pa.RecordBatch]:
        groups = self._parts[part]
        size = sum(group.total_byte_size for group in groups)
        return self._fragment.subset(row_group_ids=[group.id for group in groups]).to_batches(
            schema=self._united,
            columns=request.columns,
            batch_size=batch_rows(self.part_rows[part], size, request.batch_rows),
            batch_readahead=1,
            use_threads=request.threads,
        )
