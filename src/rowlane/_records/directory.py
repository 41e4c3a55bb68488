"""What lets one program unpack the records of many packs, whose layouts differ.

A number that all layouts share is compiled in. One that differs lies in a small block for each
pack, and every row brings the address of its pack's block. So a year of packs takes one compile.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rowlane._compile.vector import CACHE_LINE, Program, Value
from rowlane._system.memory import Array, address

MAX_GUIDE_BITS = 12
ENTRY = np.dtype([(name, np.int64) for name in ("first", "origin", "size", "block")])
"""A pack's first row, the address that row 0 of all would have in it, its record size and block."""
FIRST_AT, ORIGIN_AT, SIZE_AT, BLOCK_AT = range(0, ENTRY.itemsize, 8)


class PackDirectory:
    """Pack m holds the rows from `firsts[m]` to `firsts[m + 1]`, in records of `sizes[m]` bytes."""

    def __init__(self, firsts: Array, sizes: Sequence[int]) -> None:
        self._firsts, self._sizes, self.count = firsts, np.array(sizes), len(sizes)
        self._places: dict[bytes, int] = {}
        self._block_size = 0
        # The guide names the pack of every 2**shift-th row, which leaves few steps to search.
        bits = min(MAX_GUIDE_BITS, len(sizes).bit_length() + 2)
        self._shift = max(0, int(firsts[-1]).bit_length() - bits)
        marks = np.arange((int(firsts[-1]) >> self._shift) + 2) << self._shift
        self._guide = firsts[:-1].searchsorted(marks, "right") - 1
        self._steps = int(np.diff(self._guide).max()).bit_length()

    def find(self, code: Program, directory: Value, row: Value) -> tuple[Value, Value]:
        """The address of a row's record, and of its pack's block. It takes no branch."""
        entry = code.load(directory + (row >> self._shift) * 8)
        for step in reversed(range(self._steps)):
            later = entry + (ENTRY.itemsize << step)
            entry = later.replace(code.load(later + FIRST_AT).exceeds(row), entry)
        origin, size, block = (code.load(entry + at) for at in (ORIGIN_AT, SIZE_AT, BLOCK_AT))
        return origin + row * size, block

    def hold(self, by_pack: Array) -> int:
        """Where in each pack's block its row will lie. A short one lies within a cache line."""
        rows = np.ascontiguousarray(by_pack).view(np.uint8)
        if (key := rows.tobytes()) not in self._places:
            size = rows.shape[1]
            place = _rounded_up(self._block_size, min(size, CACHE_LINE))
            self._places[key], self._block_size = place, place + size
        return self._places[key]

    def place(self, addresses: Sequence[int]) -> int:
        """What `find` takes, for records at these addresses. It lasts as long as this object."""
        count, stride = self.count, _rounded_up(self._block_size, CACHE_LINE)
        memory = np.zeros(count * stride + CACHE_LINE, np.uint8)
        aligned = memory[-address(memory) % CACHE_LINE :]
        self._blocks = aligned[: count * stride].reshape(count, stride)
        for key, place in self._places.items():
            rows = np.frombuffer(key, np.uint8).reshape(count, -1)
            self._blocks[:, place : place + rows.shape[1]] = rows
        self._entries = entries = np.zeros(count + (1 << self._steps), ENTRY)
        entries["first"] = -1  # past the last pack, and above every row
        entries["first"][:count], entries["size"][:count] = self._firsts[:-1], self._sizes
        entries["origin"][:count] = addresses - self._firsts[:-1] * self._sizes
        entries["block"][:count] = address(self._blocks) + np.arange(count) * stride
        self._directory = address(entries) + self._guide * ENTRY.itemsize
        return address(self._directory)


def _rounded_up(size: int, multiple: int) -> int:
    return size + -size % multiple
