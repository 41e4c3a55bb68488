"""Spans: the public one, and those of rowlane's own stages."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from rowlane.trace import _recorder
from rowlane.trace._events import Kind, Mark, now, snapshot, text


class _Span:
    __slots__ = ("_arguments", "_name", "_recorder", "_track")

    def __init__(self, recorder: _recorder.Recorder, name: str, arguments: dict[str, Any]) -> None:
        self._recorder, self._name = recorder, name
        self._arguments = arguments and {text(key): snapshot(one) for key, one in arguments.items()}

    def __enter__(self) -> None:
        self._track = self._recorder.thread()
        self._recorder.emit(Mark(Kind.BEGIN, now(), self._track, self._name, self._arguments))

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> None:
        if self._recorder is _recorder.active:
            arguments = kind and {"error": kind.__name__}
            self._recorder.emit(Mark(Kind.END, now(), self._track, "", arguments))


class _NoSpan:
    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        pass


_NO_SPAN = _NoSpan()


def span(name: str, /, **arguments: Any) -> AbstractContextManager[None]:
    """Marks a block in the trace. With tracing off, the arguments are not even looked at."""
    recorder = _recorder.active
    return _NO_SPAN if recorder is None else _Span(recorder, text(name), arguments)


def stage(name: str, describe: Callable[[], dict[str, Any]] = dict) -> AbstractContextManager[None]:
    """As `span`, but the arguments are only computed while tracing."""
    recorder = _recorder.active
    return _NO_SPAN if recorder is None else _Span(recorder, name, describe())


def past_span(
    recorder: _recorder.Recorder, name: str, start: int, stop: int, **arguments: Any
) -> None:
    """A span of this thread whose times were taken elsewhere, such as in a kernel."""
    track = recorder.thread()
    recorder.emit(Mark(Kind.BEGIN, start, track, name, arguments))
    recorder.emit(Mark(Kind.END, max(start + 1, stop), track))
