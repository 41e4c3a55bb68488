"""Collects events from all threads, and hands them to sinks a few times a second."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Protocol

from rowlane._lock import Lock
from rowlane.trace._events import Kind, Mark, TraceEvent, Track, now, text
from rowlane.trace._logs import watch_logs

FLUSH_SECONDS = 0.2
MAX_PENDING = 4096

active: Recorder | None = None
"""None while tracing is off. Reading this is all that a trace point then costs."""

on_switch: set[Callable[[], None]] = set()
"""Called after tracing has started or stopped."""

_switching, _undo = Lock(), contextlib.ExitStack()


class Sink(Protocol):
    def write(self, events: list[TraceEvent]) -> None: ...


class Recorder:
    def __init__(self) -> None:
        self.sinks: list[Sink] = []
        self.sources: set[Callable[[], None]] = set()
        """Called before each flush, to emit what kernels have logged."""
        self.finishers: set[Callable[[], None]] = set()
        """Called before a sink's last flush, to wait for what a device has yet to do."""
        self._pending: collections.deque[TraceEvent] = collections.deque()
        self._totals: collections.Counter[str] = collections.Counter()
        self._lock = Lock()
        self._threads = threading.local()
        self._has_flusher = self._is_flushing = False

    def thread(self) -> Track:
        """The calling thread's track."""
        try:
            return self._threads.track
        except AttributeError:
            self._threads.track = Track(
                text(threading.current_thread().name), threading.get_native_id()
            )
            return self._threads.track

    def emit(self, event: TraceEvent) -> None:
        self._pending.append(event)
        self.ensure_flusher()
        if len(self._pending) > MAX_PENDING:  # the job outruns the flusher, so it waits
            self.flush()

    def add(self, counter: str, amount: int) -> int:
        """Adds to a running total, and returns what it was before."""
        before = self._totals[counter]
        self._totals[counter] = before + amount
        return before

    def count(self, counter: str, amount: int) -> None:
        self.gauge(counter, self.add(counter, amount) + amount)

    def gauge(self, counter: str, value: int) -> None:
        self.emit(Mark(Kind.COUNTER, now(), Track(counter), value=value))

    def flush(self) -> None:
        with self._lock:
            if self._is_flushing:  # a source or a sink has emitted
                return
            self._is_flushing = True
            try:
                for source in list(self.sources):
                    source()
                events = [self._pending.popleft() for _ in range(len(self._pending))]
                for sink in self.sinks if events else ():
                    sink.write(events)
            finally:
                self._is_flushing = False

    def finish(self) -> None:
        for finisher in list(self.finishers):
            finisher()
        self.flush()

    def remove_source(self, source: Callable[[], None]) -> None:
        """Once this returns, the source has been emptied and is not running."""
        with self._lock:
            self.flush()
            self.sources.discard(source)

    def ensure_flusher(self) -> None:
        """Starts the thread that flushes. A child process that traces nothing never has one."""
        if self._has_flusher:
            return
        self._has_flusher = True
        # Not a daemon: multiprocessing's children skip `atexit`, but do wait for such threads.
        with contextlib.suppress(RuntimeError):  # the interpreter is exiting
            threading.Thread(target=self._flush_often, name="trace", daemon=False).start()

    def _flush_often(self) -> None:
        main = threading.main_thread()
        while self.sinks and main.is_alive():
            main.join(FLUSH_SECONDS)
            self.flush()


def attach(sink: Sink) -> None:
    global active
    with _switching:
        if active is None:
            _undo.close()  # what a forked child has inherited
            _undo.callback(watch_logs(_mark_log))
        recorder = active or Recorder()
        with recorder._lock:
            recorder.flush()
            recorder.sinks = [*recorder.sinks, sink]
        active = recorder
        _announce_switch()


def detach(sink: Sink) -> None:
    global active
    with _switching:
        if active is None:
            return
        active.finish()
        with active._lock:
            active.sinks = [other for other in active.sinks if other is not sink]
        if not active.sinks:
            active = None
            _undo.close()
            _announce_switch()


def _announce_switch() -> None:
    for listener in list(on_switch):
        listener()


@contextlib.contextmanager
def attached(sink: Sink) -> Iterator[None]:
    attach(sink)
    try:
        yield
    finally:
        detach(sink)


def restart_in_child(sinks: list[Sink]) -> None:
    """Forgets the parent's events, locks and thread."""
    global active, _switching
    active, _switching = Recorder() if sinks else None, Lock()
    on_switch.clear()
    if active is not None:
        active.sinks = sinks


def _mark_log(name: str, arguments: dict[str, object]) -> None:
    """It never flushes: its handler's lock is held, which a failing sink's warning needs."""
    if (recorder := active) is not None:
        recorder._pending.append(Mark(Kind.INSTANT, now(), recorder.thread(), name, arguments))
        recorder.ensure_flusher()
