"""Data larger than RAM: reads a block shuffle's windows ahead, and warns of a global shuffle.

The windows lie in the page cache, so that all ranks of a host share one copy and one read.
"""

from __future__ import annotations

import collections
import warnings
import weakref
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from rowlane._loader.orders import SHUFFLES
from rowlane._loader.orders.order import Order, Windows
from rowlane._queue import Event, WorkerPool
from rowlane._stores import pieces
from rowlane._stores.pieces import Piece
from rowlane._stores.store import Store
from rowlane._system import paging
from rowlane._system.cgroups import memory_limit

BYTES_AHEAD, MAX_WINDOWS_AHEAD = 256 << 20, 8
READERS, PIECES_A_READ = 8, 8
MEMORY_SHARE = 0.75
"""How much of the memory limit the page cache can count on."""

Key = TypeVar("Key")

_warned: weakref.WeakSet[Store] = weakref.WeakSet()


def warn_if_too_large(store: Store, kind: type[Order]) -> None:
    """Once for any rows, on behalf of the caller's caller."""
    size, limit = sum(map(len, store.mappings)), memory_limit()
    if size <= limit or store in _warned or fits_in_memory(store, kind):
        return
    _warned.add(store)
    if fits_in_memory(store, blocks := SHUFFLES["block"]):
        remedy = "Pass shuffle='block', or share the rows out with rl.distributed.pack"
    else:
        remedy = (
            f"shuffle='block' would need {_two_windows(store, blocks) / MEMORY_SHARE / 1e9:.3g} GB "
            "for such wide rows. Pack fewer features, or share them out with rl.distributed.pack"
        )
    warnings.warn(
        f"the packed rows take {size / 1e9:.3g} GB, and this process may use {limit / 1e9:.3g} GB "
        f"of memory, so the shuffle will wait for the disk at row after row. {remedy}"
        "(..., placement='sharded').",
        RuntimeWarning,
        stacklevel=3,
    )


def gains_by_it(store: Store, kind: type[Order]) -> bool:
    """Whether to read ahead. Files that were all read, and have ample room, are still in memory."""
    is_in_memory = store.is_verified and sum(map(len, store.mappings)) < memory_limit() // 2
    return not is_in_memory and fits_in_memory(store, kind)


def fits_in_memory(store: Store, kind: type[Order]) -> bool:
    return _two_windows(store, kind) <= MEMORY_SHARE * memory_limit()


def _two_windows(store: Store, kind: type[Order]) -> int:
    rows = min(2 * kind.scattered_rows, store.rows)
    return sum(map(len, store.mappings)) * rows // max(store.rows, 1)


class _Held(NamedTuple):
    pieces: set[Piece]
    reads: set[Event[None]]


class ReadAhead:
    """Brings windows into memory, with their checksums checked, from position `start` on.

    It evicts what lies behind if the files cannot stay.
    """

    def __init__(self, store: Store, kind: type[Order], windows: Windows, start: int) -> None:
        self._store, self._windows = store, windows
        self._evicts = sum(map(len, store.mappings)) > MEMORY_SHARE * memory_limit()
        ahead = 2 * BYTES_AHEAD // max(_two_windows(store, kind), 1)
        # With only one ahead, the disk would rest while the oldest window is given up.
        least = 2 if 2 * _two_windows(store, kind) <= MEMORY_SHARE * memory_limit() else 1
        self._ahead = max(least, min(MAX_WINDOWS_AHEAD, ahead))
        self._planned: dict[int, Event[_Held]] = {}
        self._oldest = self._loaded = self._next = windows.number_at(start)
        # Only the planner's commands use these three, one command at a time.
        self._reads: dict[Piece, Event[None]] = {}
        self._holders: collections.Counter[Piece] = collections.Counter()
        self._page_holders: collections.Counter[tuple[int, int]] = collections.Counter()
        self._planner = WorkerPool("planner", workers=1, in_order=True)
        self._readers = WorkerPool("disk", workers=READERS)
        for mapping in store.mappings:
            paging.begin_reading_ahead(mapping)

    def wait_for(self, start: int, stop: int) -> None:
        """Returns once these positions are in memory. Those before them are no longer needed."""
        oldest, last = self._windows.number_at(start), self._windows.number_at(stop - 1)
        while self._oldest < min(oldest, self._loaded):
            self._planner.submit(self._give_up, self._planned.pop(self._oldest))
            self._oldest += 1
        while self._next <= min(max(last, oldest + self._ahead), len(self._windows) - 1):
            self._planned[self._next] = self._planner.submit(self._plan, self._next)
            self._next += 1
        while self._loaded <= last:
            for read in self._planned[self._loaded].result().reads:
                read.wait()
            self._loaded += 1

    def _plan(self, number: int) -> _Held:
        ranges = self._windows.ranges(number)
        reads = self._hold(records := self._store.record_pieces(ranges))
        for read in reads if self._store.heaps else ():
            read.wait()
        lists = self._store.list_pieces(ranges)
        return _Held(records | lists, reads | self._hold(lists))

    def _hold(self, wanted: set[Piece]) -> set[Event[None]]:
        new = sorted(wanted - self._reads.keys(), key=lambda piece: piece.addresses)
        for first in range(0, len(new), PIECES_A_READ):
            some = new[first : first + PIECES_A_READ]
            self._reads |= dict.fromkeys(some, self._readers.submit(pieces.load, some))
        self._holders.update(wanted)
        self._page_holders.update(page for piece in new for page in piece.huge_pages)
        return {self._reads[piece] for piece in wanted}

    def _give_up(self, plan: Event[_Held]) -> None:
        free: list[tuple[int, int]] = []
        for piece in _release(self._holders, plan.result().pieces):
            del self._reads[piece]
            free += _release(self._page_holders, piece.huge_pages)
        if free and self._evicts:
            paging.drop(np.array(free))

    def close(self) -> None:
        """A garbage collection may call this, so it waits for nothing."""
        self._planner.close_later()
        self._readers.close_later()
        for mapping in self._store.mappings:
            paging.end_reading_ahead(mapping)


def _release(holders: collections.Counter[Key], keys: Iterable[Key]) -> Iterator[Key]:
    """Takes one holder from each key, and gives those that have none left."""
    for key in keys:
        holders[key] -= 1
        if not holders[key]:
            del holders[key]
            yield key
