"""The common call, without the ten microseconds that Python takes to check and describe it.

Each function says whether it has done the work. If not, nothing of the caller's has changed, and
the long way takes over, also to word an error. The shortcut is shut until the long way has compiled
its loop, and while a trace is recorded.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import cast

import numpy as np

from rowlane._compile.cpython import as_builtin
from rowlane._compile.native import NativeFunction
from rowlane._index.cpu import dense
from rowlane._index.cpu.dense import CALLERS_OUT, DECLINED, DONE, FROM_END, RECYCLED_BYTES, Settings
from rowlane._index.cpu.results import allocate
from rowlane._index.operands import batch_shape
from rowlane._system.fork_join import OPENMP, Threads, find_torch_threads, threads_for
from rowlane._system.memory import address
from rowlane._torch import objects
from rowlane._torch.objects import KNOWN_TYPES, tensor_types
from rowlane._torch.tensors import is_tensor
from rowlane._types import ArrayOrTensor
from rowlane.trace import _recorder

_Kernel = Callable[[object, object, object], "ArrayOrTensor | int"]

_add_loops = np.zeros(dense.ADD_LOOPS, np.int64)
_copy_loops = np.zeros(dense.ADD_LOOPS[-1], np.int64)
_PUBLIC = FROM_END | CALLERS_OUT


@functools.cache
def _bound(
    kernel: NativeFunction, options: int, threads: Threads = (dense.NO_THREADS, OPENMP)
) -> _Kernel:
    loops = _add_loops if kernel is dense.add else _copy_loops
    settings = np.array((KNOWN_TYPES, id(None), address(loops), options, *threads), Settings.dtype)
    return cast(_Kernel, as_builtin(kernel, settings.tobytes()))


def _decline(*arguments: object) -> int:
    return DECLINED


add: _Kernel = _decline
copy: _Kernel = _decline
"""`rl.scatter_add` and `rl.gather` call these themselves, because one more frame would add a sixth
to their time. What that leaves undone goes to `add_large` and `gather_large`."""


def scatter_add(table: ArrayOrTensor, indices: object, values: object) -> bool:
    if _recorder.active is not None:
        return False
    outcome = cast(int, add(table, indices, values))
    return outcome == DONE or (outcome > 0 and add_large(table, indices, values, outcome))


def add_large(table: ArrayOrTensor, indices: object, values: object, work: int) -> bool:
    return _bound(dense.add, _PUBLIC, threads_for(work))(table, indices, values) == DONE


def gather_large(
    table: ArrayOrTensor, indices: ArrayOrTensor, out: ArrayOrTensor | None, work: int
) -> ArrayOrTensor | None:
    """Gives the result, or None."""
    options = _PUBLIC
    if out is None and _result_bytes(table, indices) >= RECYCLED_BYTES:
        out, options = allocate(table, batch_shape(table, indices)), FROM_END
    result = _bound(dense.copy, options, threads_for(work))(table, indices, out)
    return None if isinstance(result, int) else result


def _result_bytes(table: ArrayOrTensor, indices: ArrayOrTensor) -> int:
    return table.nbytes // table.shape[0] * (indices.nbytes // indices.itemsize)


def gather_into(table: object, indices: object, out: ArrayOrTensor, options: int = _PUBLIC) -> bool:
    if copy is _decline or _recorder.active is not None:
        return False
    outcome = _bound(dense.copy, options)(table, indices, out)
    if isinstance(outcome, int) and outcome > 0:
        outcome = _bound(dense.copy, options, threads_for(outcome))(table, indices, out)
    return outcome is out


def open_for_add(table: object, dtype: np.dtype[np.generic], fixed: int, loop: int) -> None:
    """Lets later calls on such tables take the shortcut."""
    global add
    if _can_read(table):
        _add_loops[objects.FAMILIES[dtype.kind], dtype.itemsize, fixed] = loop
        add = _bound(dense.add, _PUBLIC)


def open_for_gather(table: object, fixed: int, loop: int) -> None:
    global copy
    if _can_read(table):
        _copy_loops[fixed] = loop
        copy = _bound(dense.copy, _PUBLIC)


def _can_read(table: object) -> bool:
    if not tensor_types and is_tensor(table):
        objects.learn_tensors()
    find_torch_threads()
    return objects.learn_arrays()
