"""`for`, a frame of reference: the value is the point itself. A float counts by its bits."""

from __future__ import annotations

import numpy as np

from rowlane._records.codecs.field import Candidate, Proposal, Sample
from rowlane._records.codecs.grid import TOO_WIDE, GridField, with_narrowest_grid
from rowlane._records.codecs.tallies import Range
from rowlane._system.memory import Array


class FrameOfReference(GridField):
    codec = "for"
    saved_numbers = "reference", "step"

    @classmethod
    def propose(cls, sample: Sample, proposals: list[Proposal]) -> list[Proposal]:
        """The whole range of the values, and a grid that may leave some of them out."""
        return with_narrowest_grid([*proposals, _WholeRange(sample)], sample, lambda values: cls(0))

    def codes(self, values: Array) -> Array:
        """Unlike points, they count only upwards: they may span more than half of all integers."""
        if self.step == 1:
            return self.points(values)
        distances = self.distances(values).view(np.uint64)
        codes = distances // self.step
        return np.where(codes * self.step == distances, codes, TOO_WIDE)

    def encode(self, values: Array) -> tuple[Array, int]:
        is_plain = self.step == 1 and not self.exceptions
        return (values, self.reference) if is_plain else super().encode(values)


class _WholeRange(Proposal):
    def __init__(self, sample: Sample) -> None:
        self.width = sample.extremes.width

    def candidates(self, seen: Range) -> list[Candidate]:
        return [Candidate(FrameOfReference(seen.extremes.width, seen.extremes.low))]
