"""`scaled`, for decimals held as floats: the value is the point over `10**exponent`."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Self

import numpy as np

from rowlane._compile.kernel import kernel
from rowlane._compile.vector import EXACT_INTEGERS, Value
from rowlane._records.codecs.field import Proposal, Sample, require
from rowlane._records.codecs.grid import OFF_GRID, TAIL, GridField, with_narrowest_grid
from rowlane._system.memory import Array, frozen

if TYPE_CHECKING:
    import triton.language as tl

    from rowlane._records.reader import FieldVector

MAX_EXPONENT = 18
FLOATS = np.float32, np.float64


@dataclasses.dataclass(frozen=True, eq=False)
class Scaled(GridField):
    codec = "scaled"
    saved_numbers = "reference", "step", "exponent"

    exponent: int = 0

    def check(self, dtype: np.dtype[np.generic]) -> None:
        super().check(dtype)
        require(dtype in FLOATS, "type")
        require(0 <= self.exponent <= MAX_EXPONENT, "exponent")

    @classmethod
    def propose(cls, sample: Sample, proposals: list[Proposal]) -> list[Proposal]:
        if sample.values.dtype not in FLOATS:
            return proposals
        return with_narrowest_grid(proposals, sample, _fewest_places)

    def distances(self, values: Array) -> Array:
        distances = np.empty(len(values), np.int64)
        scale(frozen(values), 10.0**self.exponent, self.reference, distances)
        return distances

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


def _fewest_places(sample: Array) -> Scaled | None:
    """The grid with the fewest decimal places that holds nearly all of a sample."""
    for exponent in range(MAX_EXPONENT + 1):
        grid = Scaled(0, exponent=exponent)
        # A glance at the first few values rules out most.
        if _share_off(grid, sample[:64]) <= 0.5 and _share_off(grid, sample) <= 2 * TAIL:
            return grid
    return None


def _share_off(grid: Scaled, values: Array) -> float:
    return np.count_nonzero(grid.points(values) == OFF_GRID) / len(values)
