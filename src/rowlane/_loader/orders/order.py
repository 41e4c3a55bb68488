"""The protocol of an order."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Protocol

import numpy as np

from rowlane._compile.native import Native
from rowlane._lazy import cached_property
from rowlane._loader.schedule import Schedule
from rowlane._system.memory import Array, address
from rowlane._types import Tensor


class Windows(Protocol):
    """Stretches of an order's positions, each of which draws on a few ranges of rows."""

    def __len__(self) -> int: ...

    def number_at(self, position: int) -> int: ...

    def ranges(self, number: int) -> Array:
        """The (start, stop) of each range of rows in a window."""


class Order(abc.ABC):
    """Which of `count` rows stands at each position of one epoch."""

    scattered_rows = 0
    """Among how many rows it jumps about. They should fit in memory twice."""
    windows: Windows | None = None
    """If it has them, they are read ahead."""
    on_device: Callable[[Tensor], None] | None = None
    """Replaces a GPU's positions by their rows. Without it, the host computes them."""

    def __init__(self, count: int, seed: int, epoch: int) -> None:
        self.count, self.length, self.seed, self.epoch = count, count, seed, epoch

    @cached_property
    def digest(self) -> str | None:
        """A state keeps it, for an order that the count, seed and epoch do not determine."""
        return None

    @abc.abstractmethod
    def native(self, start: int, stop: int) -> Native:
        """`rows(context, first, count, out)`, for at least these positions. It cannot fail."""

    def schedule(
        self, start: int, batch_size: int, rank: int, world_size: int, drop_last: bool
    ) -> Schedule:
        """The bounds of the batches from position `start` on."""
        return Schedule(start, self.length, batch_size, rank, world_size, drop_last)

    def rows(self, start: int, stop: int) -> Array:
        out = np.empty(stop - start, np.int64)
        self.native(start, stop)(start, stop - start, address(out))
        return out
