"""Rides out an object store's restart, which outlasts the retries of its client.

pyarrow gives up within 3 s. It can be told to go on for longer, but not through a URL or on a file
system that exists already, and Ctrl-C then waits for the last attempt.
"""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from typing import TypeVar

from rowlane._errors import Error, file_error

PATIENCE_SECONDS = 60.0
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.1, 2.0
# pyarrow raises a bare OSError, so only the text tells an outage from a refusal.
_PASSING = re.compile(
    r"AWS Error (NETWORK_CONNECTION|REQUEST_TIMEOUT|INTERNAL_FAILURE|SERVICE_UNAVAILABLE|SLOW_DOWN"
    r"|THROTTLING|UNKNOWN \(HTTP status 5)"
)

Result = TypeVar("Result")


class Outage:
    """The failures in a row of one operation on a file."""

    def __init__(self, name: str) -> None:
        self._name, self._pause = name, FIRST_PAUSE_SECONDS
        self._deadline: float | None = None

    def endure(self, error: OSError) -> None:
        """Returns when it is time to try again, and raises if that cannot help."""
        is_passing = isinstance(error, ConnectionError | TimeoutError) or _PASSING.search(
            str(error)
        )
        if isinstance(error, Error) or not is_passing:
            raise error
        if self._deadline is None:
            self._deadline = time.monotonic() + PATIENCE_SECONDS
        if time.monotonic() >= self._deadline:
            remedy = f"Its store has been failing for {PATIENCE_SECONDS:g} s. Try again later."
            raise file_error("read", self._name, error, remedy) from error
        time.sleep(self._pause)
        self._pause = min(2 * self._pause, LONGEST_PAUSE_SECONDS)


def patiently(name: str, operation: Callable[[], Result]) -> Result:
    outage = Outage(name)
    while True:
        try:
            return operation()
        except OSError as error:
            outage.endure(error)
