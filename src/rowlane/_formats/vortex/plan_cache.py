"""Planned chunks that will be needed again, for all files of the process, in bounded memory."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Iterable

from rowlane._formats.vortex.layout import PlanOutcome, StoredChunk
from rowlane._lock import Lock

_ENTRY_BYTES = 4096  # a plan's own objects


class CacheEntry:
    __slots__ = ("_claim", "size", "value")

    def __init__(self) -> None:
        self._claim: threading.Lock | None = None
        self.value: PlanOutcome | None = None
        self.size = 0

    def try_claim(self, claim: threading.Lock) -> bool:
        """A thread holds its `claim` while it fills entries. A race only repeats some work."""
        if self.value is not None or (self._claim is not None and self._claim.locked()):
            return False
        self._claim = claim
        return True

    def wait(self) -> None:
        """Until the thread that claimed it has finished, or failed."""
        if self._claim is not None:
            with self._claim:
                pass


class PlanCache:
    """When it is full, what was used longest ago goes."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.clear()
        os.register_at_fork(after_in_child=self.clear)

    def clear(self) -> None:
        self._entries: OrderedDict[StoredChunk, CacheEntry] = OrderedDict()
        self._lock, self._size = Lock(), 0
        self._closed: list[Iterable[StoredChunk]] = []

    def entries(self, chunks: Iterable[StoredChunk]) -> dict[StoredChunk, CacheEntry]:
        found = {}
        with self._lock:
            for chunk in chunks:
                if (entry := self._entries.get(chunk)) is None:
                    entry = self._entries[chunk] = CacheEntry()
                    self._resize(entry, _ENTRY_BYTES)
                else:
                    self._entries.move_to_end(chunk)
                found[chunk] = entry
        return found

    def count_missing(self, chunks: Iterable[StoredChunk]) -> int:
        entries = map(self._entries.get, chunks)
        return sum(entry is None or entry.value is None for entry in entries)

    def weigh(self, chunk: StoredChunk, size: int) -> None:
        with self._lock:
            if (entry := self._entries.get(chunk)) is not None:
                self._resize(entry, _ENTRY_BYTES + size)
            self._trim()

    def drop(self, chunks: Iterable[StoredChunk]) -> None:
        """A garbage collection may call this under the lock. Then the next call does the work."""
        self._closed.append(chunks)
        if not self._lock.is_held():
            with self._lock:
                self._trim()

    def _trim(self) -> None:
        while self._closed:
            for chunk in self._closed.pop():
                self._size -= self._entries.pop(chunk, CacheEntry()).size
        while self._size > self._capacity and self._entries:
            self._size -= self._entries.popitem(last=False)[1].size

    def _resize(self, entry: CacheEntry, size: int) -> None:
        self._size += size - entry.size
        entry.size = size
