"""Turns the times that the ring's kernel logs into a trace's spans and counters."""

from __future__ import annotations

import threading

import numpy as np

from rowlane._loader import cpu
from rowlane._system.memory import Array
from rowlane.trace._events import Kind, Series, Track
from rowlane.trace._recorder import Recorder

ENTRIES = 4096


class RingLog:
    """Entries are emitted thousands at a time, which keeps tracing cheap beside a 100 µs batch."""

    def __init__(self, row_bytes: int) -> None:
        self.entries = np.zeros(ENTRIES, cpu.LOG_ENTRY)
        self.recorder: Recorder | None = None
        self.delivered = self.emitted = 0
        self.threads: dict[int, str] = {}
        self._row_bytes, self._is_finished = row_bytes, False

    def this_thread(self) -> int:
        thread = threading.get_native_id()
        self.threads[thread] = threading.current_thread().name
        return thread

    def follow(self, recorder: Recorder | None, delivered: int) -> None:
        """Hands what is left to the old recorder, and all after `delivered` to the new."""
        if self.recorder is not None:
            self.recorder.remove_source(self._emit)
        self.recorder, self.delivered, self.emitted = recorder, delivered, delivered
        if recorder is not None:
            recorder.sources.add(self._emit)
            recorder.ensure_flusher()

    def finish(self) -> None:
        """The next flush emits the rest. A garbage collection may call this, so no lock."""
        self._is_finished = True

    def _emit(self) -> None:
        is_last, recorder, stop = self._is_finished, self.recorder, self.delivered
        assert recorder is not None
        if is_last:
            recorder.sources.discard(self._emit)
        if len(runs := np.arange(self.emitted, stop)) == 0:
            return
        log = self.entries[runs % ENTRIES]
        self.emitted = stop
        self._spans(recorder, "wait", log["caller"], log["awaited"], log["delivered"])
        made = log[log["run"] == runs + 1]  # the first few may have been made before tracing began
        fetched = made["ordered"] + made["fetching"]
        self._spans(recorder, "order", made["maker"], made["claimed"], made["ordered"])
        self._spans(recorder, "fetch", made["maker"], made["ordered"] + 1, fetched)
        self._spans(recorder, "unpack", made["maker"], fetched + 1, made["made"])
        recorder.emit(
            Series(Kind.COUNTER, log["awaited"], Track("prefetch depth"), "", log["ready"])
        )
        for name, amounts in ("rows", made["rows"]), ("bytes", made["rows"] * self._row_bytes):
            totals = recorder.add(name, int(amounts.sum())) + amounts.cumsum()
            recorder.emit(Series(Kind.COUNTER, np.sort(made["made"]), Track(name), "", totals))

    def _spans(
        self, recorder: Recorder, name: str, threads: Array, starts: Array, stops: Array
    ) -> None:
        for thread, thread_name in list(self.threads.items()):
            own, track = (threads == thread) & (starts < stops), Track(thread_name, thread)
            if own.any():
                recorder.emit(Series(Kind.BEGIN, starts[own], track, name))
                recorder.emit(Series(Kind.END, stops[own], track))
