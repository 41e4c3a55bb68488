"""Independent parts of one job, shared out between threads."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias, TypeVar

from rowlane._native.threads import MAX_THREADS, thread_count
from rowlane._progress import progress
from rowlane._queue.queue import Queue

Part = TypeVar("Part")
Steps: TypeAlias = Iterator[int]
"""Work in progress. Each step yields how much it did, which is also where it can be stopped."""


@functools.cache
def _shared_queue() -> Queue:
    return Queue._internal("kernels", workers=MAX_THREADS)  # each job limits itself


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
        try:
            for part in remaining:
                for amount in work(part):
                    advance(amount)
                    if stopping:
                        return
        except BaseException:
            stopping = True
            raise

    take_turns.__name__ = work.__name__  # as a trace shows it
    with progress(label, total) as advance:
        helpers = []
        try:
            for _ in range(min(thread_count(), len(parts)) - 1):
                helpers.append(_shared_queue().submit(take_turns))
            take_turns()
            for helper in helpers:
                helper.wait()
        except BaseException:
            stopping = True
            for helper in helpers:
                helper.cancel()
                helper._settle()
                if helper._outcome is not None:
                    helper._outcome.collect()
            raise
