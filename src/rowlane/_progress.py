"""A progress bar for long work: shown on a terminal, and silent elsewhere."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

QUIET_SECONDS = 0.5

Advance = Callable[[int], None]


@contextmanager
def progress(label: str | None, total: int | None) -> Iterator[Advance]:
    """Yields a function that counts finished work, from any thread."""
    if label is None or sys.stderr is None or not sys.stderr.isatty():
        yield lambda amount: None
        return

    lock, show_at = threading.Lock(), time.monotonic() + QUIET_SECONDS
    done = 0
    bar: Progress | None = None

    def advance(amount: int) -> None:
        nonlocal done, bar
        with lock:
            done += amount
            if bar is None and time.monotonic() >= show_at:
                bar = shown.enter_context(_new_bar(label, total))
            if bar is not None:
                bar.update(bar.task_ids[0], completed=done)

    with ExitStack() as shown:
        yield advance


def _new_bar(label: str, total: int | None) -> Progress:
    from rich import progress as widgets
    from rich.console import Console

    bar = widgets.Progress(
        widgets.TextColumn("{task.description}", markup=False),
        widgets.BarColumn(),
        widgets.TaskProgressColumn(),
        widgets.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bar.add_task(label, total=total)
    return bar
