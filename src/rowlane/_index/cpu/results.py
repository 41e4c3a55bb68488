"""New arrays and tensors for results."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence

import numpy as np

from rowlane._compile.addresses import fill_bytes
from rowlane._compile.kernel import kernel
from rowlane._system import recycling
from rowlane._system.cgroups import memory_limit
from rowlane._system.fork_join import (
    ALONE,
    Threads,
    in_parts,
    share_of,
    threads_for,
    useful_threads,
)
from rowlane._torch.tensors import array_dtype
from rowlane._types import ArrayOrTensor, Like

SMALLEST_RECYCLED = 1 << 20


def allocate(like: Like, shape: Sequence[int], *, is_zeroed: bool = False) -> Like:
    """A contiguous array or CPU tensor, of the same kind and type as `like`."""
    size = math.prod(shape) * like.itemsize
    if size >= SMALLEST_RECYCLED and not is_zeroed and size > memory_limit():
        # The system may grant it, and kill who fills it.
        raise MemoryError(f"a result of shape {tuple(shape)} takes {size:,} bytes")
    if size < SMALLEST_RECYCLED or _is_subclass(like):
        if isinstance(like, np.ndarray):
            return (np.zeros if is_zeroed else np.empty)(shape, like.dtype)
        tensor = like.new_empty(*shape) if shape else like.new_empty(())  # a tuple parses slowly
        if is_zeroed and size:
            _clear(tensor.data_ptr(), size, ALONE)  # torch would wake its threads
        return tensor
    dtype = like.dtype if isinstance(like, np.ndarray) else array_dtype(like.dtype)
    lender = recycling.Lender(tuple(shape), dtype, holds_on=True)
    memory, start = lender.lend()
    if is_zeroed and not lender.is_zero:
        _clear(start, size, threads_for(size))
    if isinstance(like, np.ndarray):
        return memory
    tensor = sys.modules["torch"].from_numpy(memory)
    return tensor if tensor.dtype is like.dtype else tensor.view(like.dtype)


def _is_subclass(like: ArrayOrTensor) -> bool:
    """Whether it is a tensor that makes results of a type of its own."""
    if isinstance(like, np.ndarray):
        return False
    torch = sys.modules["torch"]
    return type(like) not in (torch.Tensor, torch.nn.Parameter)


@kernel
def _clear(start: int, size: int, threads: Threads) -> None:
    _clear_parts((start, size), useful_threads(threads, size), threads)


@in_parts
def _clear_parts(given: tuple[int, int], part: int, parts: int) -> int:
    start, size = given
    first, last = share_of(size, part, parts)
    fill_bytes(start + first, 0, last - first)
    return 0
