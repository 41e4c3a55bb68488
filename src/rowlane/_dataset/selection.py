"""Which rows of a table belong to a dataset, at one bit a row, and how to read just those."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rowlane._dataset.narrowing import Step
from rowlane._dataset.union import Piece, Union, no_columns
from rowlane._features import arrow
from rowlane._features.encode import Chunk, Part
from rowlane._formats.reader import BATCH_ROWS, Request
from rowlane._native.memory import Array
from rowlane._native.threads import thread_count
from rowlane._queue import Steps, run_parts
from rowlane.trace import _recorder


class Kept(NamedTuple):
    """The rows of one piece that are in."""

    piece: Piece
    rows: int
    bitmap: Array | None = None

    def mask(self) -> Array:
        if self.bitmap is None:
            return np.ones(self.piece.rows, bool)
        return np.unpackbits(self.bitmap, count=self.piece.rows).view(bool)

    def narrowed(self, keeps: Array) -> Kept:
        """Keeps those of its rows that `keeps` indexes."""
        mask, inner = self.mask(), np.zeros(self.rows, bool)
        inner[keeps] = True
        if self.bitmap is None:
            mask = inner
        else:
            mask[mask.copy()] = inner
        rows = int(np.count_nonzero(mask))
        return Kept(self.piece, rows, None if rows == self.piece.rows else np.packbits(mask))


class Selection:
    def __init__(self, union: Union, kept: list[Kept] | None = None) -> None:
        self._union = union
        if kept is None:
            kept = [Kept(piece, piece.rows) for piece in union.pieces]
        self._kept = [one for one in kept if one.rows]
        self._starts = [0, *itertools.accumulate(one.rows for one in self._kept)]
        self.rows = self._starts[-1]

    def parts(self, *, serial: bool = False, dictionaries: bool = True) -> list[Part]:
        """`serial` says that they will be read one at a time, which leaves cores to spare."""
        threads, count = thread_count(), len(self._kept)
        spare = threads > 1 and (serial or count < 4 * threads)
        request = Request([], spare, dictionaries)
        return [
            Part(start, start + kept.rows, functools.partial(self._read, kept, start, request))
            for kept, start in zip(self._kept, self._starts, strict=False)
        ]

    def _read(
        self,
        kept: Kept,
        start: int,
        request: Request,
        columns: list[str],
        batch_rows: int = BATCH_ROWS,
    ) -> Iterator[Chunk]:
        mask = None if kept.bitmap is None else kept.mask()
        stop = start + kept.rows
        if batch_rows < BATCH_ROWS:  # the caller wants that many to be left after the mask
            batch_rows = min(BATCH_ROWS, batch_rows * kept.piece.rows // kept.rows)
        for batch in self._union.read(
            kept.piece, request._replace(columns=columns, batch_rows=batch_rows)
        ):
            if mask is not None:
                here, mask = mask[: batch.num_rows], mask[batch.num_rows :]
                batch = _filter(batch, here)
            if batch.num_rows:
                if (recorder := _recorder.active) is not None:
                    recorder.count("rows scanned", batch.num_rows)
                positions = range(start, start := start + batch.num_rows)
                yield Chunk(batch, positions, f"in {kept.piece.reader.name!r}")
            if mask is not None and start == stop:
                return

    def narrowed(self, step: Step) -> Selection:
        parts, result = self.parts(dictionaries=False), list(self._kept)

        def decide(number: int) -> Steps:
            verdicts = []
            for chunk in parts[number].read(step.columns):
                verdicts.append(step.keeps(chunk))
                yield len(chunk.positions)
            result[number] = result[number].narrowed(np.concatenate(verdicts))

        run_parts(decide, range(len(parts)), label="Selecting rows", total=self.rows)
        return Selection(self._union, result)

    def only(self, positions: Array) -> Selection:
        """The rows at sorted, distinct positions."""
        cuts = np.searchsorted(positions, self._starts)
        kept = [
            one.narrowed(positions[first:last] - start)
            for one, start, first, last in zip(
                self._kept, self._starts, cuts, cuts[1:], strict=False
            )
            if first < last
        ]
        return Selection(self._union, kept)


def _filter(batch: pa.RecordBatch, mask: Array) -> pa.RecordBatch:
    if batch.num_columns == 0:
        return no_columns(int(np.count_nonzero(mask)))
    return batch if mask.all() else batch.filter(arrow.from_numpy(mask))
