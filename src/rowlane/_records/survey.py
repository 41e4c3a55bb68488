"""Chooses each field's codec: a sample proposes, and a pass over every value decides.

Whatever is kept depends on the set of values alone, and not on the order in which threads bring
them, so a pack has the same bytes from any number of threads and ranks. A misleading sample costs
only bits.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from rowlane._features.keys import ABSENT, IntegerIndex
from rowlane._records.cpu import OFF_GRID
from rowlane._records.grid import Grid, integers, patterns
from rowlane._records.layout import MAX_WIDTH, NO_TABLE, Field, width_for
from rowlane._records.proposal import propose
from rowlane._system.memory import Array, bits

MAX_TABLE = 1 << 16  # entries; more would not stay in the cache while rows stream through it
RARE = 1 / 100  # the greatest share of values that may take the unpack's slow path
# Look-ups cost time, so each must save this many bits a value.
OUTLIER_GAIN, SMALL_DICTIONARY_GAIN, LARGE_DICTIONARY_GAIN = 2, 5, 24
SMALL_DICTIONARY = 1 << 13  # entries; look-ups in a larger one miss the L1 cache
# An array is faster to copy than to unpack, so it must shrink to this share of its size.
ARRAY_GAIN = 3 / 4


def _dictionary_gain(entries: int) -> int:
    return SMALL_DICTIONARY_GAIN if entries <= SMALL_DICTIONARY else LARGE_DICTIONARY_GAIN


def _suits_a_dictionary(counts: Array, other_width: int) -> bool:
    """The share of values seen just once estimates how often a later one will be new."""
    novelty = np.count_nonzero(counts == 1) / counts.sum()
    expected = MAX_TABLE if novelty > 0.15 else len(counts)
    return novelty < 0.5 and width_for(expected) + _dictionary_gain(expected) <= other_width


class _Distinct:
    """A set of bit patterns that gives up when it outgrows a table."""

    def __init__(self) -> None:
        self._arrays: list[Array] = [NO_TABLE]
        self._held = self.added = 0
        self.overflowed = False

    def add(self, values: Array) -> None:
        self.added += len(values)
        if len(values) and not self.overflowed:
            self._arrays.append(patterns(values))
            self._held += len(values)
            if self._held > 2 * MAX_TABLE:
                self.sorted()

    def sorted(self) -> Array:
        merged = np.sort(np.concatenate(self._arrays))
        merged = merged[np.append(True, merged[1:] != merged[:-1])[: len(merged)]]
        self.overflowed |= len(merged) > MAX_TABLE
        self._arrays, self._held = [NO_TABLE if self.overflowed else merged], len(merged)
        return self._arrays[0]

    def findings(self) -> list[Any]:
        return [self.sorted(), self.added, self.overflowed]

    def absorb(self, values: Array, added: int, overflowed: bool) -> None:
        self.add(values)
        self.added += added - len(values)
        self.overflowed |= overflowed


class Survey:
    """What is known of one field's values. `observe` may be called from several threads."""

    def __init__(
        self, dtype: np.dtype[np.generic], sample: Array, fill: int | None, count: int
    ) -> None:
        self._dtype, self._lock = dtype, threading.Lock()
        self._raw = Field("raw", 8 * dtype.itemsize)
        self._most_bits = min(
            MAX_WIDTH, int(self._raw.width * ARRAY_GAIN) if count > 1 else self._raw.width - 1
        )
        distinct, counts = np.unique(bits(sample), return_counts=True)
        self._proposal = propose(sample, distinct, counts, fill)
        whole, has_sample = integers(sample), len(sample) > 0
        least, greatest = (int(whole.min()), int(whole.max())) if has_sample else (0, 0)
        self._sampled_extremes, plain_width = (least, greatest), width_for(greatest - least + 1)

        self._seen, self._has_marker = 0, False
        self.extremes: tuple[int, int] | None = None  # of `integers(values)`
        self._hull = self._proposal.low, self._proposal.high  # of the points that are not markers
        self._outliers, self._misfits = _Distinct(), _Distinct()

        # What gains nothing on the sample is not worth testing on everything.
        self._tests_proposal = has_sample and self._proposal.width <= self._most_bits
        self._dictionary, self._index = None, None
        if has_sample and _suits_a_dictionary(counts, min(plain_width, self._proposal.width)):
            self._dictionary, self._index = _Distinct(), IntegerIndex(distinct)
            self._dictionary.add(distinct)
        has_no_dictionary = has_sample and self._dictionary is None
        self.is_raw = has_no_dictionary and not self._tests_proposal
        self.is_plain = has_no_dictionary and self._proposal.width == plain_width
        """Whether the sample shows nothing to gain beyond the range of the values."""

    def settle(self, low: int, high: int, fill: int | None) -> Field | None:
        """The field for claimed bounds, if the sample shows that none could be narrower."""
        least, greatest = self._sampled_extremes
        points = low, high, least, greatest, least if fill is None else fill
        low, high = min(points), max(points)
        width = width_for(high - low + 1)
        is_tight = width == width_for(greatest - least + 1) and width <= self._most_bits
        return Field("for", width, low) if is_tight and high < 2**63 else None

    def note_range(self, values: Array) -> tuple[int, int]:
        whole = integers(values)
        extremes = int(whole.min()), int(whole.max())
        with self._lock:
            self._seen += len(values)
            self.extremes = _hull(self.extremes or extremes, extremes)
        return extremes

    def observe(self, values: Array) -> None:
        if len(values) == 0:
            return
        extremes = self.note_range(values)
        if self._tests_proposal and not self._misfits.overflowed:
            self._test_proposal(values, extremes)
        if self._dictionary is not None and self._index is not None:
            self._collect(values, self._dictionary, self._index)

    def _test_proposal(self, values: Array, extremes: tuple[int, int]) -> None:
        grid, low, high, marker = self._proposal
        points = grid.points(values)
        least, greatest = extremes if grid == Grid() else (int(points.min()), int(points.max()))
        if low <= least and greatest <= high:
            return
        outside = (points < low) | (points > high) if least < low else points > high
        has_marker = False
        if marker is not None:
            markers = outside & (bits(values) == marker)
            has_marker = bool(markers.any())
            outside ^= markers
        rows = np.flatnonzero(outside)
        values, points = values.take(rows), points.take(rows)
        off_grid = points == OFF_GRID
        points = points[~off_grid]
        with self._lock:
            self._has_marker |= has_marker
            self._misfits.add(values[off_grid])
            self._outliers.add(values[~off_grid])
            if len(points):
                self._hull = _hull(self._hull, (int(points.min()), int(points.max())))

    def _collect(self, values: Array, dictionary: _Distinct, index: IntegerIndex) -> None:
        unseen = values[index.find(bits(values)) == ABSENT]
        with self._lock:
            dictionary.add(unseen)
            if len(unseen) > len(values) // 16:  # else the misses cost less than a new index
                self._index = IntegerIndex(dictionary.sorted())
            if dictionary.overflowed:
                self._index = None

    def findings(self) -> list[Any]:
        """What has been observed, for a survey that began with the same sample."""
        sets = [one.findings() for one in self._sets()]
        return [self._seen, self.extremes, self._hull, self._has_marker, sets]

    def absorb(self, findings: Sequence[Any]) -> None:
        """As if this had observed the other survey's values too."""
        seen, extremes, hull, has_marker, sets = findings
        self._seen += seen
        self._has_marker |= has_marker
        self._hull = _hull(self._hull, hull)
        if extremes is not None:
            self.extremes = _hull(self.extremes or extremes, extremes)
        for own, theirs in zip(self._sets(), sets, strict=True):
            own.absorb(*theirs)

    def _sets(self) -> list[_Distinct]:
        return [one for one in (self._outliers, self._misfits, self._dictionary) if one is not None]

    def choose(self) -> Field:
        """The narrowest field that restores every observed value, with its table counted."""
        if self.extremes is None:
            return self._raw if self.is_raw else Field("for", 0)
        low, high = self.extremes
        options = [(self._raw, 0), (Field("for", width_for(high - low + 1), low), 0)]
        if self._tests_proposal:
            options += self._on_the_grid()
        if self._dictionary is not None:
            table = self._dictionary.sorted()
            if not self._dictionary.overflowed:
                field = Field("dict", width_for(len(table)), table=table)
                options.append((field, _dictionary_gain(len(table))))

        def cost(option: tuple[Field, int]) -> float:
            field, gain = option
            if field is not self._raw and field.width > self._most_bits:
                return math.inf
            return field.width + max(gain - 1, 0) + 64 * len(field.table) / self._seen

        return min(options, key=cost)[0]

    def _on_the_grid(self) -> list[tuple[Field, int]]:
        """A field for the whole range of points, and one that leaves the outliers to its table."""
        misfits, outliers = self._misfits.sorted(), self._outliers.sorted()
        if self._misfits.overflowed or self._misfits.added > RARE * self._seen:
            return []
        options = [(self._field(*self._hull, misfits), 0)]
        if not self._outliers.overflowed and self._outliers.added <= RARE * self._seen:
            points = self._points_of(outliers)
            low, high = self._widened(np.sort(points), len(misfits) + self._has_marker)
            rare = np.concatenate([misfits, outliers[(points < low) | (points > high)]])
            options.append((self._field(low, high, rare), OUTLIER_GAIN))
        return options

    def _points_of(self, table: Array) -> Array:
        values = table.astype(f"u{self._dtype.itemsize}").view(self._dtype)
        return self._proposal.grid.points(values).astype(np.int64)

    def _widened(self, outliers: Array, other_entries: int) -> tuple[int, int]:
        """The proposed range, grown over the nearest outliers as far as spare codes allow."""
        low, high = self._proposal.low, self._proposal.high
        needed = high - low + 1 + len(outliers) + other_entries
        spare = 2 ** width_for(needed) - needed
        for point in outliers[outliers > high].tolist():
            if point - high - 1 > spare:
                break
            spare, high = spare - (point - high - 1), point
        for point in outliers[outliers < low][::-1].tolist():
            if low - point - 1 > spare:
                break
            spare, low = spare - (low - point - 1), point
        return low, high

    def _field(self, low: int, high: int, table: Array) -> Field:
        grid, _, _, marker = self._proposal
        if self._has_marker:
            first = np.array([marker], np.uint64)
            if not low <= self._points_of(first)[0] <= high:
                table = np.concatenate([first, table])
        codec = "for" if grid.exponent is None else "scaled"
        width = width_for(high - low + 1 + len(table))
        return Field(codec, width, grid.integer_at(low), grid.step, grid.exponent or 0, table)


def _hull(first: tuple[int, int], second: tuple[int, int]) -> tuple[int, int]:
    return min(first[0], second[0]), max(first[1], second[1])
