"""`rl.Loader`: epochs of batches over packed rows."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import numpy as np

from rowlane._errors import ArgumentError, ArgumentTypeError, whole_number
from rowlane._features.output import output_device
from rowlane._loader import order as orders
from rowlane._loader.cursor import Cursor, Place
from rowlane._loader.order import Order
from rowlane._loader.prefetch import prefetched
from rowlane._loader.read_ahead import warn_if_too_large
from rowlane._loader.runs import Pass
from rowlane._loader.schedule import Schedule
from rowlane._stores.rows import Rows
from rowlane._torch.tensors import resolve_device, row_indices

STATE_VERSION = 1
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
        self._buffers: dict[str, Any] = {}
        if self._shuffle in (True, "block"):
            warn_if_too_large(rows._store, by_blocks=is_block)

    def __iter__(self) -> Iterator[Any]:
        resumed = time.perf_counter()
        cursor, stats, device = self._cursor, self._stats, resolve_device(self._device)
        epoch, position = cursor.upcoming
        order = self._order_of(epoch)
        if position > order.length:
            raise ArgumentError(
                f"the state is at row {position:,} of epoch {epoch}, which has {order.length:,}. "
                "`order` must give the same rows for an epoch on every call."
            )
        schedule = self._schedule(position, order.length)
        work = self._pass(order, schedule, device)
        token, step = cursor.begin(schedule.world_size), 0
        for run in prefetched(work, self._transform, (self._seed % 2**64, epoch)):
            stats.waiting += time.perf_counter() - resumed
            while run.batches:
                stats.batches, stats.rows = stats.batches + 1, stats.rows + run.rows.pop()
                step += 1
                cursor.deliver(token, epoch, schedule.position(step), step == schedule.steps)
                yield run.batches.pop()
                stats.elapsed += (now := time.perf_counter()) - resumed
                resumed = now
            if run.error is not None:
                raise run.error
        cursor.exhaust(token, epoch)

    def __len__(self) -> int:
        """The number of batches in a whole epoch, also after a resume."""
        return self._schedule(0, self._order_of(self._cursor.saved[0]).length).steps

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

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON, equal on all ranks. It counts delivered rows, not prefetched ones."""
        epoch, position = self._cursor.saved
        return {"version": STATE_VERSION, **self._identity(), "epoch": epoch, "position": position}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass continue from `state`, at any batch size and world size."""
        expected = self.state_dict()
        if isinstance(state, Mapping) and state.get("version", STATE_VERSION) != STATE_VERSION:
            raise ArgumentError(
                f"the state has version {state['version']!r}, and this release reads version "
                f"{STATE_VERSION}. Upgrade rowlane."
            )
        if not isinstance(state, Mapping) or not state.keys() >= expected.keys():
            raise ArgumentTypeError(f"a loader's state is a dict with the keys {list(expected)}")
        for name, own in self._identity().items():
            if state[name] != own:
                raise ArgumentError(
                    f"the state was saved with {name}={state[name]!r}, but this loader has "
                    f"{name}={own!r}, so it would repeat or skip rows. Build the loader as before."
                )
        most = len(self._rows) if self._order is None else 2**63 - 1
        epoch = whole_number("the state's epoch", state["epoch"], 0)
        self._cursor.restore(
            Place(epoch, whole_number("the state's position", state["position"], 0, most))
        )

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

    def _identity(self) -> dict[str, Any]:
        return {"rows": len(self._rows), "seed": self._seed, "shuffle": self._shuffle}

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

    def _schedule(self, start: int, length: int) -> Schedule:
        rank, world_size = self._rank, self._world_size
        group = sys.modules.get("torch.distributed")
        if world_size != 1 and group and group.is_available() and group.is_initialized():
            rank = group.get_rank() if rank is None else rank
            world_size = world_size or group.get_world_size()
        world_size = world_size or 1
        if (rank is None and world_size > 1) or (rank or 0) >= world_size:
            raise ArgumentError(
                f"rank={rank} does not fit world_size={world_size}. Pass both, or call "
                "torch.distributed.init_process_group first."
            )
        return Schedule(start, length, self._batch_size, rank or 0, world_size, self._drop_last)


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
