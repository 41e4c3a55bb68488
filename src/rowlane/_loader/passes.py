"""One pass over an epoch: the ring makes runs of batches, and a stage may finish them.

The stage is what needs Python: a transform, a device, or a store that waits. Its commands take the
GIL a few times for each run, and make their own run in the ring, which then needs no workers.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
from collections.abc import Callable, Generator, Iterator
from typing import TypeAlias

import numpy as np

from rowlane._errors import CancelledError
from rowlane._features.output import Batch, deliver, slice_rows
from rowlane._features.ragged import Ragged
from rowlane._loader.orders.order import Order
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


Run: TypeAlias = tuple[list[object], list[int], Exception | None]
"""Batches and their sizes, backwards, and what the transform raised for the batch after them."""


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
        self._take = store.native if device_store is None else None
        self._on_callers_stream: Callable[[], contextlib.AbstractContextManager[None]]
        self._on_callers_stream = contextlib.nullcontext
        run_bytes, most_workers = STAGE_RUN_BYTES, MAX_WORKERS
        if is_elsewhere := device_store is not None or (device and device.type != "cpu"):
            from rowlane._loader.device import GpuStage, current_stream

            self._on_callers_stream = current_stream(device)
            if device_store is not None:
                self._gpu = GpuStage(device_store, device, order)
                run_bytes, most_workers = self._gpu.run_bytes, self._gpu.most_workers
        self._has_stage = bool(is_elsewhere or transform is not None or self._take is None)
        # The caller's thread makes runs too, whenever it would otherwise wait.
        self._workers = max(1, min(thread_count() - 1, most_workers))
        if self._has_stage:
            most = MAX_STAGE_BATCHES if transform is None else MAX_TRANSFORMED_BATCHES
            least = self._batches_in(
                MAX_REMOTE_RUN_BYTES, store.least_take_rows // schedule.batch_size
            )
            self._batches, depth = max(self._batches_in(run_bytes, most), least), self._workers + 3
        else:  # two for each thread, so that none waits for a post
            self._batches, depth = (
                self._batches_in(RUN_BYTES, MAX_RUN_BATCHES),
                2 * self._workers + 2,
            )
        rows = self._batches * schedule.batch_size
        depth = max(2, min(depth, MAX_BYTES_AHEAD // (rows * store.row_bytes)))
        self._is_ordered_here = self._gpu is None or self._gpu.to_rows is None
        rows = min(rows, order.length) * self._is_ordered_here
        self._ring = Ring(store, self._take, depth, self._batches, rows)

    def runs(self) -> Generator[Run, None, None]:
        store, order, process = self._store, self._order, os.getpid()
        is_read_here = self._gpu is None or not self._gpu.store.is_resident
        queue, reader = WorkerPool("loader", workers=self._workers), None
        try:
            if order.windows is not None and is_read_here and fits_in_memory(store, type(order)):
                reader = ReadAhead(store, type(order), order.windows, self._schedule.position(0))
            with store.reading():
                yield from self._runs(queue, reader)
        finally:
            self._ring.stop()
            queue.close_later()
            if reader is not None:
                reader.close()
            if os.getpid() == process:
                self._ring.log.finish()

    def _runs(self, queue: WorkerPool, reader: ReadAhead | None) -> Iterator[Run]:
        ring, log, slots, process = self._ring, self._ring.log, self._ring.slots, os.getpid()
        steps, batches = range(self._schedule.steps), self._batches
        count, prepared, checked = -(-len(steps) // batches), 0, 0
        events = collections.deque[Event[Run]]()
        for number in range(count):
            if os.getpid() != process:
                raise CancelledError("this pass belongs to the parent process. Begin another.")
            if (recorder := _recorder.active) is not log.recorder:
                log.follow(recorder)
                ring.trace(recorder is not None)
            posted = 0
            while prepared < min(count, number + len(slots)):
                slot = slots[prepared % len(slots)]
                slot.steps = steps[prepared * batches : (prepared + 1) * batches]
                if reader is not None:
                    oldest, stop = number * batches, slot.steps.stop
                    reader.wait_for(self._schedule.position(oldest), self._schedule.position(stop))
                slot.shares, slot.sizes = self._schedule.shares(slot.steps)
                if self._is_ordered_here:
                    ring.prepare(slot, self._order)
                if self._has_stage:
                    events.append(queue.submit(self.prefetch, slot))
                posted, prepared = posted | 1 << slot.number, prepared + 1
            slot = slots[number % len(slots)]
            awaited = 0 if recorder is None else now()
            if self._has_stage:
                queue.help_until(events[0])
                runs = [events.popleft().result()]
            else:
                ring.keep_workers(queue, min(self._workers, count - number - 1), number)
                made, own = ring.make(slot, posted), 1 << slot.number
                if not checked & own:  # a check vouches for all runs that were made before it
                    self._store.check()
                    checked = made
                checked ^= own
                runs = [([*reversed(self._on_host(slot))], slot.sizes[::-1], None)]
            if recorder is not None:
                ready = (
                    sum(one.done() for one in events) if self._has_stage else made.bit_count() - 1
                )
                log.add(ring.job_words[slot.number], awaited, min(ready, count - number - 1))
            yield runs.pop()

    def _batches_in(self, size: int, at_most: int) -> int:
        """How many batches take about `size` bytes."""
        batch_bytes = self._schedule.batch_size * self._store.row_bytes
        return max(1, min(at_most, round(size / batch_bytes)))

    def prefetch(self, slot: Slot) -> Run:
        """The stage."""
        if self._is_ordered_here:
            self._ring.make(slot, 1 << slot.number)
        indices = slot.indices[: sum(slot.sizes)]
        with self._on_callers_stream():
            if self._gpu is not None:
                batches = self._gpu.batches(indices, slot.shares, slot.sizes)
            else:
                if self._take is None:
                    slot.outputs.allocate(len(indices))
                    self._store.fill(indices, slot.outputs)
                batches = self._on_host(slot)
            self._store.check()
            return self._transformed(batches, slot)

    def _on_host(self, slot: Slot) -> list[Batch]:
        """The batches of a run that the host has made, moved to the device."""
        batches = [arrays := slot.outputs.collect()]
        if len(slot.sizes) > 1:
            bounds = list(itertools.pairwise([0, *itertools.accumulate(slot.sizes)]))
            batches = [{} for _ in bounds]
            for name, values in arrays.items():
                is_ragged = isinstance(values, Ragged)
                for batch, (start, stop) in zip(batches, bounds, strict=True):
                    batch[name] = (
                        slice_rows(values, start, stop) if is_ragged else values[start:stop]
                    )
        for batch in batches if self._device is not None else ():
            for one in self._store.values:
                batch[one.feature] = deliver(batch[one.feature], one.dtype, self._device)
        return batches

    def _transformed(self, batches: list[Batch], slot: Slot) -> Run:
        if self._transform is None:
            return [*reversed(batches)], slot.sizes[::-1], None
        results, order, schedule = list[object](), self._order, self._schedule
        for batch, step in zip(batches, slot.steps, strict=True):
            words = [order.seed % 2**64, order.epoch, schedule.position(step), schedule.rank]
            rng = np.random.default_rng(np.array(words, "<u8").view("<u4"))
            try:
                with stage("transform"):
                    results.append(self._transform(batch, rng))
            except Exception as error:
                return results[::-1], slot.sizes[::-1], error
        return results[::-1], slot.sizes[::-1], None
