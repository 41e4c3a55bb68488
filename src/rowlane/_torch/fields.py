"""All that is assumed of torch's tensors in memory, where even its C interface would take too long.

It is the layout of `TensorImpl` and `StorageImpl`, which torch may change in any release. `learn`
holds it against tensors of every kind. Unless that gives an address, callers must ask torch.
"""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Mapping

import numpy as np

from rowlane._compile.addresses import words_at
from rowlane._compile.kernel import inline
from rowlane._system.memory import address
from rowlane._types import Tensor, TorchType

# Words of a tensor's Python object, of its TensorImpl, and of that one's storage and version.
_IMPL = object.__basicsize__ // 8
_STORAGE, _AUTOGRAD, _VERSION, _RANK, _SHAPE, _OFFSET, _TYPE, _KEYS = 2, 3, 5, 7, 8, 18, 20, 21
_DATA, _BYTES, _STORAGE_FLAGS = 2, 6, 7
_COUNT = 2
_INLINE_RANK = 5
"""Up to this rank the lengths and strides lie within the TensorImpl, and else behind a pointer."""
_IS_RESIZABLE, _IS_GUARDED = 1 << 8, 1 << 24
"""A guarded storage must be asked for its memory, as one that copies on write."""

# What is learnt: a plain CPU tensor's dispatch keys, in and out of inference mode, and each type.
_PLAIN_KEYS, _INFERENCE_KEYS, _TYPES = range(3)
_learnt = np.zeros(_TYPES + 256, np.int64)


def learn(types: Mapping[TorchType, int]) -> int:
    """The address that kernels pass as `learnt`, or 0. `type_word` then gives these numbers."""
    torch = sys.modules["torch"]
    with contextlib.suppress(AttributeError, RuntimeError, TypeError), torch.inference_mode(False):
        plain = torch.zeros(5, 3, device="cpu")
        with torch.inference_mode():
            unversioned = torch.zeros_like(plain)
        if type(plain) is torch.Tensor and _is_as_assumed(plain, unversioned):
            keys = [_field(one._cdata, _KEYS) for one in (plain, unversioned)]
            _learnt[[_PLAIN_KEYS, _INFERENCE_KEYS]] = keys
            codes = [_field(plain.new_empty(1, dtype=one)._cdata, _TYPE) & 0xFF for one in types]
            _learnt[_TYPES:][codes] = list(types.values())
            return address(_learnt) if len(set(codes)) == len(codes) else 0
    return 0


def data_word(tensor: Tensor) -> tuple[int, int] | None:
    """The address of the word in which its storage notes where its memory is, and that word."""
    storage = tensor.untyped_storage()
    impl, data = getattr(storage, "_cdata", 0), storage.data_ptr()
    return (impl + 8 * _DATA, data) if impl and _field(impl, _DATA) == data else None


def _field(start: int, word: int) -> int:
    return ctypes.c_int64.from_address(start + 8 * word).value


def _is_as_assumed(plain: Tensor, unversioned: Tensor) -> bool:
    """It follows a pointer only after other signs have shown that it is one."""
    torch, view, deep = sys.modules["torch"], plain[1:], plain.new_empty(2, 3, 4, 5, 6, 7)
    impl, storage = view._cdata, view.untyped_storage()._cdata
    lazy, recorded = plain.clone()._lazy_clone(), plain.clone().requires_grad_()
    expected = [
        (id(view), _IMPL, impl),
        (impl, _STORAGE, storage),
        (impl, _RANK, 2),
        (impl, _SHAPE, 4),
        (impl, _SHAPE + _INLINE_RANK, 3),
        (impl, _OFFSET, 3),
        (impl, _VERSION, _field(plain._cdata, _VERSION) or -1),  # which a view shares
        (unversioned._cdata, _VERSION, 0),
        (plain._cdata, _AUTOGRAD, 0),
        (storage, _DATA, plain.data_ptr()),
        (storage, _BYTES, plain.nbytes),
    ]
    expected += [
        (one._cdata, _KEYS, torch._C._dispatch_keys(one).raw_repr())
        for one in (plain, unversioned, plain._neg_view())
    ]
    if any(_field(start, word) != value for start, word, value in expected):
        return False
    flags = [_field(one, _STORAGE_FLAGS) for one in (storage, lazy.untyped_storage()._cdata)]
    if [word % 2**32 for word in flags] != [_IS_RESIZABLE, _IS_RESIZABLE | _IS_GUARDED]:
        return False
    if not _field(recorded._cdata, _AUTOGRAD) or _field(deep._cdata, _SHAPE) == len(deep):
        return False
    axes = [_field(_field(deep._cdata, _SHAPE), word) for word in range(2 * deep.ndim)]
    torch.autograd.graph.increment_version([plain] * 9)
    count = _field(_field(plain._cdata, _VERSION), _COUNT) % 2**32
    return axes == [*deep.shape, *deep.stride()] and count == plain._version


@inline
def _word(at: int, word: int) -> int:
    """Of the TensorImpl of the tensor at an address."""
    return words_at(words_at(at)[_IMPL])[word]


@inline
def type_word(at: int, learnt: int) -> int:
    """What `learn` was given for its type. It is 0 unless the tensor is strided, on the CPU, and
    holds its values as they are, which a lazily negated one does not."""
    keys, words = _word(at, _KEYS), words_at(learnt)
    if keys != words[_PLAIN_KEYS] and keys != words[_INFERENCE_KEYS]:
        return 0
    return words[_TYPES + (_word(at, _TYPE) & 0xFF)]


@inline
def axes(at: int) -> tuple[int, int, int]:
    """The rank, and the addresses of the lengths and of the strides."""
    rank = _word(at, _RANK)
    if rank > _INLINE_RANK:
        return rank, _word(at, _SHAPE), _word(at, _SHAPE) + 8 * rank
    shape = words_at(at)[_IMPL] + 8 * _SHAPE
    return rank, shape, shape + 8 * _INLINE_RANK


@inline
def memory(at: int, item_size: int) -> tuple[int, int]:
    """The first element's address, and how many bytes may be used from there."""
    storage = _word(at, _STORAGE)
    if storage == 0 or words_at(storage)[_STORAGE_FLAGS] & _IS_GUARDED:
        return 0, 0
    data, offset = words_at(storage)[_DATA], _word(at, _OFFSET) * item_size
    return data + offset, words_at(storage)[_BYTES] - offset if data else 0


@inline
def has_autograd(at: int) -> bool:
    """If not, it neither requires a gradient nor carries a tangent."""
    return _word(at, _AUTOGRAD) != 0


@inline
def bump_version(at: int) -> None:
    counter = _word(at, _VERSION)
    if counter:  # an inference tensor has none
        words = words_at(counter)
        words[_COUNT] += 1  # it has 32 bits, and what follows them is padding
