"""Mapped files, and buffers that are reused once their last view is gone."""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
import os
import sys
import weakref
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

HUGE_PAGE = 2 << 20
ALIGNMENT = 64
MAX_FREE_BUFFERS = 16


def address(array: Array) -> int:
    """Where an array's first element lies. The caller keeps the array alive."""
    # The data pointer follows the object header. `array.ctypes.data` takes ten times as long.
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def map_file(descriptor: int, size: int) -> Array:
    """A file's bytes, read-only. The mapping lives as long as any view of it."""
    mapping = mmap.mmap(descriptor, size, access=mmap.ACCESS_READ)
    # With huge pages a miss reads 2 MiB, which only pays if the file then stays in memory.
    if sys.platform == "linux" and size < os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2:
        with contextlib.suppress(OSError):  # the kernel may be built without them
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)


class BufferPool:
    """Arrays of one row shape and type, without the page faults of fresh memory."""

    def __init__(self, row_shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._row_shape, self._dtype = row_shape, dtype
        self._row_bytes = math.prod(row_shape) * dtype.itemsize
        self._free: list[tuple[memoryview, int]] = []
        self._leases: dict[int, tuple[weakref.ref[Array], tuple[memoryview, int]]] = {}
        self._release = _releaser(weakref.ref(self))

    def lease(self, rows: int) -> tuple[Array, int]:
        """An uninitialised array and its address. It is not lent again while a view of it lives."""
        size = rows * self._row_bytes
        try:
            while len((block := self._free.pop())[0]) < size:  # the latest may still be in cache
                pass
        except IndexError:
            memory = np.empty(size + ALIGNMENT, np.uint8)
            aligned = memory[-address(memory) % ALIGNMENT :]
            block = aligned.data, address(aligned)
        # Views point to the array that `frombuffer` made, so that one dies last.
        root = np.frombuffer(block[0], np.uint8)
        watch = weakref.ref(root, self._release)
        self._leases[id(watch)] = watch, block
        return np.ndarray((rows, *self._row_shape), self._dtype, root), block[1]


def _releaser(pool_reference: weakref.ref[BufferPool]) -> Any:
    """A callback that does not keep its pool in a reference cycle."""

    def release(watch: weakref.ref[Array]) -> None:
        if (pool := pool_reference()) is not None:
            _, block = pool._leases.pop(id(watch))
            if len(pool._free) < MAX_FREE_BUFFERS:
                pool._free.append(block)

    return release


def frozen(array: Array) -> Array:
    """A contiguous, read-only view. Numba compiles anew for each mix of writable arguments."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


def bits(array: Array) -> Array:
    """The same memory as unsigned integers."""
    return array.view(f"u{array.itemsize}")
