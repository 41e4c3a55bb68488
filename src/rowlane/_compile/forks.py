"""A fork waits for other threads' first uses: compiles, and the imports that rowlane puts off.

Otherwise the child would find LLVM or a module locked for good, and half changed.
"""

from __future__ import annotations

import gc
import itertools
import os
import sys
import threading
import time
import traceback
from _thread import RLock
from types import FrameType

from llvmlite.binding import ffi
from numba.core.compiler_lock import global_compiler_lock

LONGEST_IMPORT_SECONDS = 30  # one may be waiting for the thread that forks

_forking = RLock()
_guarded: list[RLock] = [global_compiler_lock._lock, ffi.lib._lock._lock]
_held: list[RLock] = []


def hold_during_forks(lock: RLock) -> None:
    """So that a child finds it free, and what it guards whole."""
    _guarded.append(lock)


def _before_fork() -> None:
    _forking.acquire()
    deadline = time.monotonic() + LONGEST_IMPORT_SECONDS
    _take_all()
    while _another_thread_imports() and time.monotonic() < deadline:
        _release_all()  # an import may need them
        time.sleep(0.001)
        _take_all()


def _take_all() -> None:
    """Never waits for one while it holds another, since finalizers take them in any order."""
    awaited: RLock | None = _guarded[0]
    while awaited is not None:
        _release_all()
        awaited.acquire()
        _held.append(awaited)
        awaited = next((lock for lock in _guarded if not _take_if_free(lock)), None)


def _take_if_free(lock: RLock) -> bool:
    if is_free := lock.acquire(blocking=False):
        _held.append(lock)
    return is_free


def _release_all() -> None:
    while _held:
        _held.pop().release()


def _after_fork() -> None:
    _release_all()
    _forking.release()


def _another_thread_imports() -> bool:
    was_collecting = gc.isenabled()
    try:
        gc.disable()  # Python 3.11 can deadlock if it collects within this call
        frames = sys._current_frames()
    finally:
        if was_collecting:
            gc.enable()
    del frames[threading.get_ident()]
    return any(map(_imports_for_us, frames.values()))


def _imports_for_us(innermost: FrameType) -> bool:
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(innermost))
    importers = itertools.dropwhile(lambda name: name != "importlib._bootstrap", modules)
    return any(name.startswith("rowlane.") for name in importers)


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
