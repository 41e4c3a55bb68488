"""What every statistic offers."""

from __future__ import annotations

import abc
from collections.abc import Callable

import pyarrow as pa

from rowlane._features.kinds.base import Leaf
from rowlane._features.learners import Learner
from rowlane._queue.ranks import Ranks
from rowlane._system.memory import Array


class Statistic(abc.ABC):
    """Of each column of a matrix of float64. It skips NaN."""

    @abc.abstractmethod
    def add(self, values: Array, rows: range, lengths: Array | None) -> None:
        """From any thread. With `lengths`, each of the table's `rows` has so many of the matrix."""

    @abc.abstractmethod
    def unite(self, ranks: Ranks) -> None:
        """Once all values are added, and before any result."""


class StatisticLearner(Learner):
    def __init__(self, statistic: Statistic, result: Callable[[], Leaf]) -> None:
        self.statistic, self._result = statistic, result

    def add(self, values: pa.Array) -> None:
        raise NotImplementedError("a statistic needs to know the rows")

    def fitted(self, leaf: Leaf, ranks: Ranks) -> Leaf:
        self.statistic.unite(ranks)
        return self._result()
