"""Vortex files as batches that are planned, and not yet decoded."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from rowlane._decode.batch import AnyBatch, PlannedBatch
from rowlane._decode.columns import Planned
from rowlane._decode.plan import BLOCK
from rowlane._decode.run import Rows
from rowlane._formats.reader import BATCH_ROWS, FileReader, Request, SourceFile, batch_rows
from rowlane._formats.vortex.footer import Footer
from rowlane._formats.vortex.foreign import ForeignFile
from rowlane._formats.vortex.kinds import field_of
from rowlane._formats.vortex.layout import Chunk, Layout, Layouts
from rowlane._formats.vortex.load import MAPPED, Loader
from rowlane._formats.vortex.wire import UnsupportedError
from rowlane._native.files import cannot_shrink
from rowlane._native.memory import Array

# Writers cut chunks at multiples of 8,192 rows, and mostly at powers of two.
FEWEST_PART_ROWS = 1 << 13
LOCAL_PART, REMOTE_PART = (1 << 18, 32 << 20), (1 << 20, 96 << 20)  # the most rows and bytes
FEW_CHUNKS = 64


class VortexReader(FileReader):
    format = "Vortex"
    picks_rows = True

    def __init__(self, file: SourceFile) -> None:
        super().__init__(file)
        with file.ranges() as ranges:
            self.footer = footer = Footer(file.size, ranges.read_at)
        self.layouts, self._foreign = Layouts(footer), ForeignFile(file)
        self._loader = Loader(file, footer.encoding_ids, file.reading)
        theirs = None if all(footer.kinds) and not footer.has_null_rows else self._foreign.schema()
        self.schema = pa.schema(
            theirs.field(number).with_nullable(True)
            if theirs is not None and (kind is None or footer.has_null_rows)
            else field_of(name, kind)
            for number, (name, kind) in enumerate(zip(footer.names, footer.kinds, strict=True))
        )
        most_rows, most_bytes = LOCAL_PART if file.is_local else REMOTE_PART
        fitting = 1 << max(1, most_bytes * footer.rows // file.size).bit_length() - 1
        self._step = min(most_rows, max(FEWEST_PART_ROWS, fitting))
        whole, rest = divmod(footer.rows, self._step)
        self.part_rows = [self._step] * whole + [rest] * bool(rest)

    def _decode(self, part: int, request: Request) -> Iterator[AnyBatch]:
        rows = range(part * self._step, part * self._step + self.part_rows[part])
        # A caller that wants few rows may not come back for the rest.
        window = len(rows) if request.batch_rows >= BATCH_ROWS else request.batch_rows
        for start in range(0, len(rows), window):
            yield from self._batches(rows[start : start + window], request, None)

    def take(self, rows: Array, request: Request) -> Iterator[AnyBatch]:
        with self.file.reading(), contextlib.ExitStack() as stack:
            is_safe = request.is_brief and self.file.is_local
            is_safe = is_safe and stack.enter_context(cannot_shrink(self.file.path))
            self.file.check_unchanged()
            mapping = self._mapping if is_safe else None
            for some in self._at_once(rows, request, mapping is not None):
                for batch in self._batches(some, request, mapping):
                    self.file.check_unchanged()
                    yield batch

    @functools.cached_property
    def _mapping(self) -> pa.Buffer | None:
        with pa.memory_map(self.file.path) as mapped:
            data = mapped.read_buffer()
        self.file.check_unchanged()
        return data

    def _at_once(self, rows: Array, request: Request, is_mapped: bool) -> Iterator[Array]:
        """A part at a time, which bounds memory, unless nearly all plans are in it already."""
        parts = rows // self._step
        if is_mapped and parts[0] != parts[-1]:
            layouts = self._layouts(request.columns)
            chunks = [chunk for layout in layouts.values() for chunk in layout.touched(rows)]
            if MAPPED.count_missing(chunks) <= FEW_CHUNKS:
                yield rows
                return
        yield from np.split(rows, np.flatnonzero(np.diff(parts)) + 1)

    def _layouts(self, columns: Sequence[str]) -> dict[str, Layout]:
        """Of those columns whose layouts we know."""
        layouts = {}
        for name in columns:
            with self.file.reading(name), contextlib.suppress(UnsupportedError):
                layouts[name] = self.layouts.of(name)
        return layouts

    def _batches(
        self, rows: Rows, request: Request, mapping: pa.Buffer | None
    ) -> Iterator[AnyBatch]:
        layouts = self._layouts(request.columns)
        touched = {name: layout.touched(rows) for name, layout in layouts.items()}
        first, stop = rows[0] // self._step * self._step, (rows[-1] // self._step + 1) * self._step
        if isinstance(rows, range):
            first, stop = rows.start, rows.stop

        def is_needed_again(chunk: Chunk) -> bool:
            return mapping is not None or chunk.rows.start < first or chunk.rows.stop > stop

        chunks = list(itertools.chain(*touched.values()))
        loaded = self._loader.load(chunks, is_needed_again, mapping)
        columns = {}
        for name in request.columns:
            planned = {
                c: one for c in touched.get(name, ()) if isinstance(one := loaded[c], Planned)
            }
            if name in layouts and len(planned) == len(touched[name]):
                columns[name] = layouts[name].assembled(planned)
            else:
                with self.file.reading(name):
                    columns[name] = self._foreign.column(name, rows)
        whole = PlannedBatch(columns, rows, self.file.reading)
        step = batch_rows(
            1, round(sum(one.row_bytes for one in layouts.values())), request.batch_rows
        )
        step -= step % BLOCK if step > BLOCK else 0
        for start in range(0, len(rows), step):
            batch = whole[start : start + step] if step < len(rows) else whole
            yield batch if request.encoded else batch.to_arrow()
