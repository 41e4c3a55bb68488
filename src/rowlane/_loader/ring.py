"""A ring of slots, in which threads that hold no GIL call an order and a store.

Such workers can afford runs small enough to stay in the cache, and they carry on whatever the
caller's Python does. The caller posts empty arrays, and helps whenever it would otherwise wait.
"""

from __future__ import annotations

import numpy as np

from rowlane._compile.native import Native
from rowlane._loader import cpu
from rowlane._loader.orders.order import Order
from rowlane._loader.ring_log import RingLog
from rowlane._queue import Event, WorkerPool
from rowlane._stores.cpu import UNCHECKED
from rowlane._stores.outputs import Outputs
from rowlane._stores.store import Store
from rowlane._system.memory import address
from rowlane._system.recycling import pooled

_ORDER, _ORDER_CONTEXT, _SHARE_COUNT = map(
    (cpu.JOB.names or ()).index, ("order", "order_context", "share_count")
)


class Slot:
    """The memory of one run of batches at a time."""

    def __init__(self, number: int, store: Store, batches: int, rows: int) -> None:
        self.number, self.outputs = number, Outputs(store)
        self.share_words = np.zeros(2 * batches, np.int64).data
        self.indices = pooled((rows,), np.dtype(np.int64))
        self.order: Native | None = None
        self.steps = range(0)
        self.sizes: list[int] = []
        self.shares: list[tuple[int, int]] = []
        """The ranges of the order's positions that this rank has in those steps."""


class Ring:
    """Workers hold the ring, and it holds all that they touch. Without `take` it only orders."""

    def __init__(self, store: Store, take: Native | None, depth: int, batches: int, rows: int):
        self._store, self._take, self._workers = store, take, list[Event[None]]()
        self.slots = [Slot(number, store, batches, rows) for number in range(depth)]
        self.log = RingLog(store.record_bytes)
        self._control = np.zeros(cpu.FIRST_STATE + depth, np.int64)
        self._jobs = jobs = np.zeros(depth, cpu.JOB)
        jobs["shares"] = [address(np.asarray(slot.share_words)) for slot in self.slots]
        jobs["indices"] = [address(slot.indices) for slot in self.slots]
        jobs["outputs"] = [slot.outputs.address for slot in self.slots]
        if take is not None:
            jobs["take"], jobs["store"] = take.function, take.context
        self.job_words = [job.data for job in jobs.view(np.int64).reshape(depth, -1)]

    def prepare(self, slot: Slot, order: Order) -> None:
        job, words, shares = self.job_words[slot.number], slot.share_words, slot.shares
        if (native := order.native(shares[0][0], shares[-1][1])) is not slot.order:
            slot.order, job[_ORDER], job[_ORDER_CONTEXT] = native, native.function, native.context
        job[_SHARE_COUNT] = len(shares)
        for number, (first, stop) in enumerate(shares):
            words[2 * number], words[2 * number + 1] = first, stop
        if self._take is not None:
            slot.outputs.allocate(sum(slot.sizes))

    def make(self, slot: Slot, posted: int) -> int:
        """Posts the slots whose bits are set, and helps until this one is made. See `cpu.serve`."""
        thread, own = 0 if self.log.recorder is None else self.log.this_thread(), 1 << slot.number
        while not own & (made := cpu.serve(self._jobs, self._control, thread, posted, slot.number)):
            states, posted = self._control[cpu.FIRST_STATE :].tolist(), own
            self._store.remedy(states[slot.number], slot.outputs)
            if self._workers:  # then no other thread waits for a slot
                posted |= sum(1 << at for at, state in enumerate(states) if state == UNCHECKED)
        return made

    def keep_workers(self, queue: WorkerPool, count: int, turn: int) -> None:
        """Workers leave when they are idle, so each turn looks whether one has."""
        workers = self._workers
        if not workers or workers[turn % len(workers)].done():
            workers[:] = [worker for worker in workers if not worker.done()]
            workers += [queue.submit(self._prefetch) for _ in range(count - len(workers))]

    def trace(self, is_on: bool) -> None:
        self._control[cpu.TRACED] = is_on

    def stop(self) -> None:
        self._control[cpu.STOPPED] = True
        self._workers = []

    def _prefetch(self) -> None:
        cpu.serve(self._jobs, self._control, self.log.this_thread(), 0, cpu.AS_WORKER)
