"""Lets a kernel read the descriptions of arrays and tensors, and make new ones. It needs the GIL.

Asking Python for a tensor's address, shape, strides, type and device takes longer than adding 64
rows. Arrays are read as `_compile.ndarray` describes them, and tensors as `fields` does, or else as
DLPack's `DLTensor`.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from typing import NamedTuple

import numpy as np

from rowlane._compile import cpython, ndarray
from rowlane._compile.addresses import fill_bytes, stack_words, words_at
from rowlane._compile.cpython import add_reference, clear_error, type_of
from rowlane._compile.intrinsics import call_program, item_at
from rowlane._compile.kernel import inline
from rowlane._system.memory import ALIGNMENT, address
from rowlane._torch import fields
from rowlane._torch.tensors import mark_written
from rowlane._types import TorchType

# DLPack's families of types. NumPy's kinds are translated to them.
SIGNED, UNSIGNED, FLOAT, BFLOAT, COMPLEX, BOOL, UNKNOWN = 0, 1, 2, 4, 5, 6, 7
FAMILIES = {"i": SIGNED, "u": UNSIGNED, "f": FLOAT, "c": COMPLEX, "b": BOOL}
_KINDS, _FAMILIES = tuple(map(ord, FAMILIES)), tuple(FAMILIES.values())

_NATIVE_ORDERS = ord("="), ord("|")
_PLAIN_TYPES = {np.dtype(code).name for code in "?bBhHiIqQefd"}

# Version 1 of DLPack: byte offsets in a DLTensor and a DLManagedTensorVersioned, and their sizes.
_DL_DEVICE, _DL_RANK, _DL_FAMILY, _DL_BITS, _DL_LANES = 8, 16, 20, 21, 22
_DL_SHAPE, _DL_STRIDES, _DL_OFFSET, _DL_WORDS = 24, 32, 40, 6
_DELETER, _DL_TENSOR, _MANAGED_WORDS = 16, 32, 10
_DL_VERSION, _DL_CPU = 1, 1
_IMPORT_SLOT, _EXPORT_SLOT = 4, 5  # in its table of functions, which begins with the version

# The words at KNOWN_TYPES.
_ARRAY, _TENSOR, _PARAMETER, _EXPORT, _IMPORT, _EMPTY, _MALLOC, _FREE, _LOWEST = range(9)
_IS_NEG, _REQUIRES_GRAD, _IS_GRAD_ENABLED, _FALSE, _MARK_WRITTEN = range(9, 14)
_FORWARD_MODE, _DUAL_LEVEL, _NO_LEVEL, _MAY_BE_INTERCEPTED, _FIELDS, _HAS_KEY, _KEYS = range(14, 21)
_WORDS = _KEYS + 3
_known = np.zeros(_WORDS, np.int64)
_kept: list[object] = []  # whose addresses are known
KNOWN_TYPES = address(_known)
"""For `dense`. Addresses differ between processes, so a cached kernel cannot hold them."""
tensor_types: set[type] = set()
"""The types of tensor that `dense` can read. Subclasses may keep their values elsewhere."""


@functools.cache
def learn_arrays() -> bool:
    """Makes arrays known to `dense`, and says whether kernels may take objects at all."""
    if cpython.CAN_BORROW and ndarray.IS_AS_ASSUMED and (empty := ndarray.empty_function()):
        _known[[_EMPTY, _ARRAY]] = empty, id(np.ndarray)
        return True
    return False


@functools.cache
def learn_tensors() -> None:
    """Makes tensors known to `dense`, if torch describes them as is assumed here."""
    import torch

    from rowlane._torch import private

    try:
        api = ndarray.capsule_words(torch.Tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
    except (AttributeError, ValueError):
        return
    if api[0] & 0xFFFF_FFFF != _DL_VERSION or not _describes_a_probe(api[_EXPORT_SLOT]):
        return
    with contextlib.suppress(OSError), open("/proc/self/maps") as mappings:
        _known[_LOWEST] = int(mappings.readline().partition("-")[0], 16)
    _known[[_EXPORT, _IMPORT]] = api[_EXPORT_SLOT], api[_IMPORT_SLOT]
    for slot, name in (_MALLOC, "malloc"), (_FREE, "free"):
        _known[slot] = ctypes.cast(ctypes.CDLL(None)[name], ctypes.c_void_p).value or 0
    _kept[:] = torch.Tensor.is_neg, sys.intern("requires_grad"), torch.is_grad_enabled, False
    _kept.extend([mark_written, torch.autograd.forward_ad, sys.intern("_current_level"), -1])
    _kept.append(private.may_be_intercepted)
    _known[_IS_NEG:_FIELDS] = list(map(id, _kept))
    _known[_FIELDS] = fields.learn(_type_words())
    _known[_HAS_KEY:] = private.interception_keys() or 0
    tensor_types.update((torch.Tensor, torch.nn.Parameter))
    _known[[_TENSOR, _PARAMETER]] = id(torch.Tensor), id(torch.nn.Parameter)


def _type_words() -> dict[TorchType, int]:
    torch = sys.modules["torch"]
    kinds = {name: np.dtype(name).kind for name in _PLAIN_TYPES}
    families = {getattr(torch, name): FAMILIES[kind] for name, kind in kinds.items()}
    families[torch.bfloat16] = BFLOAT
    return {dtype: family << 8 | dtype.itemsize for dtype, family in families.items()}


def _describes_a_probe(export: int) -> bool:
    array, words = np.zeros((2, 3), np.int16), np.zeros(_DL_WORDS, np.int64)
    describe = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_size_t)(export)
    if not export or describe(sys.modules["torch"].from_numpy(array), address(words)):
        return False
    start = words[0] + words[_DL_OFFSET // 8]
    return (start, words[_DL_RANK // 8]) == (address(array), _rank_and_type(2, SIGNED, 2))


@inline
def _rank_and_type(rank: int, family: int, item_size: int) -> int:
    """The word of a DLTensor that holds these, and its one lane."""
    return rank | family << 32 | 8 * item_size << 40 | 1 << 48


class DenseView(NamedTuple):
    """C-contiguous numbers in host memory. Anything else, and anything empty, has a `size` of 0."""

    start: int
    size: int
    rank: int
    shape: int
    """The address of the lengths, which hold still as long as the GIL is held."""
    family: int
    item_size: int
    is_writable: int


@inline
def is_known_tensor(at: int, known_types: int) -> bool:
    known = words_at(known_types)
    return type_of(at) == known[_TENSOR] or type_of(at) == known[_PARAMETER]


@inline
def is_special(at: int, known_types: int) -> bool:
    """Whether it is a tensor whose use autograd would record, or whose lazy sign `dense` misses.

    Asking can run Python code, so it must come before `dense`.
    """
    known = words_at(known_types)
    if not is_known_tensor(at, known_types):
        return False
    if known[_FIELDS]:  # then `dense` declines one that is negated
        is_float = fields.type_word(at, known[_FIELDS]) >> 8 in (FLOAT, BFLOAT)
        if not (is_float and fields.has_autograd(at)):
            return False
    elif _is_so(cpython.call_with(known[_IS_NEG], at), known[_FALSE]):
        return True
    if _is_so(cpython.get_attribute(known[_FORWARD_MODE], known[_DUAL_LEVEL]), known[_NO_LEVEL]):
        return True  # it may carry a tangent
    is_needed = _is_so(cpython.get_attribute(at, known[_REQUIRES_GRAD]), known[_FALSE])
    return is_needed and _is_so(cpython.call_alone(known[_IS_GRAD_ENABLED]), known[_FALSE])


@inline
def may_be_intercepted(known_types: int) -> bool:
    """As `private.may_be_intercepted`, once tensors are known. It too must come before `dense`."""
    known, answers = words_at(known_types), 0
    if not known[_HAS_KEY]:
        return _is_so(cpython.call_alone(known[_MAY_BE_INTERCEPTED]), known[_FALSE])
    for slot in range(_KEYS, _WORDS):
        answers |= call_program(known[_HAS_KEY], (known[slot],))
    return answers & 0xFF != 0  # a C++ bool sets only one byte


@inline
def count_write(at: int, known_types: int) -> None:
    """As `mark_written`, if it is a tensor that has a version."""
    known = words_at(known_types)
    if type_of(at) == known[_ARRAY]:
        return
    if known[_FIELDS]:
        fields.bump_version(at)
    else:
        _is_so(cpython.call_with(known[_MARK_WRITTEN], at), 0)


@inline
def _is_so(answer: int, false: int) -> bool:
    """Takes over a reference. Any object but `false` counts as yes, and so does a failure."""
    if answer == 0:
        clear_error()
    cpython.drop_reference(answer)
    return answer != false


@inline
def dense(at: int, known_types: int) -> DenseView:
    """Describes the object at an address."""
    known = words_at(known_types)
    kind = type_of(at)
    if kind == known[_ARRAY]:
        return _dense_array(at)
    if is_known_tensor(at, known_types):
        if known[_FIELDS]:
            return _dense_fields(at, known[_FIELDS])
        tensor = stack_words(_DL_WORDS)
        if np.int32(call_program(known[_EXPORT], (at, tensor))) != 0:
            clear_error()
        elif _word(tensor) > known[_LOWEST]:  # a released storage leaves just an offset from null
            return _dense_tensor(tensor)
    return DenseView(0, 0, 0, 0, UNKNOWN, 0, 0)


@inline
def copy_as_words(integers: DenseView, count: int, to: int) -> None:
    """The first so many, of 32 or 64 bits."""
    is_wide, start = integers.item_size == 8, integers.start
    for at in range(count):
        words_at(to)[at] = item_at(start, at, 0) if is_wide else item_at(start, at, np.int32(0))


@inline
def new_like(at: int, like: DenseView, rank: int, shape: int, known_types: int) -> tuple[int, int]:
    """A new array or tensor of the type of the object at `at`, and its memory. Zeros on failure."""
    known = words_at(known_types)
    if type_of(at) == known[_ARRAY]:
        dtype = _word(at + ndarray.DTYPE)
        add_reference(dtype)  # which NumPy takes over
        array = call_program(known[_EMPTY], (rank, shape, dtype, 0))
        if array:
            return array, _word(array + ndarray.DATA)
    else:
        managed, result = _managed_tensor(like, rank, shape, known_types), stack_words(1)
        if managed and np.int32(call_program(known[_IMPORT], (managed, result))) == 0:
            return _word(result), _word(managed + _DL_TENSOR)
    clear_error()
    return 0, 0


@inline
def _managed_tensor(like: DenseView, rank: int, shape: int, known_types: int) -> int:
    """One block holds the description, the strides and the values, so `free` is its deleter."""
    count, header = 1, 8 * (_MANAGED_WORDS + 2 * rank)
    for axis in range(rank):
        count *= words_at(shape)[axis]
    known = words_at(known_types)
    block = call_program(known[_MALLOC], (header + ALIGNMENT + count * like.item_size,))
    if block == 0:
        return 0
    tensor, lengths = block + _DL_TENSOR, block + 8 * _MANAGED_WORDS
    strides = lengths + 8 * rank
    for axis in range(rank):
        count //= words_at(shape)[axis]
        words_at(lengths)[axis], words_at(strides)[axis] = words_at(shape)[axis], count
    fill_bytes(block, 0, 8 * _MANAGED_WORDS)
    _put(block, _DL_VERSION)
    _put(block + _DELETER, known[_FREE])
    _put(tensor, (block + header + ALIGNMENT) & -ALIGNMENT)
    _put(tensor + _DL_DEVICE, _DL_CPU)
    _put(tensor + _DL_RANK, _rank_and_type(rank, like.family, like.item_size))
    _put(tensor + _DL_SHAPE, lengths)
    _put(tensor + _DL_STRIDES, strides)
    return block


@inline
def _put(at: int, word: int) -> None:
    words_at(at)[0] = word


@inline
def _word(at: int) -> int:
    return words_at(at)[0]


@inline
def _int(at: int) -> int:
    return np.int64(item_at(at, 0, np.int32(0)))  # type: ignore[return-value]


@inline
def _byte(at: int) -> int:
    return np.int64(item_at(at, 0, np.uint8(0)))  # type: ignore[return-value]


@inline
def _dense_array(at: int) -> DenseView:
    dtype, flags = _word(at + ndarray.DTYPE), _int(at + ndarray.FLAGS)
    rank, shape = _int(at + ndarray.RANK), _word(at + ndarray.SHAPE)
    family, item_size = UNKNOWN, _word(dtype + ndarray.ITEM_SIZE)
    for number in range(len(_KINDS)):
        if _byte(dtype + ndarray.KIND) == _KINDS[number]:
            family = _FAMILIES[number]
    is_plain = family != UNKNOWN and _byte(dtype + ndarray.BYTE_ORDER) in _NATIVE_ORDERS
    size = item_size if flags & ndarray.C_CONTIGUOUS and is_plain else 0
    for axis in range(rank):
        size *= words_at(shape)[axis]
    start = _word(at + ndarray.DATA)
    return DenseView(start, size, rank, shape, family, item_size, flags & ndarray.WRITABLE)


@inline
def _dense_fields(at: int, learnt: int) -> DenseView:
    word = fields.type_word(at, learnt)
    if word == 0:
        return DenseView(0, 0, 0, 0, UNKNOWN, 0, 0)
    (rank, shape, strides), item_size = fields.axes(at), word & 0xFF
    (start, room), size = fields.memory(at, item_size), _count(rank, shape, strides) * item_size
    return DenseView(start, size if size <= room else 0, rank, shape, word >> 8, item_size, 1)


@inline
def _dense_tensor(at: int) -> DenseView:
    rank, shape, strides = _int(at + _DL_RANK), _word(at + _DL_SHAPE), _word(at + _DL_STRIDES)
    family, item_size = _byte(at + _DL_FAMILY), _byte(at + _DL_BITS) // 8
    # A complex tensor may be conjugated lazily, which DLPack does not show.
    is_real = family < UNKNOWN and family != COMPLEX and _byte(at + _DL_LANES) == 1
    is_plain = is_real and _int(at + _DL_DEVICE) == _DL_CPU
    size = _count(rank, shape, strides) * item_size if is_plain else 0
    return DenseView(_word(at) + _word(at + _DL_OFFSET), size, rank, shape, family, item_size, 1)


@inline
def _count(rank: int, shape: int, strides: int) -> int:
    """A tensor's number of elements, or 0 unless it is contiguous."""
    count = 1
    for axis in range(rank - 1, -1, -1):
        length = words_at(shape)[axis]
        count *= length if length == 1 or words_at(strides)[axis] == count else 0
    return count
