"""Kernels that take and give Python objects, as a C extension's functions do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import NativeValue, box, intrinsic, models, register_model, unbox

from rowlane._native.kernel import kernel


class _Object(types.Opaque):  # type: ignore[misc]
    """Any Python object. An argument is borrowed, and a result is a new reference."""


register_model(_Object)(models.OpaqueModel)
unbox(_Object)(lambda kind, value, context: NativeValue(value))
box(_Object)(lambda kind, value, context: value)
OBJECT, WORD = _Object("object"), types.int64

release_gil = types.ExternalFunction("PyEval_SaveThread", WORD())
acquire_gil = types.ExternalFunction("PyEval_RestoreThread", types.void(WORD))
clear_error = types.ExternalFunction("PyErr_Clear", types.void())
add_reference = types.ExternalFunction("Py_IncRef", types.void(WORD))
drop_reference = types.ExternalFunction("Py_DecRef", types.void(WORD))
new_integer = types.ExternalFunction("PyLong_FromLongLong", OBJECT(WORD))


@intrinsic
def address_of(typing: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(arguments[0], ir.IntType(64))

    return WORD(OBJECT), generate


@intrinsic
def object_at(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(OBJECT))

    return OBJECT(WORD), generate


def compile_for_objects(function: Callable[..., Any], objects: int, words: int) -> Any:
    """A kernel of some objects and then some integers, which starts with the GIL held.

    Calling it skips Numba's look at the arguments' types.
    """
    compiled: Any = kernel(function)
    compiled.targetoptions["nogil"] = False
    return compiled.compile((*[OBJECT] * objects, *[WORD] * words))
