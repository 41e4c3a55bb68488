"""Shows narrow tiles to surveys. A kernel passes over what they know, and Python sees the rest."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Sequence

import numpy as np

from rowlane._decode.narrow import Narrow
from rowlane._records import cpu
from rowlane._records.codecs.field import Proposal
from rowlane._records.codecs.tallies import Extremes
from rowlane._records.coding import Coding, Codings
from rowlane._records.survey import Survey
from rowlane._system.memory import Array, address
from rowlane._system.recycling import pooled

FOUND_AT_ONCE = 1 << 17
"""So many values wait for Python, which takes much the same time for a few as for thousands."""
_NOTHING_SEEN = np.array([(0, 2**63 - 1, -(2**63))], cpu.SEEN)


class _Watch:
    """What the proposals knew at one time."""

    def __init__(self, surveys: Sequence[tuple[range, Survey]], columns: int) -> None:
        self.proposals: list[tuple[Survey, Proposal]] = []
        self.by_column, codings = np.zeros((columns, 2), np.int64), list[Coding]()
        for own, survey in surveys:
            first = len(codings)
            for proposal in survey.proposals:
                if (known := proposal.known()) is not None:
                    self.proposals.append((survey, proposal))
                    codings.append(Coding(*known, survey.dtype))
            self.by_column[own.start : own.stop] = first, len(codings)
        self.codings = Codings(codings)
        self.found: list[Array] = []
        """Each has a row of values, and one of their proposals' numbers."""

    def deliver(self, is_all_seen: bool = False) -> None:
        values, numbers = np.concatenate([np.empty((2, 0), np.int64), *self.found], axis=1)
        self.found = []
        order = numbers.astype(np.min_scalar_type(len(self.proposals))).argsort(kind="stable")
        stops = np.bincount(numbers, minlength=len(self.proposals)).cumsum().tolist()
        values, spans = values[order], itertools.pairwise([0, *stops])
        for (survey, proposal), (start, stop) in zip(self.proposals, spans, strict=True):
            if start < stop and (not is_all_seen or survey.may_gain(proposal)):
                proposal.observe(values[start:stop])


class Surveyor:
    """The surveys of one section, each for a range of its columns. Threads may `add` at once."""

    def __init__(self, surveys: Sequence[tuple[range, Survey]], columns: int) -> None:
        self._surveys, self._seen = surveys, _NOTHING_SEEN.repeat(columns)
        self._watch, self._waiting, self._lock = _Watch(surveys, columns), 0, threading.Lock()

    def add(self, pieces: Sequence[Narrow]) -> None:
        seen = _NOTHING_SEEN.repeat(len(self._seen))
        found = pooled((2, FOUND_AT_ONCE), np.dtype(np.int64))
        for tiles, data in pieces:
            while len(tiles):
                watch = self._watch
                described = watch.by_column, watch.codings.described
                done, count = cpu.survey(tiles, address(data), seen, *described, found)
                tiles = tiles[done:]
                if count:
                    self._hand_in(watch, found[:, :count].copy())
        with self._lock:
            self._seen["count"] += seen["count"]
            np.minimum(self._seen["low"], seen["low"], out=self._seen["low"])
            np.maximum(self._seen["high"], seen["high"], out=self._seen["high"])

    def _hand_in(self, watch: _Watch, found: Array) -> None:
        with self._lock:
            watch.found.append(found)
            self._waiting += found.shape[1]
            if watch is not self._watch:
                watch.deliver()
            elif self._waiting >= FOUND_AT_ONCE:
                watch.deliver()
                self._watch, self._waiting = _Watch(self._surveys, len(self._seen)), 0

    def finish(self, *, is_all_seen: bool) -> None:
        """All is not seen if other ranks have more."""
        counts, lows, highs = (self._seen[name].tolist() for name in ("count", "low", "high"))
        for own, survey in self._surveys:
            cut = slice(own.start, own.stop)
            if count := sum(counts[cut]):
                survey.seen.add(count, Extremes(min(lows[cut]), max(highs[cut])))
        self._watch.deliver(is_all_seen)
