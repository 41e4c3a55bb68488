"""`dict`, for few distinct values: the value is `table[code]`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

import numpy as np

from rowlane._compile.vector import Value
from rowlane._records.codecs.field import Candidate, Field, Proposal, require
from rowlane._records.codecs.sample import Sample, as_table
from rowlane._records.codecs.tallies import MAX_TABLE, Distinct, Range, width_for
from rowlane._system.memory import Array

if TYPE_CHECKING:
    import triton.language as tl

    from rowlane._records.reader import FieldVector

SMALL_TABLE = 1 << 13  # entries; look-ups in a larger one miss the L1 cache
SMALL_TABLE_GAIN, LARGE_TABLE_GAIN = 5, 24  # the bits a value that each must save


class Dictionary(Field):
    codec = "dict"

    @property
    def exceptions(self) -> int:
        return 0

    @property
    def plain_codes(self) -> int:
        return 0

    def check(self, dtype: np.dtype[np.generic]) -> None:
        super().check(dtype)
        require(len(self.table) > 0, "table")

    @classmethod
    def propose(cls, sample: Sample, proposals: list[Proposal]) -> list[Proposal]:
        if sample.size == 0:
            return proposals
        # The share of values seen just once estimates how often a later one will be new.
        novelty = sample.singles / sample.size
        entries = MAX_TABLE if novelty > 0.15 else len(sample.counts)
        gain = min([sample.extremes.width, *(one.width for one in proposals)]) - width_for(entries)
        if novelty >= 0.5 or gain < _least_gain(entries):
            return proposals
        return [*proposals, _DictionaryProposal(sample, width_for(entries))]

    @classmethod
    def unpack(cls, vector: FieldVector[Self], values: Value) -> Value:
        for lane in vector.own_lanes():  # a load for each lane beats the hardware's gather
            values = vector.put_lane(values, lane, vector.entry(lane, vector.code(lane)))
        return values

    def gpu_words(self) -> Array:
        """The last code, and then the table."""
        return np.append(np.uint64(len(self.table) - 1), self.table)

    @staticmethod
    def unpack_on_gpu(
        point: tl.tensor, words: tl.tensor, is_own: tl.tensor, size: tl.tensor
    ) -> tl.tensor:
        last = tl.load(words, mask=is_own, other=0)
        return tl.load(words + 1 + tl.minimum(point, last), mask=is_own, other=0)


def _least_gain(entries: int) -> int:
    return SMALL_TABLE_GAIN if entries <= SMALL_TABLE else LARGE_TABLE_GAIN


class _DictionaryProposal(Proposal):
    def __init__(self, sample: Sample, width: int) -> None:
        self.width, self._dtype = width, sample.dtype
        self._entries = Distinct()
        self.tallies = [self._entries]
        self._entries.add(sample.distinct)

    def known(self) -> tuple[Field, int] | None:
        table = as_table(self._entries.sorted(), self._dtype)
        return None if self._entries.overflowed else (Dictionary(0, table=table), 0)

    def observe(self, values: Array) -> None:
        self._entries.add(values)

    def candidates(self, seen: Range) -> list[Candidate]:
        table = as_table(self._entries.sorted(), self._dtype)
        if self._entries.overflowed:
            return []
        return [Candidate(Dictionary(width_for(len(table)), table=table), _least_gain(len(table)))]
