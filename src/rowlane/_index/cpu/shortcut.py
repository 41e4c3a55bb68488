"""The common call, without the ten microseconds that Python takes to check and describe it.

Each function says whether it has done the work. If not, nothing of the caller's has changed, and
the long way takes over, also to word an error. The shortcut is shut until the long way has compiled
its loop, and while a trace is recorded.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from rowlane._compile.cpython import compile_for_objects
from rowlane._index.cpu import dense
from rowlane._index.cpu.dense import CHECKS_FIRST, DECLINED, DONE, FROM_END, NEW_OUT, Settings
from rowlane._index.cpu.results import allocate
from rowlane._index.operands import batch_shape
from rowlane._system.fork_join import Threads, threads_for
from rowlane._system.memory import Array, address
from rowlane._torch import objects
from rowlane._torch.objects import KNOWN_TYPES, tensor_types
from rowlane._torch.tensors import is_tensor
from rowlane._types import ArrayOrTensor, Tensor
from rowlane.trace import _recorder

RECYCLED_WORK = 8 << 20
"""For less, malloc usually has a warm block at hand, and finding one of ours takes too long."""

_add_loops = np.zeros(dense.ADD_LOOPS, np.int64)
_copy_loops = np.zeros(dense.ADD_LOOPS[-1], np.int64)
_ADD_LOOPS, _COPY_LOOPS = address(_add_loops), address(_copy_loops)
_NEW = NEW_OUT | FROM_END
_all_settings: list[Array] = []  # owns their words, also if two threads race to make one


@functools.cache
def _settings(loops: int, options: int = 0, threads: Threads = (dense.NO_THREADS, 0)) -> int:
    _all_settings.append(
        words := np.array(Settings(KNOWN_TYPES, loops, options, *threads), np.int64)
    )
    return address(words)


_ADD_ALONE, GATHER_ALONE = _settings(_ADD_LOOPS), _settings(_COPY_LOOPS, _NEW)
"""`rl.gather` gives the second to `copy` itself, because one more frame would add a sixth to its
time. If that returns an integer, `gather_large` takes over."""


def _decline(*arguments: object) -> int:
    return DECLINED


_add: Callable[..., int] = _decline
copy: Callable[..., ArrayOrTensor | int] = _decline
_increment_version: Callable[[tuple[Tensor]], None]


def scatter_add(table: ArrayOrTensor, indices: object, values: object) -> bool:
    if _recorder.active is not None:
        return False
    outcome = _add(_ADD_ALONE, table, indices, values)
    if outcome > 0:
        outcome = _add(_settings(_ADD_LOOPS, 0, threads_for(outcome)), table, indices, values)
    if outcome == DECLINED:
        return False
    if type(table) in tensor_types:
        _increment_version((table,))
    return True


def gather_large(table: ArrayOrTensor, indices: ArrayOrTensor, work: int) -> ArrayOrTensor | None:
    """Gives the result, or None."""
    if work == DECLINED:
        return None
    if work < RECYCLED_WORK:
        result = copy(_settings(_COPY_LOOPS, _NEW, threads_for(work)), table, indices, None)
        return None if isinstance(result, int) else result
    try:
        out = allocate(table, batch_shape(table, indices))
    except MemoryError:
        return None
    return out if gather_into(table, indices, out, FROM_END) else None


def gather_into(
    table: object, indices: object, out: ArrayOrTensor, options: int = FROM_END | CHECKS_FIRST
) -> bool:
    if _recorder.active is not None:
        return False
    outcome = copy(_settings(_COPY_LOOPS, options), table, indices, out)
    if isinstance(outcome, int) and outcome > 0:
        outcome = copy(_settings(_COPY_LOOPS, options, threads_for(outcome)), table, indices, out)
    is_done = outcome == DONE
    if is_done and options & CHECKS_FIRST and type(out) in tensor_types:  # or else it is new
        _increment_version((out,))
    return is_done


def open_for_add(table: object, dtype: np.dtype[np.generic], fixed: int, loop: int) -> None:
    """Lets later calls on such tables take the shortcut."""
    global _add
    if _can_read(table):
        _add_loops[objects.FAMILIES[dtype.kind], dtype.itemsize, fixed] = loop
        _add = compile_for_objects(dense.add, 3) if _add is _decline else _add


def open_for_gather(table: object, fixed: int, loop: int) -> None:
    global copy
    if _can_read(table):
        _copy_loops[fixed] = loop
        copy = compile_for_objects(dense.copy, 3) if copy is _decline else copy


def _can_read(table: object) -> bool:
    global _increment_version
    if not tensor_types and is_tensor(table):
        from rowlane._torch.private import increment_version

        _increment_version = increment_version
        objects.learn_tensors()
    return objects.learn_arrays()
