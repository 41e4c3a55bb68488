"""Tells which of many mapped files may have changed, in less time than Python takes to ask."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence

import numpy as np

from rowlane._compile.intrinsics import call_program, item_at
from rowlane._compile.kernel import kernel
from rowlane._system.mapping import MappedFile
from rowlane._system.memory import Array, address

STATUS_WORDS = 32  # room for any system's struct stat, which is compared and never parsed
UNKNOWN = -1

# Before version 2.33, glibc has no such symbol.
_fstat = ctypes.cast(getattr(ctypes.CDLL(None), "fstat", 0), ctypes.c_void_p).value or 0


class Watch:
    """Each file has a canary: mapped bytes, and what they should be."""

    def __init__(self, files: Sequence[MappedFile], canaries: Sequence[tuple[memoryview, bytes]]):
        self._files, self._descriptors = files, np.array([one.descriptor for one in files])
        self._places = np.array([address(np.asarray(mapped)) for mapped, _ in canaries])
        expected = b"".join(expected for _, expected in canaries)
        self._expected = np.frombuffer(expected, np.int64).reshape(len(files), -1)
        self._statuses = np.full((len(files), STATUS_WORDS), UNKNOWN)
        self._turn = 0

    def doubted(self, count: int) -> Sequence[int]:
        """Of so many files in turn, those whose status is new. Or all, if a canary differs."""
        first, self._turn = self._turn, (self._turn + count) % len(self._files)
        statuses, found = np.zeros((count, STATUS_WORDS), np.int64), np.empty(count, np.int64)
        known = self._descriptors, self._statuses, self._places, self._expected
        if (total := _look(_fstat, *known, first, statuses, found)) < 0:
            return range(len(self._files))
        numbers: list[int] = found[:total].tolist()
        for number, status in zip(numbers, statuses, strict=False):
            if _fstat and self._is_as_mapped(self._files[number]):
                self._statuses[number] = status
        return numbers

    @staticmethod
    def _is_as_mapped(file: MappedFile) -> bool:
        try:
            now = os.fstat(file.descriptor)
        except OSError:
            return False
        return (now.st_size, now.st_mtime_ns) == (file.status.st_size, file.status.st_mtime_ns)


@kernel
def _look(
    fstat: int,
    descriptors: Array,
    known: Array,
    places: Array,
    expected: Array,
    first: int,
    statuses: Array,
    found: Array,
) -> int:
    """Fills `found` and `statuses` for the doubted, and returns their number, or -1 for all."""
    difference = total = 0
    for number, place in enumerate(places):
        for at, word in enumerate(expected[number]):
            difference |= item_at(place, at, word) ^ word
    if difference:
        return -1
    for turn in range(len(found)):
        number, status = (first + turn) % len(descriptors), statuses[total]
        arguments = descriptors[number], np.int64(status.ctypes.data)
        is_doubted = fstat == 0 or np.int32(call_program(fstat, arguments)) != 0
        for at in range(STATUS_WORDS):
            is_doubted |= status[at] != known[number, at]
        found[total] = number
        total += is_doubted
    return total
