"""Calls from finalizers, such as Ray's `__del__`, and from signal handlers.

A garbage collection can begin anywhere: under one of our locks, or on the thread that runs a
transfer. A call from there would wait for itself, so it takes no lock, and another thread makes it.
"""

from __future__ import annotations

import _thread
import collections
import contextlib
import functools
import logging
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from types import FrameType
from typing import TypeVarTuple

from rowlane._errors import ArgumentError
from rowlane._lock import Lock
from rowlane._queue.event import lock as graph_lock

WAIT_SECONDS = 0.1
"""How long a finalizer waits for its change, which may in turn be waiting for it."""

Arguments = TypeVarTuple("Arguments")


def is_interrupting() -> bool:
    """Whether the code that called us runs in the midst of an agent's own work."""
    frame: FrameType | None = sys._getframe()
    is_beyond_caller = False
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith("rowlane."):
            is_beyond_caller = True
        elif is_beyond_caller and module.startswith(("rowlane.nixl.", "rowlane._transfer.")):
            return True
        frame = frame.f_back
    # Queues also run users' commands, so their frames tell nothing.
    workers = getattr(threading.current_thread(), "workers", None)
    return graph_lock.is_held() or (workers is not None and workers.name.startswith("peer "))


def start_thread(work: Callable[[], None]) -> bool:
    """An exit waits for it. False if that is under way."""
    with contextlib.suppress(RuntimeError):
        # Even `start` takes locks, so it is left to a bare thread.
        _thread.start_new_thread(threading.Thread(target=work, daemon=False).start, ())
        return True
    return False


class Changes:
    """Calls that take a lock or wait go through `make`, which keeps them in order."""

    def __init__(self) -> None:
        self.waiting = collections.deque[tuple[Callable[[], object], Future[None], FrameType]]()
        self._making, self._helper_is_coming = Lock(), threading.Lock()
        self._is_overdue, self._process = False, os.getpid()

    @property
    def is_inherited(self) -> bool:
        """By a forked child, where a change would wait for threads that were left behind."""
        return os.getpid() != self._process

    def check_process(self) -> None:
        if self.is_inherited:
            raise ArgumentError("the agent belongs to the parent process. Make a new one here.")

    def make(
        self, change: Callable[[*Arguments], object], *arguments: *Arguments
    ) -> Future[None] | None:
        """Behind those that wait. If it is not made yet, returns its future, and logs a failure."""
        self.check_process()
        if not is_interrupting():
            self._make_waiting()
            change(*arguments)
            return None
        outcome = Future[None]()
        # The frames keep a finalizer's object, and so its memory, for as long as that may be used.
        self.waiting.append((functools.partial(change, *arguments), outcome, sys._getframe()))
        if self._helper_is_coming.acquire(blocking=False) and not start_thread(self._help):
            self._helper_is_coming.release()
        try:
            outcome.exception(0 if self._is_overdue else WAIT_SECONDS)
        except TimeoutError:
            self._is_overdue = True  # so that a thousand finalizers wait only once
            outcome.add_done_callback(self._on_late_end)
            return outcome
        return outcome.result()

    def catch_up(self) -> None:
        """Before a call that reads what they change."""
        self.check_process()
        if self.waiting and not is_interrupting():
            self._make_waiting()

    def _help(self) -> None:
        with self._making:
            self._helper_is_coming.release()
            self._make_waiting()

    def _make_waiting(self) -> None:
        while self.waiting:
            with self._making:
                if self.waiting:
                    self._make_first()

    def _make_first(self) -> None:
        change, outcome, _ = self.waiting[0]
        try:
            change()
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)
            if not isinstance(error, Exception):
                raise
        finally:
            self.waiting.popleft()

    def _on_late_end(self, outcome: Future[None]) -> None:
        self._is_overdue = False
        if error := outcome.exception():
            logging.getLogger("rowlane").warning(f"rowlane: a finalizer's call failed: {error}")
