"""`rl.Loader`: epochs of batches over packed rows."""

from __future__ import annotations

import functools
import sys
import time
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Generic, Literal, NamedTuple

import numpy as np

from rowlane._errors import ArgumentError, ArgumentTypeError, whole_number
from rowlane._features.output import Batch
from rowlane._loader import ranks
from rowlane._loader import state as states
from rowlane._loader.agreement import Agreement, Description
from rowlane._loader.block_feed import BlockFeed
from rowlane._loader.budget import Budget, BudgetFeed
from rowlane._loader.cursor import Cursor, Progress
from rowlane._loader.feed import Feed, PlainFeed
from rowlane._loader.frameworks import Batches, Sampler
from rowlane._loader.mixing.feed import MixedFeed
from rowlane._loader.mixing.mixture import Mixture
from rowlane._loader.orders import SHUFFLES
from rowlane._loader.orders.given import Given
from rowlane._loader.orders.order import Order
from rowlane._loader.passes import Pass
from rowlane._loader.read_ahead import warn_if_too_large
from rowlane._loader.schedule import Schedule
from rowlane._stores import digests
from rowlane._stores.rows import Rows
from rowlane._stores.store import Store
from rowlane._torch.tensors import resolve_device
from rowlane._types import Device, Indices

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Item = TypeVar("Item", default=Batch)
    """What the transform returns."""
else:
    Item = typing.TypeVar("Item")

BOTTLENECK_SHARE = 0.1


