"""Memory for the kernels, with the slack that they need."""

from __future__ import annotations

import mmap
import os
import sys
import tempfile
from collections.abc import Callable

import numpy as np

from rowlane._errors import file_error
from rowlane._formats.parquet.cpu.records import SLACK
from rowlane._system.memory import ALIGNMENT, HUGE_PAGE, Array, address
from rowlane._system.recycling import pooled

MOST_HEAP_BYTES = 192 << 20
"""For the pages of one part. It takes huge ones to exceed this, or hundreds of columns."""
HUGE_BYTES = 4 << 20

_BYTE, _PADDING = np.dtype(np.uint8), SLACK + ALIGNMENT - 1


def allocate(size: int, *, in_huge_pages: bool = False) -> Array:
    """At least that many bytes. Few sizes are used, so that few blocks lie idle in the pool."""
    size = max(size + SLACK, HUGE_PAGE if in_huge_pages and size > HUGE_PAGE // 8 else 0)
    return pooled((size + -size % (1 << size.bit_length() - 2),), _BYTE)


class Regions:
    """Room for pages. If there is too much for the heap, the huge ones go to a nameless file."""

    def __init__(self, sizes: Array) -> None:
        sizes = (sizes + _PADDING) & -ALIGNMENT
        self._blocks: list[Array] = []
        if sizes.sum() <= MOST_HEAP_BYTES:
            self.addresses = self._place(sizes, allocate)
        else:
            is_huge, self.addresses = sizes >= HUGE_BYTES, np.empty_like(sizes)
            self.addresses[~is_huge] = self._place(sizes[~is_huge], allocate)
            self.addresses[is_huge] = self._place(sizes[is_huge], _in_a_file)

    def _place(self, sizes: Array, make: Callable[[int], Array]) -> Array:
        if len(sizes) == 0:
            return sizes
        ends = sizes.cumsum()
        self._blocks.append(make(int(ends[-1])))
        return ends - sizes + address(self._blocks[-1])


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
