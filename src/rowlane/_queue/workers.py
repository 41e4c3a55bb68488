"""The threads of one queue. They start on demand, and leave when idle."""

from __future__ import annotations

import _thread
import threading
from collections import OrderedDict

from rowlane._queue.event import Event, lock

IDLE_SECONDS = 5.0


class Workers:
    """The public methods are called under the graph's lock."""

    def __init__(self, name: str, limit: int, ready: OrderedDict[Event, None]) -> None:
        self.name, self.limit, self._ready = name, limit, ready
        self.count = 0
        self.is_waking = self.is_stopped = False
        self._parked: list[threading.Lock] = []

    def wake(self) -> None:
        """Sends one worker to look for work, and it sends the next.

        While one is on its way, submitting costs no system call.
        """
        if self.is_waking or not self._ready:
            return
        if self._parked:
            self.is_waking = True
            self._parked.pop().release()
        elif self.count < self.limit:
            self.is_waking, self.count = True, self.count + 1
            try:
                # Ctrl-C within `Thread.start` can leave the module `threading` locked for good.
                _thread.start_new_thread(self._start_worker, ())
            except RuntimeError:  # the interpreter is exiting, so waiters run the commands
                self.recover()

    def stop(self) -> None:
        self.is_stopped = True
        while self._parked:
            self._parked.pop().release()

    def recover(self) -> None:
        """After a `wake` whose worker may never come. One too many is harmless."""
        if self.is_waking:
            self.is_waking, self.count = False, self.count - 1

    def _start_worker(self) -> None:
        thread = threading.Thread(target=self._work, name=self.name, daemon=True)
        vars(thread)["workers"] = self
        try:
            thread.start()
        except RuntimeError:
            with lock:
                self.recover()

    def _work(self) -> None:
        parking = threading.Lock()
        parking.acquire()
        was_woken = True
        while True:
            with lock:
                self.is_waking &= not was_woken
                event = next(iter(self._ready), None)
                if event is None:
                    if self.is_stopped:
                        self.count -= 1
                        return
                    self._parked.append(parking)
                elif len(self._ready) > 1:
                    self.wake()
            if event is not None:
                event._run_if_ready()
                event, was_woken = None, False
            elif not (was_woken := parking.acquire(timeout=IDLE_SECONDS)):
                with lock:
                    if parking in self._parked:
                        self._parked.remove(parking)
                        self.count -= 1
                    if not (was_woken := parking.acquire(blocking=False)):
                        return
