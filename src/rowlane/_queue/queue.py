"""Commands on queues, ordered by events.

One lock guards the whole dependency graph, since edges cross queues. It is held for a few
dictionary operations at a time, and never while a command runs or its arguments are released.
"""

from __future__ import annotations

import atexit
import itertools
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, Self

from rowlane._errors import (
    ArgumentError,
    ArgumentTypeError,
    CancelledError,
    DeviceError,
    WaitTimeoutError,
)
from rowlane._native.tensors import resolve_device
from rowlane._native.threads import thread_count
from rowlane._queue.tracing import CommandTrace
from rowlane.trace import _recorder
from rowlane.trace._spans import span

IDLE_SECONDS = 5.0
MIN_WORKERS = 4  # commands may block, so even one core gets a few

_BLOCKED, _READY, _RUNNING, _FAILED, _SUCCEEDED = range(5)

_lock = threading.Lock()
_queues: weakref.WeakSet[Queue] = weakref.WeakSet()
_queue_numbers = itertools.count(1)


class _Failure:
    """An error, shared by the command that raised it and all that depended on that one."""

    __slots__ = ("error", "traceback", "uncollected_in")

    def __init__(self, error: BaseException, *, collected: bool = False) -> None:
        self.error, self.traceback = error, error.__traceback__
        self.uncollected_in: set[Queue] | None = None if collected else set()

    def collect(self) -> BaseException:
        with _lock:
            for queue in self.uncollected_in or ():
                queue._failures.pop(self, None)
            self.uncollected_in = None
        return self.error.with_traceback(self.traceback)


class Event:
    """The outcome of a command. `Queue.submit` makes them."""

    __slots__ = (
        "__weakref__",
        "_blockers",
        "_command",
        "_dependants",
        "_outcome",
        "_queue",
        "_runner",
        "_sleepers",
        "_state",
        "_trace",
    )

    _blockers: int
    _command: Any
    _dependants: list[Event] | None
    _outcome: Any
    _queue: Queue
    _runner: int
    _sleepers: list[threading.Lock] | None
    _state: int
    _trace: CommandTrace

    def done(self) -> bool:
        """Whether the command has succeeded, failed or been cancelled."""
        return self._state >= _FAILED

    def wait(self, timeout: float | None = None) -> None:
        """Waits for the command, and raises its error. With no timeout it may run right here."""
        if self._state < _FAILED:
            self._settle(timeout)
        if self._state == _FAILED:
            raise self._outcome.collect()

    def result(self) -> Any:
        """Waits like `wait()`, and returns what the command returned."""
        self.wait()
        return self._outcome

    def cancel(self) -> bool:
        """Stops a command that has not started, and its dependants. Says whether it did."""
        failure = _Failure(CancelledError("the command was cancelled"), collected=True)
        with _lock:
            if self._state >= _RUNNING:
                return self._state == _FAILED and isinstance(self._outcome.error, CancelledError)
            released = self._finish(_FAILED, failure)
        del released
        return True

    def __repr__(self) -> str:
        state = ("waiting", "ready", "running", "failed", "succeeded")[self._state]
        return f"<rowlane.Event {state}>"

    def _settle(self, timeout: float | None) -> None:
        """Returns once the command is done, however it ended."""
        if timeout is None and self._run_if_ready():
            return
        sleeper = threading.Lock()
        sleeper.acquire()
        with _lock:
            if self._state >= _FAILED:
                return
            if self._state == _RUNNING and self._runner == threading.get_ident():
                raise ArgumentError("a command cannot wait for itself")
            if self._sleepers is None:
                self._sleepers = []
            self._sleepers.append(sleeper)
            # A sleeping worker gives up its place, or the commands that it waits for could starve.
            own_queue = getattr(threading.current_thread(), "queue", None)
            if own_queue is not None:
                own_queue._workers -= 1
                own_queue._wake()
        try:
            limit = -1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX)
            with span("wait"):
                if not sleeper.acquire(timeout=limit):
                    raise WaitTimeoutError(f"the command did not finish in {timeout} seconds")
        finally:
            with _lock:
                if own_queue is not None:
                    own_queue._workers += 1
                if self._sleepers is not None:
                    self._sleepers.remove(sleeper)

    def _run_if_ready(self) -> bool:
        runner, command = threading.get_ident(), None
        try:
            with _lock:
                if self._state != _READY:
                    return False
                command, self._state, self._runner = self._command, _RUNNING, runner
                del self._queue._ready[self]
            state, outcome = _SUCCEEDED, command[0](*command[1])
        except BaseException as error:
            if command is None:  # Ctrl-C, before this thread took the command
                raise
            state, outcome = _FAILED, _Failure(error)
        with _lock:
            released = self._finish(state, outcome)
        del released
        was_interrupted = state == _FAILED and isinstance(outcome.error, KeyboardInterrupt)
        if was_interrupted and threading.current_thread() is threading.main_thread():
            raise outcome.collect()
        return True

    def _finish(self, state: int, outcome: Any) -> list[Any]:
        """Ends this event, and on failure all that depend on it. The caller holds the lock.

        Returns their commands: dropping arguments can run any code, so it waits for the unlock.
        """
        released, ending = [], [self]
        while ending:
            event = ending.pop()
            if event._state >= _FAILED:
                continue
            queue = event._queue
            if event._state == _READY:
                del queue._ready[event]
            released.append(event._command)
            event._outcome, event._command, event._state = outcome, None, state
            del queue._unfinished[event]
            if state == _FAILED and outcome.uncollected_in is not None:
                outcome.uncollected_in.add(queue)
                queue._failures[outcome] = None
            if event._dependants is not None:
                for dependant in event._dependants:
                    if state == _FAILED:
                        ending.append(dependant)
                    else:
                        dependant._blockers -= 1
                        dependant._queue._offer(dependant)
                event._dependants = None
            if queue._in_order and queue._unfinished:
                queue._offer(next(iter(queue._unfinished)))
            if event._sleepers is not None:
                for sleeper in event._sleepers:
                    sleeper.release()
                event._sleepers = None
        return released


