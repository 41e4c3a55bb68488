"""Notifications that wait to be collected."""

from __future__ import annotations

import threading

from rowlane._errors import BusyError
from rowlane._transfer import limits


class Inbox:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._messages: list[bytes] = []
        self._nbytes, self._is_closed = 0, False

    def post(self, message: bytes) -> None:
        with self._changed:
            if (
                len(self._messages) >= limits.MAX_WAITING_NOTIFICATIONS
                or self._nbytes + len(message) > limits.MAX_WAITING_BYTES
            ):
                raise BusyError(
                    f"the notification is refused: {len(self._messages):,} others, "
                    f"of {self._nbytes:,} bytes, wait to be collected"
                )
            self._messages.append(message)
            self._nbytes += len(message)
            self._changed.notify_all()

    def collect(self, timeout: float) -> list[bytes]:
        with self._changed:
            self._changed.wait_for(
                lambda: self._messages or self._is_closed, min(timeout, threading.TIMEOUT_MAX)
            )
            messages, self._messages, self._nbytes = self._messages, [], 0
        return messages

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
