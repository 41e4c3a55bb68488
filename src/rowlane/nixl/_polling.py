"""Callers that ask again and again, for a transfer's end or for notifications."""

from __future__ import annotations

import math
import time

from rowlane._transfer.finalizers import is_interrupting
from rowlane.nixl._exceptions import nixlNotAllowedError

FINALIZER_SECONDS = 5.0

_TIGHT_LOOP_SECONDS, _PAUSE_SECONDS, _LOOP_SECONDS = 0.0001, 0.001, 1.0


class Polling:
    """A caller that polls in a tight loop would keep the GIL and a core from the transfer."""

    __slots__ = ("_finalizer_at", "_finalizer_since", "_missed_at")

    def __init__(self) -> None:
        self._missed_at = self._finalizer_at = self._finalizer_since = -math.inf

    def pause(self) -> float:
        """How long this poll may wait for news."""
        return _PAUSE_SECONDS * (time.monotonic() - self._missed_at < _TIGHT_LOOP_SECONDS)

    def missed(self) -> None:
        if is_interrupting():
            self._limit_finalizer(time.monotonic())
        self._missed_at = time.monotonic()

    def _limit_finalizer(self, now: float) -> None:
        if now - self._finalizer_at > _LOOP_SECONDS:
            self._finalizer_since = now
        self._finalizer_at = now
        if now - self._finalizer_since > FINALIZER_SECONDS:
            self._finalizer_at = -math.inf
            raise nixlNotAllowedError(
                f"a finalizer has polled for {FINALIZER_SECONDS:g} seconds, and may be holding up "
                "what it waits for. Release the handle there, or poll elsewhere."
            )
