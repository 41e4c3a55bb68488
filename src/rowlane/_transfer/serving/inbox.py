"""Notifications that wait to be collected."""

from __future__ import annotations

import collections
import contextlib
import mmap
import os
import select
import struct
import time

from rowlane._errors import BusyError
from rowlane._lock import Lock
from rowlane._transfer import limits
from rowlane._transfer.serving.cpu import NoticePipe
from rowlane._transfer.streaming.sockets import LONGEST_WAIT

_SIZE, _NO_MESSAGE = struct.Struct("=q"), -1
_PIPE_BYTES = 16 * mmap.PAGESIZE
_SPARE_MESSAGES = 2 * _PIPE_BYTES // _SIZE.size
_SPARE_BYTES = 2 * _PIPE_BYTES + limits.MAX_NOTIFICATION_BYTES


class Inbox:
    """When it is full it refuses the newest, or if it `makes_room`, drops the oldest.

    Pollers put short ones into the `notice_pipe`, which is open only while its contents would fit.
    """

    def __init__(self) -> None:
        self._lock = Lock()
        self._messages: collections.deque[bytes] = collections.deque()
        self._nbytes, self._dropped, self._waiters, self._is_closed = 0, 0, 0, False
        self.makes_room = False
        self._outlet, inlet = os.pipe()
        for end in self._outlet, inlet:
            os.set_blocking(end, False)
        self.notice_pipe = NoticePipe.new(pipe=inlet, is_open=True)

    def is_held(self) -> bool:
        """By this thread, so that a finalizer must keep out."""
        return self._lock.is_held()

    def post(self, message: bytes) -> None:
        with self._lock:
            try:
                self._empty_notice_pipe()
                self._make_room(len(message))
                self._add(message)
            finally:
                self._set_notice_pipe()
                self._wake()

    def collect(self, timeout: float) -> list[bytes]:
        deadline = time.monotonic() + timeout
        while True:
            with self._lock:
                self._empty_notice_pipe()
                left = deadline - time.monotonic()
                if self._messages or self._is_closed or left <= 0:
                    return self._take_all()
                self._waiters += 1
            try:
                poller = select.poll()
                poller.register(self._outlet, select.POLLIN)
                poller.poll(1000 * min(left, LONGEST_WAIT))
            finally:
                with self._lock:
                    self._waiters -= 1
                    self._close_if_unused()

    def close(self) -> None:
        """Once the pollers have stopped."""
        with self._lock:
            self._empty_notice_pipe()
            self._wake()
            self._is_closed = True
            self._close_if_unused()

    def _make_room(self, size: int) -> None:
        waiting = self._messages
        while (
            len(waiting) >= limits.MAX_WAITING_NOTIFICATIONS
            or self._nbytes + size > limits.MAX_WAITING_BYTES
        ):
            if not (self.makes_room and waiting):
                raise BusyError(
                    f"the notification is refused: {len(waiting):,} others, "
                    f"of {self._nbytes:,} bytes, wait to be collected"
                )
            self._nbytes -= len(waiting.popleft())
            self._dropped += 1

    def _add(self, message: bytes) -> None:
        waiting = self._messages
        # Repeats share one object.
        waiting.append(waiting[-1] if waiting and waiting[-1] == message else message)
        self._nbytes += len(message)

    def _take_all(self) -> list[bytes]:
        if dropped := self._dropped:
            self._dropped = 0
            raise BusyError(
                f"the oldest {dropped:,} notifications were dropped, since too many waited. "
                "Collect them more often. The next call gives the others."
            )
        messages, self._nbytes = list(self._messages), 0
        self._messages.clear()
        self._set_notice_pipe()
        return messages

    def _empty_notice_pipe(self) -> None:
        try:
            data, position = b"" if self._is_closed else os.read(self._outlet, _PIPE_BYTES), 0
        except BlockingIOError:
            return
        while position < len(data):
            (size,), position = _SIZE.unpack_from(data, position), position + _SIZE.size
            if size != _NO_MESSAGE:
                self._add(data[position : position + size])
                position += size

    def _set_notice_pipe(self) -> None:
        self.notice_pipe.is_open = (
            len(self._messages) + _SPARE_MESSAGES <= limits.MAX_WAITING_NOTIFICATIONS
            and self._nbytes + _SPARE_BYTES <= limits.MAX_WAITING_BYTES
        )

    def _wake(self) -> None:
        if self._waiters and not self._is_closed:
            with contextlib.suppress(BlockingIOError):  # then they are woken anyway
                os.write(self.notice_pipe.pipe, _SIZE.pack(_NO_MESSAGE))

    def _close_if_unused(self) -> None:
        if self._is_closed and not self._waiters:
            os.close(self._outlet)
            os.close(self.notice_pipe.pipe)
