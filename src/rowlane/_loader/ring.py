"""Prefetch with no Python on the workers, for a shuffle of fixed-size features.

Workers that never take the GIL can afford runs small enough to stay in the cache, and they carry
on whatever the caller's Python does. The caller posts empty arrays to a ring, and `cpu.serve`
fills them.
"""

from __future__ import annotations

import collections
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from rowlane._errors import CancelledError
from rowlane._loader import cpu
from rowlane._loader.order import Permutation
from rowlane._loader.ring_log import ENTRIES, RingLog
from rowlane._loader.runs import Pass, Run
from rowlane._queue import Event
from rowlane._stores.store import HostStore
from rowlane._system.memory import Array
from rowlane.trace import _recorder

RUN_BYTES = 1 << 20
MAX_RUN_BATCHES = 128


class Ring:
    """Workers hold the ring, and it holds the arrays and the store that they use."""

    def __init__(self, work: Pass, store: HostStore) -> None:
        self._work, self._batches = work, work.batches_in(RUN_BYTES, MAX_RUN_BATCHES)
        # Two for each thread, so that none waits for a post.
        slots = work.depth(2 * (work.workers + 1), self._batches)
        run_rows = min(self._batches * work.schedule.batch_size, work.order.length)
        keyed: tuple[int, int, Any] = 0, 0, 0
        self._is_given = True  # then the order has seen to the checksums of the rows that it gives
        if isinstance(order := work.order.rows, Permutation):
            self._is_given = False
            keyed = order.count, order.low_bits, order.keys
            store.verify_records()
        self._given = np.empty((slots, run_rows * self._is_given), np.int64)
        plans = np.array([(*store.native_take(), run_rows, *keyed)], cpu.PLAN)
        self._counters = np.zeros(cpu.FIRST_SLOT + slots, np.int64)
        self._counters[cpu.FIRST_SLOT :] = -1
        self._shares = np.zeros((slots, self._batches, 2), np.int64)
        self._outputs = np.zeros((slots, len(store.groups)), np.int64)
        self._log = RingLog(store.record_bytes)
        self._shared = (
            plans,
            self._counters,
            self._shares,
            self._outputs,
            self._given,
            self._log.entries,
        )
        self._share_cells: Any = self._shares.data
        self._output_cells: Any = self._outputs.data
        self._posted: collections.deque[tuple[dict[str, Array], list[int]]] = collections.deque()

    def __iter__(self) -> Iterator[Run]:
        work, slots, process = self._work, len(self._shares), os.getpid()
        runs, posted, awaited = work.runs(self._batches), 0, 0
        workers: list[Event] = []
        log, thread = self._log, 0
        try:
            while True:
                while posted < awaited + slots and (steps := next(runs, None)) is not None:
                    self._post(posted % slots, steps)
                    posted += 1
                if awaited == posted:
                    return
                if os.getpid() != process:
                    raise CancelledError("this pass belongs to the parent process. Begin another.")
                if not workers or workers[awaited % len(workers)].done():
                    workers = [worker for worker in workers if not worker.done()]
                    for _ in range(min(work.workers, posted - awaited - 1) - len(workers)):
                        workers.append(work.queue.submit(self._prefetch))
                if (recorder := _recorder.active) is not log.recorder:
                    self._counters[cpu.TRACED], thread = recorder is not None, log.this_thread()
                    log.follow(recorder, awaited)
                cpu.serve(*self._shared, thread, posted, awaited)
                work.store.check()
                arrays, rows = self._posted.popleft()
                log.delivered = awaited = awaited + 1
                if recorder is not None and awaited - log.emitted > ENTRIES // 2:
                    recorder.flush()
                yield Run(work.split(arrays, rows)[::-1], rows[::-1])
                del arrays
        finally:
            self._counters[cpu.STOPPED] = True
            if os.getpid() == process:
                log.finish()

    def _prefetch(self) -> None:
        cpu.serve(*self._shared, self._log.this_thread(), 0, cpu.AS_WORKER)

    def _post(self, slot: int, steps: range) -> None:
        """This runs for every batch, in a cold cache, so it calls as little as it can."""
        share, shares, outputs = self._work.schedule.share, self._share_cells, self._output_cells
        rows, arrays = [], {}
        for number, step in enumerate(steps):
            shares[slot, number, 0], shares[slot, number, 1] = first, stop = share(step)
            rows.append(stop - first)
        if len(steps) < self._batches:
            self._shares[slot, len(steps) :] = 0
        total = sum(rows)
        if self._is_given:
            own = self._shares[slot, : len(steps)].tolist()
            self._given[slot, :total] = self._work.rows_of(own)
        for number, (name, pool) in enumerate(self._work.pools.items()):
            arrays[name], outputs[slot, number] = pool.lease(total)
        self._posted.append((arrays, rows))
