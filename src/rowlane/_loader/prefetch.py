"""Makes a pass's batches ahead of the caller."""

from __future__ import annotations

import collections
import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rowlane._loader.order import Permutation, Windows
from rowlane._loader.read_ahead import ReadAhead, can_read_ahead
from rowlane._loader.ring import Ring
from rowlane._loader.runs import Pass, Run
from rowlane._stores.store import HostStore
from rowlane.trace import _recorder
from rowlane.trace._spans import stage

MAX_RUN_BYTES = 64 << 20  # for a store whose takes wait for other hosts
MAX_RUN_BATCHES = 256
MAX_TRANSFORMED_BATCHES = 4

Transform = Callable[[dict[str, Any], np.random.Generator], Any]


def prefetched(work: Pass, transform: Transform | None, entropy: tuple[int, int]) -> Iterator[Run]:
    """The pass's runs in order. `entropy` is the seed and the epoch."""
    on_host = type(work) is Pass and (work.device is None or work.device.type == "cpu")
    needs_no_python = on_host and transform is None and not work.store.heaps
    store, rows = work.store, work.order.rows
    try:
        if isinstance(rows, Windows) and isinstance(store, HostStore) and can_read_ahead(store):
            rows = ReadAhead(store, rows, work.schedule.position(0), _positions_in_flight(work))
            work.order = work.order._replace(rows=rows)
        is_shuffle = isinstance(rows, Permutation | ReadAhead)
        with store.reading():
            if needs_no_python and isinstance(store, HostStore) and is_shuffle:
                yield from Ring(work, store)
            else:
                yield from _as_commands(work, transform, entropy)
    finally:
        work.queue.close_later()
        if isinstance(rows, ReadAhead):
            rows.close()


def _positions_in_flight(work: Pass) -> int:
    """The most that prefetch spans of the order, other ranks' shares included."""
    batches = work.batches_in(work.run_bytes, MAX_RUN_BATCHES)
    steps = batches * work.depth(2 * (work.workers + 1), batches)
    return steps * work.schedule.batch_size * work.schedule.world_size


def _as_commands(
    work: Pass, transform: Transform | None, entropy: tuple[int, int]
) -> Iterator[Run]:
    on_callers_stream, queue = _current_stream(work.device), work.queue

    def prefetch(steps: range) -> Run:
        with on_callers_stream():
            return _make(work, steps, transform, entropy)

    most = MAX_RUN_BATCHES if transform is None else MAX_TRANSFORMED_BATCHES
    least = work.store.least_take_rows // work.schedule.batch_size
    batches = max(work.batches_in(work.run_bytes, most), work.batches_in(MAX_RUN_BYTES, least))
    runs, depth = work.runs(batches), work.depth(work.workers + 3, batches)
    ahead = collections.deque(
        queue.submit(prefetch, run) for run in itertools.islice(runs, depth - 1)
    )
    while ahead:
        if (run := next(runs, None)) is not None:
            ahead.append(queue.submit(prefetch, run))
        if (recorder := _recorder.active) is not None:
            recorder.gauge("prefetch depth", sum(event.done() for event in ahead))
        with stage("wait"):
            queue.help_until(ahead[0])
        yield ahead.popleft().result()


def _make(work: Pass, steps: range, transform: Transform | None, entropy: tuple[int, int]) -> Run:
    schedule = work.schedule
    shares = [schedule.share(step) for step in steps]
    rows = [stop - first for first, stop in shares]
    batches = work.make(shares)
    work.store.check()
    if transform is not None:
        for number, step in enumerate(steps):
            words = np.array([*entropy, schedule.position(step), schedule.rank], "<u8")
            rng = np.random.default_rng(words.view("<u4"))
            try:
                with stage("transform"):
                    batches[number] = transform(batches[number], rng)
            except Exception as error:
                return Run(batches[:number][::-1], rows[::-1], error)
    return Run(batches[::-1], rows[::-1])


def _current_stream(device: Any) -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """Makes a context in which another thread works on this thread's GPU and stream."""
    if device is None or device.type != "cuda":
        return contextlib.nullcontext
    cuda = sys.modules["torch"].cuda
    stream = cuda.current_stream(device)

    @contextlib.contextmanager
    def context() -> Iterator[None]:
        with cuda.device(device), cuda.stream(stream):
            yield

    return context
