"""How long the other end has been silent."""

from __future__ import annotations

import time

LOOK_SECONDS = 1.0

_LONGEST_LOOK = 2.0


class Silence:
    """Time in which this process stood still does not count: after Ctrl-Z, so did its peers.

    It must be looked at every `LOOK_SECONDS` or so.
    """

    __slots__ = ("_looked_at", "_seconds")

    def __init__(self) -> None:
        self._seconds, self._looked_at = 0.0, time.monotonic()

    def seconds(self) -> float:
        before, self._looked_at = self._looked_at, time.monotonic()
        self._seconds += min(self._looked_at - before, _LONGEST_LOOK)
        return self._seconds
