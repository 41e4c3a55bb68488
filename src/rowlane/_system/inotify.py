"""Which of many files Linux has seen opened or written to, for the price of one system call.

It knows nothing of other hosts or of earlier times, and may have no room for a file. So it only
ever says where to look first.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import os
import struct
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rowlane._lock import Lock
from rowlane._system.memory import Array

LATEST_OPEN_FILES = 8
"""They stay suspect: a write is reported only as it ends, and one through a mapping never."""
SHARE_OF_WATCHES = 16
"""A process takes at most one in so many of those that all of a user's programs share."""

_MODIFIED, _ATTRIBUTES, _CLOSED, _OPENED, _OVERFLOW = 0x2, 0x4, 0x18, 0x20, 0x4000
_EVENT = struct.Struct("iI8x")  # a watch, and what happened; only a folder's events have names
_READ_BYTES = 256 * _EVENT.size
_NO_WATCH = -1

_libc = ctypes.CDLL(None)


class Activity:
    """At first, and after a fork, every file is suspect."""

    def __init__(self, paths: Sequence[bytes]) -> None:
        self._paths = paths
        self._queue: _EventQueue | None = None
        self._open: Array

    def suspects(self) -> tuple[Array, int]:
        """The files' numbers, and what to pass to `clear` if they all prove intact."""
        with (queue := _process_queue()).lock:
            if self._queue is not queue:
                self._watches, self._cleared_at = queue.watch(self, self._paths), -1
                self._queue = queue
            queue.read()
            if queue.time == self._cleared_at:
                return self._open, queue.time
            self._open = np.flatnonzero(np.isin(self._watches, queue.latest_open()))
            touched = np.flatnonzero(queue.touched_since(self._cleared_at, self._watches))
            return np.union1d(touched, self._open), queue.time

    def clear(self, time: int) -> None:
        self._cleared_at = time


class _EventQueue:
    """One serves the whole process, since a user may have only 128."""

    def __init__(self) -> None:
        self.lock, self._descriptor, self._room = Lock(), -1, 0
        with contextlib.suppress(OSError):
            limit = int(Path("/proc/sys/fs/inotify/max_user_watches").read_text())
            if (descriptor := _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)) >= 0:
                self._descriptor, self._room = descriptor, limit // SHARE_OF_WATCHES
                weakref.finalize(self, os.close, descriptor).atexit = False
        self.time = self._overflowed_at = 0
        """It counts events."""
        self._touched_at: dict[int, int] = {}
        """For every watch."""
        self._open_counts: dict[int, int] = {}
        self._users = weakref.WeakKeyDictionary[Activity, list[int]]()

    def watch(self, user: Activity, paths: Sequence[bytes]) -> list[int]:
        """It also removes the watches that have no user left, so no finalizer needs the lock."""
        for unused in set(self._touched_at).difference(*self._users.values()):
            del self._touched_at[unused]
            self._open_counts.pop(unused, None)
            _libc.inotify_rm_watch(self._descriptor, unused)
        watches = self._users[user] = [_NO_WATCH] * len(paths)
        events = _MODIFIED | _ATTRIBUTES | _CLOSED | _OPENED
        for number, path in enumerate(paths):
            if len(self._touched_at) < self._room:
                watches[number] = watch = _libc.inotify_add_watch(self._descriptor, path, events)
                if watch != _NO_WATCH:
                    self._touched_at.setdefault(watch, 0)
        return watches

    def read(self) -> None:
        while self._touched_at:
            try:
                events = os.read(self._descriptor, _READ_BYTES)
            except BlockingIOError:
                return
            for watch, happened in _EVENT.iter_unpack(events):
                self._note(watch, happened)
            if len(events) < _READ_BYTES:
                return

    def _note(self, watch: int, happened: int) -> None:
        self.time += 1
        if happened & _OVERFLOW:
            self._overflowed_at = self.time
        elif watch in self._touched_at:
            self._touched_at[watch] = self.time
            change = 1 if happened & _OPENED else -1 if happened & _CLOSED else 0
            if (count := self._open_counts.pop(watch, 0) + change) > 0:
                self._open_counts[watch] = count

    def latest_open(self) -> list[int]:
        return list(itertools.islice(reversed(self._open_counts), LATEST_OPEN_FILES))

    def touched_since(self, time: int, watches: Sequence[int]) -> list[bool]:
        return [max(self._touched_at.get(one, 0), self._overflowed_at) > time for one in watches]


_process_queue = functools.cache(_EventQueue)
os.register_at_fork(after_in_child=_process_queue.cache_clear)  # or each would get half the events
