"""Memory for large results, which is used again once the last view of a result is gone.

malloc returns large blocks to the system, and faulting them in again takes several times as long
as filling them. A training loop asks for the same sizes at every step.
"""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import sys
import weakref
from typing import Any

import numpy as np
import pyarrow as pa

from rowlane._errors import NoMemoryError
from rowlane._system.memory import Array

SMALLEST_POOLED, SMALLEST = 1 << 17, 1 << 20
RECLAIMABLE = 32 << 20
"""The system may take back an idle block of this size. For a smaller one, saying so is too slow."""
IDLE_LIMIT = min(1 << 30, os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 16)

# Oldest first. A finalizer can run anywhere, so there is no lock: who pops a block owns it.
_idle: dict[int, mmap.mmap] = {}


def pooled(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """As `np.empty`, for results of any size. Arrow's pool keeps middling ones for a moment."""
    size = math.prod(shape) * dtype.itemsize
    try:
        if size < SMALLEST_POOLED:
            return np.empty(shape, dtype)
        memory = pa.allocate_buffer(size) if size < RECLAIMABLE else recycled(size)[0]
        return np.ndarray(shape, dtype, memory)
    except MemoryError as error:
        raise NoMemoryError(
            f"there is no memory for {dtype} values of shape {shape}. Scan them in batches."
        ) from error


def recycled(size: int) -> tuple[Array, bool]:
    """`size` bytes, and whether they are known to be zero."""
    step = 1 << size.bit_length() - 4  # eight sizes to a doubling, so that near ones share blocks
    capacity = -(-size // step) * step
    for key, block in reversed(_idle.copy().items()):
        if len(block) == capacity and _idle.pop(key, None) is not None:
            is_new = False
            break
    else:
        block, is_new = _new_block(capacity), True
    root = np.frombuffer(block, np.uint8, size)  # NumPy points every view at this array
    weakref.finalize(root, _keep, block).atexit = False
    return root, is_new


def _new_block(size: int) -> mmap.mmap:
    try:
        block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {size:,} bytes") from error
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # the kernel may be built without them
            block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _keep(block: mmap.mmap) -> None:
    if len(block) > IDLE_LIMIT:
        return
    if len(block) >= RECLAIMABLE:
        with contextlib.suppress(OSError, AttributeError):
            block.madvise(mmap.MADV_FREE)
    _idle[id(block)] = block
    blocks = _idle.copy()
    excess = sum(map(len, blocks.values())) - IDLE_LIMIT
    for key, oldest in blocks.items():
        if excess <= 0:
            break
        _idle.pop(key, None)
        excess -= len(oldest)
