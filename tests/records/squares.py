"""A codec from outside the package: the value is `code**2 + addend`."""

import dataclasses

import numpy as np

from rowlane._compile.addresses import words_at
from rowlane._compile.native import Native, NativeFunction
from rowlane._records.codecs.field import Candidate, Field, Proposal, require
from rowlane._records.codecs.tallies import Extremes, Range
from rowlane._records.cpu_codes import OFF_GRID


@NativeFunction
def roots(context, values, count, points):
    for row in range(count):
        square = words_at(values)[row] - words_at(context)[0]
        root = round(abs(np.float64(square)) ** 0.5)
        words_at(points)[row] = root if root < 2**31 and root * root == square else OFF_GRID
    return 0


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
        if sample.dtype != np.int64:
            return proposals
        return [*proposals, SquaresProposal(sample)]

    def to_points(self, item_size):
        return Native(roots, np.array([self.addend]))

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

    def observe(self, values):
        points = values.copy()
        self.field.to_points(8)(points.ctypes.data, len(points), points.ctypes.data)
        self.roots.add(len(values), Extremes.of(points))

    def candidates(self, seen):
        low, high = self.roots.extremes
        field = dataclasses.replace(self.field, width=high.bit_length())
        return [Candidate(field)] if low >= 0 else []
