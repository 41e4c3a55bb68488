"""Transfers to an agent of this very process, whose two sides may be the same memory."""

from __future__ import annotations

import bisect
import weakref
from collections.abc import Iterator, Sequence

from rowlane._transfer.lists.blocks import Blocks
from rowlane._transfer.moving.walk import Origin, PlacedBlocks
from rowlane._transfer.regions import Regions

offered_here = weakref.WeakValueDictionary[bytes, Regions]()
"""By their ticket's `local_name`. A forked child keeps them, since it shares those it can map."""


def may_overlap(
    local: PlacedBlocks, owner: Regions, parts: Sequence[tuple[int, int]], remote: Blocks
) -> bool:
    """It compares only how far each side reaches. `parts` are regions' numbers with their units."""
    regions = ((owner.numbered(number), unit) for number, unit in parts)
    origins = [Origin(region.base, unit) for region, unit in regions if region is not None]
    theirs = list(_extents(PlacedBlocks(remote, origins)))
    starts, stops = sorted(start for start, _ in theirs), sorted(stop for _, stop in theirs)
    # Then more of them start before its end than have stopped by its start.
    return any(
        bisect.bisect_left(starts, stop) > bisect.bisect_right(stops, start)
        for start, stop in _extents(local)
    )


def _extents(side: PlacedBlocks) -> Iterator[tuple[int, int]]:
    low, high = side.blocks.low, side.blocks.high
    return ((base + low * unit, base + high * unit) for base, unit in side.origins)
