"""Reading features from a selection: all at once, in batches, or by index."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import pyarrow as pa

from rowlane._dataset.selection import Selection
from rowlane._decode.batch import PlannedBatch
from rowlane._features.arrow import from_numpy
from rowlane._features.chunks import Chunk, Part, row_count
from rowlane._features.columns import Columns
from rowlane._features.encode import encode, encode_into
from rowlane._features.kinds.base import Feature
from rowlane._features.output import Batch, Output, Outputs, deliver, slice_rows
from rowlane._features.ragged import Ragged, offsets_of
from rowlane._features.resolve import source_columns
from rowlane._formats.reader import BATCH_ROWS
from rowlane._queue import Steps, WorkerPool, run_parts
from rowlane._system.memory import Array
from rowlane._types import TorchDevice
from rowlane.trace._spans import stage

READ_ROWS = 1 << 17  # each batch brings every column's dictionary back into the cache


class Scanner:
    _scanned_rows = BATCH_ROWS

    def __init__(
        self, features: Mapping[str, Feature], names: Columns, device: TorchDevice | None
    ) -> None:
        self._features, self._names, self._device = features, names, device
        self.columns = source_columns(features.values(), names)

    def _write(self, output: Output, start: int, chunk: Chunk) -> None:
        rows = len(chunk.positions)
        with stage("batch", lambda: {"first": int(chunk.positions[0]), "rows": rows}):
            for name, feature in self._features.items():
                if isinstance(chunk.batch, PlannedBatch) and not feature.is_ragged:
                    encode_into(
                        output.arrays[name][start : start + rows], feature, chunk, self._names
                    )
                    continue
                encoded = encode(feature, chunk, self._names)
                with stage("assemble"):
                    output.write(name, start, encoded)

    def _fill(self, output: Output, parts: list[Part], positions: Array | None = None) -> None:
        def convert(part: Part) -> Steps:
            for chunk in part.read(self.columns, batch_rows=READ_ROWS):
                start, rows = chunk.positions[0], len(chunk.positions)
                if positions is not None:
                    chunk = chunk._replace(positions=positions[start : start + rows])
                self._write(output, start, chunk)
                yield rows

        run_parts(convert, parts, label="Reading", total=row_count(parts))

    def _output(self, rows: int, out: Outputs | None = None) -> Output:
        return Output(self._features, rows, out, self._device)

    def read(self, selection: Selection, out: Outputs | None) -> Batch:
        output = self._output(selection.rows, out)
        self._fill(output, selection.parts())
        return output.finish()

    def take(self, selection: Selection, indices: Array) -> Batch:
        """Decodes each distinct row once, in file order, and then puts them in the caller's."""
        positions, order = np.unique(indices, return_inverse=True)
        output = Output(self._features, len(positions), None, None)
        self._fill(output, selection.parts_at(positions), positions)
        return self._delivered(
            {name: _take(values, order) for name, values in output.collected().items()}
        )

    def scan(self, selection: Selection, batch_rows: int) -> Iterator[Batch]:
        """Decodes one step ahead of the caller."""
        chunks = (
            chunk
            for part in selection.parts(serial=True)
            for chunk in part.read(self.columns, batch_rows=self._scanned_rows)
        )
        blocks = self._blocks(chunks, batch_rows)

        def scan_ahead() -> tuple[int, Batch] | None:
            return next(blocks, None)

        queue = WorkerPool("scan", workers=1)
        try:
            ahead = queue.submit(scan_ahead)
            while (block := ahead.result()) is not None:
                ahead = queue.submit(scan_ahead)
                rows, arrays = block
                for start in range(0, rows, batch_rows):
                    stop = min(rows, start + batch_rows)
                    yield self._delivered(
                        {name: slice_rows(one, start, stop) for name, one in arrays.items()}
                    )
        finally:
            queue.close_later()

    def _blocks(self, chunks: Iterable[Chunk], batch_rows: int) -> Iterator[tuple[int, Batch]]:
        """Whole numbers of batches, so that small batches share the cost of one conversion."""
        pending: list[Chunk] = []
        rows = 0
        for chunk in chunks:
            pending.append(chunk)
            rows += len(chunk.positions)
            if rows >= batch_rows:
                spare = rows % batch_rows
                cut = len(chunk.positions) - spare
                pending[-1] = chunk.cut(slice(cut))
                yield self._block(pending, rows - spare)
                pending = [chunk.cut(slice(cut, None))] if spare else []
                rows = spare
        if rows:
            yield self._block(pending, rows)

    def _block(self, chunks: list[Chunk], rows: int) -> tuple[int, Batch]:
        output = self._output(rows)
        for chunk in chunks:
            self._write(output, chunk.positions[0] - chunks[0].positions[0], chunk)
        return rows, output.collected()

    def _delivered(self, arrays: Batch) -> Batch:
        return {
            name: deliver(arrays[name], str(feature.dtype), self._device)
            for name, feature in self._features.items()
        }


def _take(values: Array | Ragged | pa.Array, order: Array) -> Array | Ragged | pa.Array:
    if isinstance(values, pa.Array):
        return values.take(from_numpy(order))
    if not isinstance(values, Ragged):
        return values.take(order, axis=0)
    lengths = values.lengths[order]
    offsets = offsets_of(lengths)
    items = np.arange(offsets[-1]) + np.repeat(values.offsets[order] - offsets[:-1], lengths)
    return Ragged(values.values.take(items, axis=0), offsets)
