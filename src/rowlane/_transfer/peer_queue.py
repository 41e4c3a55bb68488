"""The queue of transfers to one owner, and the life of its connection."""

from __future__ import annotations

import functools
import threading
import traceback
from collections.abc import Iterable
from typing import NamedTuple, Protocol, TypeVar

from rowlane._errors import ArgumentError, ArgumentTypeError, CancelledError, Error, PeerLostError
from rowlane._queue import Event, Queue
from rowlane._queue.event import RUNNING, SUCCEEDED, Dependency
from rowlane._queue.queue import NO_EVENTS
from rowlane._transfer.handshake import Ticket
from rowlane._transfer.limits import MAX_NOTIFICATION_BYTES
from rowlane._transfer.serving.acceptor import Acceptor
from rowlane._transfer.shortcut.cpu import DECLINED, MOVED
from rowlane._transfer.shortcut.ways import Shortcut
from rowlane._transfer.transports.dial import dial
from rowlane._transfer.transports.stream import Link
from rowlane._transfer.wire import decode_reply
from rowlane.trace import _recorder

Result = TypeVar("Result")


class Job(Protocol):
    def run(self, link: Link) -> None: ...


class _AskedNotification(NamedTuple):
    asked_at: int

    def run(self, link: Link) -> None:
        # Unlike a transfer, it cannot be repeated.
        if (reply := link.late_replies.pop(self.asked_at, None)) is None:
            raise CancelledError("a cancelled transfer ended the notification's connection")
        decode_reply(reply, link.channel.other)


class _TransferEvent(Event):
    __slots__ = ()

    _queue: PeerQueue

    def cancel(self) -> bool:
        """Also stops a transfer under way, and returns once its buffers are left alone."""
        if not super().cancel() and self._queue.interrupt(self):
            self._settle()
        return super().cancel()


