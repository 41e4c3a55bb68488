"""Which rows of a table belong to a dataset, at one bit a row, and how to read just those."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from rowlane._dataset.narrowing import Step
from rowlane._dataset.union import Piece, Union
from rowlane._features.chunks import Chunk, Part
from rowlane._features.sparse.column import is_sparse
from rowlane._formats.reader import BATCH_ROWS, Request
from rowlane._queue import Steps
from rowlane._queue.ranks import Ranks
from rowlane._system.memory import Array
from rowlane._system.threads import thread_count
from rowlane.trace import _recorder

DENSE_VALUES = 1 << 22
"""About the most that one chunk expands from sparse columns."""


class Kept(NamedTuple):
    """The rows of one piece that are in."""

    piece: Piece
    rows: int
    bitmap: Array | None = None

    def mask(self) -> Array:
        if self.bitmap is None:
            return np.ones(self.piece.rows, bool)
        return np.unpackbits(self.bitmap, count=self.piece.rows).view(bool)

    def picked(self) -> Array | None:
        """As rows of the reader; None if all are in."""
        first = self.piece.reader.part_starts[self.piece.part]
        return None if self.bitmap is None else np.flatnonzero(self.mask()) + first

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
        self._sparse_widths = {
            one.name: one.type.width for one in union.schema if is_sparse(one.type)
        }

    def parts(self, *, serial: bool = False, encoded: bool = True) -> list[Part]:
        """`serial` says that they will be read one at a time, which leaves cores to spare."""
        self._union.prepare()
        request = Request([], _has_spare_cores(1 if serial else len(self._kept)), encoded)
        return [
            Part(
                start,
                start + one.rows,
                functools.partial(self._read, one.piece, one.picked, start, request),
            )
            for one, start in zip(self._kept, self._starts, strict=False)
        ]

    def parts_at(self, positions: Array) -> list[Part]:
        """Just the rows at sorted, distinct positions."""
        self._union.prepare()
        cuts = np.searchsorted(positions, self._starts)
        groups: list[tuple[Piece, list[Array], int]] = []
        for number in np.flatnonzero(np.diff(cuts)).tolist():
            kept, (first, last) = self._kept[number], cuts[number : number + 2].tolist()
            reader, inner = kept.piece.reader, positions[first:last] - self._starts[number]
            picked = kept.picked()
            rows = inner + reader.part_starts[kept.piece.part] if picked is None else picked[inner]
            follows = (
                groups and groups[-1][0].reader is reader and last - groups[-1][2] <= BATCH_ROWS
            )
            if follows and reader.picks_rows:
                groups[-1][1].append(rows)
            else:
                groups.append((kept.piece, [rows], first))
        request = Request([], _has_spare_cores(len(groups)), encoded=True)
        parts = []
        for piece, rows_of_each, start in groups:
            joined = functools.partial(np.concatenate, rows_of_each)
            read = functools.partial(self._read, piece, joined, start, request)
            parts.append(Part(start, start + sum(map(len, rows_of_each)), read))
        return parts

    def _read(
        self,
        piece: Piece,
        picked: Callable[[], Array | None],
        start: int,
        request: Request,
        columns: list[str],
        batch_rows: int = BATCH_ROWS,
        expands: bool = True,
    ) -> Iterator[Chunk]:
        request = request._replace(columns=columns, batch_rows=batch_rows)
        widths = self._sparse_widths if expands and request.encoded else {}
        width = sum(own for name, own in widths.items() if name in columns)
        for batch in self._union.read(piece, request, picked()):
            if batch.num_rows:
                if (recorder := _recorder.active) is not None:
                    recorder.count("rows scanned", batch.num_rows)
                positions = range(start, start := start + batch.num_rows)
                chunk = Chunk(batch, positions, f"in {piece.reader.name!r}")
                step = DENSE_VALUES // width + 1 if width else len(positions)
                yield from chunk.pieces(range(0, len(positions), step))

    def narrowed(self, step: Step, ranks: Ranks) -> Selection:
        parts, result = self.parts(encoded=False), list(self._kept)
        columns = step.columns(self._union)

        def decide(number: int) -> Steps:
            verdicts = []
            for chunk in parts[number].read(columns):
                verdicts.append(step.keeps(chunk, self._union))
                yield len(chunk.positions)
            result[number] = result[number].narrowed(np.concatenate(verdicts))

        own = ranks.run(decide, [one.rows for one in self._kept], label="Selecting rows")
        outcomes = ranks.join([(one.rows, one.bitmap) for one in result], own)
        pairs = zip(self._kept, outcomes, strict=True)
        return Selection(self._union, [Kept(one.piece, *outcome) for one, outcome in pairs])


def _has_spare_cores(parts: int) -> bool:
    return thread_count() > 1 and parts < 4 * thread_count()
