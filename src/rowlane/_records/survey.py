"""Chooses each field's codec: a sample proposes, and a pass over every value decides.

Whatever is kept depends on the set of values alone, and not on the order in which threads bring
them, so a pack has the same bytes from any number of threads and ranks. A misleading sample costs
only bits.
"""

from __future__ import annotations

from rowlane._records.codecs import CODECS
from rowlane._records.codecs.field import MAX_WIDTH, Candidate, Field, Proposal
from rowlane._records.codecs.frame import FrameOfReference
from rowlane._records.codecs.raw import Raw
from rowlane._records.codecs.sample import Sample
from rowlane._records.codecs.tallies import Range, width_for

# An array is faster to copy than to unpack, so it must shrink to this share of its size.
ARRAY_SHARE = 3 / 4
# With so short a significand, even noise takes under 12 bits, which would not repay a survey.
MAX_BFLOAT16_WIDTH = 8


def field_for_ids(size: int) -> Field:
    """For int64 values that are known to lie in `range(size)`."""
    return FrameOfReference(width_for(size)) if width_for(size) <= MAX_WIDTH else Raw(64)


class Survey:
    """What is known of one field's values."""

    def __init__(self, sample: Sample, values_a_row: int, max_width: int = MAX_WIDTH) -> None:
        self.dtype, self._raw = sample.dtype, Raw(8 * sample.dtype.itemsize)
        worthwhile = int(self._raw.width * ARRAY_SHARE) if values_a_row > 1 else self._raw.width - 1
        self._max_width, self.seen = min(max_width, worthwhile), Range()
        proposals: list[Proposal] = []
        for codec in CODECS.values():
            proposals = codec.propose(sample, proposals)
        # What gains nothing on the sample is not worth testing on everything.
        self.proposals = [one for one in proposals if one.width <= self._max_width]
        self.tallies = [self.seen, *(tally for one in self.proposals for tally in one.tallies)]
        plain = sample.extremes.width
        self.is_settled = not self.proposals and plain > self._max_width
        """Whether no other values could change the choice."""
        widths = [one.width for one in self.proposals] + [plain] * (plain <= self._max_width)
        self.likely_width = min(widths, default=self._raw.width)

    def may_gain(self, proposal: Proposal) -> bool:
        """Once all values have been seen: whether it could be narrower than their plain range."""
        return proposal.width < self.seen.extremes.width

    def choose(self) -> Field:
        """The cheapest field that restores every observed value."""
        if self.is_settled:
            return self._raw
        whole = self.seen.extremes
        found = [Candidate(FrameOfReference(whole.width, whole.low))]
        for proposal in filter(self.may_gain, self.proposals):
            found += proposal.candidates(self.seen)
        narrow = [one for one in found if one.field.width <= self._max_width]
        return min([Candidate(self._raw), *narrow], key=self._bits_a_value).field

    def _bits_a_value(self, candidate: Candidate) -> float:
        """With its table, and with a penalty that it outweighs only by saving `least_gain`."""
        field, penalty = candidate.field, max(candidate.least_gain - 1, 0)
        return field.width + penalty + 8 * field.table.nbytes / max(self.seen.count, 1)
