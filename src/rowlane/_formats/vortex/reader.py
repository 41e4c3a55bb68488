"""Vortex files as batches that are planned, and not yet decoded."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from rowlane._decode.batch import AnyBatch, PlannedBatch
from rowlane._decode.columns import Planned
from rowlane._decode.plan import BLOCK
from rowlane._decode.run import RowNumbers
from rowlane._formats.reader import BATCH_ROWS, FileReader, Request, batch_rows
from rowlane._formats.source_file import SourceFile
from rowlane._formats.vortex.assembly import Assembly
from rowlane._formats.vortex.footer import Footer
from rowlane._formats.vortex.foreign import ForeignFile
from rowlane._formats.vortex.kinds import field_of
from rowlane._formats.vortex.layout import Layouts, Projection
from rowlane._formats.vortex.load import SCANNED, TAKEN, ChunkLoader, Keeping, keep_all
from rowlane._formats.vortex.plan_cache import PlanCache
from rowlane._formats.vortex.planner import Source
from rowlane._system.memory import Array

FEWEST_PART_ROWS, CHUNK_BYTES = 1 << 13, 1 << 20  # as writers cut their chunks, before compression
LOCAL_PART, REMOTE_PART = (1 << 19, 48 << 20), (1 << 20, 96 << 20)  # the most rows and bytes
PARTS_TO_SHARE, SHARED_PART_ROWS = 4, 1 << 17  # fewer rows would cut chunks of 64-bit numbers
SHARED_PART_BYTES = 8 << 20  # with fewer, a part's Python outweighs what sharing it gains
MOST_DECODED_BYTES = 384 << 20


class VortexReader(FileReader):
    format = "Vortex"
    picks_rows = True

    def __init__(self, file: SourceFile) -> None:
        super().__init__(file)
        with file.ranges() as ranges:
            self.footer = footer = Footer(file.size, ranges.read_at)
        self.layouts, self._foreign = Layouts(file, footer), ForeignFile(file)
        self.source = Source(file, footer.encoding_ids, self.layouts.fields)
        self._loader = ChunkLoader(self.source, self.layouts.chunks)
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
        projection = self.layouts.projection(request.columns)
        # A caller that wants few rows may not come back for the rest.
        window = len(rows) if request.batch_rows >= BATCH_ROWS else request.batch_rows
        for start in range(0, len(rows), window):
            yield from self._batches(rows[start : start + window], projection, request, SCANNED)

    def take(self, rows: Array, request: Request) -> Iterator[AnyBatch]:
        # Many rows are those of a filtered scan, which will not come back to their chunks.
        cache = TAKEN if len(rows) <= BATCH_ROWS else SCANNED
        with self.file.reading():
            self.file.check_unchanged()
            projection = self.layouts.projection(request.columns)
            for some in self._at_once(rows, projection, cache):
                for batch in self._batches(some, projection, request, cache):
                    self.file.check_unchanged()
                    yield batch

    def _at_once(self, rows: Array, projection: Projection, cache: PlanCache) -> list[Array]:
        """Runs of rows whose chunks fit the cache, or lie in one part. That bounds memory."""
        first, last = int(rows[0]) // self._step, int(rows[-1]) // self._step
        if first == last:
            return [rows]
        if not self.source.stored_bytes:  # one row's chunks show how much plans add to them
            self._columns(rows[:1], projection, cache)
        if projection.stored_bytes(rows) * self.source.growth <= cache.capacity:
            return [rows]
        halves = np.split(rows, [rows.searchsorted((first + last + 1) // 2 * self._step)])
        return [some for half in halves for some in self._at_once(half, projection, cache)]

    def _batches(
        self, rows: RowNumbers, projection: Projection, request: Request, cache: PlanCache
    ) -> Iterator[AnyBatch]:
        planned, columns = self._columns(rows, projection, cache), {}
        for name in request.columns:
            if name in planned:
                columns[name] = planned[name]
                continue
            with self.file.reading(name):
                columns[name] = self._foreign.column(name, rows)
        whole = PlannedBatch(columns, rows, self.file.reading)
        # A plan takes no memory for its rows, so a caller with some to spare gets the whole part.
        wanted = self._step if request.batch_rows > BATCH_ROWS else request.batch_rows
        step = batch_rows(1, projection.row_bytes, max(wanted, request.batch_rows))
        step -= step % BLOCK if step > BLOCK else 0
        for start in range(0, len(rows), step):
            batch = whole[start : start + step] if step < len(rows) else whole
            yield from [batch] if request.encoded else batch.to_arrow()

    def _columns(
        self, rows: RowNumbers, projection: Projection, cache: PlanCache
    ) -> dict[str, Planned]:
        """Those in whose chunks we know every encoding."""
        numbers, ends = (one.tolist() for one in projection.touched(rows))
        keeping = keep_all if cache is TAKEN else self._needed_again(rows)
        loaded = self._loader.load(numbers, cache, keeping)
        return Assembly(self.layouts, projection, numbers, ends, loaded).columns()

    def _needed_again(self, rows: RowNumbers) -> Keeping:
        """The chunks with rows that another call of this scan will ask for."""
        start, stop = rows[0], rows[-1] + 1
        if not isinstance(rows, range):  # they are all that is wanted of their parts
            start, stop = start - start % self._step, stop + -stop % self._step
        return lambda chunks: (chunks["start"] < start) | (chunks["stop"] > stop)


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
    if file.is_local:  # so that threads can share a small file too
        share = max((footer.rows - 1) // PARTS_TO_SHARE, int(SHARED_PART_BYTES / stored))
        most_rows = min(most_rows, max(2 ** share.bit_length(), SHARED_PART_ROWS))
    return min(most_rows, 2 ** (int(rows).bit_length() - 1))
