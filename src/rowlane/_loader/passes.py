"""One pass over an epoch: the ring makes runs of batches, and a stage may finish them.

The stage is for a device, or a store that waits. Its commands take the GIL a few times for each
run, and make their own run in the ring, which then needs no workers. A transform joins the stage,
or else follows the ring.
"""

from __future__ import annotations

import collections
import itertools
import os
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, nullcontext

from rowlane._errors import CancelledError
from rowlane._features.output import Batch, deliver, show_matrices, slice_rows
from rowlane._features.ragged import Ragged
from rowlane._features.strings import show_strings
from rowlane._loader.orders.order import Order
from rowlane._loader.plans import plans_of
from rowlane._loader.read_ahead import ReadAhead, gains_by_it
from rowlane._loader.ring import Ring, Slot
from rowlane._loader.schedule import Schedule
from rowlane._loader.transforms import Run, Transform, Transformer
from rowlane._queue import Event, WorkerPool
from rowlane._stores.store import DeviceStore, Store
from rowlane._system.threads import thread_count
from rowlane._types import TorchDevice
from rowlane.trace import _recorder
from rowlane.trace._events import now

MAX_WORKERS = 15  # the caller's own Python cannot take batches any faster
RUN_BYTES, MAX_RUN_BATCHES = 1 << 20, 128
STAGE_RUN_BYTES, MAX_STAGE_BATCHES = 4 << 20, 256  # a command may wait 5 ms for the GIL
MAX_TRANSFORMED_BATCHES = 4
MAX_REMOTE_RUN_BYTES = 64 << 20
MAX_BYTES_AHEAD = 640 << 20
"""With the batches that the caller holds, that fits the memory which is kept between passes."""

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
        self._device, self._gpu = device, None
        self._transformer = None if transform is None else Transformer(transform, order, schedule)
        self._forks = len(_forks)
        self._take = store.native if device_store is None else None
        self._on_callers_stream: Callable[[], AbstractContextManager[None]] = nullcontext
        self._has_stage = self._take is None
        if device_store is not None or (device is not None and device.type != "cpu"):
            from rowlane._loader.device import GpuStage, current_stream

            self._on_callers_stream, self._has_stage = current_stream(device), True
            self._gpu = None if device_store is None else GpuStage(device_store, device, order)
        self._is_ordered_here = self._gpu is None or self._gpu.to_rows is None
        # The caller's thread makes runs too, whenever it would otherwise wait.
        most_workers = 1 if self._gpu and self._gpu.store.is_resident else MAX_WORKERS
        self._workers = max(1, min(thread_count() - 1, most_workers))
        self._batches = self._batches_a_run()
        # Without a stage, so many that no worker waits for a post while the caller makes a run.
        wanted = self._workers + 3 if self._has_stage else 2 * (self._workers + 2)
        depth = self._depth(wanted, self._batches)
        rows = min(self._batches * schedule.most_rows, order.length) if self._is_ordered_here else 0
        # Where batches differ in their rows, they are alike in their items.
        usual = (
            None
            if schedule.most_rows == schedule.batch_size
            else self._batches * schedule.batch_size
        )
        # One more slot rests, while the caller still holds its last batch.
        self._ring = Ring(store, self._take, depth + 1, rows, usual)

    def _batches_of(self, size: int, at_most: int) -> int:
        batch_bytes = self._schedule.batch_size * self._store.row_bytes
        if longest := self._store.most_string_bytes:  # an order may bring the longest together
            share = MAX_BYTES_AHEAD // (2 * (self._workers + 2))
            at_most = min(at_most, share // (self._schedule.batch_size * longest))
        return max(1, min(at_most, round(size / batch_bytes)))

    def _batches_a_run(self) -> int:
        if self._store.paddings:  # whose width is each batch's own
            return 1
        size, most = RUN_BYTES, MAX_RUN_BATCHES
        if self._has_stage:
            size, most = self._gpu.run_bytes if self._gpu else STAGE_RUN_BYTES, MAX_STAGE_BATCHES
        most = most if self._transformer is None else MAX_TRANSFORMED_BATCHES
        least = self._store.least_take_rows // self._schedule.batch_size
        return max(self._batches_of(MAX_REMOTE_RUN_BYTES, least), self._batches_of(size, most))

    def _depth(self, wanted: int, batches: int) -> int:
        """How many runs of so many batches may be ahead."""
        size = batches * self._schedule.batch_size * self._store.row_bytes
        shares = 1 if self._has_stage or self._transformer is None else 2
        return max(2 // shares, min(wanted, MAX_BYTES_AHEAD // shares // size))

    def runs(self) -> Generator[Run, None, None]:
        store, order, ring = self._store, self._order, self._ring
        queue, reader = WorkerPool("loader", workers=self._workers), None
        try:
            is_read_here = self._gpu is None or not self._gpu.store.is_resident or store.strings
            if order.windows is not None and is_read_here and gains_by_it(store, order):
                reader = ReadAhead(store, order, order.windows, self._schedule.position(0))
            if self._gpu is None:
                store.expect(self._schedule.steps * self._schedule.batch_size)
            with store.reading():
                runs = self._in_turn(queue, reader)
                if self._transformer is not None and not self._has_stage:
                    batches = self._batches_of(STAGE_RUN_BYTES, MAX_TRANSFORMED_BATCHES)
                    pace = self._depth(self._workers + 3, batches), max(1, batches // self._batches)
                    runs = self._transformer.in_turn(runs, self._workers, *pace)
                yield from runs
                store.check_every_file()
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
        plans = plans_of(order, schedule, self._batches)
        count, prepared, checked = -(-schedule.steps // self._batches), 0, 0
        half = len(slots) // 2 - 1
        events, thread = collections.deque[Event[Run]](), log.this_thread()
        for number, slot in zip(range(count), itertools.cycle(slots)):
            if self._forks != len(_forks):
                raise CancelledError("this pass belongs to the parent process. Begin another.")
            if (recorder := _recorder.active) is not log.recorder:
                ring.follow(recorder)
            if (
                checked & slot.bit
                and prepared - number > half
                and not (recorder or ring.is_hurried())
            ):
                # The workers are well ahead, so several posts can share one visit to the ring.
                checked ^= slot.bit
                yield self._on_host(slot), slot.plan, None
                continue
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
        indices = slot.indices[: sum(slot.plan.sizes)]
        with self._on_callers_stream():
            if self._gpu is not None:
                shares = self._schedule.shares(slot.plan.steps)
                batches = self._gpu.batches(indices, shares, slot.plan.sizes, self._store.paddings)
            else:
                if self._take is None:
                    slot.outputs.allocate(len(indices))
                    self._store.fill(indices, slot.outputs)
                batches = self._on_host(slot)
            self._store.check()
            run = batches, slot.plan, None
            return run if self._transformer is None else self._transformer.apply(run)

    def _on_host(self, slot: Slot) -> list[Batch]:
        """The batches of a run that the host has made, moved to the device."""
        outputs = slot.outputs
        batches = [arrays := outputs.collect() if self._take is None else outputs.share()]
        if strings := self._store.strings:
            show_strings(arrays, strings)
        if paddings := self._store.paddings:
            show_matrices(arrays, paddings)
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
            shown = [one for one in self._store.values if one.feature in arrays]
            for batch, one in itertools.product(batches, shown):
                batch[one.feature] = deliver(batch[one.feature], one.dtype, self._device)
        return batches
