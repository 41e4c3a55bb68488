"""Planned chunks that will be needed again, for all files of the process, in bounded memory."""

from __future__ import annotations

import itertools
import os
import threading
from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from rowlane._formats.vortex.planner import ChunkGroup
from rowlane._lock import Lock

Planning: TypeAlias = tuple[int, ChunkGroup]
"""Of a chunk: what its group has for it in `handles`, and the group."""


def plannings(group: ChunkGroup) -> Iterable[tuple[int, Planning]]:
    return zip(group.numbers, zip(group.handles, itertools.repeat(group)), strict=True)


class Claim(NamedTuple):
    """A thread holds the lock while it plans these chunks. A race only repeats some work."""

    lock: threading.Lock
    numbers: set[int]


class Shelf:
    """What a cache has of one file, by the chunks' numbers."""

    def __init__(self) -> None:
        self.chunks: dict[int, Planning] = {}
        self.claims: list[Claim] = []


class PlanCache:
    """When it is full, the group that was used longest ago goes."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.clear()
        os.register_at_fork(after_in_child=self.clear)

    def clear(self) -> None:
        self._shelves: dict[object, Shelf] = {}
        self._groups: OrderedDict[ChunkGroup, Shelf] = OrderedDict()
        self._lock, self._size = Lock(), 0
        self._closed: list[object] = []

    def shelf(self, key: object) -> Shelf:
        return self._shelves.get(key) or self._shelves.setdefault(key, Shelf())

    def keep(self, shelf: Shelf, group: ChunkGroup) -> None:
        with self._lock:
            self._groups[group] = shelf
            self._size += group.size
            shelf.chunks.update(plannings(group))
            self._trim()

    def note_use(self, groups: Iterable[ChunkGroup]) -> None:
        with self._lock:
            for group in filter(self._groups.__contains__, groups):
                self._groups.move_to_end(group)

    def drop(self, key: object) -> None:
        """A garbage collection may call this under the lock. Then the next call does the work."""
        self._closed.append(key)
        if not self._lock.is_held():
            with self._lock:
                self._trim()

    def _trim(self) -> None:
        while self._closed:
            if shelf := self._shelves.pop(self._closed.pop(), None):
                for group in {group for _, group in shelf.chunks.values()}:
                    self._remove(group)
        while self._size > self.capacity and self._groups:
            self._remove(next(iter(self._groups)))

    def _remove(self, group: ChunkGroup) -> None:
        if shelf := self._groups.pop(group, None):
            self._size -= group.size
            for number in group.numbers:
                shelf.chunks.pop(number, None)
