"""Turns the times that the ring's kernel notes into a trace's spans and counters."""

from __future__ import annotations

import collections
import threading

import numpy as np

from rowlane._loader import cpu
from rowlane._system.memory import Array
from rowlane.trace._events import Kind, Series, Track, now
from rowlane.trace._recorder import Recorder

MAX_ENTRIES = 2048


class RingLog:
    """Entries are emitted thousands at a time, which keeps tracing cheap beside a 100 µs batch."""

    def __init__(self, row_bytes: int) -> None:
        self.recorder: Recorder | None = None
        self._entries = collections.deque[tuple[bytes, int, int, int, int]]()
        self._threads, self._local = dict[int, str](), threading.local()
        self._row_bytes, self._is_finished = row_bytes, False

    def this_thread(self) -> int:
        if (thread := getattr(self._local, "id", 0)) == 0:
            thread = self._local.id = threading.get_native_id()
            self._threads[thread] = threading.current_thread().name
        return thread

    def follow(self, recorder: Recorder | None) -> None:
        """Hands what is left to the old recorder, and all that follows to the new."""
        if self.recorder is not None:
            self.recorder.remove_source(self._emit)
        self.recorder = recorder
        self._entries.clear()
        if recorder is not None:
            recorder.sources.add(self._emit)
            recorder.ensure_flusher()

    def add(self, job: memoryview, awaited: int, ready: int) -> None:
        """A run is delivered. It was asked for at time `awaited`, and so many more are `ready`."""
        self._entries.append((job.tobytes(), self.this_thread(), awaited, now(), ready))
        if len(self._entries) > MAX_ENTRIES and self.recorder is not None:
            self.recorder.flush()

    def finish(self) -> None:
        """The next flush emits the rest. A garbage collection may call this, so no lock."""
        self._is_finished = True

    def _emit(self) -> None:
        recorder = self.recorder
        assert recorder is not None
        if self._is_finished:
            recorder.sources.discard(self._emit)
        if not (entries := [self._entries.popleft() for _ in range(len(self._entries))]):
            return
        jobs, *waits = zip(*entries, strict=True)
        callers, awaited, delivered, ready = np.array(waits)
        self._spans(recorder, "wait", callers, awaited, delivered)
        recorder.emit(Series(Kind.COUNTER, delivered, Track("prefetch depth"), "", ready))
        made = np.frombuffer(b"".join(jobs), cpu.JOB)
        self._spans(recorder, "order", made["maker"], made["claimed"], made["ordered"])
        made = made[(made["maker"] != 0) & (made["take"] != 0)]
        fetched = np.minimum(made["ordered"] + made["fetching"], made["made"] - 2)  # an estimate
        self._spans(recorder, "fetch", made["maker"], made["ordered"] + 1, fetched)
        self._spans(recorder, "unpack", made["maker"], fetched + 1, made["made"])
        counters = ("rows", made["rows"]), ("bytes", made["rows"] * self._row_bytes)
        for name, amounts in counters if len(made) else ():
            totals = recorder.add(name, int(amounts.sum())) + amounts.cumsum()
            recorder.emit(Series(Kind.COUNTER, np.sort(made["made"]), Track(name), "", totals))

    def _spans(
        self, recorder: Recorder, name: str, threads: Array, starts: Array, stops: Array
    ) -> None:
        for thread, thread_name in list(self._threads.items()):
            own, track = (threads == thread) & (starts < stops), Track(thread_name, thread)
            if own.any():
                recorder.emit(Series(Kind.BEGIN, starts[own], track, name))
                recorder.emit(Series(Kind.END, stops[own], track))
