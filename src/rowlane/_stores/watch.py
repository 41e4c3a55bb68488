"""Notices that a pack was rewritten in place while it is open."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable

from rowlane._errors import FileError
from rowlane._records.container import Container
from rowlane._system.mapping import catch_bus_errors

SECONDS_A_FILE = 100e-6  # asking the system about one takes a fiftieth of this


class Watch:
    """Every check reads every pack's canary, and asks about as many files as there is time for."""

    def __init__(self, containers: Iterable[Container]) -> None:
        self._containers = list(dict.fromkeys(containers))
        self._canaries = [one.canary for one in self._containers]
        self._expected = b"".join(one.expected_canary for one in self._containers)
        self._turns, self._checked_at = itertools.cycle(self._containers), 0.0

    def check(self) -> None:
        """Call it after reading, and before the values or their errors reach the caller."""
        now = time.monotonic()
        due, self._checked_at = int((now - self._checked_at) / SECONDS_A_FILE), now
        if due > 10:  # the caller's code may have installed another handler by now
            catch_bus_errors()
        try:
            for _ in range(min(max(due, 1), len(self._containers))):
                next(self._turns).check_unchanged()
        except FileError:
            self._expected = b""  # so every later check asks about all
            raise
        if b"".join(self._canaries) != self._expected:
            for container in self._containers:
                container.check_unchanged()
