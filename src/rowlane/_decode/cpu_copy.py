"""Fills a plan buffer in one call, without the GIL."""

from __future__ import annotations

from rowlane._compile.copying import copy_bytes
from rowlane._compile.kernel import kernel
from rowlane._system.memory import Array


@kernel
def copy_ranges(ranges: Array, target: int) -> None:
    """Each row is a source's address, its size, and its offset in the target."""
    for number in range(len(ranges)):
        source, size, offset = ranges[number]
        copy_bytes(target + offset, source, size)
