from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from rowlane._native.threads import thread_count
from rowlane._queue.parallel import Part, Steps, _busy, run_parts

Result = TypeVar("Result")


def idle_threads() -> int:
    """How many could help this thread. Within a part of a job, only those that it leaves idle."""
    return max(0, thread_count() - (len(_busy) if threading.get_ident() in _busy else 1))


def map_parts(function: Callable[[Part], Result], parts: Sequence[Part]) -> list[Result]:
    """`list(map(function, parts))`, with the help of idle threads."""
    if len(parts) < 2 or not idle_threads():
        return list(map(function, parts))
    results: list[Any] = [None] * len(parts)

    def work(number: int) -> Steps:
        results[number] = function(parts[number])
        yield 1

    work.__name__ = function.__name__
    run_parts(work, range(len(parts)), label=None)
    return results
