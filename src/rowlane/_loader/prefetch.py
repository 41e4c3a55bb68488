"""Makes one pass's batches on worker threads, ahead of the caller."""

from __future__ import annotations

import collections
import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rowlane._features.output import deliver, slice_rows
from rowlane._loader.order import Order
from rowlane._loader.schedule import Schedule
from rowlane._native.memory import Array, BufferPool
from rowlane._native.tensors import storage_dtype
from rowlane._native.threads import thread_count
from rowlane._packed.layout import Group
from rowlane._packed.store import MappedStore
from rowlane._queue import Event, Queue

# A run is several batches made by one native call. It must be long enough to outweigh taking the
# GIL, and short enough that the runs in flight stay in the cache.
RUN_BYTES = 3 << 20
MAX_RUN_BATCHES = 256
MAX_TRANSFORMED_BATCHES = 4
MAX_WORKERS = 8  # beyond this they only queue for the GIL


class Run(NamedTuple):
    """The lists run backwards, so that delivering a batch drops it."""

    batches: list[Any]
    rows: list[int]
    error: Exception | None = None
    """What the transform raised for the batch after these."""


class Prefetcher:
    """`pools` outlasts the pass, and is filled in here."""

    def __init__(
        self,
        store: MappedStore,
        batch_size: int,
        transform: Callable[..., Any] | None,
        pools: dict[str, BufferPool],
    ) -> None:
        self._store, self._transform = store, transform
        most = MAX_RUN_BATCHES if transform is None else MAX_TRANSFORMED_BATCHES
        self._run_batches = max(1, min(most, round(RUN_BYTES / (batch_size * store.row_bytes))))
        self._dtypes = {name: str(feature.dtype) for name, feature in store.features.items()}
        self._pools = pools
        for group in store.groups if not pools else ():
            pools[group.feature] = BufferPool(group.shape, storage_dtype(group.dtype))

    def runs(
        self, order: Order, schedule: Schedule, entropy: tuple[int, int], device: Any
    ) -> Iterator[Run]:
        """The pass's batches in order. `entropy` is the seed and the epoch."""
        workers = min(thread_count(), MAX_WORKERS)
        on_callers_stream = _current_stream(device)

        def make(steps: range) -> Run:
            with on_callers_stream():
                return self._make(order, schedule, steps, entropy, device)

        steps = range(schedule.steps)
        runs = (steps[first : first + self._run_batches] for first in steps[:: self._run_batches])
        queue = Queue(in_order=False)
        queue._name, queue._max_workers = "loader", workers
        try:
            ahead: collections.deque[Event] = collections.deque()
            ahead.extend(queue.submit(make, run) for run in itertools.islice(runs, workers + 1))
            while ahead:
                if (run := next(runs, None)) is not None:
                    ahead.append(queue.submit(make, run))
                yield ahead.popleft().result()
        finally:
            # A garbage collection can end a pass on any thread, at any moment, so it cannot wait.
            queue._abandon(wait=False)

    def _allocate(self, group: Group, rows: int) -> tuple[Array, int]:
        return self._pools[group.feature].lease(rows)

    def _make(
        self, order: Order, schedule: Schedule, steps: range, entropy: tuple[int, int], device: Any
    ) -> Run:
        shares = [schedule.share(step) for step in steps]
        if schedule.world_size == 1:
            indices = order.rows(shares[0][0], shares[-1][1])
        else:
            indices = np.concatenate([order.rows(*share) for share in shares])
        arrays = self._store.take(indices, self._allocate)
        batches: list[Any] = []
        rows, stop = [last - first for first, last in shares], 0
        for step, count in zip(steps, rows, strict=True):
            start, stop = stop, stop + count
            batch: Any = {name: slice_rows(values, start, stop) for name, values in arrays.items()}
            if device is not None:
                batch = {
                    name: deliver(batch[name], dtype, device)
                    for name, dtype in self._dtypes.items()
                }
            if self._transform is not None:
                words = np.array([*entropy, schedule.position(step), schedule.rank], np.uint64)
                try:
                    batch = self._transform(batch, np.random.default_rng(words.view(np.uint32)))
                except Exception as error:
                    return Run(batches[::-1], rows[::-1], error)
            batches.append(batch)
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
