"""How the parts of one row group share the work that all of them need first."""

from __future__ import annotations

import collections
import os
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar, cast

from rowlane._compile.forks import hold_during_forks
from rowlane._lock import Lock
from rowlane._queue.parallel import map_parts

Shared = TypeVar("Shared")

MOST_AWAITED = 4

_lock = Lock()
_in_use = weakref.WeakValueDictionary[Hashable, object]()
_awaited = collections.OrderedDict[Hashable, tuple[object, int]]()
"""The latest few, with their rows that no part has begun. They outlast the gaps between parts."""


def shared(key: Hashable, make: Callable[[], Shared], rows: int, all_rows: int) -> Shared:
    """For a part with that many rows. Parts may begin in any order."""
    with _lock:
        found = _in_use[key] = _in_use.get(key) or make()
        _, left = _awaited.pop(key, (None, all_rows))
        if left > rows:
            _awaited[key] = found, left - rows
            if len(_awaited) > MOST_AWAITED:
                _awaited.popitem(last=False)
    return cast(Shared, found)


def _forget() -> None:
    """Their locks may be held by threads that a forked child does not have."""
    _in_use.clear()
    _awaited.clear()


hold_during_forks(_lock)
os.register_at_fork(after_in_child=_forget)


class _Share:
    def __init__(self, some: slice) -> None:
        self.some, self.lock = some, Lock()
        self.is_claimed = self.is_done = False

    def run_once(self, work: Callable[[slice], None]) -> None:
        with self.lock:
            if not self.is_done:
                work(self.some)
                self.is_done = True


class JointWork:
    """Shares that are each done once, by whichever thread gets there first."""

    def __init__(self, shares: Iterable[slice]) -> None:
        self._shares = list(map(_Share, shares))

    def finish(self, work: Callable[[slice], None]) -> None:
        """Takes the shares that no other thread has, and then waits for those, or retries them."""

        def prepare(share: _Share) -> None:
            if not share.is_claimed:
                share.is_claimed = True
                share.run_once(work)

        map_parts(prepare, [share for share in self._shares if not share.is_claimed])
        for share in self._shares:
            share.run_once(work)