class PeerQueue(Queue):
    """Transfers run one at a time, in order.

    Stopping one midway leaves the connection out of step, so it is dropped, and the next transfer
    dials again. A connection that ends in any other way is a `loss`, which is final.
    """

    _event_type = _TransferEvent

    def __init__(self, ticket: Ticket, via: str | None, timeout: float, acceptor: Acceptor) -> None:
        super().__init__()
        self._start(f"peer {ticket.host}:{ticket.port}", 1)
        self.ticket, self._via, self._timeout, self._acceptor = ticket, via, timeout, acceptor
        self.loss: PeerLostError | None = None
        self._lock = threading.RLock()  # a signal handler may cancel
        self._link: Link | None = None
        self._is_in_use = self._was_cut = False
        self._interrupted: Event | None = None

    def connect(self) -> Link:
        """For the running transfer, or before the first."""
        if (link := self._link) is None:
            link = self._link = dial(self.ticket, self._via, self._timeout)
            try:
                self._acceptor.watch(link.channel.socket, functools.partial(self._on_end, link))
            except OSError as error:
                self._drop_link()
                raise PeerLostError(
                    f"cannot stay connected to {self.ticket.owner}: {error}"
                ) from None
        return link

    def enqueue(
        self,
        verb: str,
        transfer: Job | None,
        notification: object = None,
        after: Iterable[Dependency] = NO_EVENTS,
        result: Result = None,  # type: ignore[assignment]
    ) -> Event[Result]:
        if self._is_closed:
            raise ArgumentError(f"the connection to {self.ticket.owner} is closed")
        message = None if notification is None else checked_notification(notification)
        command = functools.partial(self._run, transfer, message, result)
        vars(command)["__name__"] = verb  # as a trace shows it
        event = self.submit(command, after=after)
        if self.loss is not None:
            self._fail_waiting(_copy_of(self.loss))
        return event

    def shortcut(self, name: object, after: Iterable[Dependency] = NO_EVENTS) -> Shortcut | None:
        """To a region, if one is open and nothing in `after` is pending."""
        if (link := self._link) is None or type(name) is not str or _recorder.active is not None:
            return None
        if after is not NO_EVENTS and not (
            isinstance(after, list | tuple)
            and all(isinstance(one, Event) and one._state == SUCCEEDED for one in after)
        ):
            return None
        return link.shortcuts.get(name)

    def moved(self, shortcut: Shortcut, message: bytes | None, result: Result) -> Event[Result]:
        """The event of a transfer whose data a shortcut has moved, and its notification."""
        if message is not None and (outcome := shortcut.notify(message, self._unfinished)) != MOVED:
            return self.finish_notifying(outcome, message, result)
        event = _TransferEvent()
        event._queue, event._result, event._state = self, result, SUCCEEDED
        return event  # type: ignore[return-value]

    def finish_notifying(self, outcome: int, message: bytes, result: Result) -> Event[Result]:
        """After a shortcut has declined a notification, or has not waited for its reply."""
        if outcome == DECLINED:
            return self.enqueue("notify", None, message, NO_EVENTS, result)
        return self.enqueue("notify", _AskedNotification(outcome), None, NO_EVENTS, result)

    def interrupt(self, event: Event) -> bool:
        """Makes a transfer fail soon, if it is running."""
        with self._lock:
            if event._state != RUNNING:
                return False
            self._interrupted = event
            if self._is_in_use and self._link is not None:
                self._was_cut = True
                self._link.channel.cut()
        return True

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._release()

    def abandon(self) -> None:
        """Cancels every transfer, and raises nothing of theirs."""
        try:
            self._abandon()
        finally:
            self._release()

    def disown(self) -> None:
        """In a forked child, where the connection and whoever held the lock are gone."""
        self._lock, self._is_closed, self._is_in_use = threading.RLock(), True, False
        self._parents_link, self._link = self._link, None  # NIXL must not be torn down from here

    @property
    def is_spent(self) -> bool:
        """Whether closing it has nothing left to do or to raise."""
        return (self._is_closed or self.loss is not None) and not (
            self._link or self._unfinished or self._failures
        )

    def _run(self, transfer: Job | None, notification: bytes | None, result: Result) -> Result:
        is_in_step = False
        try:
            with self._lock:
                self._is_in_use = True
            if self.loss is not None:
                raise _copy_of(self.loss)
            link = self.connect()
            self._check()
            link.catch_up()
            if transfer is not None:
                transfer.run(link)
            if notification is not None:
                link.notify(notification)
            is_in_step = True
            return result
        except PeerLostError as error:
            traceback.clear_frames(error.__traceback__)  # an event keeps it, and they hold mappings
            self._check()
            self._lose(error)
            raise
        except Error:
            is_in_step = True
            raise
        finally:
            with self._lock:
                if self._was_cut or not is_in_step or self.loss is not None:
                    self._drop_link()
                self._is_in_use = self._was_cut = False

    def _check(self) -> None:
        # Only one transfer runs at a time, so an interrupted one that is not done is this one.
        if self._interrupted is not None and not self._interrupted.done():
            raise CancelledError("the transfer was cancelled") from None

    def _on_end(self, link: Link) -> None:
        """On the acceptor's thread. A running transfer may find its last bytes in the socket."""
        with self._lock:
            if link is not self._link or self._was_cut:
                return
            error = link.channel.closed_error()
            self.loss = self.loss or error
            if not self._is_in_use:
                self._drop_link()
        self._lose(error)

    def _lose(self, error: PeerLostError) -> None:
        self.loss = self.loss or _copy_of(error)
        self._fail_waiting(_copy_of(error))

    def _release(self) -> None:
        with self._lock:
            if self._is_in_use:  # the wait for it was interrupted, so it cleans up after itself
                self._was_cut = True
            else:
                self._drop_link()

    def _drop_link(self) -> None:
        link, self._link = self._link, None
        if link is not None:
            link.close()


def _copy_of(error: PeerLostError) -> PeerLostError:
    """An exception gathers a traceback wherever it is raised, so each failure gets its own."""
    return type(error)(*error.args)


def checked_notification(message: object) -> bytes:
    if not isinstance(message, bytes | bytearray | memoryview):
        raise ArgumentTypeError(f"a notification must be bytes, not {type(message).__name__}")
    if (size := memoryview(message).nbytes) > MAX_NOTIFICATION_BYTES:
        raise ArgumentError(
            f"a notification holds at most {MAX_NOTIFICATION_BYTES:,} bytes, not {size:,}"
        )
    return bytes(message)
