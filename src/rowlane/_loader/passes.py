"""One pass over an epoch: the ring makes runs of batches, and a stage may finish them.

The stage is what needs Python: a transform, a device, or a store that waits. Its commands take the
GIL a few times for each run, and make their own run in the ring, which then needs no workers.
"""

from __future__ import annotations

import collections
import itertools
import os
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TypeAlias

import numpy as np

from rowlane._errors import CancelledError
from rowlane._features.output import Batch, deliver, slice_rows
from rowlane._features.ragged import Ragged
from rowlane._loader.orders.order import Order
from rowlane._loader.plans import Plan, plans_of
from rowlane._loader.read_ahead import ReadAhead, fits_in_memory
from rowlane._loader.ring import Ring, Slot
from rowlane._loader.schedule import Schedule
from rowlane._queue import Event, WorkerPool
from rowlane._stores.store import DeviceStore, Store
from rowlane._system.threads import thread_count
from rowlane._types import TorchDevice
from rowlane.trace import _recorder
from rowlane.trace._events import now
from rowlane.trace._spans import stage

MAX_WORKERS = 15  # the caller's own Python cannot take batches any faster
RUN_BYTES, MAX_RUN_BATCHES = 1 << 20, 128
STAGE_RUN_BYTES, MAX_STAGE_BATCHES = 4 << 20, 256  # a command may wait 5 ms for the GIL
MAX_TRANSFORMED_BATCHES = 4
MAX_REMOTE_RUN_BYTES = 64 << 20
MAX_BYTES_AHEAD = 1 << 30

Transform: TypeAlias = Callable[[Batch, np.random.Generator], object]
Run: TypeAlias = tuple[list[Batch] | list[object], Plan, Exception | None]
"""Batches, their plan, and what the transform raised for the batch after them."""

_forks: list[None] = []  # cheaper to look at than the process's id
os.register_at_fork(after_in_child=lambda: _forks.append(None))


