"""Arrays as memory."""

from __future__ import annotations

import ctypes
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


def frozen(array: Array) -> Array:
    """A contiguous, read-only view. Numba compiles anew for each mix of writable arguments."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


def bits(array: Array) -> Array:
    """The same memory as unsigned integers."""
    return array.view(f"u{array.itemsize}")
