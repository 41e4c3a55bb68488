"""Arrays as memory, and buffers that are reused once their last view is gone."""

from __future__ import annotations

import ctypes
import math
import sys
import threading
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rowlane._compile import ndarray

Array: TypeAlias = NDArray[Any]

HUGE_PAGE = 2 << 20
ALIGNMENT = 64


def address(array: Array) -> int:
    """Where an array's first element lies. The caller keeps the array alive."""
    if ndarray.IS_AS_ASSUMED:  # ten times as fast
        return ctypes.c_size_t.from_address(id(array) + ndarray.DATA).value
    return array.ctypes.data


class _Buffer:
    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        memory = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
        # NumPy points every view at the array that `frombuffer` made, so its references count them.
        self.root = np.frombuffer(memory[-address(memory) % ALIGNMENT :].data, np.uint8)
        self.array: Array = np.ndarray(shape, dtype, self.root)
        self.rows, self.address = shape[0], address(self.root)
        self.references_when_free = sys.getrefcount(self.root)


class BufferPool:
    """Arrays of one row shape and type, without the page faults of fresh memory."""

    def __init__(self, row_shape: tuple[int, ...], dtype: np.dtype[Any], capacity: int) -> None:
        self._row_shape, self._dtype, self._capacity = row_shape, dtype, capacity
        self._buffers: list[_Buffer] = []
        self._lock = threading.Lock()

    def lease(self, rows: int) -> tuple[Array, int]:
        """An uninitialised array and its address. It is not lent again while a view of it lives."""
        with self._lock:
            # Always from the front, so that as few as possible take turns in the cache.
            for buffer in self._buffers:
                if (
                    sys.getrefcount(buffer.root) == buffer.references_when_free
                    and buffer.rows >= rows
                ):
                    break
            else:
                buffer = _Buffer((rows, *self._row_shape), self._dtype)
                self._buffers = [*self._buffers[1 - self._capacity :], buffer]
            return buffer.array[:rows], buffer.address


def frozen(array: Array) -> Array:
    """A contiguous, read-only view. Numba compiles anew for each mix of writable arguments."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


def bits(array: Array) -> Array:
    """The same memory as unsigned integers."""
    return array.view(f"u{array.itemsize}")
