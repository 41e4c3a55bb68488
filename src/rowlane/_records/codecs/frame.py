"""`for`, a frame of reference: the value is the point itself. A float counts by its bits."""

from __future__ import annotations

from rowlane._records.codecs.field import Candidate, Proposal, Sample
from rowlane._records.codecs.grid import GridField, with_narrowest_grid
from rowlane._records.codecs.tallies import Range


class FrameOfReference(GridField):
    codec = "for"
    saved_numbers = "reference", "step"

    @classmethod
    def propose(cls, sample: Sample, proposals: list[Proposal]) -> list[Proposal]:
        """The whole range of the values, and a grid that may leave some of them out."""
        return with_narrowest_grid([*proposals, _WholeRange(sample)], sample, lambda values: cls(0))


class _WholeRange(Proposal):
    def __init__(self, sample: Sample) -> None:
        self.width = sample.extremes.width

    def known(self) -> None:
        return None

    def candidates(self, seen: Range) -> list[Candidate]:
        return [Candidate(FrameOfReference(seen.extremes.width, seen.extremes.low))]
