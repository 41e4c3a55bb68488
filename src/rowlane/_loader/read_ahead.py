"""Data larger than RAM: reads a block shuffle's windows ahead, and warns of a global shuffle.

The windows lie in the page cache, so that all ranks of a host share one copy and one read.
"""

from __future__ import annotations

import bisect
import warnings
import weakref
from typing import NamedTuple

import numpy as np

from rowlane._loader.orders.blocks import BlockShuffled, block_rows_for
from rowlane._loader.orders.order import Order, Windows
from rowlane._queue import Event, WorkerPool
from rowlane._stores.pieces import PackFiles, Piece
from rowlane._stores.store import Store
from rowlane._system import paging
from rowlane._system.cgroups import memory_limit
from rowlane._system.memory import Array

BYTES_AHEAD, MAX_WINDOWS_AHEAD = 256 << 20, 8
READERS, MAX_PIECES_A_READ = 8, 64
MEMORY_SHARE = 0.75
"""How much of the memory limit the page cache can count on."""

_warned: weakref.WeakSet[Store] = weakref.WeakSet()


def warn_if_too_large(store: Store, kind: Order | type[Order], has_blocks: bool) -> None:
    """Once for any rows, on behalf of the caller's caller."""
    size, limit = _file_bytes(store), memory_limit()
    if size <= limit or store in _warned or fits_in_memory(store, kind):
        return
    _warned.add(store)
    if not has_blocks:
        remedy = "Share the rows out with rl.distributed.pack"
    elif fits_in_memory(store, blocks := BlockShuffled(0, 0, 0, block_rows_for(store))):
        remedy = "Pass shuffle='block', or share the rows out with rl.distributed.pack"
    else:
        remedy = (
            f"shuffle='block' would need {_two_windows(store, blocks) / MEMORY_SHARE / 1e9:.3g} GB "
            "for such wide rows. Pack fewer features, or share them out with rl.distributed.pack"
        )
    warnings.warn(
        f"the rows take {size / 1e9:.3g} GB, and this process may use {limit / 1e9:.3g} GB "
        f"of memory, so the shuffle will wait for the disk at row after row. {remedy}"
        "(..., placement='sharded').",
        RuntimeWarning,
        stacklevel=3,
    )


def gains_by_it(store: Store, kind: Order | type[Order]) -> bool:
    """Whether to read ahead. Files that were all read, and have ample room, are still in memory."""
    is_in_memory = store.is_verified and _file_bytes(store) < memory_limit() // 2
    return not is_in_memory and fits_in_memory(store, kind)


def fits_in_memory(store: Store, kind: Order | type[Order]) -> bool:
    return _two_windows(store, kind) <= MEMORY_SHARE * memory_limit()


def _two_windows(store: Store, kind: Order | type[Order]) -> int:
    rows = min(2 * kind.scattered_rows, store.rows)
    return _file_bytes(store) * rows // max(store.rows, 1)


def _file_bytes(store: Store) -> int:
    return sum(one.nbytes for one in store.containers)


class _Held(NamedTuple):
    pieces: set[Piece]
    huge_pages: set[int]


class ReadAhead:
    """Brings windows into memory, with their checksums checked, from position `start` on.

    It evicts what lies behind if the files cannot stay.
    """

    def __init__(self, store: Store, order: Order, windows: Windows, start: int) -> None:
        self._store, self._windows, self._positions = store, windows, range(order.length)
        self._files = PackFiles(store.containers)
        self._evicts = _file_bytes(store) > MEMORY_SHARE * memory_limit()
        two_windows = _two_windows(store, order)
        # With only one ahead, the disk would rest while the oldest window is given up.
        least = 2 if 2 * two_windows <= MEMORY_SHARE * memory_limit() else 1
        self._ahead = max(least, min(MAX_WINDOWS_AHEAD, 2 * BYTES_AHEAD // max(two_windows, 1)))
        self._planned: dict[int, Event[list[Event[None]]]] = {}
        self._oldest = self._loaded = self._next = windows.number_at(start)
        self._oldest_stop = self._loaded_stop = 0
        """The positions at which the oldest window ends, and the last that is in memory."""
        self._held: dict[int, _Held] = {}
        """Only the planner's commands use it, one command at a time."""
        self._planner = WorkerPool("planner", workers=1, in_order=True)
        self._readers = WorkerPool("disk", workers=READERS)
        for container in store.containers:
            paging.begin_reading_ahead(container.bytes)

    def wait_for(self, start: int, stop: int) -> None:
        """Returns once these positions are in memory. Those before them are no longer needed."""
        if start < self._oldest_stop and stop <= self._loaded_stop:
            return
        oldest, last = self._windows.number_at(start), self._windows.number_at(stop - 1)
        while self._oldest < min(oldest, self._loaded):
            self._planner.submit(self._give_up, self._oldest)
            self._oldest += 1
        while self._next <= min(max(last, oldest + self._ahead), len(self._windows) - 1):
            self._planned[self._next] = self._planner.submit(self._plan, self._next)
            self._next += 1
        while self._loaded <= last:
            for read in self._planned.pop(self._loaded).result():
                read.wait()
            self._loaded += 1
        self._oldest_stop, self._loaded_stop = self._stop_of(oldest), self._stop_of(last)

    def _stop_of(self, window: int) -> int:
        return bisect.bisect_right(self._positions, window, key=self._windows.number_at)

    def _plan(self, number: int) -> list[Event[None]]:
        """Begins to read what no earlier window holds."""
        ranges = self._windows.ranges(number)
        reads = self._read(wanted := self._store.record_pieces(ranges))
        if self._store.reads_lists:
            for read in reads:
                read.wait()
            reads = self._read(lists := self._store.list_pieces(ranges))
            wanted = wanted | lists
        self._held[number] = _Held(wanted, self._files.huge_pages(_in_order(wanted)))
        return reads

    def _read(self, wanted: set[Piece]) -> list[Event[None]]:
        new = _in_order(wanted.difference(*(one.pieces for one in self._held.values())))
        step = max(1, min(MAX_PIECES_A_READ, -(-len(new) // READERS)))
        shares = (new[first : first + step] for first in range(0, len(new), step))
        return [self._readers.submit(self._files.load, share) for share in shares]

    def _give_up(self, number: int) -> None:
        own = self._held.pop(number).huge_pages
        if self._evicts:
            free = own.difference(*(one.huge_pages for one in self._held.values()))
            self._files.evict(_in_order(free))

    def close(self) -> None:
        """A garbage collection may call this, so it waits for nothing."""
        self._planner.close_later()
        self._readers.close_later()
        for container in self._store.containers:
            paging.end_reading_ahead(container.bytes)


def _in_order(addresses: set[int]) -> Array:
    return np.sort(np.fromiter(addresses, np.int64, len(addresses)))