class Pass:
    def __init__(
        self,
        store: Store,
        order: Order,
        schedule: Schedule,
        device: TorchDevice | None,
        device_store: DeviceStore | None,
        transform: Transform | None,
    ) -> None:
        self._store, self._order, self._schedule = store, order, schedule
        self._device, self._transform, self._gpu = device, transform, None
        self._forks = len(_forks)
        self._take = store.native if device_store is None else None
        self._on_callers_stream: Callable[[], AbstractContextManager[None]] = nullcontext
        self._has_stage = transform is not None or self._take is None
        if device_store is not None or (device is not None and device.type != "cpu"):
            from rowlane._loader.device import GpuStage, current_stream

            self._on_callers_stream, self._has_stage = current_stream(device), True
            self._gpu = None if device_store is None else GpuStage(device_store, device, order)
        self._is_ordered_here = self._gpu is None or self._gpu.to_rows is None
        # The caller's thread makes runs too, whenever it would otherwise wait.
        most_workers = self._gpu.most_workers if self._gpu else MAX_WORKERS
        self._workers = max(1, min(thread_count() - 1, most_workers))
        self._batches = self._batches_a_run()
        rows = self._batches * schedule.batch_size
        # Without a stage, so many that no worker waits for a post while the caller makes a run.
        depth = self._workers + 3 if self._has_stage else 2 * (self._workers + 2)
        depth = max(2, min(depth, MAX_BYTES_AHEAD // (rows * store.row_bytes)))
        rows = min(rows, order.length) if self._is_ordered_here else 0
        # One more slot rests, while the caller still holds its last batch.
        self._ring = Ring(store, self._take, depth + 1, rows)

    def _batches_a_run(self) -> int:
        batch_size = self._schedule.batch_size

        def taking(size: int, at_most: int) -> int:
            return max(1, min(at_most, round(size / (batch_size * self._store.row_bytes))))

        if not self._has_stage:
            return taking(RUN_BYTES, MAX_RUN_BATCHES)
        most = MAX_STAGE_BATCHES if self._transform is None else MAX_TRANSFORMED_BATCHES
        least = taking(MAX_REMOTE_RUN_BYTES, self._store.least_take_rows // batch_size)
        return max(least, taking(self._gpu.run_bytes if self._gpu else STAGE_RUN_BYTES, most))

    def runs(self) -> Generator[Run, None, None]:
        store, order, ring = self._store, self._order, self._ring
        queue, reader = WorkerPool("loader", workers=self._workers), None
        try:
            is_read_here = self._gpu is None or not self._gpu.store.is_resident
            if order.windows is not None and is_read_here and fits_in_memory(store, type(order)):
                reader = ReadAhead(store, type(order), order.windows, self._schedule.position(0))
            if self._gpu is None:
                store.expect(self._schedule.steps * self._schedule.batch_size)
            with store.reading():
                yield from self._in_turn(queue, reader)
        finally:
            ring.stop()
            queue.close_later()
            if reader is not None:
                reader.close()
            if self._forks == len(_forks):
                ring.log.finish()

    def _in_turn(self, queue: WorkerPool, reader: ReadAhead | None) -> Iterator[Run]:
        """This runs for every batch, in a cold cache, so it calls as little as it can."""
        ring, log, slots, schedule = self._ring, self._ring.log, self._ring.slots, self._schedule
        order = self._order if self._is_ordered_here else None
        plans = plans_of(order, schedule, range(schedule.steps), self._batches)
        count, prepared, checked = -(-schedule.steps // self._batches), 0, 0
        events, thread = collections.deque[Event[Run]](), log.this_thread()
        for number, slot in zip(range(count), itertools.cycle(slots)):
            if self._forks != len(_forks):
                raise CancelledError("this pass belongs to the parent process. Begin another.")
            if (recorder := _recorder.active) is not log.recorder:
                ring.follow(recorder)
            posted, left = 0, count - number - 1
            while prepared < count and prepared < number + len(slots) - 1:
                later, plan = slots[prepared % len(slots)], next(plans)
                if reader is not None:
                    reader.wait_for(schedule.position(number * self._batches), plan.ends[-1])
                ring.prepare(later, plan)
                if self._has_stage:
                    events.append(queue.submit(self.prefetch, later))
                posted, prepared = posted | later.bit, prepared + 1
            awaited = 0
            if recorder is not None:  # another thread may have taken the pass over
                awaited, thread = now(), log.this_thread()
            if self._has_stage:
                queue.help_until(events[0])
                run = events.popleft().result()
                ready = 0 if recorder is None else sum(event.done() for event in events)
            else:
                if number == 0 or ring.has_lost_a_worker:
                    ring.start_workers(queue, min(self._workers, left))
                resting = slots[slot.number - 1]
                made = ring.make(slot, posted, thread) & ~resting.bit
                if not checked & slot.bit:  # a check vouches for all runs that were made before it
                    self._store.check()
                    checked = made
                checked, ready = checked ^ slot.bit, made.bit_count() - 1
                run = self._on_host(slot), slot.plan, None
            if recorder is not None:
                log.add(slot.job, awaited, min(ready, left))
            yield run

    def prefetch(self, slot: Slot) -> Run:
        """The stage."""
        if self._is_ordered_here:
            self._ring.make(slot, slot.bit, self._ring.log.this_thread())
        indices = slot.indices[: slot.plan.rows]
        with self._on_callers_stream():
            if self._gpu is not None:
                batches = self._gpu.batches(indices, slot.plan.shares, slot.plan.sizes)
            else:
                if self._take is None:
                    slot.outputs.renew(len(indices))
                    self._store.fill(indices, slot.outputs)
                batches = self._on_host(slot)
            self._store.check()
            return self._transformed(batches, slot.plan)

    def _on_host(self, slot: Slot) -> list[Batch]:
        """The batches of a run that the host has made, moved to the device."""
        batches = [arrays := slot.outputs.share()]
        if len(sizes := slot.plan.sizes) > 1:
            bounds = list(itertools.pairwise([0, *itertools.accumulate(sizes)]))
            batches = [{} for _ in bounds]
            for name, values in arrays.items():
                is_ragged = isinstance(values, Ragged)
                for batch, (start, stop) in zip(batches, bounds, strict=True):
                    batch[name] = (
                        slice_rows(values, start, stop) if is_ragged else values[start:stop]
                    )
        if self._device is not None:
            for batch, one in itertools.product(batches, self._store.values):
                batch[one.feature] = deliver(batch[one.feature], one.dtype, self._device)
        return batches

    def _transformed(self, batches: list[Batch], plan: Plan) -> Run:
        if self._transform is None:
            return batches, plan, None
        results, order, schedule = list[object](), self._order, self._schedule
        for batch, step in zip(batches, plan.steps, strict=True):
            words = [order.seed % 2**64, order.epoch, schedule.position(step), schedule.rank]
            rng = np.random.default_rng(np.array(words, "<u8").view("<u4"))
            try:
                with stage("transform"):
                    results.append(self._transform(batch, rng))
            except Exception as error:
                return results, plan, error
        return results, plan, None
