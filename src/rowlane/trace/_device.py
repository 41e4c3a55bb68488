"""Spans of work on a GPU, with the device's own times, on a track for each stream."""

from __future__ import annotations

import collections
import contextlib
import sys
import weakref
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from rowlane._lock import Lock
from rowlane.trace import _recorder
from rowlane.trace._events import Kind, Mark, Track, now
from rowlane.trace._spans import NO_SPAN, Span

if TYPE_CHECKING:
    import torch

STREAM_DEVICES = {"cuda"}
COLLECT_NANOSECONDS = 10**9
_CLOSE_ENOUGH_NANOSECONDS, _CLOCK_READINGS = 100_000, 4

_timelines: weakref.WeakKeyDictionary[_recorder.Recorder, dict[torch.device, _Timeline]]
_timelines = weakref.WeakKeyDictionary()


def has_streams(device: torch.device | None) -> bool:
    return device is not None and device.type in STREAM_DEVICES


def device_span(
    name: str, device: torch.device | None, arguments: Mapping[str, object] | None = None
) -> AbstractContextManager[None]:
    """Marks a block on this thread, and what it queues on the current stream of `device` there.

    For the host, this is a plain span.
    """
    recorder = _recorder.active
    if recorder is None:
        return NO_SPAN
    on_thread = Span(recorder, name, arguments or {})
    if not has_streams(device):
        return on_thread
    by_device = _timelines.setdefault(recorder, {})
    if (timeline := by_device.get(device)) is None:
        timeline = by_device.setdefault(device, _Timeline(recorder, device))
        recorder.finishers.add(timeline.finish)
    return timeline.span(on_thread, name)


class _Timeline:
    """One device's marks. Each waits for its event, and then gets that one's time.

    The threads that make spans also collect them. The recorder's own thread must not ask for an
    event: that would break a CUDA graph that the job is capturing.
    """

    def __init__(self, recorder: _recorder.Recorder, device: torch.device) -> None:
        self._recorder, self._device = weakref.proxy(recorder), device
        self._api = sys.modules["torch"].get_device_module(device)
        self._waiting: dict[Track, collections.deque[tuple[torch.Event, Mark]]] = {}
        self._latest: dict[Track, int] = {}
        self._collecting, self._collected_at = Lock(), now()
        self._idle_stream: torch.Stream | None = None

    @contextlib.contextmanager
    def span(self, on_thread: Span, name: str) -> Iterator[None]:
        with on_thread:
            if self._api.is_current_stream_capturing():  # nothing runs now
                yield
                return
            stream = self._api.current_stream(self._device)
            track = Track(f"{self._device} stream {stream.stream_id}", is_queue=True)
            self._mark(stream, Mark(Kind.BEGIN, 0, track, name, on_thread.arguments or None))
            try:
                yield
            finally:
                self._mark(stream, Mark(Kind.END, 0, track))
        if now() - self._collected_at > COLLECT_NANOSECONDS:
            self._collect(waits=False)

    def finish(self) -> None:
        self._collect(waits=True)

    def _mark(self, stream: torch.Stream, mark: Mark) -> None:
        with contextlib.suppress(RuntimeError):  # a failed device is for the job to report
            event = self._record(stream)
            self._waiting.setdefault(mark.track, collections.deque()).append((event, mark))

    def _record(self, stream: torch.Stream) -> torch.Event:
        event = self._api.Event(enable_timing=True)
        event.record(stream)
        return event

    def _collect(self, *, waits: bool) -> None:
        with self._collecting, contextlib.suppress(RuntimeError):
            self._collected_at, reached = now(), []
            for marks in list(self._waiting.values()):
                for _ in range(len(marks)):
                    if waits:
                        marks[0][0].synchronize()
                    elif not marks[0][0].query():
                        break
                    reached.append(marks.popleft())
            if not reached:
                return
            # A recent reference: the clocks drift apart, and intervals come as float32.
            reference, its_time = self._read_both_clocks()
            for event, mark in reached:
                time = its_time - round(event.elapsed_time(reference) * 1e6)
                time = self._latest[mark.track] = max(time, self._latest.get(mark.track, 0) + 1)
                self._recorder.emit(mark._replace(time=time))

    def _read_both_clocks(self) -> tuple[torch.Event, int]:
        """An event, and the host's time at which it happened, from the quickest of a few tries."""
        if self._idle_stream is None:  # torch shares streams out, but few ask for this priority
            self._idle_stream = self._api.Stream(self._device, priority=-1)
        readings = []
        for _ in range(_CLOCK_READINGS):
            before, event = now(), self._record(self._idle_stream)
            event.synchronize()
            after = now()
            readings.append((after - before, event, after))
            if after - before < _CLOSE_ENOUGH_NANOSECONDS:
                break
        return min(readings, key=lambda reading: reading[0])[1:]
