"""Quantiles in one pass and bounded memory, which are the same however the rows are shared out.

Rows fall into blocks by their position, and blocks into a binary tree. A node's summary is made
from its two children as soon as both are there, so nothing depends on who saw what, or when. Each
level moves a rank by at most 1 / (2 * POINTS) of the values: 0.07% in all for 2**40 rows.
"""

from __future__ import annotations

import functools
import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rowlane._compile.kernel import kernel
from rowlane._features.ragged import offsets_of
from rowlane._features.statistics.statistic import Statistic
from rowlane._queue.ranks import Ranks
from rowlane._system.memory import Array, frozen

POINTS = 1 << 14
"""A summary of no more distinct values is exact."""
BLOCK_ROWS, BLOCK_LISTS, BLOCK_VALUES = 1 << 17, 1 << 10, 1 << 22


class Summary(NamedTuple):
    """Of all columns, end to end, so that a wide matrix costs no Python for each."""

    values: Array
    """Distinct and ascending in each column."""
    ranks: Array
    """How many of its column are at or below each."""
    offsets: Array

    def columns(self) -> Iterator[tuple[Array, Array]]:
        for start, stop in itertools.pairwise(self.offsets.tolist()):
            yield self.values[start:stop], self.ranks[start:stop]


def _summary_of(pieces: Sequence[Array]) -> Summary:
    ascending = np.empty((pieces[0].shape[1], sum(map(len, pieces))))
    np.concatenate(pieces, out=ascending.T)
    ascending.sort()
    is_last = ascending == ascending
    is_last[:, :-1] &= ascending[:, 1:] != ascending[:, :-1]
    lasts, starts = np.flatnonzero(is_last), np.arange(len(ascending) + 1) * ascending.shape[1]
    offsets = lasts.searchsorted(starts)
    values = ascending.take(lasts) + 0.0  # one zero of two, which a sort leaves in any order
    return Summary(values, lasts - (starts[:-1] - 1).repeat(np.diff(offsets)), offsets)


@kernel
def _merge(left: Summary, right: Summary, out: Summary) -> None:
    at = on_left = on_right = 0
    for column in range(1, len(out.offsets)):
        left_stop, right_stop = left.offsets[column], right.offsets[column]
        left_rank = right_rank = 0
        while on_left < left_stop or on_right < right_stop:
            left_value = left.values[on_left] if on_left < left_stop else math.inf
            right_value = right.values[on_right] if on_right < right_stop else math.inf
            if on_left < left_stop and left_value <= right_value:
                left_rank, on_left = left.ranks[on_left], on_left + 1
            if on_right < right_stop and right_value <= left_value:
                right_rank, on_right = right.ranks[on_right], on_right + 1
            out.values[at], out.ranks[at] = min(left_value, right_value), left_rank + right_rank
            at += 1
        out.offsets[column] = at


def _merged(left: Summary, right: Summary) -> Summary:
    most = len(left.values) + len(right.values)
    out = Summary(np.empty(most), np.empty(most, np.int64), np.zeros_like(left.offsets))
    _merge(Summary(*map(frozen, left)), Summary(*map(frozen, right)), out)
    return Summary(out.values[: out.offsets[-1]], out.ranks[: out.offsets[-1]], out.offsets)


def _thinned(summary: Summary) -> Summary:
    if (np.diff(summary.offsets) <= POINTS).all():
        return summary
    values, ranks = zip(*itertools.starmap(_thinned_column, summary.columns()), strict=True)
    offsets = offsets_of(np.array([*map(len, values)]))
    return Summary(np.concatenate(values), np.concatenate(ranks), offsets)


def _thinned_column(values: Array, ranks: Array) -> tuple[Array, Array]:
    """The middle value of each of POINTS equal shares stands for its share."""
    if len(values) <= POINTS:
        return values, ranks
    marks = np.arange(1, 2 * POINTS + 1) * int(ranks[-1]) // (2 * POINTS)
    middles = values[ranks.searchsorted(marks[::2], "right")]
    is_last = np.append(middles[1:] != middles[:-1], True)
    return middles[is_last], marks[1::2][is_last]


class Quantiles(Statistic):
    def __init__(self, width: int, least_length: int = 1) -> None:
        """If rows are lists, `least_length` is what they are known to have."""
        self._width, self._lock = width, threading.Lock()
        self._row_values = max(width * least_length, 1)
        self._begun: dict[int, tuple[int, int, list[Array]]] = {}
        """By block: its rows, how many it still lacks, and the values of the others."""
        self._nodes: dict[tuple[int, int], Summary] = {}
        """By level and number, those that wait for their sibling."""

    def add(self, values: Array, rows: range, lengths: Array | None) -> None:
        most = BLOCK_ROWS if lengths is None else BLOCK_LISTS
        size = max(1, min(most, BLOCK_VALUES // self._row_values))
        offsets = range(len(rows) + 1) if lengths is None else offsets_of(lengths)
        for block in range(rows.start // size, -(-rows.stop // size)):
            start, stop = max(block * size - rows.start, 0), (block + 1) * size - rows.start
            stop = min(stop, len(rows))
            self._add_piece(block, size, stop - start, values[offsets[start] : offsets[stop]])

    def _add_piece(self, block: int, size: int, rows: int, values: Array) -> None:
        with self._lock:
            _, lacking, pieces = self._begun.pop(block, (size, size, []))
            if lacking > rows:
                self._begun[block] = size, lacking - rows, [*pieces, values.copy()]
                return
        self._add_node(0, block, _thinned(_summary_of([*pieces, values])))

    def _add_node(self, level: int, number: int, summary: Summary) -> None:
        while True:
            with self._lock:
                if (sibling := self._nodes.pop((level, number ^ 1), None)) is None:
                    self._nodes[level, number] = summary
                    return
            summary, level, number = _thinned(_merged(summary, sibling)), level + 1, number // 2

    def unite(self, ranks: Ranks) -> None:
        begun = [
            (block, size, size - lacking, np.concatenate(pieces).reshape(-1))
            for block, (size, lacking, pieces) in self._begun.items()
        ]
        for their_begun, their_nodes in ranks.others((begun, list(self._nodes.items()))):
            for block, size, rows, values in their_begun:
                self._add_piece(block, size, rows, values.reshape(-1, self._width))
            for (level, number), summary in their_nodes:
                self._add_node(level, number, Summary(*summary))
        last = [piece for *_, pieces in self._begun.values() for piece in pieces]
        rest = _summary_of([np.empty((0, self._width)), *last])
        self._whole = functools.reduce(_merged, self._nodes.values(), rest)

    def at(self, shares: Sequence[float]) -> list[list[float]]:
        """For each column. They interpolate as NumPy's do. A column without values has none."""
        return [
            [_quantile(values, ranks, share) for share in shares if len(values)]
            for values, ranks in self._whole.columns()
        ]


def _quantile(values: Array, ranks: Array, share: float) -> float:
    weight, rank = math.modf(share * (int(ranks[-1]) - 1))
    places = ranks.searchsorted([int(rank), int(rank) + (weight > 0)], "right")
    low, high = values[places].tolist()
    if not math.isfinite(gap := high - low):
        return low if weight < 0.5 else high
    return low + gap * weight if weight < 0.5 else high - gap * (1 - weight)
