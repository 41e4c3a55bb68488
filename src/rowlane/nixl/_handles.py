"""A transfer's handle."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from time import monotonic_ns

from rowlane._errors import ArgumentError, Error, WaitTimeoutError
from rowlane._queue import Event
from rowlane._queue.event import SUCCEEDED
from rowlane._transfer.finalizers import is_interrupting
from rowlane._transfer.lists.blocks import Blocks
from rowlane._transfer.moving.walk import PlacedBlocks
from rowlane._transfer.shortcut.cpu import DECLINED, MOVED
from rowlane._transfer.transfer import AskedTransfer, Transfer
from rowlane.nixl._cpu import tally
from rowlane.nixl._exceptions import (
    nixlInvalidParamError,
    nixlNotPostedError,
    nixlRepostActiveError,
)
from rowlane.nixl._memory import Registrations
from rowlane.nixl._polling import Polling
from rowlane.nixl._routes import Route, Tables

_RELEASED = "the transfer has been released"


@dataclass(slots=True)
class nixlXferTelemetry:
    """Times are in microseconds. After `make_prepped_xfer`, neighbours count as one descriptor."""

    startTime: int = 0
    postDuration: int = 0
    xferDuration: int = 0
    totalBytes: int = 0
    descCount: int = 0


class _RegisteredSide:
    """The engine's view of registered memory or files."""

    layouts: Sequence[str] | None = None

    def __init__(self, registrations: Registrations, blocks: Blocks) -> None:
        self._registrations, self.blocks, self.ended = registrations, blocks, 0

    @contextlib.contextmanager
    def hold(self, is_written: bool) -> Iterator[PlacedBlocks]:
        with self._registrations.hold(self.blocks, is_written) as data:
            yield data
        self.ended = monotonic_ns()


class LongWay:
    """A transfer as the peer's queue runs it."""

    def __init__(self, route: Route, is_write: bool, near: Blocks, far: Blocks) -> None:
        self.verb = "write" if is_write else "read"
        if route.in_files:
            is_write, near, far = not is_write, far, near
        self.local = _RegisteredSide(route.own, near)
        try:
            self.transfer = Transfer(is_write, [route.name], far, self.local)
        except ArgumentError as error:
            raise nixlInvalidParamError(str(error)) from None


class _Queued:
    """A post that the shortcut has not finished. A finalizer's may not have its event yet."""

    def __init__(self) -> None:
        self.event: Event | None = None
        self.postponed: Future[None] | None = None
        self.polling = Polling()

    def is_over(self) -> bool:
        if self.postponed is not None and not self.postponed.done():
            return False
        return self.event is None or self.event.done()

    def stop(self) -> None:
        if (event := self.event) is not None:
            event.cancel()
            with contextlib.suppress(Error):
                event.wait()


class nixl_xfer_handle:
    """A transfer, which can be posted again once it is done."""

    __slots__ = (
        "_agent",
        "_is_write",
        "_long_way",
        "_merges",
        "_message",
        "_queued",
        "_route",
        "_tables",
        "_times",
    )

    def __init__(
        self,
        agent: object,
        route: Route,
        is_write: bool,
        tables: Tables,
        message: bytes,
        merges: bool,
        long_way: LongWay | None,
    ) -> None:
        self._agent, self._route, self._is_write = agent, route, is_write
        self._message, self._long_way = message, long_way
        self._merges = merges  # in the telemetry; the engine always does
        self._tables: Tables | None = tables
        self._queued: _Queued | None = None
        self._times: tuple[int, int] | None = None

    def release(self) -> None:
        """Stops the transfer if it is under way. Then it no longer touches local memory."""
        queued = self._queued
        self._tables = self._long_way = self._queued = None
        if queued is None or (queued.event is not None and queued.event._state == SUCCEEDED):
            return
        if not self._route.changes.is_inherited:
            self._route.changes.make(queued.stop)

    def _post(self, message: bytes) -> str:
        route, tables, start = self._route, self._tables, monotonic_ns()
        if tables is None:
            raise nixlInvalidParamError(_RELEASED)
        if self._queued is not None and not self._queued.is_over():
            raise nixlRepostActiveError("the transfer is still under way")
        self._message = message = message or self._message
        queue, moved, notified = route.remote.last_queue, DECLINED, DECLINED
        if route.slot and not route.changes.waiting and (shortcut := queue.shortcut(route.name)):
            moved = shortcut.move_granted(
                self._is_write, route.length, tables[1], route.slot, tables[0], queue._unfinished
            )
            if moved == MOVED and (
                not message or (notified := shortcut.notify(message, queue._unfinished)) == MOVED
            ):
                self._queued, self._times = None, (start, monotonic_ns())
                return "DONE"
        self._queued, self._times = (queued := _Queued()), None
        queued.postponed = route.changes.make(self._enqueue, queued, self._way(), moved, notified)
        self._times = start, monotonic_ns()
        return self._state()

    def _enqueue(self, queued: _Queued, way: LongWay, moved: int, notified: int) -> None:
        """Whatever the shortcut has left, by its two outcomes."""
        self._route.remote.check()
        queue = self._route.remote.queue
        if moved == MOVED:
            queued.event = queue.finish_notifying(notified, self._message, None)
        else:
            job = way.transfer if moved == DECLINED else AskedTransfer(way.transfer, moved)
            queued.event = queue.enqueue(way.verb, job, self._message or None)

    def _state(self) -> str:
        if self._tables is None:
            raise nixlInvalidParamError(_RELEASED)
        if self._times is None:
            raise nixlNotPostedError("the transfer has not been posted")
        if (queued := self._queued) is None:
            return "DONE"
        event, pause = queued.event, queued.polling.pause()
        if pause and event is not None and not event.done() and not is_interrupting():
            with contextlib.suppress(WaitTimeoutError):
                event._sleep(pause)
        if not queued.is_over():
            queued.polling.missed()
            return "PROC"
        if queued.postponed is not None:
            queued.postponed.result()
        if queued.event is not None:
            self._route.remote.collect(queued.event)
        return "DONE"

    def _telemetry(self) -> nixlXferTelemetry:
        tables, way = self._tables, self._long_way
        if self._state() != "DONE" or self._times is None or tables is None:
            return nixlXferTelemetry()
        start, posted = self._times
        ended = posted if way is None else max(way.local.ended, posted)
        nbytes, count = tally(tables[0], tables[1], self._route.length, self._merges)
        post, whole = (posted - start) // 1000, (ended - start) // 1000
        return nixlXferTelemetry(start // 1000, post, whole, nbytes, count)

    def _way(self) -> LongWay:
        if (tables := self._tables) is None:
            raise nixlInvalidParamError(_RELEASED)
        if (way := self._long_way) is None:
            near, far = (Blocks(table, self._route.length).compressed() for table in tables)
            self._long_way = way = LongWay(self._route, self._is_write, near, far)
        return way
