"""`scaled`, for decimals held as floats: the value is the point over `10**exponent`."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Self

import numpy as np

from rowlane._compile.kernel import kernel
from rowlane._compile.vector import EXACT_INTEGERS, Value
from rowlane._records.codecs.field import Encoder, Field, Proposal, require
from rowlane._records.codecs.grid import (
    OFF_GRID,
    TAIL,
    Grid,
    GridProposal,
    encoder_on,
    proposals_on,
)
from rowlane._records.codecs.values import Sample
from rowlane._system.memory import Array, frozen

if TYPE_CHECKING:
    import triton.language as tl

    from rowlane._records.reader import FieldVector

MAX_EXPONENT = 18
FLOATS = np.float32, np.float64


@dataclasses.dataclass(frozen=True, eq=False)
class Scaled(Field):
    codec = "scaled"
    saved_numbers = "reference", "step", "exponent"

    exponent: int = 0

    def check(self, dtype: np.dtype[np.generic]) -> None:
        super().check(dtype)
        require(dtype in FLOATS, "type")
        require(0 <= self.exponent <= MAX_EXPONENT, "exponent")

    @classmethod
    def propose(cls, sample: Sample, proposals: list[Proposal]) -> list[Proposal]:
        """A grid takes long to survey, so only the narrowest is kept, of whichever codec."""
        if sample.values.dtype not in FLOATS:
            return proposals
        grids = [one for one in proposals if isinstance(one, GridProposal)]
        others = [one for one in proposals if one not in grids]
        grids += proposals_on(_fewest_places, sample)
        return [*others, *sorted(grids, key=GridProposal.rank)[:1]]

    def encoder(self) -> Encoder:
        return encoder_on(_decimal_grid(self.exponent, self.reference, self.step), self)

    @classmethod
    def unpack(cls, vector: FieldVector[Self], values: Value) -> Value:
        divisors = vector.each(lambda field: _divisor(field.exponent), otherwise=_divisor(0))
        return vector.put(values, vector.points.to_float(divisors, vector.item_size))

    def gpu_words(self) -> Array:
        return np.array([_divisor(self.exponent)], np.uint64)

    @staticmethod
    def unpack_on_gpu(
        point: tl.tensor, words: tl.tensor, is_own: tl.tensor, size: tl.tensor
    ) -> tl.tensor:
        divisor = tl.load(words, mask=is_own, other=0).to(tl.float64, bitcast=True)
        double = point.to(tl.float64) / divisor
        single = double.to(tl.float32).to(tl.int32, bitcast=True).to(tl.int64)
        return tl.where(size == 4, single, double.to(tl.int64, bitcast=True))


@functools.cache
def _divisor(exponent: int) -> int:
    """The bits of a power of ten, as a float64."""
    return int(np.float64(10.0**exponent).view(np.uint64))


@kernel
def scale(values: Array, power: float, origin: int, out: Array) -> None:
    """`round(value * power) - origin`, or OFF_GRID if dividing would not restore every bit."""
    shift = np.float64(origin)
    for row in range(len(values)):
        value = values[row]
        scaled = np.rint(np.float64(value) * power)
        is_small = abs(scaled) < EXACT_INTEGERS  # false for NaN
        is_minus_zero = (value == 0) & np.signbit(value)
        is_exact = is_small & (values.dtype.type(scaled / power) == value) & ~is_minus_zero
        out[row] = np.int64(scaled - shift if is_exact else np.float64(OFF_GRID))


@dataclasses.dataclass(frozen=True)
class _DecimalGrid(Grid):
    exponent: int = 0

    def distances(self, values: Array) -> Array:
        distances = np.empty(len(values), np.int64)
        scale(frozen(values), 10.0**self.exponent, self.origin, distances)
        return distances

    def codes(self, values: Array) -> Array:
        return self.points(values)


def _decimal_grid(exponent: int, origin: int = 0, step: int = 1) -> Grid:
    return _DecimalGrid(functools.partial(Scaled, exponent=exponent), origin, step, exponent)


def _fewest_places(sample: Array) -> Grid | None:
    """The grid with the fewest decimal places that holds nearly all of a sample."""
    for exponent in range(MAX_EXPONENT + 1):
        grid = _decimal_grid(exponent)
        # A glance at the first few values rules out most.
        if _share_off(grid, sample[:64]) <= 0.5 and _share_off(grid, sample) <= 2 * TAIL:
            return grid
    return None


def _share_off(grid: Grid, values: Array) -> float:
    return np.count_nonzero(grid.points(values) == OFF_GRID) / len(values)
