"""Spans: the public one, and those of rowlane's own stages."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager

from rowlane.trace import _recorder
from rowlane.trace._events import Kind, Mark, now, snapshot, text


class Span:
    __slots__ = ("_name", "_recorder", "_track", "arguments")

    def __init__(
        self, recorder: _recorder.Recorder, name: str, arguments: Mapping[str, object]
    ) -> None:
        self._recorder, self._name = recorder, name
        self.arguments = {text(key): snapshot(one) for key, one in arguments.items()}

    def __enter__(self) -> None:
        self._track = self._recorder.thread()
        self._recorder.emit(Mark(Kind.BEGIN, now(), self._track, self._name, self.arguments))

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> None:
        if self._recorder is _recorder.active:
            arguments = None if kind is None else {"error": kind.__name__}
            self._recorder.emit(Mark(Kind.END, now(), self._track, "", arguments))


class _NoSpan:
    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        pass


NO_SPAN = _NoSpan()  # quicker than a `nullcontext`


def span(name: str, /, **arguments: object) -> AbstractContextManager[None]:
    """Marks a block in the trace.

    Args:
        name: The span's label.
        **arguments: Shown with it, in their own types. With tracing off, they are not looked at.

    Example:
        >>> with rl.trace.record("trace.pb"), rl.trace.span("step", number=1, loss=0.3):
        ...     pass
    """
    recorder = _recorder.active
    return NO_SPAN if recorder is None else Span(recorder, text(name), arguments)


def stage(
    name: str, describe: Callable[[], Mapping[str, object]] = dict
) -> AbstractContextManager[None]:
    """As `span`, but the arguments are only computed while tracing."""
    recorder = _recorder.active
    return NO_SPAN if recorder is None else Span(recorder, name, describe())


def past_span(
    recorder: _recorder.Recorder, name: str, start: int, stop: int, **arguments: object
) -> None:
    """A span of this thread whose times were taken elsewhere, such as in a kernel."""
    track = recorder.thread()
    recorder.emit(Mark(Kind.BEGIN, start, track, name, arguments))
    recorder.emit(Mark(Kind.END, max(start + 1, stop), track))
