"""Plans and their compressed bytes in one block of 64-bit words, which crosses the bus in one copy.

The first word is where the kernel reports a failure. Data follows, then steps, chunks and tiles.
A step's `data` counts bytes of the buffer. Its `keys` and `table` count words of the tables, which
the device decodes first.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rowlane._decode import cpu_copy, plan
from rowlane._decode.plan import BLOCK, DecodePlan, DecodeStep
from rowlane._decode.run import ChunkPlan, OutputColumn, RowNumbers
from rowlane._system.memory import Array, address, frozen

CHUNK = "first_step", "end_step", "first", "stop", "shift", "picks", "out"
"""Fills the places from `first` to `stop` of the column that begins at value `out`.

Its row for a place is that place, or the pick there, plus `shift`.
"""

ALIGNMENT = 128  # a row of FastLanes words is then one memory transaction


class TileRange(NamedTuple):
    """Tiles that depend on none of each other, by their word in the buffer."""

    first: int
    count: int  # type: ignore[assignment]


class _Table(NamedTuple):
    word: int
    level: int
    """One more than that of the tables that it needs."""


class PlanBuffer:
    def __init__(self, outputs: Sequence[OutputColumn], rows: RowNumbers, span: int) -> None:
        self._steps: list[tuple[int, ...]] = []
        self._chunks: list[tuple[int, ...]] = []
        self._levels: list[int] = []
        self._copies: list[tuple[int, int, int]] = []
        self._tables: dict[DecodePlan, _Table] = {}
        self._size, self.table_words = ALIGNMENT, 0
        self._rows = rows if isinstance(rows, range) else frozen(rows)
        self._span, self._picks = span, 0
        if not isinstance(self._rows, range):
            self._picks = self._carry(address(self._rows), self._rows.nbytes) // 8
        for column, output in enumerate(outputs):
            for piece in output.pieces:
                self._add_piece(column, output, piece)

        chunks = np.array(self._chunks, np.int64).reshape(-1, len(CHUNK))
        tiles, counts = _tiles(chunks, np.array(self._levels))
        self._index = np.concatenate([np.array(self._steps, np.int64), chunks, tiles], axis=None)
        self.steps = self._size // 8
        self.chunks = self.steps + len(self._steps) * len(plan.Step._fields)
        self.words = self.steps + len(self._index)
        firsts = self.chunks + chunks.size + np.cumsum(counts) - counts
        self.output, *self.tables = map(TileRange, firsts.tolist(), counts.tolist())

    def write(self, words: Array) -> None:
        """The outputs must still be alive."""
        words[0], words[self.steps :] = 0, self._index
        cpu_copy.copy_ranges(np.array(self._copies, np.int64).reshape(-1, 3), address(words))

    def _add_piece(self, column: int, output: OutputColumn, piece: ChunkPlan) -> None:
        start, stop = piece.start, piece.start + piece.values.length
        rows, span = self._rows, self._span
        if output.is_gathered or isinstance(rows, range):
            origin = 0 if output.is_gathered else rows[0] * span
            first, last = max(start - origin, 0), min(stop - origin, len(rows) * span) - 1
            shift, picks, low, high = origin - start, 0, first, last
        else:
            first, last = self._place_of(start), self._place_of(stop) - 1
            low, high = (
                rows[min(at // span, len(rows) - 1)] * span + at % span for at in (first, last)
            )
            shift, picks = -start, self._picks
        if first <= last:
            steps, _ = self._add_steps(
                _whole_plan(output, piece), int(low + shift), int(high + shift)
            )
            self._chunks.append((*steps, first, last + 1, shift, picks, column))
            self._levels.append(0)

    def _place_of(self, value: int) -> int:
        """How many picked values come before one."""
        row, within = divmod(value, self._span)
        pick = int(np.searchsorted(self._rows, row))
        is_picked = pick < len(self._rows) and self._rows[pick] == row
        return pick * self._span + (within if is_picked else 0)

    def _add_steps(
        self, steps: Sequence[DecodeStep], low: int, high: int
    ) -> tuple[tuple[int, int], int]:
        """Carries just the data of rows `low` to `high`. Also returns the level of its tables."""
        lowered, level = [], 0
        for step in steps:
            data = keys = table = entries = 0
            if step.data is not None:
                first, stop = _bytes_of(step, low + step.start, high + step.start)
                data = self._carry(step.data.address + first, stop - first) - first
            if step.keys is not None:
                keys, needs = self._add_table(step.keys)
                level = max(level, needs)
            if step.table is not None:
                (table, needs), entries = self._add_table(step.table), step.table.length
                level = max(level, needs)
            lowered.append((*step[:6], data, keys, table, entries))
        self._steps += lowered
        return (len(self._steps) - len(lowered), len(self._steps)), level

    def _add_table(self, source: DecodePlan) -> _Table:
        if source.length == 0:
            return _Table(0, 0)
        if source not in self._tables:
            steps, level = self._add_steps(source.steps, 0, source.length - 1)
            self._tables[source] = _Table(self.table_words, level + 1)
            self._chunks.append((*steps, 0, source.length, 0, 0, self.table_words))
            self._levels.append(level + 1)
            self.table_words += source.length
        return self._tables[source]

    def _carry(self, source: int, size: int) -> int:
        """Returns the byte at which these will lie."""
        place = self._size
        self._copies.append((source, size, place))
        self._size += -(-size // ALIGNMENT) * ALIGNMENT
        return place


def _whole_plan(output: OutputColumn, piece: ChunkPlan) -> tuple[DecodeStep, ...]:
    """The steps that decode, cast and fill."""
    values, casts, fill = piece.values.steps, output.casts, output.fill
    if piece.valid is None:
        return (*values, *casts)
    valid = piece.valid.steps
    if fill is None:
        return (*values, *valid, DecodeStep(plan.CHECK, a=1, b=1), DecodeStep(plan.MASK), *casts)
    filled = (*valid, DecodeStep(plan.MASK, a=fill))
    if not casts:
        return (*values, *filled)
    # Whatever lies under a null must not fail a cast, and every cast leaves a 0 as it is.
    return (*values, *valid, DecodeStep(plan.MASK), *casts, *(filled if fill else ()))


def _bytes_of(step: DecodeStep, low: int, high: int) -> tuple[int, int]:
    """The bytes that hold some rows, from the beginning of a word."""
    if step.op == plan.UNPACK:
        block = BLOCK * step.width // 8
        return low // BLOCK * block, (high // BLOCK + 1) * block
    bits = 1 if step.op == plan.BITS else 8 * step.size
    return low * bits // 64 * 8, -(-(high + 1) * bits // 8)


def _tiles(chunks: Array, levels: Array) -> tuple[Array, Array]:
    """Each tile's chunk and its number there, as one word; and how many tiles each level has."""
    first, stop = chunks[:, CHUNK.index("first")], chunks[:, CHUNK.index("stop")]
    counts = -((first - stop) // BLOCK)
    owners = np.repeat(np.arange(len(chunks)), counts)
    numbers = np.arange(len(owners)) - np.repeat(np.cumsum(counts) - counts, counts)
    # Tiles of the same rows run together, so that their strided stores meet in the cache.
    order = np.lexsort((first[owners] // BLOCK + numbers, levels[owners]))
    return (owners << 32 | numbers)[order], np.bincount(levels[owners])
