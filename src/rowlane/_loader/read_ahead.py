"""Data larger than RAM: reads a block shuffle's windows ahead, and warns of a global shuffle.

The windows lie in the page cache, so that all ranks of a host share one copy and one read.
"""

from __future__ import annotations

import collections
import threading
import warnings
import weakref
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from rowlane._loader.order import BLOCK_ROWS, WINDOW_BLOCKS, Windows
from rowlane._queue import Event, WorkerPool
from rowlane._stores import pieces
from rowlane._stores.pieces import Piece
from rowlane._stores.store import HostStore, Store
from rowlane._system import paging
from rowlane._system.cgroups import memory_limit
from rowlane._system.memory import Array
from rowlane.trace._spans import stage

WINDOW_ROWS = BLOCK_ROWS * WINDOW_BLOCKS
BYTES_AHEAD, MAX_WINDOWS_AHEAD = 256 << 20, 8
READERS, PIECES_A_READ = 8, 8
MEMORY_SHARE = 0.75
"""How much of the memory limit the page cache can count on."""

Key = TypeVar("Key")

_warned: weakref.WeakSet[Store] = weakref.WeakSet()


def warn_if_too_large(store: Store, *, by_blocks: bool) -> None:
    """Once for any rows, on behalf of the caller's caller."""
    size, limit = store.paged_bytes, memory_limit()
    if size <= limit or store in _warned or (by_blocks and can_read_ahead(store)):
        return
    _warned.add(store)
    if can_read_ahead(store):
        remedy = "Pass shuffle='block', or share the rows out with rl.distributed.pack"
    else:
        remedy = (
            f"shuffle='block' would need {_two_windows(store) / MEMORY_SHARE / 1e9:.3g} GB for "
            "such wide rows. Pack fewer features, or share the rows out with rl.distributed.pack"
        )
    warnings.warn(
        f"the packed rows take {size / 1e9:.3g} GB, and this process may use {limit / 1e9:.3g} GB "
        f"of memory, so the shuffle will wait for the disk at row after row. {remedy}"
        "(..., placement='sharded').",
        RuntimeWarning,
        stacklevel=3,
    )


def can_read_ahead(store: Store) -> bool:
    return _two_windows(store) <= MEMORY_SHARE * memory_limit()


def _two_windows(store: Store) -> int:
    return store.paged_bytes * min(2 * WINDOW_ROWS, store.rows) // max(store.rows, 1)


class _Held(NamedTuple):
    pieces: set[Piece]
    reads: set[Event]


class ReadAhead:
    """An order that gives rows once their records are in memory, and have passed their checksums.

    It reads from position `start` on, and evicts what lies behind if the pack cannot stay. Other
    threads may still be fetching up to `in_flight` positions before the latest that it gave.
    """

    def __init__(self, store: HostStore, windows: Windows, start: int, in_flight: int) -> None:
        self._store, self._windows, self._in_flight = store, windows, in_flight
        self._evicts = store.paged_bytes > MEMORY_SHARE * memory_limit()
        ahead = 2 * BYTES_AHEAD // max(_two_windows(store), 1)
        self._ahead = max(1, min(MAX_WINDOWS_AHEAD, ahead))
        self._lock = threading.Lock()
        self._planned: dict[int, Event[_Held]] = {}
        self._oldest = self._next = windows.number_at(start)
        self._loaded: set[int] = set()
        # Only the planner's commands use these three, one command at a time.
        self._reads: dict[Piece, Event] = {}
        self._holders: collections.Counter[Piece] = collections.Counter()
        self._page_holders: collections.Counter[tuple[int, int]] = collections.Counter()
        self._planner = WorkerPool("planner", workers=1, in_order=True)
        self._readers = WorkerPool("disk", workers=READERS)
        for member in store.members:
            paging.begin_reading_ahead(member.container.bytes)

    def __call__(self, start: int, stop: int) -> Array:
        number_at = self._windows.number_at
        needed = range(number_at(start), number_at(stop - 1) + 1) if start < stop else range(0)
        with self._lock:
            self._move_on(number_at(max(0, start - self._in_flight)), needed.stop)
            plans = {
                number: self._planned.get(number) for number in needed if number not in self._loaded
            }
        for number, plan in plans.items():
            with stage("wait"):
                # Only a straggler finds its window given up, and `take` checks what it reads.
                for read in plan.result().reads if plan else ():
                    read.wait()
            self._loaded.add(number)
        return self._windows(start, stop)

    def _move_on(self, oldest: int, stop: int) -> None:
        """Gives up the windows before `oldest`, and asks for those after it, at least to `stop`."""
        while self._oldest < min(oldest, self._next):
            self._planner.submit(self._give_up, self._planned.pop(self._oldest))
            self._loaded.discard(self._oldest)
            self._oldest += 1
        while self._next < min(max(stop, self._oldest + 1 + self._ahead), len(self._windows)):
            self._planned[self._next] = self._planner.submit(self._plan, self._next)
            self._next += 1

    def _plan(self, number: int) -> _Held:
        ranges = self._windows.ranges(number)
        held = self._hold(pieces.of_records(self._store, ranges))
        if not self._store.heaps:
            return held
        for read in held.reads:
            read.wait()
        lists = self._hold(pieces.of_lists(self._store, ranges))
        return _Held(held.pieces | lists.pieces, lists.reads)

    def _hold(self, wanted: set[Piece]) -> _Held:
        new = sorted(wanted - self._reads.keys(), key=lambda piece: piece.addresses)
        for first in range(0, len(new), PIECES_A_READ):
            some = new[first : first + PIECES_A_READ]
            self._reads |= dict.fromkeys(some, self._readers.submit(pieces.load, some))
        self._holders.update(wanted)
        self._page_holders.update(page for piece in new for page in piece.huge_pages)
        return _Held(wanted, {self._reads[piece] for piece in wanted})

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
        for member in self._store.members:
            paging.end_reading_ahead(member.container.bytes)


def _release(holders: collections.Counter[Key], keys: Iterable[Key]) -> Iterator[Key]:
    """Takes one holder from each key, and gives those that have none left."""
    for key in keys:
        holders[key] -= 1
        if not holders[key]:
            del holders[key]
            yield key
