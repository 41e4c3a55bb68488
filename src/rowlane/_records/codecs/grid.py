"""For codecs that count along evenly spaced points, and leave other values to their table."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Self

import numpy as np

from rowlane._compile.hashing import bit_length
from rowlane._compile.kernel import always_inline, kernel
from rowlane._compile.lanes import LANES
from rowlane._records.codecs.field import Candidate, Field, Proposal
from rowlane._records.codecs.sample import NOWHERE, Sample, as_table
from rowlane._records.codecs.tallies import Distinct, Extremes, Range, width_for
from rowlane._records.cpu_codes import OFF_GRID
from rowlane._system.memory import Array, address

TAIL = 1 / 1000  # the share of a sample, at each end, that may be outliers
RARE = 1 / 100  # the greatest share of values that may take the unpack's slow path
OUTLIER_GAIN = 2  # the bits a value that leaving outliers out must save


class GridField(Field):
    """A grid, on which point p stands for the integer `reference + p * step`."""

    def points(self, values: Array, item_size: int) -> Array:
        """The point of each of some int64, or OFF_GRID. It may be `values` itself."""
        if to_points := self.to_points(item_size):
            own = np.empty(len(values) + LANES, np.int64)
            own[: len(values)] = values
            to_points(address(own), len(values), address(own))
            values = own[: len(values)]
        if self.reference == 0 and self.step == 1:
            return values
        distances = values - self.reference
        points = distances // self.step
        is_on_grid = (points * self.step == distances) & (distances != OFF_GRID)
        return np.where(is_on_grid & (values != OFF_GRID), points, OFF_GRID)

    def covering(self, points: Extremes, table: Array) -> Self:
        width = width_for(points.high - points.low + 1 + len(table))
        reference = (self.reference + points.low * self.step + 2**63) % 2**64 - 2**63
        return type(self)(**{**vars(self), "width": width, "reference": reference, "table": table})


def with_narrowest_grid(
    proposals: list[Proposal], sample: Sample, grid_for: Callable[[int], GridField | None]
) -> list[Proposal]:
    """Tries a grid on a sample, and on the rest of it without each likely marker.

    A marker is a value that may be frequent yet far from the others, such as NaN or a fill.
    `grid_for` takes its place in the sample. A grid takes long to survey, so only the narrowest is
    kept, of whichever codec.
    """
    markers = [NOWHERE] if sample.size else []
    if len(sample.distinct) > 1:
        if sample.counts[sample.mode_place] > TAIL * sample.size:
            markers.append(sample.mode_place)
        if sample.fill_place not in markers:
            markers.append(sample.fill_place)
    rival = next((one for one in proposals if isinstance(one, _GridProposal)), None)
    rank = (rival.width, rival.attempt) if rival else (sample.useless_width, 0)
    best, points = None, sample.distinct
    grid: GridField | None = None
    for attempt, place in enumerate(markers):
        previous, grid = grid, grid_for(place)
        if grid is None:
            continue
        if grid is not previous:
            points = grid.points(sample.distinct, sample.dtype.itemsize)
        on_grid, origin, step, low, high = _coarsest(points, sample.counts, place)
        width = width_for(high - low + 1 + (place != NOWHERE))
        # Even a sample that is all off the grid may be a marker among later values.
        if (on_grid or len(sample.distinct) == 1) and (width, attempt) < rank:
            coarse = dataclasses.replace(grid, reference=origin, step=step) if step > 1 else grid
            rank, best = (width, attempt), (coarse, Extremes(low, high), place)
    if best is None:
        return proposals
    return [*(one for one in proposals if one is not rival), _GridProposal(sample, *best, *rank)]


@always_inline
def _least(points: Array, counts: Array, marker: int, flip: int, found: Array) -> None:
    """Fills `found` with the least of the points, each as often as it counts, and `^ flip`."""
    for at in range(len(found)):
        found[at] = 2**63 - 1
    for number in range(len(points)):
        at = len(points) - 1 - number if flip else number  # they mostly ascend
        point, left = points[at] ^ flip, counts[at]
        while point < found[-1] and left and points[at] != OFF_GRID and at != marker:
            place = len(found) - 1
            while place and point < found[place - 1]:
                found[place], place = found[place - 1], place - 1
            found[place], left = point, left - 1


@always_inline
def _width(low: int, high: int, more_codes: int) -> int:
    return int(bit_length(np.uint64(high) - np.uint64(low) + np.uint64(more_codes)))


@kernel
def _coarsest(points: Array, counts: Array, marker: int) -> tuple[int, int, int, int, int]:
    """The grid with the longest step that holds all points but the tails and the marker's.

    Returns how many points count, the grid's origin and step, and their usual range on it.
    """
    total = 0
    for at in range(len(points)):
        total += counts[at] if points[at] != OFF_GRID and at != marker else 0
    if total == 0:
        return 0, 0, 1, 0, 0
    ends = np.empty((2, int(TAIL * total) + 1), np.int64)
    for side in range(2):
        _least(points, counts, marker, -side, ends[side])
    low, high, step = ends[0, -1], ~ends[1, -1], 0
    for at in range(len(points) if _width(low, high, 0) < 64 else 0):
        if at != marker and low <= points[at] <= high:
            distance = points[at] - low
            while distance:  # Euclid's
                step, distance = distance, step % distance
            if step == 1:
                break
    if step > 1:
        return total, low, step, 0, (high - low) // step
    # Tails that cost no bit are usual too, which spares the survey most tiles.
    least, greatest, markers = ends[0, 0], ~ends[1, 0], int(marker != NOWHERE)
    if _width(least, greatest, markers) == _width(low, high, markers):
        low, high = least, greatest
    return total, 0, 1, low, high


class _GridProposal(Proposal):
    """Nearly all values lie within `usual` on a grid, or else are the `marker`."""

    def __init__(
        self, sample: Sample, grid: GridField, usual: Extremes, place: int, width: int, attempt: int
    ) -> None:
        """`place` is the marker's in the sample. Without one, the fill may yet turn up."""
        self.grid, self.usual, self.width, self.attempt = grid, usual, width, attempt
        self.marker = sample.fill if place == NOWHERE else int(sample.distinct[place])
        self._dtype, self._reach = sample.dtype, Range(1, usual)  # of all points but the marker's
        self._markers = Range(place != NOWHERE or sample.fill_place != NOWHERE, usual)
        self._outliers, self._off_grid = Distinct(), Distinct()
        self.tallies = self._reach, self._markers, self._outliers, self._off_grid

    def known(self) -> tuple[Field, int] | None:
        if self._off_grid.overflowed:
            return None
        low, high = self.usual
        return self.grid.covering(self.usual, as_table(self._marker(), self._dtype)), high - low + 1

    def observe(self, values: Array) -> None:
        if self.marker is not None and (is_marker := values == self.marker).any():
            self._markers.add(1, self.usual)
            values = values[~is_marker]
        (low, high), points = self.usual, self._points(values)
        if (is_off_grid := points == OFF_GRID).any():
            self._off_grid.add(values[is_off_grid])
        is_outlier = ((points < low) | (points > high)) ^ is_off_grid
        self._outliers.add(values[is_outlier])
        self._reach.add(1, Extremes.of(points[is_outlier]) if is_outlier.any() else self.usual)

    def candidates(self, seen: Range) -> list[Candidate]:
        """A field for the whole range of points, and one that leaves the outliers to its table."""
        marker, off_grid, outliers = (
            self._marker(),
            self._off_grid.sorted(),
            self._outliers.sorted(),
        )
        if self._off_grid.overflowed or self._off_grid.count > RARE * seen.count:
            return []
        values = np.concatenate([marker, off_grid, outliers])
        points, table = self._points(values), as_table(values, self._dtype)

        def covering(kept: Extremes) -> GridField:
            return self.grid.covering(kept, table[(points < kept.low) | (points > kept.high)])

        whole = Candidate(covering(self._reach.extremes))
        if self._outliers.overflowed or self._outliers.count > RARE * seen.count:
            return [whole]
        others = len(marker) + len(off_grid)
        kept = self._widened(np.sort(points[others:]), others)
        return [whole, Candidate(covering(kept), OUTLIER_GAIN)]

    def _marker(self) -> Array:
        return np.array([self.marker] if self._markers.count else [], np.int64)

    def _points(self, values: Array) -> Array:
        return self.grid.points(values, self._dtype.itemsize)

    def _widened(self, outliers: Array, other_entries: int) -> Extremes:
        """The usual range, grown over the nearest outliers as far as spare codes allow."""
        low, high = self.usual
        needed = high - low + 1 + len(outliers) + other_entries
        spare, below = 2 ** width_for(needed) - needed, int(outliers.searchsorted(low))
        up, spare = _reach_within(outliers[below:] - high, spare)
        down, _ = _reach_within(low - outliers[:below][::-1], spare)
        return Extremes(low - down, high + up)


def _reach_within(distances: Array, spare: int) -> tuple[int, int]:
    """The farthest of some rising distances whose gaps take no more codes, and those left over."""
    gaps = distances.view(np.uint64) - np.arange(1, len(distances) + 1, dtype=np.uint64)
    taken = int(gaps.searchsorted(np.uint64(spare), "right"))
    return (int(distances[taken - 1]), spare - int(gaps[taken - 1])) if taken else (0, spare)
