"""Queues on a GPU, whose commands put work on a stream and are done once that work is.

Each command is two events of the graph. Its launch runs the function. Its end, which is the one
that callers get, waits for the device. A command of a GPU's queue needs only the launch of an
earlier one, and leaves the waiting to its stream.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable
from typing import Generic, NamedTuple

import torch

from rowlane._queue.event import Dependency, Event
from rowlane._queue.queue import MIN_WORKERS, NO_EVENTS, Arguments, Queue, Result, check_command
from rowlane._queue.tracing import name_of
from rowlane._torch.streams import used_here
from rowlane._torch.tensors import resolve_device
from rowlane._types import Device
from rowlane.trace._device import device_span


class _Launched(NamedTuple, Generic[Result]):
    result: Result
    ended: torch.Event
    """The device's event, behind the command's work."""


class _StreamEvent(Event[Result]):
    __slots__ = ("_launch",)

    _launch: Event[_Launched[Result]]

    def wait(self, timeout: float | None = None) -> None:
        """Waits for the command's work on the device, and raises its error."""
        start = time.monotonic()
        self._launch.wait(timeout)
        super().wait(None if timeout is None else timeout - (time.monotonic() - start))

    def result(self) -> Result:
        """Waits like `wait()`. Tensors in the result may then be used on the current stream."""
        # Or once freed, its memory could go to the next command while it is still in use.
        used_here(result := super().result())
        return result

    def cancel(self) -> bool:
        return self._launch.cancel()


class StreamQueue(Queue):
    """What `rl.Queue` makes for a GPU."""

    _event_type = _StreamEvent

    def __init__(self, *, device: Device, in_order: bool = True) -> None:
        super().__init__(in_order=in_order)
        self._launches, self._device = Queue(in_order=in_order), resolve_device(device)
        self._launches._start(self._workers.name, self._workers.limit)
        self._api = torch.get_device_module(self._device)
        streams = [self._api.Stream(self._device) for _ in range(1 if in_order else MIN_WORKERS)]
        self._streams = itertools.cycle(streams)

    def submit(
        self,
        function: Callable[[*Arguments], Result],
        *args: *Arguments,
        after: Iterable[Dependency] = NO_EVENTS,
    ) -> Event[Result]:
        """Queues `function(*args)`. Its work follows `after`, and the current stream's so far."""
        check_command(function, after)
        on_stream = [self._record(self._api.current_stream(self._device))]
        on_host: list[Dependency] = []
        for earlier in after:
            if isinstance(earlier, _StreamEvent):
                on_stream.append(earlier._launch)
                on_host.append(earlier._launch)
            else:
                (on_stream if isinstance(earlier, self._api.Event) else on_host).append(earlier)
        stream = next(self._streams)

        def command() -> _Launched[Result]:
            return self._run(stream, on_stream, function, args)

        command.__name__ = name_of(function)
        launch = self._launches.submit(command, after=on_host)
        event = super().submit(wait_for_device, launch, (function, args), after=[launch])
        assert isinstance(event, _StreamEvent)
        event._launch = launch
        return event

    def close(self) -> None:
        try:
            self._launches._drain()
        except BaseException:
            self._abandon()
            raise
        super().close()

    def _abandon(self) -> None:
        self._launches._abandon()
        self._drain()  # what has been launched cannot be stopped, and needs its arguments

    def _run(
        self,
        stream: torch.Stream,
        after: list[torch.Event],
        function: Callable[..., Result],
        args: tuple[object, ...],
    ) -> _Launched[Result]:
        # Without choosing the device first, leaving the stream would start CUDA on device 0.
        is_cuda = self._device.type == "cuda"
        with torch.cuda.device(self._device if is_cuda else -1), self._api.stream(stream):
            for earlier in after:
                stream.wait_event(earlier._result.ended if isinstance(earlier, Event) else earlier)
            try:
                with device_span(name_of(function), self._device):
                    result = function(*args)
            except BaseException:
                with contextlib.suppress(RuntimeError):  # the command's own error says more
                    self._record(stream).synchronize()
                raise
            return _Launched(result, self._record(stream))

    def _record(self, stream: torch.Stream) -> torch.Event:
        event = self._api.Event(blocking=True)  # whoever waits for it sleeps, and does not spin
        event.record(stream)
        return event


def wait_for_device(launch: Event[_Launched[Result]], in_use: object) -> Result:
    """Holds what the command was given, which torch would otherwise free under the stream."""
    result, ended = launch._result
    ended.synchronize()
    return result
