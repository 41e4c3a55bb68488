"""`rl.bucket`: ids for ranges of a number."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from rowlane._compile.addresses import words_at
from rowlane._compile.choosing import choose
from rowlane._compile.floats import floats_at
from rowlane._compile.native import NativeFunction
from rowlane._errors import ArgumentError, ArgumentTypeError, whole_number
from rowlane._features.chunks import Scope
from rowlane._features.encode import values_of
from rowlane._features.kinds.base import Feature, Leaf
from rowlane._features.kinds.computed import Computed, applied, real_number
from rowlane._features.learners import Learner
from rowlane._features.statistics.quantiles import Quantiles
from rowlane._features.statistics.statistic import StatisticLearner
from rowlane._features.steps import FLOAT, INTEGER, Program

MOST_QUANTILES = 1 << 16


def bucket(
    x: str | Feature,
    *,
    quantiles: int | Iterable[float] | None = None,
    edges: Iterable[float] | None = None,
) -> Feature:
    """int64 ids: 0 for null or NaN, and else 1 + the number of edges at or below the value.

    Once fitted it has `edges` and a `size`.

    Args:
        x: A feature or a column's name.
        quantiles: How many buckets of equal share to fit, or rising fractions at which to put the
            edges. Equal edges merge.
        edges: Rising numbers, in place of `quantiles`.

    Example:
        >>> rl.open({"age": [7, 18, 70, None]}).read({"age": rl.bucket("age", edges=[18, 65])})
        {'age': array([1, 2, 3, 0])}
    """
    if (quantiles is None) == (edges is None):
        raise ArgumentError("bucket needs either quantiles or edges")
    if edges is not None:
        return applied(functools.partial(Bucket, edges=_rising("edges", edges)), x)
    if not isinstance(quantiles, Iterable):
        count = whole_number("quantiles", quantiles, 1, MOST_QUANTILES)
        quantiles = [number / count for number in range(1, count)]
    shares = _rising("quantiles", quantiles)
    if not all(0 <= share <= 1 for share in shares):
        raise ArgumentError(f"quantiles must lie from 0 to 1, not be {list(shares)}")
    return applied(functools.partial(Bucket, shares), x)


def _rising(name: str, given: Iterable[float]) -> tuple[float, ...]:
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise ArgumentTypeError(f"{name} must be a list of numbers, not {given!r}")
    listed = given.tolist() if hasattr(given, "tolist") else given
    values = tuple(real_number(f"each of the {name}", one) for one in listed)
    for low, high in itertools.pairwise(values):
        if low >= high:
            raise ArgumentError(f"{name} must rise, but {high} follows {low}")
    return values


@dataclass(frozen=True)
class Bucket(Computed, kind="bucket"):
    saved_members = ("operands", "quantiles", "edges")
    dtype, inherits_fill, null_id = "int64", False, 0

    quantiles: tuple[float, ...] | None = None
    edges: tuple[float, ...] | None = None

    @property
    def size(self) -> int:
        if self.edges is None:
            raise self.unfitted()
        return len(self.edges) + 2

    @property
    def id_count(self) -> int | None:
        return None if self.edges is None else self.size

    def add_step(self, program: Program) -> None:
        # With NaN up to one less than a power of two, the search needs no bounds.
        table = np.full(1 << (self.size - 2).bit_length(), math.nan)
        table[1 : self.size - 1] = self.edges
        table[:1].view(np.int64)[0] = len(table)
        program.add(_bucket, table, FLOAT, INTEGER)

    @property
    def learned(self) -> dict[str, object]:
        return {"edges": self.edges}

    @property
    def positional(self) -> dict[str, tuple[float, ...]]:
        return {}

    def learner(self) -> Learner | None:
        def result() -> Leaf:
            return replace(self, edges=tuple(sorted({*found.at(self.quantiles or ())[0]})))

        if self.edges is not None:
            return None
        return StatisticLearner(found := Quantiles(1, self.width), result)

    def teach(self, learner: Learner, scope: Scope) -> None:
        """All positions of a shape share their edges, as they will an embedding table."""
        assert isinstance(learner, StatisticLearner)
        assert isinstance(scope.rows, range)
        values, lengths = values_of(self.inputs[0], *scope[:2], "float64"), scope.lengths
        if self.shape:
            lengths = self.width * (np.ones(len(values), np.int64) if lengths is None else lengths)
        learner.statistic.add(values.reshape(-1, 1), scope.rows, lengths)


@NativeFunction
def _bucket(context: int, values: int, count: int, frame: int) -> int:
    edges, size = floats_at(context), words_at(context)[0]
    for at in range(count):
        value, below, step = floats_at(values)[at], 0, size >> 1
        while step:
            below = choose(edges[below + step] <= value, below + step, below)
            step >>= 1
        words_at(values)[at] = choose(math.isnan(value), 0, 1 + below)
    return 0
