"""Independent parts of one job, shared out between threads."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias, TypeVar

from rowlane._native.threads import MAX_THREADS, thread_count
from rowlane._progress import progress
from rowlane._queue.queue import Queue

Part = TypeVar("Part")
Steps: TypeAlias = Iterator[int]
"""Work in progress. Each step yields how much it did, which is also where it can be stopped."""

_busy: set[int] = set()
os.register_at_fork(after_in_child=_busy.clear)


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
            # Within a part of another job, only cores that this one has left idle can help.
            taken = len(_busy) if threading.get_ident() in _busy else 1
            for _ in range(min(thread_count() - taken, len(parts) - 1)):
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
