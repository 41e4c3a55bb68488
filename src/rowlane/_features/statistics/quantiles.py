"""Quantiles in one pass and bounded memory, which are the same however the rows are shared out.

Rows fall into blocks by their position, and blocks into a binary tree. A node's summary is made
from its two children as soon as both are there, so nothing depends on who saw what, or when. Each
level moves a rank by at most 1 / (2 * POINTS) of the values: 0.07% in all for 2**40 rows.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rowlane._features.ragged import offsets_of
from rowlane._features.statistics.statistic import Statistic
from rowlane._queue.ranks import Ranks
from rowlane._system.memory import Array

POINTS = 1 << 14
"""A summary of no more distinct values is exact."""
BLOCK_ROWS, BLOCK_LISTS, BLOCK_VALUES = 1 << 17, 1 << 10, 1 << 22


class Summary(NamedTuple):
    values: Array
    """Distinct and ascending."""
    ranks: Array
    """How many are at or below each."""


def _distinct(values: Array, ranks: Array | None = None) -> Summary:
    """Of ascending values."""
    is_last = np.ones(len(values), bool)
    is_last[:-1] = values[1:] != values[:-1]
    lasts = np.flatnonzero(is_last)
    # The sum makes one zero of two, which a sort leaves in any order.
    return Summary(values[lasts] + 0.0, lasts + 1 if ranks is None else ranks[lasts])


def _summary_of(values: Array) -> Summary:
    ascending = np.sort(values)
    return _distinct(ascending[: ascending.searchsorted(math.nan)])


def _merged(summaries: Sequence[Summary]) -> Summary:
    values = np.concatenate([one.values for one in summaries])
    counts = np.concatenate([np.diff(one.ranks, prepend=0) for one in summaries])
    order = values.argsort(kind="stable")  # which merges the ascending runs
    return _distinct(values[order], counts[order].cumsum())


def _thinned(summary: Summary) -> Summary:
    """The middle value of each of POINTS equal shares stands for its share."""
    if len(summary.values) <= POINTS:
        return summary
    marks = np.arange(1, 2 * POINTS + 1) * int(summary.ranks[-1]) // (2 * POINTS)
    return _distinct(summary.values[summary.ranks.searchsorted(marks[::2], "right")], marks[1::2])


class Quantiles(Statistic):
    def __init__(self, width: int, least_length: int = 1) -> None:
        """If rows are lists, `least_length` is what they are known to have."""
        self._width, self._lock = width, threading.Lock()
        self._row_values = max(width * least_length, 1)
        self._begun: dict[int, tuple[int, int, list[Array]]] = {}
        """By block: its rows, how many it still lacks, and the values of the others."""
        self._nodes: dict[tuple[int, int], list[Summary]] = {}
        """By level and number, those that wait for their sibling. A summary for each column."""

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
        self._add_node(0, block, list(map(_thinned, self._summaries([*pieces, values]))))

    def _summaries(self, pieces: Sequence[Array]) -> list[Summary]:
        whole = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        return list(map(_summary_of, whole.T))

    def _add_node(self, level: int, number: int, summaries: list[Summary]) -> None:
        while True:
            with self._lock:
                if (sibling := self._nodes.pop((level, number ^ 1), None)) is None:
                    self._nodes[level, number] = summaries
                    return
            summaries = [_thinned(_merged(two)) for two in zip(summaries, sibling, strict=True)]
            level, number = level + 1, number // 2

    def unite(self, ranks: Ranks) -> None:
        begun = [
            (block, size, size - lacking, np.concatenate(pieces).reshape(-1))
            for block, (size, lacking, pieces) in self._begun.items()
        ]
        for their_begun, their_nodes in ranks.others((begun, list(self._nodes.items()))):
            for block, size, rows, values in their_begun:
                self._add_piece(block, size, rows, values.reshape(-1, self._width))
            for (level, number), summaries in their_nodes:
                self._add_node(level, number, [Summary(*one) for one in summaries])
        last = [piece for *_, pieces in self._begun.values() for piece in pieces]
        rest = self._summaries([np.empty((0, self._width)), *last])
        self._whole = list(map(_merged, zip(rest, *self._nodes.values(), strict=True)))

    def at(self, shares: Sequence[float]) -> list[list[float]]:
        """For each column. They interpolate as NumPy's do. A column without values has none."""
        return [
            [_quantile(one, share) for share in shares if len(one.values)] for one in self._whole
        ]


def _quantile(summary: Summary, share: float) -> float:
    weight, rank = math.modf(share * (int(summary.ranks[-1]) - 1))
    places = summary.ranks.searchsorted([int(rank), int(rank) + (weight > 0)], "right")
    low, high = summary.values[places].tolist()
    if not math.isfinite(gap := high - low):
        return low if weight < 0.5 else high
    return low + gap * weight if weight < 0.5 else high - gap * (1 - weight)