class Loader(Generic[Item]):
    """Iterates over batches of packed rows, each row once an epoch, prefetched on all cores.

    Args:
        rows: From `Dataset.pack`, `open_packed`, `concat` or `mix`.
        batch_size: Rows in a batch, on each rank, or an `rl.Budget` for their items.
        shuffle: True, False, or "block" for data larger than RAM.
        order: A function from the epoch to row indices, in place of the shuffle.
        transform: `transform(batch, rng)` runs during prefetch, and its result is delivered.
        seed: Any integer of 64 bits.
        drop_last: Whether to drop the last step if it is partial.
        device: None gives NumPy arrays, and any other gives tensors there.
        rank: By default `torch.distributed`'s.
        world_size: By default `torch.distributed`'s. With 1, each rank loads all rows.

    Example:
        >>> loader = rl.Loader(rl.open({"x": np.arange(5)}).pack(["x"]), batch_size=2)
        >>> [batch["x"].tolist() for batch in loader]
        [[0, 3], [1, 4], [2]]
    """

    def __init__(
        self,
        rows: Rows | Mixture,
        batch_size: int | Budget,
        *,
        shuffle: bool | Literal["block"] = True,
        order: Callable[[int], Indices | Iterable[int]] | None = None,
        transform: Callable[[Batch, np.random.Generator], Item] | None = None,
        seed: int = 0,
        drop_last: bool = False,
        device: Device | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if not isinstance(rows, Rows | Mixture):
            raise ArgumentTypeError(
                f"a Loader takes rows from dataset.pack(features), not a {type(rows).__name__}"
            )
        named = bool(shuffle) if isinstance(shuffle, np.bool_) else shuffle
        if not (isinstance(named, bool | str) and named in SHUFFLES):
            raise ArgumentError(f"shuffle must be one of {list(SHUFFLES)}, not {shuffle!r}")
        if order is not None and isinstance(named, str):
            raise ArgumentError(
                f"order= takes the place of the shuffle, so shuffle={named!r} would do nothing. "
                "Pass only one of them."
            )
        for name, function in (("order", order), ("transform", transform)):
            if function is not None and not callable(function):
                raise ArgumentTypeError(f"{name} must be a function, not {type(function).__name__}")
        resolve_device(device)
        if not isinstance(batch_size, Budget):
            self._batch_size = whole_number("batch_size", batch_size, 1)
        elif isinstance(rows, Mixture):
            raise ArgumentError(
                "a mixture has an order of its own, so it takes no Budget. Give it a batch size, "
                "over sources from rows.sequences(length), or give the Budget an rl.concat."
            )
        self._transform = transform
        seed = whole_number("seed", seed, -(2**63), 2**64 - 1)
        self._drop_last, self._device = bool(drop_last), device
        self._world_size = None if world_size is None else whole_number("world_size", world_size, 1)
        last_rank = (self._world_size or 2**31) - 1
        self._rank = None if rank is None else whole_number("rank", rank, 0, last_rank)
        self._cursor, self._stats = Cursor(), _Stats()
        self._latest_order: Order | None = None
        self._begun: Order | _SavedOrder | None = None
        """The order of the latest pass, or of a restored state. Its digest is seldom needed."""
        self._is_lightnings = False
        self._feed: Feed
        if isinstance(rows, Mixture):
            self._feed = MixedFeed(rows, seed, named if order is None else "order")
        elif isinstance(batch_size, Budget):
            self._feed = BudgetFeed(rows, batch_size, seed, named if order is None else "order")
            self._batch_size = self._feed.batch_size
        elif named == "block":
            self._feed = BlockFeed(rows, seed)
        elif order is None:
            self._feed = PlainFeed(rows, SHUFFLES[named], seed, named)
        else:
            self._feed = PlainFeed(rows, functools.partial(Given, order), seed, "order")
        if order is None:
            has_blocks = isinstance(rows, Rows) and not isinstance(batch_size, Budget)
            kind = self._feed.order(0) if named == "block" else SHUFFLES[named]
            warn_if_too_large(self._feed.rows._store, kind, has_blocks)

    def __iter__(self) -> Iterator[Item]:
        resumed = time.perf_counter()
        ranks.refuse_dataloader_worker()
        cursor, stats, device = self._cursor, self._stats, resolve_device(self._device)
        member = ranks.membership(self._rank, self._world_size)
        start = cursor.upcoming(member.has_others)
        order, schedule = self._plan(start, member)
        epoch, steps, step = start.epoch, schedule.steps, 0
        before = self._steps_before(start, member)
        store, there = self._feed.rows._store_for(device), self._feed.rows._on_device(device)
        runs = Pass(store, order, schedule, device, there, self._transform).runs()
        guard = self._guard(start, order, member)
        token = cursor.begin(member.has_others)
        try:
            if guard and not steps:
                guard.check(is_last=True)
            for batches, plan, error in runs:
                stats.waiting += time.perf_counter() - resumed
                for size, end in zip(plan.sizes, plan.ends, strict=True):
                    if not batches:
                        break
                    step += 1
                    is_peek = step == 1 and steps > 1
                    if guard and not is_peek:
                        guard.check(step == steps)
                    stats.batches, stats.rows = stats.batches + 1, stats.rows + size
                    cursor.deliver(token, (epoch, end, before + step), is_peek)
                    yield batches.pop(0)  # type: ignore[misc]
                    stats.elapsed += (now := time.perf_counter()) - resumed
                    resumed = now
                if error is not None:
                    raise error
        finally:
            runs.close()  # now, though a traceback may keep this frame
            if guard:
                guard.close()
        cursor.exhaust(token)

    def __len__(self) -> int:
        """The number of batches in a whole epoch, also after a resume."""
        member = ranks.membership(self._rank, self._world_size)
        return self._schedule(0, self._order_of(self._cursor.saved[0]), member).steps

    def set_epoch(self, epoch: int) -> None:
        """Names the next pass's epoch, which is otherwise the one after the last.

        Args:
            epoch: From 0. A restored position is kept if it is in this epoch.

        Example:
            >>> loader.set_epoch(0)
            >>> next(iter(loader))
            {'x': array([0, 3])}
        """
        epoch = whole_number("epoch", epoch, 0)
        if self._is_lightnings and self._cursor.restored == Progress(epoch + 1):
            # It was exhausted beside a longer loader, with which Lightning's epoch goes on.
            self._cursor.restore(Progress(epoch, self._order_of(epoch).length))
        self._cursor.name_epoch(epoch)

    @property
    def sampler(self) -> Sampler[Item]:
        """Where frameworks look for `set_epoch`.

        Example:
            >>> loader.sampler.set_epoch(3)
        """
        return Sampler(self)

    @property
    def batch_sampler(self) -> Sampler[Item]:
        """For Lightning's validation loop, and for `accelerate.skip_first_batches`.

        Example:
            >>> loader.batch_sampler.batch_size
            2
        """
        return Sampler(self)

    @property
    def dataset(self) -> Batches:
        """For `accelerate.skip_first_batches`. Its length is an epoch's rows.

        Example:
            >>> len(loader.dataset)
            5
        """
        return Batches(self._order_of(self._cursor.saved[0]).length)

    @staticmethod
    def collate_fn(batch: Item) -> Item:
        """For `accelerate.skip_first_batches`, whose DataLoader has nothing left to collate.

        Args:
            batch: It is returned as it is.

        Example:
            >>> loader.collate_fn({"x": [1]})
            {'x': [1]}
        """
        return batch

    prefetch_factor = None  # Accelerate would assume 2, which needs worker processes

    def state_dict(self) -> states.State:
        """Plain JSON, equal on all ranks. It counts delivered rows, not prefetched ones.

        Example:
            >>> first = next(iter(loader))
            >>> loader.state_dict()["position"]
            2
        """
        progress = Progress(*self._cursor.saved)
        order = self._digest_of(progress.epoch) if progress.position else None
        return self._feed.state(progress, order)

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Makes the next pass continue from a state, at any batch size and world size.

        Args:
            state: From `state_dict`, of a Loader with the same rows, seed and shuffle. Between
                epochs, rows may have been added. A mixture may have other weights and sources.

        Example:
            >>> first = next(iter(loader))
            >>> loader.load_state_dict(loader.state_dict())
            >>> [len(batch["x"]) for batch in loader]
            [2, 1]
        """
        # Lightning offers a loader no other way to learn that its batches are being counted.
        caller = sys._getframe(1).f_globals.get("__name__", "")
        is_lightnings = caller.startswith(("lightning.", "pytorch_lightning."))
        self._cursor.restore(progress := self._feed.restore(state, is_lightnings))
        self._begun = _SavedOrder(progress.epoch, str(state["order"])) if "order" in state else None
        self._is_lightnings, self._latest_order = is_lightnings, None

    def stats(self) -> str:
        """Rows a second, and whether the loop waits for data. The text is for people.

        Example:
            >>> print(loader.stats())
            5 rows in 3 batches and ...
        """
        return str(self._stats)

    def __getstate__(self) -> dict[str, object]:
        begun = None if self._begun is None else _SavedOrder(self._begun.epoch, self._begun.digest)
        return {**vars(self), "_latest_order": None, "_begun": begun}

    def _digest_of(self, epoch: int) -> str | None:
        return None if self._begun is None or self._begun.epoch != epoch else self._begun.digest

    def _steps_before(self, start: Progress, member: ranks.Membership) -> int:
        return start.batches or start.position // (self._batch_size * member.world_size)

    def _upcoming(self) -> tuple[Progress, int, Schedule]:
        """Where the next pass begins, after how many steps of its epoch, and its own steps."""
        member = ranks.membership(self._rank, self._world_size)
        start = self._cursor.upcoming(member.has_others)
        return start, self._steps_before(start, member), self._plan(start, member)[1]

    def _steps_to_come(self) -> range:
        _, before, schedule = self._upcoming()
        return range(before, before + schedule.steps)

    def _skip_to(self, step: int) -> None:
        """Makes the next pass begin at one of `_steps_to_come`, or at their end."""
        start, before, schedule = self._upcoming()
        if step > before:
            self._cursor.restore(Progress(start.epoch, schedule.position(step - before), step))

    def _plan(self, start: Progress, member: ranks.Membership) -> tuple[Order, Schedule]:
        """A pass's order and steps, once it is clear that they continue what came before."""
        order = self._order_of(start.epoch)
        self._feed.sample()
        if start.position and order.digest is not None:
            is_other = self._digest_of(start.epoch) not in (None, order.digest)
            if is_other or start.position > order.length:
                raise ArgumentError(
                    f"the state is at row {start.position:,} of epoch {start.epoch}, for which "
                    "`order` now gives other rows. It must give the same on every call, so draw "
                    "from a generator that is seeded with the epoch."
                )
        self._begun = order
        schedule = self._schedule(start.position, order, member)
        if self._is_lightnings and start is self._cursor.restored:
            step_rows, whole = (
                self._batch_size * member.world_size,
                self._schedule(0, order, member),
            )
            states.check_lightning_resume(start, step_rows, schedule.steps, whole.steps)
        return order, schedule

    def _guard(
        self, start: Progress, order: Order, member: ranks.Membership
    ) -> Agreement | ranks.MissingGroup | None:
        """What stands between a peek and a real pass."""
        if member.lacks_group:
            return ranks.MissingGroup()
        if not member.from_group:
            return None
        return Agreement(functools.partial(self._description, start, order), self._feed.rows._store)

    def _description(self, start: Progress, order: Order, store: Store) -> Description:
        """What all ranks must have in common."""
        sample = store.sample_digests((0, store.rows), digests.run_rows_for(store))
        return {
            **self._feed.identity(start),
            "features": sorted(store.features),
            "content": digests.of_bytes(*(sample[name].encode() for name in sorted(sample))),
            "order": order.digest,
            "batch_size": self._batch_size,
            "drop_last": self._drop_last,
            "epoch": start.epoch,
            "position": start.position,
        }

    def _order_of(self, epoch: int) -> Order:
        if (order := self._latest_order) is None or order.epoch != epoch:
            order = self._latest_order = self._feed.order(epoch)
        return order

    def _schedule(self, start: int, order: Order, member: ranks.Membership) -> Schedule:
        sizes = self._batch_size, member.rank, member.world_size
        return order.schedule(start, *sizes, self._drop_last)


class _SavedOrder(NamedTuple):
    epoch: int
    digest: str | None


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
