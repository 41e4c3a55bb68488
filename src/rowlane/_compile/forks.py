"""A fork waits for other threads' first uses: compiles, and the imports that rowlane puts off.

Otherwise the child would find LLVM or a module locked for good, and half changed.
"""

from __future__ import annotations

import itertools
import sys
import threading
import time
import traceback
from types import FrameType

from llvmlite.binding import ffi
from numba.core.compiler_lock import global_compiler_lock

LONGEST_IMPORT_SECONDS = 30  # one may be waiting for the thread that forks

_llvm_lock = ffi.lib._lock._lock


def before_fork() -> None:
    deadline = time.monotonic() + LONGEST_IMPORT_SECONDS
    global_compiler_lock.acquire()
    while _another_thread_imports() and time.monotonic() < deadline:
        global_compiler_lock.release()  # an import may need it
        time.sleep(0.001)
        global_compiler_lock.acquire()
    _llvm_lock.acquire()


def after_fork() -> None:
    _llvm_lock.release()
    global_compiler_lock.release()


def _another_thread_imports() -> bool:
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return any(map(_imports_for_us, frames.values()))


def _imports_for_us(innermost: FrameType) -> bool:
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(innermost))
    importers = itertools.dropwhile(lambda name: name != "importlib._bootstrap", modules)
    return any(name.startswith("rowlane.") for name in importers)
