"""New arrays and tensors for results."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from rowlane._compile.addresses import fill_bytes
from rowlane._compile.kernel import kernel
from rowlane._system import recycling
from rowlane._system.memory import address
from rowlane._system.team import ALONE, Team, share_of, shared, team_for, useful_threads
from rowlane._torch.tensors import array_dtype


def allocate(like: Any, shape: Sequence[int], *, is_zeroed: bool = False) -> Any:
    """A contiguous array or CPU tensor, of the same kind and type as `like`."""
    is_array, size = isinstance(like, np.ndarray), math.prod(shape) * like.itemsize
    if size < recycling.SMALLEST:
        if is_array:
            return (np.zeros if is_zeroed else np.empty)(shape, like.dtype)
        tensor = like.new_empty(*shape) if shape else like.new_empty(())  # a tuple parses slowly
        if is_zeroed and size:
            _clear(tensor.data_ptr(), size, ALONE)  # torch would wake its threads
        return tensor
    memory, is_zero = recycling.recycled(size)
    if is_zeroed and not is_zero:
        _clear(address(memory), size, team_for(size))
    if is_array:
        return np.ndarray(shape, like.dtype, memory)
    tensor = sys.modules["torch"].from_numpy(np.ndarray(shape, array_dtype(like.dtype), memory))
    return tensor if tensor.dtype is like.dtype else tensor.view(like.dtype)


@kernel
def _clear(start: int, size: int, team: Team) -> None:
    _clear_parts((start, size), useful_threads(team, size), team)


@shared
def _clear_parts(job: tuple[int, int], part: int, parts: int) -> int:
    start, size = job
    first, last = share_of(size, part, parts)
    fill_bytes(start + first, 0, last - first)
    return 0
