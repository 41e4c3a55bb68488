"""Independent parts of one job, shared out between threads."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias, TypeVar

from rowlane._progress import progress
from rowlane._queue.event import FAILED
from rowlane._queue.pool import WorkerPool
from rowlane._system.threads import MAX_THREADS, thread_count

Part = TypeVar("Part")
Result = TypeVar("Result")
Steps: TypeAlias = Iterator[int]
"""Work in progress. Each step yields how much it did, which is also where it can be stopped."""

_busy: set[int] = set()
os.register_at_fork(after_in_child=_busy.clear)


@functools.cache
def _shared_pool() -> WorkerPool:
    return WorkerPool("kernels", workers=MAX_THREADS)  # each job limits itself


def idle_threads() -> int:
    """How many could help this thread. Within a part of a job, only those that it leaves idle."""
    return max(0, thread_count() - (len(_busy) if threading.get_ident() in _busy else 1))


def run_parts(
    work: Callable[[Part], Steps],
    parts: Sequence[Part],
    *,
    label: str | None,
    total: int | None = None,
) -> None:
    """Runs `work(part)` to its end for every part, on this thread and others.

    A `label` shows progress. Every thread has stopped by the time that an error is raised.
    """
    remaining = iter(parts)
    stopping = False

    def take_turns() -> None:
        nonlocal stopping
        thread = threading.get_ident()
        is_nested = thread in _busy
        try:
            _busy.add(thread)
            for part in remaining:
                for amount in work(part):
                    advance(amount)
                    if stopping:
                        return
        except BaseException:
            stopping = True
            raise
        finally:
            if not is_nested:
                _busy.discard(thread)

    take_turns.__name__ = work.__name__  # as a trace shows it
    with progress(label, total) as advance:
        helpers = []
        try:
            for _ in range(min(idle_threads(), len(parts) - 1)):
                helpers.append(_shared_pool().submit(take_turns))
            take_turns()
            for helper in helpers:
                helper.wait()
        except BaseException:
            stopping = True
            for helper in helpers:
                helper.cancel()
                helper._settle()
                if helper._state == FAILED:
                    helper._failure.collect()
            raise


def map_parts(function: Callable[[Part], Result], parts: Sequence[Part]) -> list[Result]:
    """`list(map(function, parts))`, with the help of idle threads."""
    if len(parts) < 2 or not idle_threads():
        return list(map(function, parts))
    results: dict[int, Result] = {}

    def work(number: int) -> Steps:
        results[number] = function(parts[number])
        yield 1

    work.__name__ = function.__name__
    run_parts(work, range(len(parts)), label=None)
    return [results[number] for number in range(len(parts))]
