"""Memory for the kernels, with the slack that they need."""

from __future__ import annotations

import mmap
import os
import sys
import tempfile
from collections.abc import Sequence

import numpy as np

from rowlane._errors import file_error
from rowlane._formats.parquet.cpu.records import SLACK
from rowlane._system.memory import ALIGNMENT, HUGE_PAGE, Array, address
from rowlane._system.recycling import pooled

MOST_HEAP_BYTES = 192 << 20
"""For the pages of one part. It takes huge ones to exceed this, or hundreds of columns."""
HUGE_BYTES = 4 << 20

_BYTE = np.dtype(np.uint8)


def padded(size: int) -> int:
    return (size + SLACK + ALIGNMENT - 1) & -ALIGNMENT


def allocate(size: int, *, in_huge_pages: bool = False) -> Array:
    """At least that many bytes. Few sizes are used, so that few blocks lie idle in the pool."""
    size = max(padded(size), HUGE_PAGE if in_huge_pages and size > HUGE_PAGE // 8 else 0)
    return pooled((size + -size % (1 << size.bit_length() - 2),), _BYTE)


class Regions:
    """Room for pages. If there is too much for the heap, the huge ones go to a nameless file."""

    def __init__(self, sizes: Sequence[int]) -> None:
        spills = sum(sizes) > MOST_HEAP_BYTES
        used, places = [0, 0], []
        for size in sizes:
            is_spilled = spills and size >= HUGE_BYTES
            places.append((is_spilled, used[is_spilled]))
            used[is_spilled] += padded(size)
        self._blocks = [allocate(used[0]), *([_in_a_file(used[1])] if used[1] else [])]
        self._places, starts = places, list(map(address, self._blocks))
        self.addresses = [starts[block] + offset for block, offset in places]

    def view(self, number: int) -> Array:
        """The bytes from the start of one region on."""
        block, offset = self._places[number]
        return self._blocks[block][offset:]


def _in_a_file(size: int) -> Array:
    try:
        with tempfile.TemporaryFile() as file:
            if sys.platform == "linux":  # or a full disk would kill the process
                os.posix_fallocate(file.fileno(), 0, size)
            else:
                file.truncate(size)
            return np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8)
    except OSError as error:
        remedy = "If the disk is full, free some space or set TMPDIR."
        raise file_error(
            "hold huge Parquet pages in", tempfile.gettempdir(), error, remedy
        ) from error
