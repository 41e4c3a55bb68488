"""What fits a leaf."""

from __future__ import annotations

import abc
from collections.abc import Iterable
from typing import TYPE_CHECKING, Protocol

import pyarrow as pa

from rowlane._features.recall import Codebook, Receipt
from rowlane._queue.ranks import Ranks

if TYPE_CHECKING:
    from rowlane._features.kinds.base import Leaf


class Learner(Protocol):
    """Fits a leaf, or a group of them, in one pass over its column."""

    def expect(self, leaf: Leaf, kind: pa.DataType) -> None:
        """Once for each member, before any values."""
        return

    def add(self, values: pa.Array) -> None:
        """From any thread."""

    def fitted(self, leaf: Leaf, ranks: Ranks) -> Leaf:
        """All ranks ask in the same order, and get the same."""


class CodingLearner(Learner):
    """One that numbers the values as they come. Its leaf takes a column of `recall.IDS` too."""

    @property
    @abc.abstractmethod
    def value_count(self) -> int:
        """About how many distinct values it has been given."""

    @abc.abstractmethod
    def expect_threads(self, threads: float) -> None:
        """Before any values: how many will be adding at a time, which may be less than one."""

    @abc.abstractmethod
    def add_coded(self, values: pa.Array) -> Receipt | None:
        """As `add`. None if the values must be read again to be converted."""

    @abc.abstractmethod
    def fill_in(self, books: Iterable[Codebook]) -> None:
        """Before `fitted`, which will then give these their ids."""
