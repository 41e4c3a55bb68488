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
from rowlane._queue import WorkerPool
from rowlane._stores.cpu import UNCHECKED
from rowlane._stores.outputs import Outputs
from rowlane._stores.store import Store
from rowlane._system.memory import Array, address
from rowlane._system.recycling import pooled
from rowlane.trace._recorder import Recorder

_ORDER, _ORDER_CONTEXT, _SHARE_COUNT = map(
    (cpu.JOB.names or ()).index, ("order", "order_context", "share_count")
)


class Slot:
    """The memory of one run of batches at a time."""

    def __init__(self, jobs: Array, number: int, store: Store, batches: int, rows: int) -> None:
        self.number, self.bit, self.outputs = number, 1 << number, Outputs(store)
        self.indices, shares = pooled((rows,), np.dtype(np.int64)), np.zeros(2 * batches, np.int64)
        job = jobs[number : number + 1]
        job["shares"], job["indices"] = address(shares), address(self.indices)
        job["outputs"] = self.outputs.address
        self.job, self.share_words = job.view(np.int64).data, shares.data
        self.order: Native | None = None
        self.steps, self.sizes, self.shares = range(0), list[int](), list[tuple[int, int]]()
        """The run's steps, their batches' sizes, and this rank's ranges of positions in them."""


class Ring:
    """Workers hold the ring, and it holds all that they touch. Without `take` it only orders."""

    def __init__(self, store: Store, take: Native | None, depth: int, batches: int, rows: int):
        self._store, self._take, self.log = store, take, RingLog(store.record_bytes)
        self._control = np.zeros(cpu.FIRST_STATE + depth, np.int64)
        self._jobs = jobs = np.zeros(depth, cpu.JOB)
        self.slots = [Slot(jobs, number, store, batches, rows) for number in range(depth)]
        if take is not None:
            jobs["take"], jobs["store"] = take.function, take.context
        self._workers: list[None] = []
        """An entry for each. They leave when they are idle."""
        self.has_lost_a_worker = False

    def prepare(self, slot: Slot, order: Order) -> None:
        job, words, shares, count = slot.job, slot.share_words, slot.shares, 0
        if (native := order.native(shares[0][0], shares[-1][1])) is not slot.order:
            slot.order, job[_ORDER], job[_ORDER_CONTEXT] = native, native.function, native.context
        for first, stop in shares:
            words[2 * count], words[2 * count + 1], count = first, stop, count + 1
        job[_SHARE_COUNT] = count
        if self._take is not None:
            slot.outputs.allocate(sum(slot.sizes))

    def make(self, slot: Slot, posted: int) -> int:
        """Posts the slots whose bits are set, and helps until this one is made. See `cpu.serve`."""
        jobs, control = self._jobs, self._control
        thread = 0 if self.log.recorder is None else self.log.this_thread()
        while not slot.bit & (made := cpu.serve(jobs, control, thread, posted, slot.number)):
            states, posted = control[cpu.FIRST_STATE :].tolist(), slot.bit
            self._store.remedy(states[slot.number], slot.outputs)
            if self._workers:  # then no other thread waits for a slot
                posted |= sum(1 << at for at, state in enumerate(states) if state == UNCHECKED)
        return made

    def start_workers(self, queue: WorkerPool, count: int) -> None:
        self.has_lost_a_worker = False
        for _ in range(count - len(self._workers)):
            self._workers.append(None)
            queue.submit(self._prefetch)

    def follow(self, recorder: Recorder | None) -> None:
        self.log.follow(recorder)
        self._control[cpu.TRACED] = recorder is not None

    def stop(self) -> None:
        self._control[cpu.STOPPED] = True

    def _prefetch(self) -> None:
        cpu.serve(self._jobs, self._control, self.log.this_thread(), 0, cpu.AS_WORKER)
        self._workers.pop()
        self.has_lost_a_worker = True
