"""The queues that rowlane's own background work runs on."""

from __future__ import annotations

import _thread
import contextlib

from rowlane._queue.event import Event, lock
from rowlane._queue.queue import Queue


class WorkerPool(Queue):
    """A queue with a name for traces, and a number of threads."""

    def __init__(self, name: str, *, workers: int, in_order: bool = False) -> None:
        super().__init__(in_order=in_order)
        self._start(name, workers)

    def help_until(self, awaited: Event) -> None:
        """Runs ready commands on this thread: waking from a sleep can cost more than one."""
        while not awaited.done():
            with lock:
                event = next(iter(self._ready), None)
            if event is None:
                return
            event._run_if_ready()

    def close_later(self) -> None:
        """Cancels what has not started, and does not wait: a garbage collection may call this."""
        # This thread may hold the lock, or one that waits for this one. A bare thread needs none.
        with contextlib.suppress(RuntimeError):  # the interpreter is exiting
            _thread.start_new_thread(self._cancel_all, ())
