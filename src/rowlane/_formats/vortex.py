"""Vortex, through vortex-data."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from rowlane._errors import MissingPackageError
from rowlane._formats.reader import FileReader, Request, SourceFile, batch_rows, batches_of
from rowlane.trace._spans import stage

_TYPICAL_COMPRESSION = 4
_BATCHES_A_PART = 2  # the default writer's chunks hold two batches of 64-bit values


class VortexReader(FileReader):
    format = "Vortex"

    def __init__(self, file: SourceFile) -> None:
        super().__init__(file)
        self._footer = None
        with self._open() as opened:
            self._footer, rows = opened.footer, len(opened)
            self.schema = opened.dtype.to_arrow_schema()
            ends = [stop for _, stop in opened.splits()]
        step = _BATCHES_A_PART * batch_rows(rows, _TYPICAL_COMPRESSION * file.size)
        self._bounds = [0]
        for end in ends:
            if end - self._bounds[-1] >= step or end == rows:
                self._bounds.append(end)
        self.part_rows = [stop - start for start, stop in itertools.pairwise(self._bounds)]
        if self._bounds[-1] != rows or min(self.part_rows, default=0) < 0:
            raise ValueError("its layout and its footer disagree on the number of rows")

    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            import vortex
        except ImportError as error:
            raise MissingPackageError(
                f"reading {self.name!r} needs vortex-data. Install it."
            ) from error
        with self.file.ranges() as ranges:
            yield vortex.open_readable(
                ranges,
                footer=self._footer,
                concurrency=1 if self.file.is_local else None,
                without_segment_cache=True,
            )

    def _decode(self, part: int, request: Request) -> Iterator[pa.RecordBatch]:
        rows = self._bounds[part], self._bounds[part + 1]
        with stage("decode"), self._open() as opened:
            # `to_arrow()` would be shorter, but there a panic on a damaged file aborts the process.
            scan = opened.to_repeated_scan(request.columns).execute(row_range=rows)
            table = scan.read_all().to_arrow_table()
            table.validate(full=True)
        yield from batches_of(table)
