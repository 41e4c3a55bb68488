"""Python objects in kernels that hold the GIL, as in a C extension's functions.

Within a kernel an object is its address, which is its `id`. Only calls and attributes can run
Python code, so borrowed references stay good between them. All that is assumed of CPython's
objects in memory stands here. Unless `CAN_BORROW`, callers must do their work in Python.
"""

from __future__ import annotations

import ctypes
import functools
import sysconfig
from collections.abc import Callable
from typing import TypeVar, cast

from llvmlite import ir
from numba import types
from numba.extending import NativeValue, box, models, register_model, unbox

from rowlane._compile.addresses import on_stack, words_at
from rowlane._compile.kernel import gil_kernel, inline
from rowlane._compile.native import NativeFunction
from rowlane._compile.operation import Call, operation
from rowlane._compile.records import Record

Result = TypeVar("Result")

# An object's header ends in its type. A tuple's goes on with its size, and ends before its items.
_SIZE_FIELD, _ITEMS_FIELD = object.__basicsize__ // 8, tuple.__basicsize__ // 8
_TYPE_FIELD = _SIZE_FIELD - 1


def _is_as_assumed() -> bool:
    probe = (None, True, False)
    words = ctypes.cast(id(probe), ctypes.POINTER(ctypes.c_size_t))
    found = words[_TYPE_FIELD], words[_SIZE_FIELD], words[_ITEMS_FIELD], words[_ITEMS_FIELD + 2]
    return found == (id(tuple), 3, id(None), id(False))


CAN_BORROW = not sysconfig.get_config_var("Py_GIL_DISABLED") and _is_as_assumed()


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
get_attribute = types.ExternalFunction("PyObject_GetAttr", WORD(WORD, WORD))
call_with = types.ExternalFunction("PyObject_CallOneArg", WORD(WORD, WORD))
call_alone = types.ExternalFunction("PyObject_CallNoArgs", WORD(WORD))
list_size = types.ExternalFunction("PyList_Size", WORD(WORD))
list_item = types.ExternalFunction("PyList_GetItem", WORD(WORD, WORD))
new_tuple = types.ExternalFunction("PyTuple_New", WORD(WORD))
set_tuple_item = types.ExternalFunction("PyTuple_SetItem", types.int32(WORD, WORD, WORD))
dict_size = types.ExternalFunction("PyDict_Size", WORD(WORD))
new_dict = types.ExternalFunction("PyDict_New", WORD())
dict_item = types.ExternalFunction("PyDict_GetItemWithError", WORD(WORD, WORD))
set_dict_item = types.ExternalFunction("PyDict_SetItem", types.int32(WORD, WORD, WORD))
error_is_set = types.ExternalFunction("PyErr_Occurred", WORD())
float_value = types.ExternalFunction("PyFloat_AsDouble", types.float64(WORD))
unsigned_value = types.ExternalFunction("PyLong_AsUnsignedLongLong", WORD(WORD))
# The bytes of a text begin on a word and end in a zero, so a word can be loaded from the shortest.
utf8_of = types.ExternalFunction("PyUnicode_AsUTF8AndSize", WORD(WORD, WORD))
bytes_start = types.ExternalFunction("PyBytes_AsString", WORD(WORD))
bytes_size = types.ExternalFunction("PyBytes_Size", WORD(WORD))
_as_integer = types.ExternalFunction("PyLong_AsLongLongAndOverflow", WORD(WORD, WORD))


class Builtins(Record):
    """Their addresses differ between processes, so a cached kernel cannot hold them."""

    none: int
    true: int
    bool_type: int
    int_type: int
    float_type: int
    str_type: int
    bytes_type: int
    list_type: int
    dict_type: int


_TYPES = {f"{one.__name__}_type": id(one) for one in (bool, int, float, str, bytes, list, dict)}
BUILTINS = Builtins.new(none=id(None), true=id(True), **_TYPES)


@operation(WORD(OBJECT))
def address_of(call: Call, thing: ir.Value) -> ir.Value:
    return call.builder.ptrtoint(thing, call.result_type)


@operation(OBJECT(WORD))
def object_at(call: Call, address: ir.Value) -> ir.Value:
    return call.builder.inttoptr(address, call.result_type)


@inline
def type_of(thing: int) -> int:
    return words_at(thing)[_TYPE_FIELD]


@inline
def is_builtin(thing: int, known: Builtins) -> bool:
    kind = type_of(thing)
    is_number = (kind == known.bool_type) | (kind == known.int_type) | (kind == known.float_type)
    is_text = (kind == known.str_type) | (kind == known.bytes_type)
    holds_others = (kind == known.list_type) | (kind == known.dict_type)
    return is_number | is_text | holds_others | (thing == known.none)


@inline
def tuple_size(thing: int) -> int:
    return words_at(thing)[_SIZE_FIELD]


@inline
def tuple_item(thing: int, index: int) -> int:
    return words_at(thing)[_ITEMS_FIELD + index]


@inline
def integer_of(thing: int, int_type: int) -> tuple[bool, int]:
    """Whether an object is a plain `int` that fits 64 bits, and if so its value."""
    if type_of(thing) != int_type:
        return False, 0
    overflow = on_stack((0,))
    value = _as_integer(thing, overflow)
    return words_at(overflow)[0] == 0, value


class _Method(Record):
    """A `PyMethodDef`."""

    name: int
    function: int
    flags: int
    doc: int


_FASTCALL, _NAME = 0x80, ctypes.create_string_buffer(b"kernel")


@functools.cache  # a builtin does not own its definition
def _method(function: NativeFunction) -> _Method:
    start = cast(int, function.compiled.address)
    return _Method.new(name=ctypes.addressof(_NAME), function=start, flags=_FASTCALL)


def as_builtin(function: NativeFunction, context: object) -> Callable[..., object]:
    """Makes `function(context, arguments, count)` callable from Python, with the GIL held.

    `arguments` is the address of `count` objects, and the result is a new reference. Such a call
    makes no tuple and converts nothing, as one of Numba's would.
    """
    prototype = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_size_t, ctypes.py_object, ctypes.c_size_t
    )
    return prototype(("PyCFunction_NewEx", ctypes.pythonapi))(_method(function).address, context, 0)


def compile_for_objects(
    function: Callable[..., Result], objects: int, integers: int = 1
) -> Callable[..., Result]:
    """A kernel of some integers and then some objects, which starts with the GIL held.

    Calling it skips Numba's look at the arguments' types.
    """
    return gil_kernel(function).compile((WORD,) * integers + (OBJECT,) * objects)  # type: ignore[attr-defined]
