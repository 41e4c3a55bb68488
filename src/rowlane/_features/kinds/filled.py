"""A column whose `fill` is a statistic of its other values."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from rowlane._compile.floats import floats_at
from rowlane._compile.native import NativeFunction
from rowlane._features.cast import cast, is_float
from rowlane._features.kinds.base import Leaf
from rowlane._features.kinds.computed import (
    NUMERIC_MEMBERS,
    Fitted,
    Numeric,
    by_position_context,
    position_count,
    statistic_at,
)
from rowlane._features.learners import Learner
from rowlane._features.statistics.moments import Moments
from rowlane._features.statistics.quantiles import Quantiles
from rowlane._features.statistics.statistic import StatisticLearner
from rowlane._features.steps import FLOAT, Frame, Program


@dataclass(frozen=True)
class Filled(Numeric, kind="filled"):
    saved_members = (*NUMERIC_MEMBERS, "statistic", "fill")
    inherits_fill = False

    statistic: str
    fill: Fitted | None = None

    @property
    def mean(self) -> Fitted | None:
        return self.fill if self.statistic == "mean" else None

    @property
    def formula(self) -> str:
        return f"{self.inputs[0].formula} or its {self.statistic}"

    def add_step(self, program: Program) -> None:
        if self.fill is None:
            raise self.unfitted()
        program.add(_fill, by_position_context(self.fill), FLOAT, FLOAT)

    @property
    def learned(self) -> dict[str, object]:
        return {"fill": self.fill}

    @property
    def null_value(self) -> float | None:
        if not isinstance(self.fill, float):
            return None
        return self.fill if is_float(str(self.dtype)) else int(self.fill)

    def learner(self) -> Learner | None:
        if self.fill is not None:
            return None
        if self.statistic == "mean":
            moments = Moments(self.width, self.label)
            return StatisticLearner(moments, lambda: self._with(moments.means()))
        halves = Quantiles(self.width)
        return StatisticLearner(halves, lambda: self._with([*map(sum, halves.at([0.5]))]))

    def _with(self, fills: list[float]) -> Leaf:
        """A column without values gets 0."""
        numbers = np.array(fills, np.float64)
        cast(numbers, str(self.dtype), f"the {self.statistic} of {self.label}")
        return replace(self, fill=self.by_position(numbers.tolist()))


@NativeFunction
def _fill(context: int, values: int, count: int, frame: int) -> int:
    floats, positions = floats_at(values), position_count(context)
    if positions == 1:
        fill = statistic_at(context, 0, 0)
        for at in range(count):
            floats[at] = fill if math.isnan(floats[at]) else floats[at]
        return 0
    for at in range(count):
        if math.isnan(floats[at]):
            floats[at] = statistic_at(context, 0, (Frame(frame).first + at) % positions)
    return 0
