"""A pass, cut into runs: consecutive batches that one native call makes, in one set of arrays."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from rowlane._features.output import deliver, slice_rows
from rowlane._features.ragged import Ragged
from rowlane._loader.order import Order
from rowlane._loader.schedule import Schedule
from rowlane._queue import WorkerPool
from rowlane._records.layout import FieldGroup
from rowlane._stores.store import Store
from rowlane._system.memory import Array, BufferPool
from rowlane._system.threads import thread_count
from rowlane._torch.tensors import storage_dtype
from rowlane.trace._spans import stage

MAX_WORKERS = 15  # the caller's own Python cannot take batches any faster
SPARE_BUFFERS = 8
MAX_BYTES_AHEAD = 1 << 30

Shares: TypeAlias = list[tuple[int, int]]
"""This rank's range of positions in each step of a run."""


@dataclass(slots=True)
class Run:
    """The lists run backwards, so that delivering a batch drops it."""

    batches: list[Any]
    rows: list[int]
    error: Exception | None = None
    """What the transform raised for the batch after these."""


class Pass:
    """What both ways of prefetching share. `pools` outlasts the pass, and is filled in here."""

    run_bytes = 4 << 20
    """A command takes the GIL a few times, and may wait 5 ms for it, so its runs are long."""

    def __init__(
        self,
        store: Store,
        order: Order,
        schedule: Schedule,
        device: Any,
        pools: dict[str, BufferPool],
        most_workers: int = MAX_WORKERS,
    ) -> None:
        self.store, self.order, self.schedule, self.device = store, order, schedule, device
        self._dtypes = {name: str(feature.dtype) for name, feature in store.features.items()}
        # The caller's thread makes runs too, whenever it would otherwise wait.
        self.workers = max(1, min(thread_count() - 1, most_workers))
        self.pools = pools
        for group in store.groups:
            pool = BufferPool(
                group.shape, storage_dtype(group.dtype), 2 * self.workers + SPARE_BUFFERS
            )
            pools.setdefault(group.feature, pool)
        self.queue = WorkerPool("loader", workers=self.workers)

    def batches_in(self, size: int, at_most: int) -> int:
        """How many batches take about `size` bytes."""
        batch_bytes = self.schedule.batch_size * self.store.row_bytes
        return max(1, min(at_most, round(size / batch_bytes)))

    def depth(self, wanted: int, batches: int) -> int:
        """How many runs of `batches` may be in flight."""
        run_bytes = batches * self.schedule.batch_size * self.store.row_bytes
        return max(2, min(wanted, MAX_BYTES_AHEAD // run_bytes))

    def runs(self, batches: int) -> Iterator[range]:
        steps = range(self.schedule.steps)
        return (steps[first : first + batches] for first in steps[::batches])

    def allocate(self, group: FieldGroup, rows: int) -> tuple[Array, int]:
        return self.pools[group.feature].lease(rows)

    def rows_of(self, shares: Shares) -> Array:
        if self.schedule.world_size == 1:
            return self.order.rows(shares[0][0], shares[-1][1])
        return np.concatenate([self.order.rows(*share) for share in shares])

    def indices(self, shares: Shares) -> Array:
        with stage("order"):
            return self.rows_of(shares)

    def make(self, shares: Shares) -> list[dict[str, Any]]:
        """A run's batches."""
        arrays = self.store.take(self.indices(shares), self.allocate)
        return self.split(arrays, [stop - first for first, stop in shares])

    def split(self, arrays: dict[str, Any], rows: list[int]) -> list[dict[str, Any]]:
        """A run's arrays as batches of these sizes, on the device."""
        batches = [arrays]
        if len(rows) > 1:
            bounds = list(itertools.pairwise([0, *itertools.accumulate(rows)]))
            batches = [{} for _ in rows]
            for name, values in arrays.items():
                is_ragged = isinstance(values, Ragged)
                for batch, (start, stop) in zip(batches, bounds, strict=True):
                    batch[name] = (
                        slice_rows(values, start, stop) if is_ragged else values[start:stop]
                    )
        if self.device is not None:
            for batch in batches:
                for name, dtype in self._dtypes.items():
                    batch[name] = deliver(batch[name], dtype, self.device)
        return batches
