"""Chooses each field's codec: a sample proposes, and a pass over every value decides.

Whatever is kept depends on the set of values alone, and not on the order in which threads bring
them, so a pack has the same bytes from any number of threads and ranks. A misleading sample costs
only bits.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence

import numpy as np

from rowlane._records.codecs import CODECS
from rowlane._records.codecs.field import MAX_WIDTH, Candidate, Field, Proposal
from rowlane._records.codecs.frame import spanning
from rowlane._records.codecs.raw import Raw
from rowlane._records.codecs.values import Extremes, Sample
from rowlane._system.memory import Array

# An array is faster to copy than to unpack, so it must shrink to this share of its size.
ARRAY_SHARE = 3 / 4


def field_for_ids(size: int) -> Field:
    """For int64 values that are known to lie in `range(size)`."""
    ids = Extremes(0, size - 1)
    return spanning(ids) if ids.width <= MAX_WIDTH else Raw(64)


class Survey:
    """What is known of one field's values. `observe` may be called from several threads."""

    def __init__(self, sample: Sample, values_a_row: int) -> None:
        self._raw, self._sampled = Raw(8 * sample.values.itemsize), sample.extremes
        worthwhile = int(self._raw.width * ARRAY_SHARE) if values_a_row > 1 else self._raw.width - 1
        self._max_width = min(MAX_WIDTH, worthwhile)
        self._count, self._lock = 0, threading.Lock()
        self.extremes: Extremes | None = None

        proposals: list[Proposal] = []
        for codec in CODECS.values():
            proposals = codec.propose(sample, proposals)
        # What gains nothing on the sample is not worth testing on everything.
        self._proposals = [one for one in proposals if one.width <= self._max_width]
        self.is_settled = not self._proposals
        """Whether no other values could change the choice."""
        narrowest = min(one.width for one in proposals)
        self.is_plain = len(sample.values) > 0 and narrowest == self._sampled.width
        """Whether the sample shows nothing to gain beyond the range of the values."""

    def field_within(self, low: int, high: int, fill: int | None) -> Field | None:
        """The field for claimed bounds, if the sample shows that none could be narrower."""
        claimed = self._sampled.including(low, high)
        if fill is not None:
            claimed = claimed.including(fill, fill)
        is_tight = claimed.width == self._sampled.width <= self._max_width
        return spanning(claimed) if is_tight and claimed.high < 2**63 else None

    def note_range(self, values: Array) -> Extremes:
        self._note(len(values), extremes := Extremes.of(values))
        return extremes

    def _note(self, count: int, extremes: Extremes) -> None:
        if count:
            with self._lock:
                self._count += count
                self.extremes = extremes.including(*(self.extremes or extremes))

    def observe(self, values: Array) -> None:
        if len(values):
            extremes = self.note_range(values)
            for proposal in self._proposals:
                proposal.observe(values, extremes)

    def findings(self) -> list[list[Array]]:
        """What has been observed, for a survey that began with the same sample."""
        numbers = np.array([self._count, *(self.extremes or self._sampled)], np.int64)
        return [[numbers], *(one.findings() for one in self._proposals)]

    def absorb(self, findings: Sequence[Sequence[Array]]) -> None:
        """As if this had observed the other survey's values too."""
        (numbers,), *by_proposal = findings
        count, low, high = numbers.tolist()
        self._note(count, Extremes(low, high))
        for proposal, theirs in zip(self._proposals, by_proposal, strict=True):
            proposal.absorb(theirs)

    def choose(self) -> Field:
        """The cheapest field that restores every observed value."""
        candidates = [Candidate(self._raw)]
        for proposal in self._proposals:
            found = proposal.candidates(self._count, self.extremes or self._sampled)
            candidates += [one for one in found if one.field.width <= self._max_width]
        return min(candidates, key=self._bits_a_value).field

    def _bits_a_value(self, candidate: Candidate) -> float:
        """With its table, and with a penalty that it outweighs only by saving `least_gain`."""
        field, penalty = candidate.field, max(candidate.least_gain - 1, 0)
        return field.width + penalty + 8 * field.table.nbytes / max(self._count, 1)
