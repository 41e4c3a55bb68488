"""`rl.Loader`: epochs of batches over packed rows."""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import numpy as np

from rowlane._errors import ArgumentError, ArgumentTypeError, whole_number
from rowlane._features.output import output_device
from rowlane._lazy import cached_property
from rowlane._loader import order as orders
from rowlane._loader import ranks
from rowlane._loader import state as states
from rowlane._loader.agreement import Agreement, Description
from rowlane._loader.cursor import Cursor, Progress
from rowlane._loader.order import Order
from rowlane._loader.prefetch import prefetched
from rowlane._loader.read_ahead import warn_if_too_large
from rowlane._loader.runs import Pass
from rowlane._loader.schedule import Schedule
from rowlane._stores import digests
from rowlane._stores.rows import Rows
from rowlane._stores.store import Store
from rowlane._torch.tensors import resolve_device, row_indices

BOTTLENECK_SHARE = 0.1


class Loader:
    """Iterates over batches of `rows`, each row once an epoch, prefetched on all cores.

    `shuffle` is True, False, or "block" for data larger than RAM. `order(epoch)` gives the row
    indices instead. `transform(batch, rng)` runs during prefetch, and its result is delivered.
    `batch_size` is per rank; `rank` and `world_size` default to those of `torch.distributed`.
    """

    def __init__(
        self,
        rows: Rows[Any],
        batch_size: int,
        *,
        shuffle: bool | Literal["block"] = True,
        order: Callable[[int], Any] | None = None,
        transform: Callable[[dict[str, Any], np.random.Generator], Any] | None = None,
        seed: int = 0,
        drop_last: bool = False,
        device: Any = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if not isinstance(rows, Rows):
            raise ArgumentTypeError(
                f"a Loader takes rows from dataset.pack(features), not a {type(rows).__name__}"
            )
        is_block = isinstance(shuffle, str) and shuffle == "block"
        if not (is_block or isinstance(shuffle, bool | np.bool_)):
            raise ArgumentError(f"shuffle must be True, False or 'block', not {shuffle!r}")
        for name, function in (("order", order), ("transform", transform)):
            if function is not None and not callable(function):
                raise ArgumentTypeError(f"{name} must be a function, not {type(function).__name__}")
        output_device(rows.features, device)
        self._rows, self._batch_size = rows, whole_number("batch_size", batch_size, 1)
        self._shuffle = "order" if order is not None else "block" if is_block else bool(shuffle)
        self._order, self._transform = order, transform
        self._seed = whole_number("seed", seed, -(2**63), 2**64 - 1)
        self._drop_last, self._device = bool(drop_last), device
        self._world_size = None if world_size is None else whole_number("world_size", world_size, 1)
        last_rank = (self._world_size or 2**31) - 1
        self._rank = None if rank is None else whole_number("rank", rank, 0, last_rank)
        self._cursor, self._stats = Cursor(), _Stats()
        self._given_order: tuple[int, Order] | None = None
        self._order_digests: dict[int, str] = {}
        """What `order` gave for each epoch."""
        self._is_lightnings = False
        self._buffers: dict[str, Any] = {}
        if self._shuffle in (True, "block"):
            warn_if_too_large(rows._store, by_blocks=is_block)

    def __iter__(self) -> Iterator[Any]:
        resumed = time.perf_counter()
        ranks.refuse_dataloader_worker()
        cursor, stats, device = self._cursor, self._stats, resolve_device(self._device)
        member = ranks.membership(self._rank, self._world_size)
        start = cursor.upcoming(member.has_others)
        order, schedule = self._plan(start, member)
        epoch, steps, step = start.epoch, schedule.steps, 0
        before = start.batches or start.position // (self._batch_size * member.world_size)
        work, guard = self._pass(order, schedule, device), self._guard(start, member)
        token = cursor.begin(member.has_others)
        try:
            if guard and not steps:
                guard.check(is_last=True)
            for run in prefetched(work, self._transform, (self._seed % 2**64, epoch)):
                stats.waiting += time.perf_counter() - resumed
                while run.batches:
                    step += 1
                    is_peek = step == 1 and steps > 1
                    if guard and not is_peek:
                        guard.check(step == steps)
                    stats.batches, stats.rows = stats.batches + 1, stats.rows + run.rows.pop()
                    cursor.deliver(token, (epoch, schedule.position(step), before + step), is_peek)
                    yield run.batches.pop()
                    stats.elapsed += (now := time.perf_counter()) - resumed
                    resumed = now
                if run.error is not None:
                    raise run.error
        finally:
            if guard:
                guard.close()
        cursor.exhaust(token)

    def __len__(self) -> int:
        """The number of batches in a whole epoch, also after a resume."""
        member = ranks.membership(self._rank, self._world_size)
        return self._schedule(0, self._order_of(self._cursor.saved[0]), member).steps

    def set_epoch(self, epoch: int) -> None:
        """Names the next pass's epoch. A restored position is kept if it is in that epoch."""
        self._cursor.name_epoch(whole_number("epoch", epoch, 0))

    @property
    def sampler(self) -> _Sampler:
        """Where frameworks look for `set_epoch`."""
        return _Sampler(self)

    @property
    def batch_sampler(self) -> _Sampler:
        """Lightning asks this of every validation loader that has a `sampler`."""
        return _Sampler(self)

    def state_dict(self) -> states.State:
        """Plain JSON, equal on all ranks. It counts delivered rows, not prefetched ones."""
        progress = Progress(*self._cursor.saved)
        order = self._order_digests.get(progress.epoch) if progress.position else None
        return states.saved(self._identity, progress, self._sample, order)

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Makes the next pass continue from `state`, at any batch size and world size."""
        progress = states.checked(state, self._identity, self._rows._store)
        self._cursor.restore(progress)
        self._order_digests = {progress.epoch: str(state["order"])} if "order" in state else {}
        # Lightning offers a loader no other way to learn that its batches are being counted.
        caller = sys._getframe(1).f_globals.get("__name__", "")
        self._is_lightnings = caller.startswith(("lightning.", "pytorch_lightning."))

    def stats(self) -> str:
        """Rows a second, and whether the loop waits for data. The text is for people."""
        return str(self._stats)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_buffers": {}, "_given_order": None}

    def _pass(self, order: Order, schedule: Schedule, device: Any) -> Pass:
        if (source := self._rows._source_for(device)) is None:
            return Pass(self._rows._store, order, schedule, device, self._buffers)
        from rowlane._loader.device import DevicePass

        return DevicePass(self._rows._store, order, schedule, source)

    @property
    def _identity(self) -> states.Identity:
        return states.Identity(len(self._rows), self._seed, self._shuffle)

    @cached_property
    def _sample(self) -> states.Sample:
        return states.sample_of(self._rows._store)

    def _plan(self, start: Progress, member: ranks.Membership) -> tuple[Order, Schedule]:
        """A pass's order and steps, once it is clear that they continue what came before."""
        order = self._order_of(start.epoch)
        _ = self._sample  # now, since a state may be asked for after the rows are closed
        if self._order is not None:
            digest = digests.of_bytes(order.rows(0, order.length))
            is_other = start.position and self._order_digests.get(start.epoch, digest) != digest
            if is_other or start.position > order.length:
                raise ArgumentError(
                    f"the state is at row {start.position:,} of epoch {start.epoch}, for which "
                    "`order` now gives other rows. It must give the same on every call, so draw "
                    "from a generator that is seeded with the epoch."
                )
            self._order_digests[start.epoch] = digest
        schedule = self._schedule(start.position, order, member)
        if self._is_lightnings and start is self._cursor.restored:
            step_rows, whole = (
                self._batch_size * member.world_size,
                self._schedule(0, order, member),
            )
            states.check_lightning_resume(start, step_rows, schedule.steps, whole.steps)
        return order, schedule

    def _guard(
        self, start: Progress, member: ranks.Membership
    ) -> Agreement | ranks.MissingGroup | None:
        """What stands between a peek and a real pass."""
        if member.lacks_group:
            return ranks.MissingGroup()
        if not member.from_group:
            return None
        return Agreement(functools.partial(self._description, start), self._rows._store)

    def _description(self, start: Progress, store: Store) -> Description:
        """What all ranks must have in common."""
        sample = store.sample_digests((0, store.rows), digests.run_rows_for(store))
        return {
            **self._identity._asdict(),
            "features": sorted(store.features),
            "content": digests.of_bytes(*(sample[name].encode() for name in sorted(sample))),
            "order": self._order_digests.get(start.epoch),
            "batch_size": self._batch_size,
            "drop_last": self._drop_last,
            "epoch": start.epoch,
            "position": start.position,
        }

    def _order_of(self, epoch: int) -> Order:
        count = len(self._rows)
        if self._order is not None:
            if self._given_order is None or self._given_order[0] != epoch:
                self._given_order = epoch, orders.given(row_indices(self._order(epoch), count))
            return self._given_order[1]
        if not self._shuffle:
            return orders.sequential(count)
        shuffle = orders.block_shuffled if self._shuffle == "block" else orders.shuffled
        return shuffle(count, self._seed, epoch)

    def _schedule(self, start: int, order: Order, member: ranks.Membership) -> Schedule:
        sizes = self._batch_size, member.rank, member.world_size
        return Schedule(start, order.length, *sizes, self._drop_last)


class _Sampler:
    def __init__(self, loader: Loader) -> None:
        self.set_epoch, self.batch_size = loader.set_epoch, loader._batch_size


class _Stats:
    """Totals over all passes. The time between passes is not counted."""

    def __init__(self) -> None:
        self.batches = self.rows = 0
        self.elapsed = self.waiting = 0.0

    def __str__(self) -> str:
        if not self.batches:
            return "No batches yet."
        elapsed = max(self.elapsed, self.waiting, 1e-9)
        share = self.waiting / elapsed
        verdict = "it waits for data" if share > BOTTLENECK_SHARE else "the loader keeps up"
        return (
            f"{self.rows:,} rows in {self.batches:,} batches and {elapsed:.3g} s: "
            f"{self.rows / elapsed:,.0f} rows a second. "
            f"The loop waited {self.waiting:.3g} s, {share:.0%} of its time: {verdict}."
        )