class Queue:
    """Runs commands on worker threads, each after the events that it names.

    An in-order queue runs one command at a time, in the order of submission. Otherwise every
    command whose dependencies are done may run.
    """

    def __init__(self, *, device: Any = None, in_order: bool = True) -> None:
        if device is not None and resolve_device(device).type != "cpu":
            raise DeviceError(f"queues run on the CPU only, not on {device!r}")
        self._in_order = in_order
        self._name = f"queue {next(_queue_numbers)}"
        self._max_workers = 1 if in_order else max(thread_count(), MIN_WORKERS)
        self._unfinished: OrderedDict[Event, None] = OrderedDict()
        self._ready: OrderedDict[Event, None] = OrderedDict()
        self._failures: dict[_Failure, None] = {}
        self._parked: list[threading.Lock] = []
        self._workers = 0
        self._waking = False
        self._closed = False
        _queues.add(self)

    @classmethod
    def _internal(cls, name: str, *, workers: int) -> Queue:
        """An out-of-order queue of rowlane's own."""
        queue = cls(in_order=False)
        queue._name, queue._max_workers = name, workers
        return queue

    def submit(self, function: Callable[..., Any], *args: Any, after: Iterable[Any] = ()) -> Event:
        """Queues `function(*args)`, to start once every event in `after` has succeeded."""
        if not callable(function):
            raise ArgumentTypeError(f"a command must be callable, not {function!r}")
        event = Event()
        event._queue, event._command, event._state = self, (function, args), _BLOCKED
        event._blockers, event._dependants, event._sleepers = 0, None, None
        if isinstance(after, Event):
            raise ArgumentTypeError("`after` takes a list of events: write after=[event]")
        if (recorder := _recorder.active) is not None:
            after = list(after)
            event._trace = CommandTrace(recorder, self._name, function, after)
            event._command = event._trace.run, event._command
        awaited = _still_matter(after, event) if after != () else ()
        failure = None
        with _lock:
            if self._closed:
                raise ArgumentError("the queue is closed")
            self._unfinished[event] = None
            for earlier in awaited:
                if earlier._state == _FAILED:
                    failure = failure or earlier._outcome
                elif earlier._state != _SUCCEEDED:
                    if earlier._dependants is None:
                        earlier._dependants = []
                    earlier._dependants.append(event)
                    event._blockers += 1
            if failure is None:
                self._offer(event)
            else:
                event._finish(_FAILED, failure)
        return event

    def close(self) -> None:
        """Waits for every command, and raises the first failure that nobody collected."""
        try:
            self._drain()
        except BaseException:
            self._abandon()
            raise
        self._stop_workers()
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

    def _help_until(self, awaited: Event) -> None:
        """Runs ready commands on this thread: waking from a sleep can cost more than one."""
        while awaited._state < _FAILED:
            with _lock:
                event = next(iter(self._ready), None)
            if event is None:
                return
            event._run_if_ready()

    def _drain(self) -> None:
        while True:
            with _lock:
                if not self._unfinished:
                    self._closed = True
                    return
                event = next(iter(self._unfinished))
            event._settle(None)

    def _close_later(self) -> None:
        """As `_abandon`, but without waiting: a garbage collection may call this under the lock."""
        if _lock.acquire(blocking=False):
            _lock.release()
            self._cancel_all()

    def _abandon(self) -> None:
        """Cancels what has not started, waits for what has, and raises nothing of theirs."""
        for event in self._cancel_all():
            if not event.done() and event._runner != threading.get_ident():
                event._settle(None)

    def _cancel_all(self) -> list[Event]:
        with _lock:
            self._closed = True
            events = list(self._unfinished)
        for event in reversed(events):
            event.cancel()
        self._stop_workers()
        return events

    def _stop_workers(self) -> None:
        with _lock:
            while self._parked:
                self._parked.pop().release()

    def _offer(self, event: Event) -> None:
        """Marks an event as ready if nothing holds it back. The caller holds the lock."""
        if event._blockers or event._state != _BLOCKED:
            return
        if self._in_order and next(iter(self._unfinished)) is not event:
            return
        event._state = _READY
        self._ready[event] = None
        if not self._waking:
            self._wake()

    def _wake(self) -> None:
        """Sends one worker to look for work; it sends the next. The caller holds the lock.

        While one is on its way, submitting costs no system call.
        """
        if self._waking or not self._ready:
            return
        if self._parked:
            self._waking = True
            self._parked.pop().release()
        elif self._workers < self._max_workers:
            worker: Any = threading.Thread(target=self._work, name=self._name, daemon=True)
            worker.queue = self
            self._waking, self._workers = True, self._workers + 1
            try:
                worker.start()
            except RuntimeError:  # the interpreter is exiting, so waiters run the commands
                self._waking, self._workers = False, self._workers - 1

    def _work(self) -> None:
        parking = threading.Lock()
        parking.acquire()
        woken = True
        while True:
            with _lock:
                if woken:
                    self._waking = False
                event = next(iter(self._ready), None)
                if event is None:
                    if self._closed:
                        self._workers -= 1
                        return
                    self._parked.append(parking)
                elif len(self._ready) > 1:
                    self._wake()
            if event is not None:
                event._run_if_ready()
                event, woken = None, False
            elif not (woken := parking.acquire(timeout=IDLE_SECONDS)):
                with _lock:
                    if parking in self._parked:
                        self._parked.remove(parking)
                        self._workers -= 1
                        return
                woken = parking.acquire()


