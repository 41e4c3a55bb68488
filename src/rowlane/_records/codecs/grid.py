"""For codecs that count along evenly spaced points, and leave other values to their table."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from rowlane._compile.kernel import kernel
from rowlane._features.cpu import ABSENT, find_integer
from rowlane._features.keys import IntegerIndex
from rowlane._records.codecs.field import Candidate, Codes, Encoder, Field, Proposal, width_for
from rowlane._records.codecs.values import DistinctBits, Extremes, Sample, integers
from rowlane._system.memory import Array, bits

OFF_GRID = -(2**63)
TOO_WIDE = np.uint64(2**64 - 1)
TAIL = 1 / 1000  # the share of a sample, at each end, that may be outliers
RARE = 1 / 100  # the greatest share of values that may take the unpack's slow path
OUTLIER_GAIN = 2  # the bits a value that leaving outliers out must save
TILE_ROWS = 256


@dataclasses.dataclass(frozen=True)
class Grid:
    """Point p stands for the integer `origin + p * step`."""

    new_field: Callable[[int, int, int, Array], Field]
    """Takes a width, reference, step and table."""
    origin: int = 0
    step: int = 1

    @property
    def is_identity(self) -> bool:
        """Whether the points are `integers(values)`."""
        return type(self) is Grid and self.origin == 0 and self.step == 1

    def distances(self, values: Array) -> Array:
        """How far each value's integer lies from the origin, or OFF_GRID if it has none."""
        return np.subtract(integers(values), self.origin, dtype=np.int64)

    def points(self, values: Array) -> Array:
        """Each value's point, or OFF_GRID. The result may be a view of `values`."""
        distances = integers(values) if self.is_identity else self.distances(values)
        if self.step == 1:
            return distances
        points = distances // self.step
        on_grid = (points * self.step == distances) & (distances != OFF_GRID)
        return points if on_grid.all() else np.where(on_grid, points, OFF_GRID)

    def codes(self, values: Array) -> Array:
        """As `points`, counting only upwards: a field may span more than half of all integers."""
        if self.step == 1:
            return self.points(values)
        distances = self.distances(values).view(np.uint64)
        codes = distances // self.step
        return np.where(codes * self.step == distances, codes, TOO_WIDE)

    def field(self, points: Extremes, table: Array) -> Field:
        width = width_for(points.high - points.low + 1 + len(table))
        unwrapped = self.origin + points.low * self.step
        return self.new_field(width, (unwrapped + 2**63) % 2**64 - 2**63, self.step, table)


def encoder_on(grid: Grid, field: Field) -> Encoder:
    """`grid` begins at the field's reference."""
    if not field.exceptions:
        return lambda values: Codes(grid.codes(values))
    index = IntegerIndex(field.table)

    def encode(values: Array) -> Codes:
        codes = grid.codes(values)
        codes = codes.astype(np.int64, copy=grid.is_identity).view(np.uint64)
        _code_exceptions(codes, field.first_exception, bits(values), index.slots)
        return Codes(codes)

    return encode


@kernel
def _code_exceptions(codes: Array, first_exception: int, values: Array, slots: Array) -> None:
    """Gives each value whose code is out of range the code of its table entry, or one too wide."""
    limit, marker, marker_code = np.uint64(first_exception), values.dtype.type(0), TOO_WIDE
    for start in range(0, len(codes), TILE_ROWS):
        tile, own = codes[start : start + TILE_ROWS], values[start : start + TILE_ROWS]
        # A table's first entry may be frequent, so once it is known it needs no branch.
        missing = 0
        for row in range(len(tile)):
            is_out = tile[row] >= limit
            missing += is_out & ((own[row] != marker) | (marker_code == TOO_WIDE))
            tile[row] = marker_code if is_out else tile[row]
        if missing == 0:
            continue
        for row in range(len(tile)):
            if tile[row] >= limit:
                entry = find_integer(slots, np.uint64(own[row]))
                tile[row] = TOO_WIDE if entry == ABSENT else limit + np.uint64(entry)
                if entry == 0:
                    marker, marker_code = own[row], limit


