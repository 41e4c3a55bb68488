"""The common call, without the ten microseconds that Python takes to check and describe it.

Each function says whether it has done the job. If not, nothing of the caller's has changed, and
the long way takes over, also to word an error. The shortcut is shut until the long way has compiled
its loop, and while a trace is recorded.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from rowlane._compile.cpython import compile_for_objects
from rowlane._index.cpu import dense
from rowlane._index.cpu.dense import CHECKS_FIRST, DECLINED, DONE, FROM_END, NEW_OUT, Request
from rowlane._index.cpu.results import allocate
from rowlane._index.operands import batch_shape
from rowlane._system.memory import address
from rowlane._system.team import Team, team_for
from rowlane._torch import objects
from rowlane._torch.objects import KNOWN_TYPES, tensor_types
from rowlane._torch.tensors import is_tensor
from rowlane.trace import _recorder

RECYCLED_WORK = 8 << 20
"""For less, malloc usually has a warm block at hand, and finding one of ours takes too long."""

_add_loops, _copy_loops = (
    np.zeros(dense.ADD_LOOPS, np.int64),
    np.zeros(dense.ADD_LOOPS[-1], np.int64),
)
_ADD_LOOPS, _COPY_LOOPS = address(_add_loops), address(_copy_loops)
_NEW = NEW_OUT | FROM_END
_compile = functools.cache(compile_for_objects)
_requests: list[Any] = []  # owns their words, also if two threads race to make one


@functools.cache
def _request(loops: int, options: int = 0, team: Team = (dense.NO_TEAM, 0)) -> int:
    _requests.append(words := np.array(Request(KNOWN_TYPES, loops, options, *team), np.int64))
    return address(words)


_ADD_ALONE, GATHER_ALONE = _request(_ADD_LOOPS), _request(_COPY_LOOPS, _NEW)
"""`rl.gather` gives the second to `copy` itself, because one more frame would add a sixth to its
time. If that returns an integer, `gather_large` takes over."""


def _decline(*arguments: object) -> Any:
    return DECLINED


_add = copy = _decline
_increment_version: Callable[[Any], None]


def scatter_add(table: Any, indices: Any, values: Any) -> bool:
    if _recorder.active is not None:
        return False
    outcome = _add(_ADD_ALONE, table, indices, values)
    if outcome > 0:
        outcome = _add(_request(_ADD_LOOPS, 0, team_for(outcome)), table, indices, values)
    if outcome == DECLINED:
        return False
    if type(table) in tensor_types:
        _increment_version((table,))
    return True


def gather_large(table: Any, indices: Any, work: int) -> Any:
    """Gives the result, or None."""
    if work == DECLINED:
        return None
    if work < RECYCLED_WORK:
        result = copy(_request(_COPY_LOOPS, _NEW, team_for(work)), table, indices, None)
        return None if type(result) is int else result
    out = allocate(table, batch_shape(table, indices))
    return out if gather_into(table, indices, out, FROM_END) else None


def gather_into(table: Any, indices: Any, out: Any, options: int = FROM_END | CHECKS_FIRST) -> bool:
    if _recorder.active is not None:
        return False
    outcome = copy(_request(_COPY_LOOPS, options), table, indices, out)
    if outcome > 0:
        outcome = copy(_request(_COPY_LOOPS, options, team_for(outcome)), table, indices, out)
    if outcome == DONE and options & CHECKS_FIRST and type(out) in tensor_types:  # or it is new
        _increment_version((out,))
    return outcome == DONE


def open_for_add(table: Any, dtype: np.dtype[Any], fixed: int, loop: int) -> None:
    """Lets later calls on such tables take the shortcut."""
    global _add
    _meet(table)
    _add_loops[objects.FAMILIES[dtype.kind], dtype.itemsize, fixed] = loop
    _add = _compile(dense.add, 3)


def open_for_gather(table: Any, fixed: int, loop: int) -> None:
    global copy
    _meet(table)
    _copy_loops[fixed] = loop
    copy = _compile(dense.copy, 3)


def _meet(table: Any) -> None:
    global _increment_version
    if _add is copy is _decline:
        objects.learn_arrays()
    if not tensor_types and is_tensor(table):
        torch = sys.modules["torch"]
        _increment_version = torch._C._increment_version
        objects.learn_tensors(torch)
