"""Vortex files as batches that are planned, and not yet decoded."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from rowlane._decode.batch import AnyBatch, PlannedBatch
from rowlane._decode.plan import BLOCK
from rowlane._decode.run import RowNumbers
from rowlane._formats.reader import BATCH_ROWS, FileReader, Request, SourceFile, batch_rows
from rowlane._formats.vortex.footer import Footer
from rowlane._formats.vortex.foreign import ForeignFile
from rowlane._formats.vortex.kinds import field_of
from rowlane._formats.vortex.layout import ColumnLayout, Layouts, StoredChunk
from rowlane._formats.vortex.load import SCANNED, TAKEN, ChunkPlanner
from rowlane._formats.vortex.plan_cache import PlanCache
from rowlane._formats.vortex.wire import UnsupportedError
from rowlane._system.memory import Array

FEWEST_PART_ROWS, CHUNK_BYTES = 1 << 13, 1 << 20  # as writers cut their chunks, before compression
LOCAL_PART, REMOTE_PART = (1 << 19, 48 << 20), (1 << 20, 96 << 20)  # the most rows and bytes
MOST_DECODED_BYTES = 384 << 20
FEW_CHUNKS = 64

Touched: TypeAlias = dict[str, tuple[ColumnLayout, list[StoredChunk]]]


class VortexReader(FileReader):
    format = "Vortex"
    picks_rows = True

    def __init__(self, file: SourceFile) -> None:
        super().__init__(file)
        with file.ranges() as ranges:
            self.footer = footer = Footer(file.size, ranges.read_at)
        self.layouts, self._foreign = Layouts(footer), ForeignFile(file)
        self._known: dict[str, ColumnLayout | None] = {}
        self._planner = ChunkPlanner(file, footer.encoding_ids)
        self.schema = self._schema()
        self._step = _part_rows(footer, file)
        whole, rest = divmod(footer.rows, self._step)
        self.part_rows = [self._step] * whole + [rest] * bool(rest)

    def _schema(self) -> pa.Schema:
        footer = self.footer
        theirs = functools.cache(self._foreign.schema)
        fields = [
            theirs().field(number) if kind is None else field_of(name, kind)
            for number, (name, kind) in enumerate(zip(footer.names, footer.kinds, strict=True))
        ]
        return pa.schema(
            [one.with_nullable(True) for one in fields] if footer.has_null_rows else fields
        )

    def _decode(self, part: int, request: Request) -> Iterator[AnyBatch]:
        rows = range(part * self._step, part * self._step + self.part_rows[part])
        layouts = self._layouts(request.columns)
        # A caller that wants few rows may not come back for the rest.
        window = len(rows) if request.batch_rows >= BATCH_ROWS else request.batch_rows
        for start in range(0, len(rows), window):
            some = rows[start : start + window]
            yield from self._batches(some, _touched(layouts, some), request, SCANNED)

    def take(self, rows: Array, request: Request) -> Iterator[AnyBatch]:
        # Many rows are those of a filtered scan, which will not come back to their chunks.
        cache = TAKEN if len(rows) <= BATCH_ROWS else SCANNED
        with self.file.reading():
            self.file.check_unchanged()
            for some, touched in self._at_once(rows, self._layouts(request.columns), cache):
                for batch in self._batches(some, touched, request, cache):
                    self.file.check_unchanged()
                    yield batch

    def _at_once(
        self, rows: Array, layouts: dict[str, ColumnLayout], cache: PlanCache
    ) -> Iterator[tuple[Array, Touched]]:
        """A part at a time, which bounds memory, unless nearly all plans are in it already."""
        touched = _touched(layouts, rows)
        if cache.count_missing(_chunks_of(touched)) <= FEW_CHUNKS:
            yield rows, touched
            return
        for some in np.split(rows, np.flatnonzero(np.diff(rows // self._step)) + 1):
            yield some, _touched(layouts, some)

    def _layouts(self, columns: Sequence[str]) -> dict[str, ColumnLayout]:
        """Of those columns whose layouts we know."""
        for name in columns:
            if name not in self._known:
                with self.file.reading(name):
                    self._known[name] = self._try_layout(name)
        return {name: found for name in columns if (found := self._known[name])}

    def _try_layout(self, name: str) -> ColumnLayout | None:
        try:
            return self.layouts.parse(name)
        except UnsupportedError:
            return None

    def _batches(
        self, rows: RowNumbers, touched: Touched, request: Request, cache: PlanCache
    ) -> Iterator[AnyBatch]:
        chunks = _chunks_of(touched)
        kept = chunks if cache is TAKEN else self._needed_again(chunks, rows)
        loaded = self._planner.plans(chunks, kept, cache)
        columns = {}
        for name in request.columns:
            try:
                layout, own = touched[name]
                columns[name] = layout.assembled(own, loaded)
            except (KeyError, UnsupportedError):
                with self.file.reading(name):
                    columns[name] = self._foreign.column(name, rows)
        whole = PlannedBatch(columns, rows, self.file.reading)
        row_bytes = round(sum(layout.row_bytes for layout, _ in touched.values()))
        # A plan takes no memory for its rows, so a caller with some to spare gets the whole part.
        wanted = self._step if request.batch_rows > BATCH_ROWS else request.batch_rows
        step = batch_rows(1, row_bytes, max(wanted, request.batch_rows))
        step -= step % BLOCK if step > BLOCK else 0
        for start in range(0, len(rows), step):
            batch = whole[start : start + step] if step < len(rows) else whole
            yield from [batch] if request.encoded else batch.to_arrow()

    def _needed_again(self, chunks: list[StoredChunk], rows: RowNumbers) -> list[StoredChunk]:
        """Those with rows that another call of this scan will ask for."""
        start, stop = rows[0], rows[-1] + 1
        if not isinstance(rows, range):  # they are all that is wanted of their parts
            start, stop = start - start % self._step, stop + -stop % self._step
        return [chunk for chunk in chunks if chunk.rows.start < start or chunk.rows.stop > stop]


def _part_rows(footer: Footer, file: SourceFile) -> int:
    """A power of two, as most chunks have. It depends on the file alone, not on the threads."""
    most_rows, most_bytes = LOCAL_PART if file.is_local else REMOTE_PART
    stored = file.size / max(footer.rows, 1)
    decoded = max(stored, sum(kind.row_bytes for kind in footer.kinds if kind))
    # With less than a chunk of each column, a wide table's chunks would be read over and over.
    rows = max(
        min(most_bytes / stored, MOST_DECODED_BYTES / decoded),
        len(footer.kinds) * CHUNK_BYTES / decoded,
        FEWEST_PART_ROWS,
    )
    return min(most_rows, 2 ** (int(rows).bit_length() - 1))


def _touched(layouts: dict[str, ColumnLayout], rows: RowNumbers) -> Touched:
    return {name: (layout, layout.touched(rows)) for name, layout in layouts.items()}


def _chunks_of(touched: Touched) -> list[StoredChunk]:
    return [chunk for _, own in touched.values() for chunk in own]
