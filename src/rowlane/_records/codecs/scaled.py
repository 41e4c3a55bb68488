"""`scaled`, for decimals held as floats: the value is the point over `10**exponent`."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Self

import numpy as np

from rowlane._compile.addresses import data_of, on_stack, stack_words, words_at
from rowlane._compile.intrinsics import call_program
from rowlane._compile.kernel import always_inline, kernel
from rowlane._compile.lanes import LANES, WORD, convert, load, repeat, store, view, where
from rowlane._compile.native import Native, NativeFunction, record_at, words
from rowlane._compile.vector import EXACT_INTEGERS, EXACT_SINGLES, Value
from rowlane._records.codecs.field import Proposal, require
from rowlane._records.codecs.grid import TAIL, GridField, with_narrowest_grid
from rowlane._records.codecs.sample import Sample
from rowlane._records.cpu_codes import OFF_GRID
from rowlane._system.memory import Array

if TYPE_CHECKING:
    import triton.language as tl

    from rowlane._records.reader import FieldVector

MAX_EXPONENT = 18
FLOATS = np.float32, np.float64
_POWERS = np.array([10.0**exponent for exponent in range(MAX_EXPONENT + 1)]).view(np.int64)
_ONE, _GLANCE = int(_POWERS[0]), 64
_SCALE = words("power", "item_size")
_ROUNDER = int(np.float64(3 * EXACT_INTEGERS).view(np.int64))
"""Adding this float to a small one rounds it, and leaves the integer in the sum's low bits."""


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
        if sample.dtype not in FLOATS:
            return proposals
        size = sample.dtype.itemsize

        def grid_for(marker: int) -> Scaled | None:
            scale = _scaling(0, size).function
            exponent = _fewest_places(sample.distinct, sample.counts, marker, scale, _POWERS, size)
            return None if exponent < 0 else _GRIDS[exponent]

        return with_narrowest_grid(proposals, sample, grid_for)

    @property
    def counts_whole_numbers(self) -> bool:
        return self.exponent == 0

    def to_points(self, item_size: int) -> Native:
        return _scaling(self.exponent, item_size)

    @property
    def fits_half_word(self) -> bool:
        """With exact operands, a float32 division gives what rounding a float64's would."""
        points = self.reference, self.reference + (2**self.width - 1) * self.step
        return max(map(abs, points)) <= EXACT_SINGLES and 5**self.exponent <= EXACT_SINGLES

    @classmethod
    def unpack(cls, vector: FieldVector[Self], values: Value) -> Value:
        size = vector.lane_size
        divisors = vector.each(lambda field: _divisor(field.exponent, size), _divisor(0, size))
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


_GRIDS = [Scaled(0, exponent=exponent) for exponent in range(MAX_EXPONENT + 1)]


@functools.cache
def _divisor(exponent: int, size: int = 8) -> int:
    """The bits of a power of ten, as a float of `size` bytes."""
    return int(np.array(10.0**exponent, f"f{size}").view(f"u{size}"))


@functools.cache
def _scaling(exponent: int, item_size: int) -> Native:
    return Native(_scale, np.array([(_divisor(exponent), item_size)], _SCALE))


@always_inline
def _scale_as(size: int, divides: bool, power: int, values: int, count: int, out: int) -> None:
    powers, rounder = view(repeat(power), np.float64), view(repeat(_ROUNDER), np.float64)
    for at in range(0, count * WORD, LANES * WORD):
        given = load(values + at, WORD)
        singles = view(convert(given, np.int32), np.float32)
        floats = convert(singles, np.float64) if size == 4 else view(given, np.float64)
        shifted = floats * powers + rounder
        points = view(shifted, np.int64) - _ROUNDER
        restored = (shifted - rounder) / powers if divides else shifted - rounder
        is_same = view(restored, np.int64) == view(floats, np.int64)
        if size == 4 and divides:
            is_same = convert(view(convert(restored, np.float32), np.int32), np.int64) == given
        is_small = (points > -EXACT_INTEGERS) & (points < EXACT_INTEGERS)  # false for NaN
        store(out + at, WORD, where(is_same & is_small, points, repeat(OFF_GRID)))


@NativeFunction
def _scale(context: int, values: int, count: int, out: int) -> int:
    """`round(value * power)`, or OFF_GRID if dividing would not restore every bit."""
    scale = record_at(context, 0, _SCALE)
    # Constant arguments make a loop of its own for each.
    if scale.item_size == 8:
        _scale_as(8, True, scale.power, values, count, out)
    elif scale.power == _ONE:
        _scale_as(4, False, _ONE, values, count, out)
    else:
        _scale_as(4, True, scale.power, values, count, out)
    return 0


@kernel
def _fewest_places(
    values: Array, counts: Array, marker: int, scale: int, powers: Array, size: int
) -> int:
    """The least exponent that restores nearly all of a sample but its marker, or -1."""
    points, total = stack_words(_GLANCE), 0
    for at in range(len(counts)):
        total += counts[at] if at != marker else 0
    for exponent in range(len(powers)):
        context, first, lost = on_stack((powers[exponent], size)), 0, 0
        while first < len(values) and lost <= 2 * TAIL * total:
            count = min(_GLANCE, len(values) - first)
            call_program(scale, (context, data_of(values) + first * WORD, count, points))
            for at in range(count):
                if words_at(points)[at] == OFF_GRID and first + at != marker:
                    lost += counts[first + at]
            first += count
        if lost <= 2 * TAIL * total:
            return exponent
    return -1