def proposals_on(
    grid_for: Callable[[Array], Grid | None], sample: Sample
) -> Iterator[GridProposal]:
    """One for the whole sample, and one for the rest of it without each likely marker.

    A marker is a value that may be frequent yet far from the others, such as NaN or a fill.
    """
    markers: list[int | None] = [None]
    if sample.counts.max(initial=0) > TAIL * len(sample.values):
        markers.append(int(sample.distinct_bits[sample.counts.argmax()]))
    if sample.fill not in markers and sample.fill in sample.distinct_bits:
        markers.append(sample.fill)
    for number, marker in enumerate(markers):
        rest = sample.values if marker is None else sample.values[bits(sample.values) != marker]
        if len(rest) and (grid := grid_for(rest)):
            points = grid.points(rest).astype(np.int64)
            points = points[points != OFF_GRID]
            # Even a sample that is all off the grid may be a marker among later values.
            if len(points) or len(sample.counts) == 1:
                marker = sample.fill if marker is None else marker
                yield GridProposal(*_coarsest(grid, points), marker, rest.dtype, number)


def _coarsest(grid: Grid, points: Array) -> tuple[Grid, Extremes]:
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
        return dataclasses.replace(grid, origin=low, step=step), Extremes(0, (high - low) // step)
    return grid, Extremes(low, high)


class GridProposal(Proposal):
    """Nearly all values lie within `usual` on a grid, or else have the bits of `marker`."""

    def __init__(
        self,
        grid: Grid,
        usual: Extremes,
        marker: int | None,
        dtype: np.dtype[np.generic],
        attempt: int,
    ) -> None:
        self._grid, self._usual, self._marker, self._dtype = grid, usual, marker, dtype
        self.width, self._attempt, self._lock = usual.width, attempt, threading.Lock()
        self._has_marker = False
        self._reach = usual  # of all points but the marker's
        self._outliers, self._off_grid = DistinctBits(), DistinctBits()

    def rank(self) -> tuple[int, int]:
        """The best proposal has the least."""
        return self.width, self._attempt

    def observe(self, values: Array, extremes: Extremes) -> None:
        if self._off_grid.overflowed:
            return
        (low, high), points = self._usual, self._grid.points(values)
        least, greatest = extremes if self._grid.is_identity else Extremes.of(points)
        if low <= least and greatest <= high:
            return
        is_outside = (points < low) | (points > high) if least < low else points > high
        has_marker = False
        if self._marker is not None:
            is_marker = is_outside & (bits(values) == self._marker)
            has_marker = bool(is_marker.any())
            is_outside ^= is_marker
        rows = np.flatnonzero(is_outside)
        values, points = values.take(rows), points.take(rows)
        is_off_grid = points == OFF_GRID
        points = points[~is_off_grid]
        with self._lock:
            self._has_marker |= has_marker
            self._off_grid.add(values[is_off_grid])
            self._outliers.add(values[~is_off_grid])
            if len(points):
                self._reach = self._reach.including(*Extremes.of(points))

    def findings(self) -> list[Array]:
        numbers = np.array([*self._reach, self._has_marker], np.int64)
        return [numbers, self._outliers.findings(), self._off_grid.findings()]

    def absorb(self, findings: Sequence[Array]) -> None:
        numbers, outliers, off_grid = findings
        low, high, has_marker = numbers.tolist()
        self._reach = self._reach.including(low, high)
        self._has_marker |= bool(has_marker)
        self._outliers.absorb(outliers)
        self._off_grid.absorb(off_grid)

    def candidates(self, count: int, extremes: Extremes) -> list[Candidate]:
        """A field for the whole range of points, and one that leaves the outliers to its table."""
        off_grid, outliers = self._off_grid.sorted(), self._outliers.sorted()
        if self._off_grid.overflowed or self._off_grid.added > RARE * count:
            return []
        whole = Candidate(self._field(self._reach, off_grid))
        if self._outliers.overflowed or self._outliers.added > RARE * count:
            return [whole]
        points = self._points_of(outliers)
        kept = self._widened(np.sort(points), len(off_grid) + self._has_marker)
        rare = np.concatenate([off_grid, outliers[(points < kept.low) | (points > kept.high)]])
        return [whole, Candidate(self._field(kept, rare), OUTLIER_GAIN)]

    def _points_of(self, table: Array) -> Array:
        values = table.astype(f"u{self._dtype.itemsize}").view(self._dtype)
        return self._grid.points(values).astype(np.int64)

    def _widened(self, outliers: Array, other_entries: int) -> Extremes:
        """The usual range, grown over the nearest outliers as far as spare codes allow."""
        low, high = self._usual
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

    def _field(self, points: Extremes, table: Array) -> Field:
        if self._has_marker:
            marker = np.array([self._marker], np.uint64)
            if not points.low <= self._points_of(marker)[0] <= points.high:
                table = np.concatenate([marker, table])
        return self._grid.field(points, table)
