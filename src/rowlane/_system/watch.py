"""Tells which of many mapped files may have changed, in less time than Python takes to ask."""

from __future__ import annotations

import ctypes
import os
import time
from collections.abc import Callable, Sequence

import numpy as np

from rowlane._compile.addresses import fill_bytes, stack_words, words_at
from rowlane._compile.intrinsics import call_program, item_at
from rowlane._compile.native import Native, NativeFunction, record_at, words
from rowlane._system.inotify import Activity
from rowlane._system.memory import Array, address

STATUS_WORDS = 32  # room for any system's struct stat, which is compared and never parsed
UNKNOWN = -1
CANARY = words("address", "low", "high")
STATUS = np.dtype([("file", "i8"), ("known", "i8", STATUS_WORDS)])
FOUND = np.dtype([("number", "i8"), ("status", "i8", STATUS_WORDS)])
WATCHED = words("canaries", "canary_count", "statuses", "count", "stat")
CANARY_BYTES = 16
FEW_FILES = 8
"""So many are all asked about at every look."""

_NO_FILES = np.empty(0, np.int64)


def _function(name: str) -> int:
    """Before version 2.33, glibc has no such symbols."""
    return ctypes.cast(getattr(ctypes.CDLL(None), name, 0), ctypes.c_void_p).value or 0


_fstat, _stat = _function("fstat"), _function("stat")


class Watch:
    """Each look reads every canary: 16 mapped bytes, of which it knows what they should be."""

    def __init__(
        self,
        files: Sequence[int] | Sequence[str],
        canaries: Array,
        is_intact: Callable[[int], bool],
        seconds_a_file: float,
    ) -> None:
        """The files are descriptors or paths.

        Of many, a look asks about those that have seen activity, and one more for so many seconds.
        """
        self._count, self._is_intact, self._seconds = len(files), is_intact, seconds_a_file
        self._turn, self._looked_at = 0, 0.0
        self._statuses = np.zeros(len(files), STATUS)
        self._statuses["known"], strings = UNKNOWN, None
        paths = [os.fsencode(one if isinstance(one, str) else f"/dev/fd/{one}") for one in files]
        self._activity = Activity(paths) if len(files) > FEW_FILES else None
        if isinstance(files[0], str):
            strings = np.array([one + b"\0" for one in paths])
            files = range(address(strings), address(strings) + strings.nbytes, strings.itemsize)
        self._statuses["file"], self._stat = files, _fstat if strings is None else _stat
        watched = address(canaries), len(canaries), address(self._statuses), len(files), self._stat
        self._look = Native(_look, np.array([watched], WATCHED), canaries, self._statuses, strings)

    def doubted(self, *, of_all: bool = False) -> Sequence[int] | None:
        """Of the files that it asks about, those that may have changed. None if a canary has."""
        if self._activity is None:
            return self._ask(0, self._count, _NO_FILES)
        (suspects, seen_until), now = self._activity.suspects(), time.monotonic()
        first, due = self._turn, max(1, int((now - self._looked_at) / self._seconds))
        count = self._count if of_all or len(suspects) == self._count else min(due, self._count)
        self._turn, self._looked_at = (first + count) % self._count, now
        doubted = self._ask(first, count, suspects if count < self._count else _NO_FILES)
        if doubted is not None and not doubted:
            self._activity.clear(seen_until)
        return doubted

    def _ask(self, first: int, count: int, others: Array) -> Sequence[int] | None:
        found = np.empty(count + len(others), FOUND)
        listed = address(others) if len(others) else 0
        if (total := self._look(first, count, listed, len(others), address(found))) <= 0:
            return None if total else ()
        doubted = []
        for number, status in zip(found["number"][:total].tolist(), found["status"], strict=False):
            if not self._is_intact(number):
                doubted.append(number)
            elif self._stat:
                self._statuses["known"][number] = status
        return doubted


def canaries_at(addresses: Sequence[int] | Array, expected: bytes) -> Array:
    table = np.empty(len(addresses), CANARY)
    table["address"] = addresses
    table["low"], table["high"] = np.frombuffer(expected, np.int64).reshape(-1, 2).T
    return table


@NativeFunction
def _look(context: int, first: int, count: int, others: int, other_count: int, found: int) -> int:
    """Lists the files whose status is new, and returns how many. Or -1, if a canary differs."""
    watched, status = record_at(context, 0, WATCHED), stack_words(STATUS_WORDS)
    difference = total = 0
    for number in range(watched.canary_count):
        canary = record_at(watched.canaries, number, CANARY)
        difference |= item_at(canary.address, 0, canary.low) ^ canary.low
        difference |= item_at(canary.address, 1, canary.high) ^ canary.high
    if difference:
        return -1
    for turn in range(-other_count, count):
        number = words_at(others)[~turn] if turn < 0 else (first + turn) % watched.count
        file = record_at(watched.statuses, number, STATUS)
        fill_bytes(status, 0, 8 * STATUS_WORDS)
        is_doubted = not watched.stat or (
            np.int32(call_program(watched.stat, (file.file, status))) != 0
        )
        for at in range(STATUS_WORDS):
            is_doubted |= words_at(status)[at] != file.known[at]
        if is_doubted:
            entry = record_at(found, total, FOUND)
            entry.number = number
            for at in range(STATUS_WORDS):
                entry.status[at] = words_at(status)[at]
        total += is_doubted
    return total
