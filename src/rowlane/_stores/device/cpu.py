"""Copies records, still packed, to where a GPU can get them."""

from __future__ import annotations

from rowlane._compile.copying import copy_bytes
from rowlane._compile.intrinsics import prefetch
from rowlane._compile.kernel import kernel
from rowlane._compile.vector import CACHE_LINE
from rowlane._system.memory import Array

AHEAD, PREFETCH_BYTES = 24, 256


@kernel
def fetch(sources: Array, sizes: Array, counts: Array, stride: int, target: int) -> None:
    """From each address, `count` records of `size` bytes, to lie `stride` bytes apart.

    `sizes` and `counts` hold one value for each source, or one for all.
    """
    for run in range(len(sources)):
        size, count = sizes[min(run, len(sizes) - 1)], counts[min(run, len(counts) - 1)]
        upcoming = sources[min(run + AHEAD, len(sources) - 1)]
        for line in range(upcoming & -CACHE_LINE, upcoming + min(size, PREFETCH_BYTES), CACHE_LINE):
            prefetch(line)
        if size == stride:
            copy_bytes(target, sources[run], count * size)
        else:
            for record in range(count):
                copy_bytes(target + record * stride, sources[run] + record * size, size)
        target += count * stride
