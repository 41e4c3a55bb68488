"""How long a rank serves its shards: until all ranks have finished, or one has failed."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import threading
from typing import NoReturn

from rowlane._errors import ArgumentError
from rowlane._queue import Event
from rowlane.distributed._team import Team

_running: dict[Service, None] = {}
"""They outlive their rows, which a rank may drop while others still read."""
_exit_request: SystemExit | None = None


class Service:
    def __init__(self, team: Team) -> None:
        self._team, self._process = team, os.getpid()
        self._farewells: list[Event] | None = None
        self.earlier_endings = _endings()
        """A prompt or a test runner carries on after those."""

    def start(self) -> None:
        _watch_exits()
        _running[self] = None

    def check_open(self) -> None:
        if os.getpid() != self._process:
            raise ArgumentError(
                "sharded rows belong to their rank's process, and a forked child cannot read "
                "them. Use rl.Loader, which needs no worker processes, or placement='local'."
            )
        if self._farewells is not None or self not in _running:
            raise ArgumentError("the rows are closed")

    def announce(self) -> list[Event]:
        """Tells the others that this rank will read no more."""
        if self._farewells is None:
            self._farewells = self._team.send([None] * self._team.size)
        return self._farewells

    def finish(self, ending: BaseException | None) -> None:
        """Waits for the others, unless this rank is ending in a failure."""
        if self not in _running:
            return
        del _running[self]
        if ending is not None and _is_failure(ending):
            self._team.abandon(ending)
            return
        try:
            self._team.receive(self.announce())
        except BaseException as error:
            self._team.abandon(error)
            raise
        self._team.close()


def _is_failure(ending: BaseException) -> bool:
    if isinstance(ending, SystemExit):
        return ending.code not in (None, 0)
    return not isinstance(ending, GeneratorExit)


def _endings() -> list[BaseException]:
    """The last uncaught exception, and the last call of `sys.exit`."""
    return [one for one in (getattr(sys, "last_value", None), _exit_request) if one is not None]


@functools.cache
def _watch_exits() -> None:
    """Python keeps the exit status from exit handlers, so `sys.exit` has to note it.

    multiprocessing and most command-line libraries turn an exception into `sys.exit(1)`. A rank
    that waited then would hang those that wait for it in a collective.
    """
    exit_program = sys.exit

    @functools.wraps(exit_program)
    def note_and_exit(status: str | int | None = None, /) -> NoReturn:
        global _exit_request
        if threading.current_thread() is threading.main_thread():
            _exit_request = SystemExit(status)
        exit_program(status)

    sys.exit = note_and_exit
    atexit.register(_finish_at_exit)  # after the agents' own handler, and so it runs before


def _finish_at_exit() -> None:
    with contextlib.ExitStack() as stack:
        for service in list(_running):
            endings = (one for one in _endings() if one not in service.earlier_endings)
            failure = next(filter(_is_failure, endings), None)
            stack.callback(service.finish, failure)
            # All are announced before any is awaited: other ranks may close them in any order.
            if failure is None:
                service.announce()


os.register_at_fork(after_in_child=_running.clear)
