"""Puts rowlane's kernels in the place of torch's own, below autograd."""

from __future__ import annotations

import collections
import contextlib
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from rowlane._index.devices import kernels_for
from rowlane._index.operands import ADDABLE, repeats_memory
from rowlane._torch import private
from rowlane._torch.gpu import runs_triton
from rowlane.nn._library import INDEX_TYPES

# torch cannot add its wider unsigned types, and should go on saying so.
_TYPES = frozenset(getattr(torch, name) for name in ADDABLE - {"uint16", "uint32", "uint64"})

_lock = threading.Lock()
_depth = 0
_overrides: torch.library.Library | None = None
"""torch takes its own kernels back once this is dropped."""
_retired: collections.deque[object] = collections.deque(maxlen=4096)
"""Our latest kernels. Removing one would free it under any thread that is about to enter it."""


@contextlib.contextmanager
def accelerate() -> Iterator[None]:
    """Speeds up `x[indices]`, its backward pass, and `index_put_(accumulate=True)`.

    It covers one tensor of indices, in any dimension, and leaves the rest to torch. It holds for
    every thread of the process until the last such block ends.

    Example:
        >>> import torch
        >>> x = torch.ones(3, requires_grad=True)
        >>> with rl.nn.accelerate():
        ...     x[torch.tensor([2, 2, 0])].sum().backward()
        >>> x.grad
        tensor([1., 0., 2.])
    """
    global _depth, _overrides
    with _lock:
        if _depth == 0:
            _overrides = _override()
        _depth += 1
    try:
        yield
    finally:
        with _lock:
            _depth -= 1
            if _depth == 0:
                _overrides = None


def _override() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        _replace(library, "index.Tensor", "CPU", _index)
        _replace(library, "new_zeros", "CPU", _new_zeros)
        if private.HAS_INDEX_PUT:
            _replace(library, private.INDEX_PUT, "CPU", _index_put)
            if torch.backends.cuda.is_built():  # there the other two are one launch each already
                _replace(library, private.INDEX_PUT, "CUDA", _index_put_on_gpu)
    return library


def _replace(
    library: torch.library.Library, name: str, device: str, ours: Callable[..., Tensor | None]
) -> None:
    """Where ours gives None, torch's kernel runs."""
    theirs = torch.library.get_kernel(f"aten::{name}", device)

    def kernel(keys: torch.DispatchKeySet, *arguments: object, **options: object) -> Tensor:
        try:
            result = ours(*arguments, **options)
        except (IndexError, ValueError, MemoryError):  # nothing is written, so torch may raise
            result = None
        return theirs.call_boxed(keys, *arguments, **options) if result is None else result

    library.impl(name, kernel, device, with_keyset=True)
    _retired.append(torch.library.get_kernel(f"aten::{name}", device))


def _lone_index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor | None:
    """The last of `indices`, if the others are all `:` and our kernels can take it."""
    if not 0 < len(indices) <= x.ndim or x.dtype not in _TYPES:
        return None
    *before, last = indices
    if last is None or last.dtype not in INDEX_TYPES or any(one is not None for one in before):
        return None
    return last


def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor | None:
    listed = _lone_index(x, indices)
    # torch's result takes after the strides of both, and ours is contiguous.
    if listed is None or not (x.is_contiguous() and listed.is_contiguous()):
        return None
    return kernels_for(x).gather(x.detach(), listed, axis=len(indices) - 1)


def _index_put(
    x: Tensor,
    indices: Sequence[Tensor | None],
    values: Tensor,
    accumulate: bool = False,
    unsafe: bool = False,
) -> Tensor | None:
    listed = _lone_index(x, indices) if accumulate and values.dtype == x.dtype else None
    if listed is None or repeats_memory(x):
        return None
    storage = x.untyped_storage()
    if values.untyped_storage() is storage or listed.untyped_storage() is storage:
        return None  # torch refuses operands that overlap
    kernels_for(x).scatter_add(x, listed, values, axis=len(indices) - 1)
    return x


def _index_put_on_gpu(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, *rest: bool, **options: bool
) -> Tensor | None:
    """torch sends a call here if any one of its tensors is on a GPU."""
    devices = {one.device for one in (x, values, *indices) if one is not None}
    if len(devices) > 1 or not runs_triton(x.device):
        return None
    return _index_put(x, indices, values, *rest, **options)


def _new_zeros(like: Tensor, size: Sequence[int], **options: object) -> Tensor | None:
    """The backward pass of indexing starts from these, and their page faults can be most of it."""
    node = private.current_backward_node()
    if node is None or node.name() != "IndexBackward0":
        return None
    # A hook of the user's runs within the node too, and may ask for any kind of tensor.
    kind = [options.get(name) for name in ("dtype", "layout", "device")]
    if kind != [like.dtype, like.layout, like.device] or options.get("pin_memory"):
        return None
    return kernels_for(like).allocate(like, size, is_zeroed=True)


def _unlock_in_child() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_unlock_in_child)
