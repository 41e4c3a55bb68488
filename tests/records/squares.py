"""A codec from outside the package: the value is `code**2 + addend`."""

import dataclasses

import numpy as np

from rowlane._records.codecs.field import Candidate, Field, Proposal, require
from rowlane._records.codecs.tallies import Extremes, Range


@dataclasses.dataclass(frozen=True, eq=False)
class Squares(Field):
    codec = "squares"
    saved_numbers = ("addend",)

    addend: int = 0

    def check(self, dtype):
        super().check(dtype)
        require(abs(self.addend) < 2**63, "addend")

    @classmethod
    def propose(cls, sample, proposals):
        if sample.values.dtype != np.int64:
            return proposals
        return [*proposals, SquaresProposal(sample)]

    def encode(self, values):
        roots = np.sqrt(np.abs((values - self.addend).astype(float))).round().astype(np.int64)
        return np.where(roots**2 + self.addend == values, roots, -1), 0

    @classmethod
    def unpack(cls, vector, values):
        addends = vector.each(lambda field: field.addend)
        return vector.put(values, vector.points * vector.points + addends)

    def gpu_words(self):
        return np.array([self.addend]).view(np.uint64)

    @staticmethod
    def unpack_on_gpu(point, words, is_own, size):
        return point * point + tl.load(words, mask=is_own, other=0)  # noqa: F821


class SquaresProposal(Proposal):
    def __init__(self, sample):
        self.field, self.roots = Squares(0, addend=sample.extremes.low), Range()
        self.width, self.tallies = (sample.extremes.width + 1) // 2, [self.roots]

    def observe(self, values, extremes):
        self.roots.add(len(values), Extremes.of(self.field.encode(values)[0]))

    def candidates(self, seen):
        low, high = self.roots.extremes
        field = dataclasses.replace(self.field, width=high.bit_length())
        return [Candidate(field)] if low >= 0 else []
