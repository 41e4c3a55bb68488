"""Lists as native functions hand them on, and those that measure, check and copy along one."""

from __future__ import annotations

import numpy as np

from rowlane._compile.heap import array_at
from rowlane._compile.kernel import inline
from rowlane._compile.matrices import matrix_at
from rowlane._compile.native import NativeFunction
from rowlane._compile.records import Record
from rowlane._system.memory import address
from rowlane._system.syscalls import MAX_PIECES
from rowlane._transfer.limits import MAX_OFFSET
from rowlane._transfer.lists import cpu as lists
from rowlane._transfer.moving.cpu import copy_along
from rowlane._transfer.moving.walk import Walk

_NEAR_LIMIT = float(MAX_OFFSET // 2)  # far enough below it that rounding cannot matter


class Listing(Record):
    """A `Walk` by its addresses, and what `Blocks` knows of its list."""

    origin: int
    row: int
    block: int
    done: int
    table: int
    rows: int
    width: int
    length: int
    origins: int
    origin_count: int
    count: int
    total: int
    low: int
    high: int


class Ranges(Record):
    """The arrays of `ByteRanges`."""

    count: int
    starts: int
    reaches: int


class Functions(Record):
    """The addresses of those below. Calling them so compiles each only once."""

    measure: int
    covers: int
    copy: int


def lay_out(listing: Listing, walk: Walk) -> None:
    """From Python, which keeps the walk alive."""
    listing.table, (listing.rows, listing.width) = address(walk.table), walk.table.shape
    listing.length, listing.origin_count = walk.length, len(walk.origins)
    listing.origins = address(walk.origins)
    rewind(listing)


@inline
def rewind(listing: Listing) -> None:
    listing.origin = listing.row = listing.block = listing.done = 0


@inline
def walk_of(listing: Listing) -> Walk:
    table = matrix_at(listing.table, listing.rows, listing.width)
    origins = matrix_at(listing.origins, listing.origin_count, 2)
    return Walk(table, listing.length, origins, array_at(listing.address, 4, np.int64))


@NativeFunction
def measure(unmeasured: int) -> int:
    """Fills in the measures of a list that has rows. False if it is impossible, or nearly so."""
    listing = Listing(unmeasured)
    if listing.width > 1:
        bad, count, total, low, high, _ = lists.measures_of(walk_of(listing).table)
        listing.count, listing.total, listing.low, listing.high = count, total, low, high
        return np.int64(bad == lists.ALL_GOOD)  # type: ignore[return-value]
    rows, length = listing.rows, listing.length
    low, last = lists.extremes_of(array_at(listing.table, rows, np.int64))
    if (low | length) < 0 or float(last) + float(length) * rows > _NEAR_LIMIT:
        return 0
    listing.count, listing.total = rows, rows * length
    listing.low, listing.high = low, last + length
    return 1


@NativeFunction
def covers(granted: int, measured: int, unit: int) -> int:
    """Whether each block lies within one of the ranges."""
    ranges, listing = Ranges(granted), Listing(measured)
    if ranges.count == 0 or float(listing.high) * unit > _NEAR_LIMIT:
        return 0
    starts = array_at(ranges.starts, ranges.count, np.int64)
    reaches = array_at(ranges.reaches, ranges.count, np.int64)
    if starts[0] <= listing.low * unit and listing.high * unit <= reaches[0]:
        return 1
    outside = lists.first_outside_of(walk_of(listing).table, listing.length, unit, starts, reaches)
    return np.int64(outside == lists.ALL_GOOD)  # type: ignore[return-value]


@NativeFunction
def copy(listing: int, pieces: int, flat: int, size: int, is_gather: int, past_cache: int) -> int:
    """As `copy_along`."""
    walk = walk_of(Listing(listing))
    return copy_along(
        walk, matrix_at(pieces, MAX_PIECES, 2), flat, size, is_gather != 0, past_cache != 0
    )
