"""`rl.standardize`: a mean of 0 and a deviation of 1."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from rowlane._compile.floats import floats_at
from rowlane._compile.native import NativeFunction
from rowlane._features.cast import DTypeLike, dtype_name
from rowlane._features.kinds.base import Feature, Leaf
from rowlane._features.kinds.computed import (
    NUMERIC_MEMBERS,
    Fitted,
    Numeric,
    applied,
    by_position_context,
    position_count,
    statistic_at,
)
from rowlane._features.learners import Learner
from rowlane._features.statistics.moments import Moments
from rowlane._features.statistics.statistic import StatisticLearner
from rowlane._features.steps import FLOAT, Frame, Program


def standardize(x: str | Feature, *, dtype: DTypeLike = None) -> Feature:
    """`(x - mean) / std`, column by column. Once fitted it has `mean` and `std`.

    `std` is the population's deviation, or 1 if that is 0. Both skip nulls and NaN.

    Args:
        x: A feature or a column's name.
        dtype: What it is rounded to, unless it is inside another feature. By default float32.

    Example:
        >>> rows = rl.open({"n": [1, 5, None]}).pack({"z": rl.standardize("n")})
        >>> rows.take(range(3))["z"], rows.features["z"].mean, rows.features["z"].std
        (array([-1.,  1., nan], dtype=float32), 3.0, 2.0)
    """
    return applied(functools.partial(Standardize, dtype=dtype_name(dtype)), x)


@dataclass(frozen=True)
class Standardize(Numeric, kind="standardize"):
    saved_members = (*NUMERIC_MEMBERS, "mean", "std")

    mean: Fitted | None = None
    std: Fitted | None = None

    def add_step(self, program: Program) -> None:
        if self.mean is None or self.std is None:
            raise self.unfitted()
        program.add(_standardize, by_position_context(self.mean, self.std), FLOAT, FLOAT)

    @property
    def learned(self) -> dict[str, object]:
        return {"mean": self.mean, "std": self.std}

    def learner(self) -> Learner | None:
        def result() -> Leaf:
            std = self.by_position([one or 1.0 for one in moments.deviations()])
            return replace(self, mean=self.by_position(moments.means()), std=std)

        if self.mean is not None:
            return None
        return StatisticLearner(moments := Moments(self.width, self.label), result)


@NativeFunction
def _standardize(context: int, values: int, count: int, frame: int) -> int:
    floats, positions = floats_at(values), position_count(context)
    if positions == 1:
        mean, std = statistic_at(context, 0, 0), statistic_at(context, 1, 0)
        for at in range(count):
            floats[at] = (floats[at] - mean) / std
        return 0
    for at in range(count):
        own = (Frame(frame).first + at) % positions
        floats[at] = (floats[at] - statistic_at(context, 0, own)) / statistic_at(context, 1, own)
    return 0
