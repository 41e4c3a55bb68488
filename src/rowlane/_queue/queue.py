"""`rl.Queue`: submitting commands, closing, and surviving a fork or the interpreter's exit."""

from __future__ import annotations

import atexit
import itertools
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Self, TypeVar, TypeVarTuple

from rowlane._compile.forks import hold_during_forks
from rowlane._errors import ArgumentError, ArgumentTypeError, CancelledError, DeviceError
from rowlane._queue.event import (
    BLOCKED,
    FAILED,
    RUNNING,
    SUCCEEDED,
    Dependency,
    DeviceEvent,
    Event,
    Failure,
    lock,
    queues,
    repair,
)
from rowlane._queue.tracing import CommandTrace
from rowlane._queue.workers import Workers
from rowlane._system.threads import thread_count
from rowlane._torch.tensors import resolve_device
from rowlane._types import Device
from rowlane.trace import _recorder
from rowlane.trace._device import has_streams

MIN_WORKERS = 4  # commands may block, so even one core gets a few
NO_EVENTS = ()

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

_numbers = itertools.count(1)


class Queue:
    """Runs commands on worker threads, each after the events that it names.

    Leaving `with` waits for every command. If the block raised, those that have not started are
    cancelled.

    Args:
        device: With a CUDA device, a command runs with one of the queue's streams as its current
            one, and is done once its work on that stream is.
        in_order: Whether commands run one at a time, in the order of submission. Otherwise every
            command whose dependencies are done may run.

    Example:
        >>> with rl.Queue(in_order=False) as queue:
        ...     parts = [queue.submit(pow, number, 2) for number in range(4)]
        ...     total = queue.submit(lambda: sum(part.result() for part in parts), after=parts)
        >>> total.result()
        14
    """

    _event_type: type[Event] = Event

    def __new__(
        cls, *_: object, device: Device | None = None, in_order: bool = True, **__: object
    ) -> Self:
        if has_streams(resolved := resolve_device(device)):
            from rowlane._queue.streams import StreamQueue

            cls = StreamQueue  # type: ignore[assignment]
        elif resolved is not None and resolved.type != "cpu":
            raise DeviceError(f"queues run on the CPU or on CUDA, not on {device!r}")
        return object.__new__(cls)

    def __init__(self, *, device: Device | None = None, in_order: bool = True) -> None:
        self._in_order, self._is_closed = in_order, False
        self._start(f"queue {next(_numbers)}", 1 if in_order else max(thread_count(), MIN_WORKERS))
        with lock:
            queues.add(self)

    def _start(self, name: str, workers: int) -> None:
        self._unfinished: OrderedDict[Event, None] = OrderedDict()
        self._ready: OrderedDict[Event, None] = OrderedDict()
        self._failures: dict[Failure, None] = {}
        self._workers = Workers(name, workers, self._ready)

    def submit(
        self,
        function: Callable[[*Arguments], Result],
        *args: *Arguments,
        after: Iterable[Dependency] = NO_EVENTS,
    ) -> Event[Result]:
        """Queues `function(*args)`, and returns its event.

        Args:
            function: The command.
            *args: Its arguments.
            after: Events of any queue, or `torch.cuda.Event`s, that must succeed before it starts.

        Example:
            >>> with rl.Queue() as reads, rl.Queue() as prints:
            ...     read = reads.submit(int, "7")
            ...     printed = prints.submit(lambda: print(read.result()), after=[read])
            7
        """
        if not callable(function) or (after is not NO_EVENTS and not hasattr(after, "__iter__")):
            check_command(function, after)  # which words the error
        event: Event[Result] = self._event_type()  # type: ignore[assignment]
        event._queue, event._command, event._state = self, (function, args), BLOCKED
        event._after, event._dependants, event._sleepers = NO_EVENTS, None, None
        if (recorder := _recorder.active) is not None:
            after = list(after)
            event._trace = CommandTrace(recorder, self._workers.name, function, after)
            event._command = event._trace.run, event._command
        if after is not NO_EVENTS:
            _depend(event, after)  # type: ignore[arg-type]
        with lock:
            if self._is_closed:
                raise ArgumentError("the queue is closed")
            try:
                self._unfinished[event] = None
                event._link()
            except BaseException:
                repair()
                raise
        return event

    def close(self) -> None:
        """Waits for every command, and raises the first failure that nobody collected.

        Example:
            >>> queue = rl.Queue()
            >>> event = queue.submit(pow, 2, 3)
            >>> queue.close()
            >>> event.done()
            True
        """
        try:
            self._drain()
        except BaseException:
            self._abandon()
            raise
        for failure in list(self._failures):
            error = failure.collect()
            if others := len(self._failures):
                error.add_note(f"{others} more commands of this queue failed as well.")
                self._failures.clear()
            raise error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self.close()
        else:
            self._abandon()

    def _drain(self) -> None:
        while True:
            with lock:
                if not self._unfinished:
                    self._is_closed = True
                    self._workers.stop()
                    return
                event = next(iter(self._unfinished))
            event._settle()

    def _abandon(self) -> None:
        """Cancels what has not started, waits for what has, and raises nothing of theirs."""
        for event in self._cancel_all():
            if not event.done() and event._runner != threading.get_ident():
                event._settle()

    def _fail_waiting(self, error: BaseException) -> None:
        """Fails every command that has not started, and lets idle workers go."""
        failure = Failure(error)
        released: list[object] = []
        with lock:
            try:
                self._workers.stop()
                for event in reversed(list(self._unfinished)):
                    if event._state < RUNNING:
                        event._finish(failure, released)
            except BaseException:
                repair()
                raise

    def _cancel_all(self) -> list[Event]:
        with lock:
            self._is_closed = True
            self._workers.stop()
            events = list(self._unfinished)
        for event in reversed(events):
            event.cancel()
        return events


def check_command(function: object, after: object) -> None:
    if not callable(function):
        raise ArgumentTypeError(f"a command must be callable, not {function!r}")
    if not hasattr(after, "__iter__"):
        raise ArgumentTypeError(f"`after` takes a list, as in after=[event]; not {after!r}")


def _depend(event: Event, after: Iterable[Event]) -> None:
    """One pass, which keeps only the events that have not succeeded yet."""
    event._after = awaited = []
    for earlier in after:
        try:  # `isinstance` would make this loop half as slow again
            if earlier._state != SUCCEEDED:
                awaited.append(earlier)
        except AttributeError:
            if not hasattr(earlier, "synchronize") or event._command is None:
                raise ArgumentTypeError(f"`after` takes events, not {earlier!r}") from None
            event._command = _after_device_event, (earlier, *event._command)


def _after_device_event(
    earlier: DeviceEvent, function: Callable[..., Result], args: tuple[object, ...]
) -> Result:
    earlier.synchronize()
    return function(*args)


@atexit.register
def _finish_at_exit() -> None:
    """Workers are daemons, which must not be inside a kernel when its memory goes away."""
    while busy := [queue for queue in list(queues) if queue._unfinished]:
        for event in list(busy[0]._unfinished):
            event._settle()


def _reset_in_child() -> None:
    """A forked child has none of the workers, and must not repeat the parent's commands."""
    failure = Failure(CancelledError("the command belongs to the parent process"), collected=True)
    for queue in queues:
        for event in queue._unfinished:
            event._state, event._failure = FAILED, failure
        queue._start(queue._workers.name, queue._workers.limit)


hold_during_forks(lock)
os.register_at_fork(after_in_child=_reset_in_child)
