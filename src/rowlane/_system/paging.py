"""Brings ranges of a mapped file into memory, and sends them out again.

All of it is advice. Where the system refuses some, the bytes stay the same and come more slowly.
"""

from __future__ import annotations

import mmap
import sys

import numpy as np
from numba import types

from rowlane._compile.intrinsics import item_at
from rowlane._compile.kernel import kernel
from rowlane._system.mapping import suits_huge_pages
from rowlane._system.memory import Array, address

PAGE = mmap.PAGESIZE
SMALLEST_READ_AHEAD = 128 << 10  # Linux cuts a request for more down to the device's own limit
_WILL_NEED = mmap.MADV_WILLNEED
_HUGE_PAGES, _NO_HUGE_PAGES, _PAGE_OUT = 14, 15, 21  # Linux's

_madvise = types.ExternalFunction("madvise", types.int32(types.int64, types.int64, types.int32))


@kernel
def _advise(ranges: Array, advice: int) -> None:
    for start, stop in ranges:
        _madvise(start & -PAGE, stop - (start & -PAGE), advice)


@kernel
def read_in(ranges: Array) -> int:
    """Returns once each (start, stop) of addresses is in memory and mapped. Ignore the result."""
    seen = 0
    for start, stop in ranges:
        # Where the page cache has huge pages, one fault reads a whole one, at little cost.
        seen += item_at(start, 0, np.uint8(0)) + item_at(stop, -1, np.uint8(0))
        for first in range(start & -PAGE, stop, SMALLEST_READ_AHEAD):
            _madvise(first, min(SMALLEST_READ_AHEAD, stop - first), _WILL_NEED)
        for page in range(start & -PAGE, stop, PAGE):
            seen += item_at(page, 0, np.uint8(0))
    return seen


def drop(ranges: Array) -> None:
    """Frees the pages of each (start, stop). The last process that has one mapped evicts it."""
    if sys.platform == "linux":
        _advise(ranges, _PAGE_OUT)
    _advise(ranges, mmap.MADV_DONTNEED)


def begin_reading_ahead(mapping: Array) -> None:
    """From now on a fault reads its huge page, and the system guesses no further."""
    if sys.platform == "linux":
        _advise(_whole(mapping), _HUGE_PAGES)
    _advise(_whole(mapping), mmap.MADV_RANDOM)


def end_reading_ahead(mapping: Array) -> None:
    if sys.platform == "linux" and not suits_huge_pages(len(mapping)):
        _advise(_whole(mapping), _NO_HUGE_PAGES)
    _advise(_whole(mapping), mmap.MADV_NORMAL)


def _whole(mapping: Array) -> Array:
    return np.array([(address(mapping), address(mapping) + len(mapping))])
