"""Shows narrow tiles to surveys. A kernel passes over what they know, and Python sees the rest."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from rowlane._decode.narrow import Narrow
from rowlane._records import cpu_codes, cpu_survey
from rowlane._records.codecs.field import Proposal
from rowlane._records.codecs.raw import Raw
from rowlane._records.codecs.tallies import Extremes
from rowlane._records.coding import Coding, Codings
from rowlane._records.survey import Survey
from rowlane._system.memory import Array
from rowlane._system.recycling import pooled

FOUND_A_PROPOSAL, FEWEST_FOUND, MOST_FOUND = 1 << 10, 1 << 15, 1 << 17
"""So many values wait for Python, which takes much the same time for a few as for thousands."""


class Seen:
    """The count and the extremes of each of some columns, to which kernels add."""

    def __init__(self, columns: int) -> None:
        self._nothing = np.array([(0, 2**63 - 1, -(2**63))], cpu_survey.SEEN).repeat(columns)
        self._by_thread: dict[int, Array] = {}

    def of_this_thread(self) -> Array:
        if (thread := threading.get_ident()) not in self._by_thread:
            self._by_thread[thread] = self._nothing.copy()
        return self._by_thread[thread]

    def united(self) -> tuple[list[int], list[int], list[int]]:
        """The counts, the lows and the highs."""
        every = np.array([one.view(np.int64) for one in (self._nothing, *self._by_thread.values())])
        counts, lows, highs = every.reshape(len(every), -1, 3).T
        return counts.sum(1).tolist(), lows.min(1).tolist(), highs.max(1).tolist()


class Surveyor:
    """The surveys of one section, each for a range of its columns. Threads may `add` at once."""

    def __init__(self, surveys: Sequence[tuple[range, Survey]], columns: int) -> None:
        self._surveys, self._seen = surveys, Seen(columns)
        self._proposals: list[tuple[Survey, Proposal]] = []
        self._by_column = np.zeros((columns, 2), np.int64)
        for own, survey in surveys:
            first = len(self._proposals)
            self._proposals += [(survey, one) for one in survey.proposals]
            self._by_column[own.start : own.stop] = first, len(self._proposals)
        self._known = Codings(_known_to(*one) for one in self._proposals)
        self._found: list[Array] = [np.empty((2, 0), np.int64)]
        """Each has a row of values, and one of the numbers of the proposals that lacked them."""
        self._waiting, self._lock = 0, threading.Lock()
        self._at_once = min(max(FEWEST_FOUND, FOUND_A_PROPOSAL * len(self._proposals)), MOST_FOUND)
        self._find_codes = cast(int, cpu_codes.find_codes.compiled.address)

    def add(self, pieces: Sequence[Narrow]) -> None:
        seen = self._seen.of_this_thread()
        found = pooled((2, self._at_once), np.dtype(np.int64))
        for tiles, data, _ in pieces:
            while len(tiles):
                known = self._known  # which another thread may replace
                given = seen, self._by_column, known.described, found, self._find_codes
                done, count = cpu_survey.survey(tiles, data, *given)
                tiles = tiles[done:]
                if count:
                    self._hand_in(found[:, :count].copy())

    def _hand_in(self, found: Array) -> None:
        with self._lock:
            self._found.append(found)
            self._waiting += found.shape[1]
            if self._waiting >= self._at_once // 2:
                taught = self._deliver(
                    lambda number, count: count >= self._waiting / len(self._proposals)
                )
                changes = {at: _known_to(*self._proposals[at]) for at in taught}
                self._known, self._waiting = self._known.replacing(changes), self._found[0].shape[1]

    def _deliver(self, is_due: Callable[[int, int], bool]) -> list[int]:
        """To the proposals that are due, by their number and count of values, which it returns."""
        found = np.concatenate(self._found, axis=1)
        order = found[1].astype(np.min_scalar_type(len(self._proposals))).argsort(kind="stable")
        values, stops = found[0].take(order), np.bincount(found[1]).cumsum().tolist()
        waits, taught = np.ones(len(self._proposals), bool), []
        for number, (start, stop) in enumerate(itertools.pairwise([0, *stops])):
            if start < stop and is_due(number, stop - start):
                self._proposals[number][1].observe(values[start:stop])
                taught.append(number)
        waits[taught] = False
        self._found = [found.compress(waits.take(found[1]), axis=1)]
        return taught

    def finish(self, *, is_all_seen: bool) -> None:
        """All is not seen if other ranks have more."""
        counts, lows, highs = self._seen.united()
        for own, survey in self._surveys:
            cut = slice(own.start, own.stop)
            if count := sum(counts[cut]):
                survey.seen.add(count, Extremes(min(lows[cut]), max(highs[cut])))
        self._deliver(
            lambda number, count: not is_all_seen or Survey.may_gain(*self._proposals[number])
        )


def _known_to(survey: Survey, proposal: Proposal) -> Coding:
    return Coding(*(proposal.known() or (Raw(64), 0)), survey.dtype)
