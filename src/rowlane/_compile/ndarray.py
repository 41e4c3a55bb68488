"""All that is assumed of NumPy's objects in memory, where asking Python would take too long.

It is the layout of NumPy 2's C interface. Unless `IS_AS_ASSUMED`, callers must ask Python.
"""

from __future__ import annotations

import ctypes

import numpy as np

# Byte offsets in an array, and in its dtype.
DATA, RANK, SHAPE, DTYPE, FLAGS = (object.__basicsize__ + offset for offset in (0, 8, 16, 40, 48))
KIND, BYTE_ORDER, ITEM_SIZE = (object.__basicsize__ + offset for offset in (8, 10, 24))
C_CONTIGUOUS, WRITABLE = 0x1, 0x400

_ARRAY_TYPE_SLOT, _EMPTY_SLOT = 2, 184  # in the table of NumPy's C functions


def _is_as_assumed() -> bool:
    array = np.zeros((3, 5), ">i2")[1:]
    expected = [
        (id(array) + DATA, ctypes.c_size_t, array.ctypes.data),
        (id(array) + RANK, ctypes.c_int, 2),
        (id(array) + DTYPE, ctypes.c_size_t, id(array.dtype)),
        (id(array) + FLAGS, ctypes.c_int, array.flags.num),
        (id(array.dtype) + KIND, ctypes.c_uint8, ord("i")),
        (id(array.dtype) + BYTE_ORDER, ctypes.c_uint8, ord(">")),
        (id(array.dtype) + ITEM_SIZE, ctypes.c_ssize_t, 2),
    ]
    if any(kind.from_address(at).value != value for at, kind, value in expected):
        return False
    # Only now is it safe to follow a pointer.
    return ctypes.POINTER(ctypes.c_ssize_t).from_address(id(array) + SHAPE)[:2] == [2, 5]


IS_AS_ASSUMED = _is_as_assumed()


def capsule_words(capsule: object, name: bytes | None) -> ctypes._Pointer[ctypes.c_size_t]:
    """The table that a C library hands to others in a capsule."""
    prototype = ctypes.PYFUNCTYPE(
        ctypes.POINTER(ctypes.c_size_t), ctypes.py_object, ctypes.c_char_p
    )
    return prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)


def empty_function() -> int:
    """The address of `PyArray_Empty`, or 0."""
    try:
        table = capsule_words(np._core._multiarray_umath._ARRAY_API, None)  # type: ignore[attr-defined]
    except (AttributeError, ValueError):
        return 0
    return table[_EMPTY_SLOT] if table[_ARRAY_TYPE_SLOT] == id(np.ndarray) else 0
