"""Planned chunks that will be needed again, for all files of the process, in bounded memory."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from rowlane._formats.vortex.layout import StoredChunk

_SLOT_BYTES = 4096  # a plan's own objects


class CacheEntry:
    """Whoever holds the lock is loading the chunk, so no two threads do."""

    __slots__ = ("lock", "size", "value")

    def __init__(self) -> None:
        self.lock, self.size = threading.Lock(), 0
        self.value: Any = None


class PlanCache:
    """When it is full, what was used longest ago goes."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.clear()
        os.register_at_fork(after_in_child=self.clear)

    def clear(self) -> None:
        self._slots: OrderedDict[StoredChunk, CacheEntry] = OrderedDict()
        self._lock, self._size = threading.Lock(), 0
        self._closed: list[Iterable[StoredChunk]] = []

    def slots(self, chunks: Iterable[StoredChunk]) -> dict[StoredChunk, CacheEntry]:
        found = {}
        with self._lock:
            for chunk in chunks:
                if (slot := self._slots.get(chunk)) is None:
                    slot = self._slots[chunk] = CacheEntry()
                    self._resize(slot, _SLOT_BYTES)
                else:
                    self._slots.move_to_end(chunk)
                found[chunk] = slot
        return found

    def count_missing(self, chunks: Iterable[StoredChunk]) -> int:
        slots = map(self._slots.get, chunks)
        return sum(slot is None or slot.value is None for slot in slots)

    def weigh(self, chunk: StoredChunk, size: int) -> None:
        with self._lock:
            if (slot := self._slots.get(chunk)) is not None:
                self._resize(slot, _SLOT_BYTES + size)
            while self._size > self._capacity:
                self._size -= self._slots.popitem(last=False)[1].size
        self.drop(())

    def drop(self, chunks: Iterable[StoredChunk]) -> None:
        """A garbage collection may call this under the lock. Then the next call does the work."""
        self._closed.append(chunks)
        if self._lock.acquire(blocking=False):
            try:
                while self._closed:
                    for chunk in self._closed.pop():
                        self._size -= self._slots.pop(chunk, CacheEntry()).size
            finally:
                self._lock.release()

    def _resize(self, slot: CacheEntry, size: int) -> None:
        self._size += size - slot.size
        slot.size = size
