"""How commands show in a trace: a slice on their queue's track, and arrows to their dependants."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import TypeVar

from rowlane.trace._events import Kind, Mark, Track, now, text
from rowlane.trace._recorder import Recorder

Result = TypeVar("Result")

_arrow_numbers = itertools.count(1)


def name_of(function: Callable[..., object]) -> str:
    return text(getattr(function, "__name__", type(function).__name__))


class CommandTrace:
    """It refers to no other command, so a traced chain holds no more memory than any other."""

    __slots__ = ("_arrows_in", "_arrows_out", "_ended", "_name", "_queue", "_recorder", "_track")

    def __init__(
        self,
        recorder: Recorder,
        queue: str,
        function: Callable[..., object],
        after: Iterable[object],
    ) -> None:
        self._recorder, self._queue = recorder, queue
        self._name = name_of(function)
        self._arrows_out: list[int] = []
        self._ended: int | None = None
        earlier = (getattr(event, "_trace", None) for event in after)
        self._arrows_in = [one._arrow() for one in earlier if one and one._recorder is recorder]

    def _arrow(self) -> int:
        arrow = next(_arrow_numbers)
        self._arrows_out.append(arrow)
        if self._ended is not None:  # its slice is written, so the arrow starts at a mark within it
            arrows, self._arrows_out = self._arrows_out, []
            self._recorder.emit(
                Mark(Kind.INSTANT, self._ended - 1, self._track, self._name, None, arrows)
            )
        return arrow

    def run(self, function: Callable[..., Result], args: tuple[object, ...]) -> Result:
        recorder, thread = self._recorder, self._recorder.thread()
        self._track = Track(self._queue, thread.thread, is_queue=True)
        arguments = {"thread": thread.name}
        recorder.emit(
            Mark(Kind.BEGIN, now(), self._track, self._name, arguments, (), self._arrows_in)
        )
        self._arrows_in, outcome = [], None
        try:
            return function(*args)
        except BaseException as error:
            outcome = {"error": type(error).__name__}
            raise
        finally:
            self._ended = now()
            arrows, self._arrows_out = self._arrows_out, []
            recorder.emit(Mark(Kind.END, self._ended, self._track, "", outcome, arrows))
