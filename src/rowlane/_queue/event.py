"""Events, and the graph of dependencies between them.

One lock guards the whole graph, since edges cross queues. It is held for a few dictionary
operations at a time, and never while a command runs or its arguments are released.
"""

from __future__ import annotations

import numbers
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Generic, Protocol, TypeAlias

from rowlane._errors import ArgumentError, ArgumentTypeError, CancelledError, WaitTimeoutError
from rowlane._lock import Lock
from rowlane._queue.tracing import CommandTrace
from rowlane.trace._spans import span

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    from rowlane._queue.queue import Queue

    Result = TypeVar("Result", covariant=True, default=object)
else:
    from typing import TypeVar

    Result = TypeVar("Result", covariant=True)  # a default needs Python 3.13

BLOCKED, READY, RUNNING, FAILED, SUCCEEDED = range(5)

lock = Lock()
queues: weakref.WeakSet[Queue] = weakref.WeakSet()


class Failure:
    """An error, shared by the command that raised it and all that depended on that one."""

    __slots__ = ("error", "traceback", "uncollected_in")

    def __init__(self, error: BaseException, *, collected: bool = False) -> None:
        self.error, self.traceback = error, error.__traceback__
        self.uncollected_in: set[Queue] | None = None if collected else set()

    def collect(self) -> BaseException:
        with lock:
            for queue in self.uncollected_in or ():
                queue._failures.pop(self, None)
            self.uncollected_in = None
        return self.error.with_traceback(self.traceback)


class DeviceEvent(Protocol):
    """Such as a `torch.cuda.Event`."""

    def synchronize(self) -> None: ...


