"""Kernels that keep the GIL, and the parts of CPython's C API that they may call.

An object is passed as its `id`. Nothing here runs Python code, so borrowed references stay good.
"""

from __future__ import annotations

import contextlib
import sysconfig
from typing import cast

import numba
from numba import types

from rowlane._native.intrinsics import item_at
from rowlane._native.kernel import Function, _KernelCache, inline
from rowlane._native.syscalls import on_stack

CAN_BORROW = not sysconfig.get_config_var("Py_GIL_DISABLED")

_word = types.int64
# An object's header ends in its type. A tuple's goes on with its size, and ends before its items.
_SIZE_FIELD, _ITEMS_FIELD = object.__basicsize__ // 8, tuple.__basicsize__ // 8
_TYPE_FIELD = _SIZE_FIELD - 1

list_size = types.ExternalFunction("PyList_Size", _word(_word))
list_item = types.ExternalFunction("PyList_GetItem", _word(_word, _word))
_as_integer = types.ExternalFunction("PyLong_AsLongLongAndOverflow", _word(_word, _word))


def gil_kernel(function: Function) -> Function:
    """As `kernel`, for Python objects and for work that is shorter than winning the GIL back."""
    compiled = numba.njit(error_model="numpy", no_cfunc_wrapper=True, _nrt=False)(function)
    with contextlib.suppress(RuntimeError):
        compiled._cache = _KernelCache(function)
    return cast(Function, compiled)


@inline
def type_of(thing: int) -> int:
    return item_at(thing, _TYPE_FIELD, _word(0))


@inline
def tuple_size(thing: int) -> int:
    return item_at(thing, _SIZE_FIELD, _word(0))


@inline
def tuple_item(thing: int, index: int) -> int:
    return item_at(thing, _ITEMS_FIELD + index, _word(0))


@inline
def integer_of(thing: int, int_type: int) -> tuple[bool, int]:
    """Whether an object is a plain `int` that fits 64 bits, and if so its value."""
    if type_of(thing) != int_type:
        return False, 0
    overflow = on_stack((0,))
    value = _as_integer(thing, overflow)
    return item_at(overflow, 0, _word(0)) == 0, value