def _still_matter(after: Any, event: Event) -> list[Event]:
    """The events in `after` that have not succeeded yet."""
    awaited = []
    for earlier in after:
        try:
            if earlier._state != _SUCCEEDED:
                awaited.append(earlier)
        except AttributeError:
            if not hasattr(earlier, "synchronize"):
                raise ArgumentTypeError(f"`after` takes events, not {earlier!r}") from None
            event._command = _after_device_event, (earlier, *event._command)
    return awaited


def _after_device_event(earlier: Any, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    earlier.synchronize()
    return function(*args)


def _finish_at_exit() -> None:
    """Workers are daemons, which must not be inside a kernel when its memory goes away."""
    for queue in list(_queues):
        queue._drain()


def _reset_in_child() -> None:
    """A forked child has none of the workers, and must not repeat the parent's commands."""
    global _lock
    _lock = threading.Lock()
    failure = _Failure(CancelledError("the command belongs to the parent process"), collected=True)
    for queue in _queues:
        for event in queue._unfinished:
            event._state, event._outcome = _FAILED, failure
        queue._unfinished, queue._ready, queue._failures = OrderedDict(), OrderedDict(), {}
        queue._parked, queue._workers, queue._waking = [], 0, False


atexit.register(_finish_at_exit)
os.register_at_fork(after_in_child=_reset_in_child)
