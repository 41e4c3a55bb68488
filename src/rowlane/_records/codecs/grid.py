"""For codecs that count along evenly spaced points, and leave other values to their table."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Self

import numpy as np

from rowlane._records.codecs.field import Candidate, Field, Proposal, Sample
from rowlane._records.codecs.tallies import DistinctBits, Extremes, Range, integers, width_for
from rowlane._records.cpu import OFF_GRID
from rowlane._system.memory import Array, bits

TAIL = 1 / 1000  # the share of a sample, at each end, that may be outliers
RARE = 1 / 100  # the greatest share of values that may take the unpack's slow path
OUTLIER_GAIN = 2  # the bits a value that leaving outliers out must save


class GridField(Field):
    """A grid, on which point p stands for the integer `reference + p * step`."""

    def distances(self, values: Array) -> Array:
        """Each value's integer less the reference, or OFF_GRID. It may be a view of `values`."""
        if self.reference == 0 and self.step == 1:
            return integers(values)
        return np.subtract(integers(values), self.reference, dtype=np.int64)

    def points(self, values: Array) -> Array:
        """Each value's point, or OFF_GRID."""
        distances = self.distances(values)
        if self.step == 1:
            return distances
        points = distances // self.step
        on_grid = (points * self.step == distances) & (distances != OFF_GRID)
        return points if on_grid.all() else np.where(on_grid, points, OFF_GRID)

    def covering(self, points: Extremes, table: Array) -> Self:
        width = width_for(points.high - points.low + 1 + len(table))
        reference = (self.reference + points.low * self.step + 2**63) % 2**64 - 2**63
        return dataclasses.replace(self, width=width, reference=reference, table=table)


def with_narrowest_grid(
    proposals: list[Proposal], sample: Sample, grid_for: Callable[[Array], GridField | None]
) -> list[Proposal]:
    """Tries a grid on a sample, and on the rest of it without each likely marker.

    A marker is a value that may be frequent yet far from the others, such as NaN or a fill. A grid
    takes long to survey, so only the narrowest is kept, of whichever codec.
    """
    grids = [one for one in proposals if isinstance(one, _GridProposal)]
    others = [one for one in proposals if one not in grids]
    markers: list[int | None] = [None]
    if sample.counts.max(initial=0) > TAIL * len(sample.values):
        markers.append(int(sample.distinct_bits[sample.counts.argmax()]))
    if sample.fill is not None and sample.fill not in markers and sample.count_of(sample.fill):
        markers.append(sample.fill)
    for attempt, marker in enumerate(markers):
        rest = sample.values if marker is None else sample.values[bits(sample.values) != marker]
        if len(rest) and (grid := grid_for(rest)):
            points = grid.points(rest).astype(np.int64)
            points = points[points != OFF_GRID]
            # Even a sample that is all off the grid may be a marker among later values.
            if len(points) or len(sample.counts) == 1:
                marker = sample.fill if marker is None else marker
                grids.append(_GridProposal(*_coarsest(grid, points), marker, rest.dtype, attempt))
                if marker is not None and sample.count_of(
                    marker
                ):  # or else it would be found often
                    grids[-1].observe(np.array([marker], bits(rest).dtype).view(rest.dtype))
    return [*others, *sorted(grids, key=lambda one: (one.width, one.attempt))[:1]]


def _coarsest(grid: GridField, points: Array) -> tuple[GridField, Extremes]:
    """The grid with the longest step that holds all points but the tails, and their range on it."""
    if len(points) == 0:
        return grid, Extremes(0, 0)
    tail = int(TAIL * len(points))
    low, high = (int(np.partition(points, at)[at]) for at in (tail, -1 - tail))
    step = 1
    if high - low < 2**63:
        for some in (points[:64], points):  # nearly always the first few show that there is no step
            step = int(np.gcd.reduce(some[(low <= some) & (some <= high)] - low))
            if step == 1:
                break
    if step > 1:
        grid = dataclasses.replace(grid, reference=low, step=step)
        low, high = 0, (high - low) // step
    return grid, Extremes(low, high)


@dataclasses.dataclass(eq=False)
class _GridProposal(Proposal):
    """Nearly all values lie within `usual` on a grid, or else have the bits of `marker`."""

    grid: GridField
    usual: Extremes
    marker: int | None
    dtype: np.dtype[np.generic]
    attempt: int

    def __post_init__(self) -> None:
        self.width, self._reach = self.usual.width, Range()  # of all points but the marker's
        self._markers, self._outliers, self._off_grid = (DistinctBits() for _ in range(3))
        self.tallies = self._reach, self._markers, self._outliers, self._off_grid
        self._reach.add(1, self.usual)

    def known(self) -> tuple[Field, int] | None:
        self._off_grid.sorted()
        if self._off_grid.overflowed:
            return None
        low, high = self.usual
        return self.grid.covering(self.usual, self._markers.sorted()), high - low + 1

    def observe(self, values: Array) -> None:
        (low, high), points = self.usual, self.grid.points(values)
        is_outside = (points < low) | (points > high)
        if self.marker is not None:
            is_marker = is_outside & (bits(values) == self.marker)
            if is_marker.any():
                self._markers.add(np.array([self.marker], np.uint64))
                is_outside ^= is_marker
        rows = np.flatnonzero(is_outside)
        values, points = values.take(rows), points.take(rows)
        is_on_grid = points != OFF_GRID
        self._off_grid.add(values[~is_on_grid])
        self._outliers.add(values[is_on_grid])
        self._reach.add(int(is_on_grid.sum()), Extremes.of(points[is_on_grid]))

    def candidates(self, seen: Range) -> list[Candidate]:
        """A field for the whole range of points, and one that leaves the outliers to its table."""
        markers, off_grid = self._markers.sorted(), self._off_grid.sorted()
        if self._off_grid.overflowed or self._off_grid.count > RARE * seen.count:
            return []
        reach, outliers = self._reach.extremes, self._outliers.sorted()
        whole = self.grid.covering(reach, np.append(self._outside(reach, markers), off_grid))
        if self._outliers.overflowed or self._outliers.count > RARE * seen.count:
            return [Candidate(whole)]
        kept = self._widened(np.sort(self._points_of(outliers)), len(off_grid) + len(markers))
        table = [self._outside(kept, markers), off_grid, self._outside(kept, outliers)]
        narrow = self.grid.covering(kept, np.concatenate(table))
        return [Candidate(whole), Candidate(narrow, OUTLIER_GAIN)]

    def _points_of(self, table: Array) -> Array:
        values = table.astype(f"u{self.dtype.itemsize}").view(self.dtype)
        return self.grid.points(values).astype(np.int64)

    def _outside(self, covered: Extremes, table: Array) -> Array:
        points = self._points_of(table)
        return table[(points < covered.low) | (points > covered.high)]

    def _widened(self, outliers: Array, other_entries: int) -> Extremes:
        """The usual range, grown over the nearest outliers as far as spare codes allow."""
        low, high = self.usual
        needed = high - low + 1 + len(outliers) + other_entries
        spare = 2 ** width_for(needed) - needed
        for point in outliers[outliers > high].tolist():
            if (gap := point - high - 1) > spare:
                break
            spare, high = spare - gap, point
        for point in outliers[outliers < low][::-1].tolist():
            if (gap := low - point - 1) > spare:
                break
            spare, low = spare - gap, point
        return Extremes(low, high)
