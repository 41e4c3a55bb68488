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
        is_as_mapped: Callable[[int], bool],
        seconds_a_file: float,
        looked_at: float = 0.0,
    ) -> None:
        """The files are descriptors or paths. Of many, it asks about one in so many seconds."""
        self._count, self._is_as_mapped, self._seconds = len(files), is_as_mapped, seconds_a_file
        self._turn, self._looked_at = 0, looked_at
        self._statuses = np.zeros(len(files), STATUS)
        self._statuses["known"], paths = UNKNOWN, None
        if isinstance(files[0], str):
            paths = np.array([os.fsencode(str(one)) + b"\0" for one in files])
            files = range(address(paths), address(paths) + paths.nbytes, paths.itemsize)
        self._statuses["file"], self._stat = files, _fstat if paths is None else _stat
        watched = address(canaries), len(canaries), address(self._statuses), len(files), self._stat
        self._look = Native(_look, np.array([watched], WATCHED), canaries, self._statuses, paths)

    def doubted(self, *, of_all: bool = False) -> Sequence[int] | None:
        """Of the files whose turn it is, those that are not as mapped. None if a canary differs."""
        now, first, count = time.monotonic(), self._turn, self._count
        if count > FEW_FILES and not of_all:
            count = max(1, min(int((now - self._looked_at) / self._seconds), count))
        self._turn, self._looked_at = (first + count) % self._count, now
        found = np.empty(count, FOUND)
        if (total := self._look(first, count, address(found))) <= 0:
            return None if total else ()
        doubted = []
        for number, status in zip(found["number"][:total].tolist(), found["status"], strict=False):
            if not self._is_as_mapped(number):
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
def _look(context: int, first: int, count: int, found: int) -> int:
    """Lists the files whose status is new, and returns how many. Or -1, if a canary differs."""
    watched, status = record_at(context, 0, WATCHED), stack_words(STATUS_WORDS)
    difference = total = 0
    for number in range(watched.canary_count):
        canary = record_at(watched.canaries, number, CANARY)
        difference |= item_at(canary.address, 0, canary.low) ^ canary.low
        difference |= item_at(canary.address, 1, canary.high) ^ canary.high
    if difference:
        return -1
    for turn in range(first, first + count):
        number = turn % watched.count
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