class Event(Generic[Result]):
    """The outcome of a command, as `Queue.submit` and a `Peer`'s transfers return it.

    Example:
        >>> queue = rl.Queue()
        >>> event = queue.submit(pow, 2, 10)
    """

    __slots__ = (
        "__weakref__",
        "_after",
        "_blockers",
        "_command",
        "_dependants",
        "_failure",
        "_queue",
        "_result",
        "_runner",
        "_sleepers",
        "_state",
        "_trace",
    )

    _after: Sequence[Event]
    _blockers: int
    _command: tuple[Callable[..., Result], tuple[object, ...]] | None
    _dependants: list[Event] | None
    _failure: Failure
    _queue: Queue
    _result: Result
    _runner: int
    _sleepers: list[threading.Lock] | None
    _state: int
    _trace: CommandTrace

    def done(self) -> bool:
        """Whether the command has succeeded, failed or been cancelled.

        Example:
            >>> queue.close()
            >>> event.done()
            True
        """
        return self._state >= FAILED

    def wait(self, timeout: float | None = None) -> None:
        """Waits for the command, and raises its error.

        Args:
            timeout: Seconds until a `TimeoutError`. Without one, the command may run right here.

        Example:
            >>> event.wait(timeout=60)
        """
        if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout == timeout):
            raise ArgumentTypeError(f"timeout must be a number of seconds, not {timeout!r}")
        if self._state < FAILED and not (timeout is None and self._run_if_ready()):
            self._sleep(timeout)
        if self._state == FAILED:
            raise self._failure.collect()

    def result(self) -> Result:
        """Waits like `wait()`, and returns what the command returned.

        Example:
            >>> event.result()
            1024
        """
        self.wait()
        return self._result

    def cancel(self) -> bool:
        """Stops a command that has not started, and its dependants. True if it is cancelled.

        Example:
            >>> event.wait()
            >>> event.cancel()  # too late
            False
        """
        failure = Failure(CancelledError("the command was cancelled"), collected=True)
        released: list[object] = []
        with lock:
            try:
                if self._state < RUNNING:
                    self._finish(failure, released)
            except BaseException:
                repair()
                raise
        return self._state == FAILED and isinstance(self._failure.error, CancelledError)

    def __repr__(self) -> str:
        state = ("waiting", "ready", "running", "failed", "succeeded")[self._state]
        return f"<rowlane.Event {state}>"

    def _settle(self) -> None:
        """Returns once the command is done, however it ended."""
        if not self._run_if_ready():
            self._sleep(None)

    def _sleep(self, timeout: float | None) -> None:
        sleeper = threading.Lock()
        sleeper.acquire()
        own_workers = getattr(threading.current_thread(), "workers", None)
        with lock:
            if self._state >= FAILED:
                return
            first = next(iter(self._queue._unfinished)) if self._queue._in_order else self
            if first._state == RUNNING and first._runner == threading.get_ident():
                raise ArgumentError("a command cannot wait for itself, or for one queued behind it")
            self._sleepers = [*(self._sleepers or ()), sleeper]
            if own_workers is not None:  # else the commands that it waits for could starve
                own_workers.count -= 1
                own_workers.wake()
        try:
            limit = -1 if timeout is None else min(max(float(timeout), 0), threading.TIMEOUT_MAX)
            with span("wait"):
                if not sleeper.acquire(timeout=limit):
                    raise WaitTimeoutError(f"the command did not finish in {timeout} seconds")
        finally:
            with lock:
                if own_workers is not None:
                    own_workers.count += 1
                if self._sleepers is not None:
                    self._sleepers.remove(sleeper)

    def _run_if_ready(self) -> bool:
        runner, command = threading.get_ident(), None
        released: list[object] = []
        try:
            with lock:
                if self._state != READY:
                    return False
                command, self._state, self._runner = self._command, RUNNING, runner
                del self._queue._ready[self]
            self._result = command[0](*command[1])  # type: ignore[index]
            with lock:
                try:
                    self._finish(None, released)
                except BaseException:
                    repair()
                    raise
        except BaseException as error:
            was_interrupted = (
                command is None
                or self._state != RUNNING
                or (
                    not isinstance(error, Exception | SystemExit)
                    and runner == threading.main_thread().ident
                )
            )
            if command is not None:
                failure = Failure(error, collected=was_interrupted)
                with lock:
                    self._finish(failure, released)
            if was_interrupted:
                raise
        return True

    def _link(self) -> None:
        """Enters the graph behind `_after`. The caller holds the lock."""
        self._blockers = 0
        for earlier in self._after:
            if earlier._state == FAILED:
                self._finish(earlier._failure, [])
                return
            if earlier._state != SUCCEEDED:
                if earlier._dependants is None:
                    earlier._dependants = []
                earlier._dependants.append(self)
                self._blockers += 1
        self._offer()

    def _offer(self) -> None:
        """Becomes ready if nothing holds it back. The caller holds the lock."""
        queue = self._queue
        if self._blockers or self._state != BLOCKED:
            return
        if not queue._in_order or next(iter(queue._unfinished)) is self:
            self._state = READY
            queue._ready[self] = None
            if not queue._workers.is_waking:
                queue._workers.wake()

    def _finish(self, failure: Failure | None, released: list[object]) -> None:
        """Ends this event, and on failure all that depend on it. The caller holds the lock.

        What they held goes to `released`: dropping it can run any code, so not under the lock.
        """
        state = SUCCEEDED if failure is None else FAILED
        ending: list[Event] = [self]
        while ending:
            event = ending.pop()
            if event._state >= FAILED:
                continue
            if event._state == READY:
                del event._queue._ready[event]
            released.append((event._command, event._after))
            if failure is not None:
                event._failure = failure
            event._command, event._after, event._state = None, (), state
            if event._dependants is not None:
                for dependant in event._dependants:
                    if state == FAILED:
                        ending.append(dependant)
                    else:
                        dependant._blockers -= 1
                        dependant._offer()
                event._dependants = None
            event._retire()

    def _retire(self) -> None:
        """Leaves its queue, once it is done. This can be repeated until it has."""
        queue = self._queue
        if self._state == FAILED and self._failure.uncollected_in is not None:
            self._failure.uncollected_in.add(queue)
            queue._failures[self._failure] = None
        if self._sleepers is not None:
            for sleeper in self._sleepers:
                if sleeper.locked():
                    sleeper.release()
            self._sleepers = None
        del queue._unfinished[self]
        if queue._in_order and queue._unfinished:
            next(iter(queue._unfinished))._offer()


Dependency: TypeAlias = Event | DeviceEvent


def repair() -> None:
    """Rebuilds the graph, after Ctrl-C has struck in the middle of a change. Under the lock.

    Each event's state and `_after` are the truth, and everything else follows from them.
    """
    events = [event for queue in queues for event in queue._unfinished]
    for queue in queues:
        queue._ready.clear()
        queue._workers.recover()
    for event in events:
        event._dependants = None
        if event._state <= READY:
            event._state, event._blockers = BLOCKED, 1
    for event in events:
        if event._state >= FAILED:
            event._retire()
    for event in events:
        if event._state == BLOCKED:
            event._link()
