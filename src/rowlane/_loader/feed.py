"""What a Loader draws on: some rows, the order of each epoch, and the state that resumes them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Protocol

from rowlane._lazy import cached_property
from rowlane._loader import state as states
from rowlane._loader.cursor import Progress
from rowlane._loader.orders.order import Order
from rowlane._stores.rows import Rows


class Feed(Protocol):
    rows: Rows

    def order(self, epoch: int) -> Order: ...

    def sample(self) -> None:
        """Reads what a state needs of the rows, which may be closed by the time it is asked for."""

    def state(self, progress: Progress, order: str | None) -> states.State:
        """`order` is the digest of the epoch's, if it has one."""

    def restore(self, state: Mapping[str, object], is_lightnings: bool) -> Progress:
        """Where a state resumes, if it fits. Its `rows` and orders may then be other ones."""

    def identity(self, start: Progress) -> Mapping[str, object]:
        """Plain JSON, which all ranks must have in common, as they must the rows."""


class PlainFeed:
    """Rows whose every epoch has an order of its own."""

    def __init__(
        self,
        rows: Rows,
        order_for: Callable[[int, int, int], Order],
        seed: int,
        shuffle: bool | str,
    ) -> None:
        self.rows, self._order_for = rows, order_for
        self._identity = states.Identity(len(rows), seed, shuffle)

    def order(self, epoch: int) -> Order:
        return self._order_for(len(self.rows), self._identity.seed, epoch)

    def sample(self) -> None:
        _ = self._sampled

    @cached_property
    def _sampled(self) -> states.Sampled:
        return states.Sampled.of(self.rows._store)

    @cached_property
    def _sample(self) -> states.Sample:
        return self._sampled.by_definition()

    def state(self, progress: Progress, order: str | None) -> states.State:
        return states.saved(self._identity, progress, self._sample, order)

    def restore(self, state: Mapping[str, object], is_lightnings: bool) -> Progress:
        return states.checked(state, self._identity, self.rows._store)

    def identity(self, start: Progress) -> Mapping[str, object]:
        return self._identity._asdict()
