"""`for`, a frame of reference: the value is the point itself. A float counts by its bits."""

from __future__ import annotations

from collections.abc import Sequence

from rowlane._records.codecs.field import Candidate, Codes, Encoder, Field, Proposal
from rowlane._records.codecs.grid import Grid, GridProposal, encoder_on, proposals_on
from rowlane._records.codecs.values import Extremes, Sample
from rowlane._system.memory import Array


class FrameOfReference(Field):
    codec = "for"
    saved_numbers = "reference", "step"

    @classmethod
    def propose(cls, sample: Sample, proposals: list[Proposal]) -> list[Proposal]:
        """The whole range of the values, and a grid that may leave some of them out."""
        grids = proposals_on(lambda values: Grid(cls), sample)
        narrowest = sorted(grids, key=GridProposal.rank)[:1]
        return [*proposals, _WholeRange(sample.extremes.width), *narrowest]

    def encoder(self) -> Encoder:
        if self.step == 1 and not self.exceptions:
            return lambda values: Codes(values, self.reference)
        return encoder_on(Grid(FrameOfReference, self.reference, self.step), self)


def spanning(extremes: Extremes) -> Field:
    """The plainest field for a range of integers."""
    return FrameOfReference(extremes.width, extremes.low)


class _WholeRange(Proposal):
    """It needs only the extremes, which every survey finds."""

    def __init__(self, width: int) -> None:
        self.width = width

    def observe(self, values: Array, extremes: Extremes) -> None:
        pass

    def findings(self) -> list[Array]:
        return []

    def absorb(self, findings: Sequence[Array]) -> None:
        pass

    def candidates(self, count: int, extremes: Extremes) -> list[Candidate]:
        return [Candidate(spanning(extremes))]
