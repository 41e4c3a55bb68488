"""The base of the kinds that compute with their operands' values, in float64."""

from __future__ import annotations

import abc
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self, TypeAlias, cast

import numpy as np

from rowlane._compile.addresses import words_at
from rowlane._compile.floats import floats_at
from rowlane._compile.kernel import always_inline
from rowlane._errors import ArgumentError, ArgumentTypeError, DataError
from rowlane._features.cast import cast as cast_to
from rowlane._features.cast import check_ids_fit, is_float
from rowlane._features.chunks import Chunk, Scope
from rowlane._features.columns import Columns
from rowlane._features.encode import values_of
from rowlane._features.kinds.base import Feature, Leaf, Measured
from rowlane._features.kinds.column import Column
from rowlane._features.kinds.lists import Lists
from rowlane._features.kinds.nested import Nested
from rowlane._features.kinds.stack import Stack
from rowlane._features.learners import Learner
from rowlane._features.statistics.statistic import StatisticLearner
from rowlane._features.steps import EXACT, FLOAT, HALF_FLOATS, ArrayProgram, Program
from rowlane._lazy import cached_property
from rowlane._system.memory import Array

MAX_DEPTH = 100
Fitted: TypeAlias = float | tuple[float, ...]
"""A statistic. A feature with a shape has one for each position, in row-major order."""


@dataclass(frozen=True)
class Computed(Nested):
    inherits_fill: ClassVar[bool] = True
    """Whether its columns take the `fill` of a stack that it is in."""

    @abc.abstractmethod
    def add_step(self, program: Program) -> None:
        """Its rule, as a step that takes a register of floats for each operand."""

    def add_steps(self, program: Program) -> None:
        for operand in self.inputs:
            program.push_floats(operand)
        self.add_step(program)

    def for_stack(self, dtype: str | None) -> Self:
        """Resolved, once its operands are. `dtype` is that of the stack, if it has one."""
        return self

    @cached_property
    def shape(self) -> tuple[int, ...] | None:
        shapes = [one.shape for one in self.operands]
        return None if None in shapes else next(filter(None, shapes), ())

    @property
    def width(self) -> int:
        return math.prod(self.shape or ())

    def resolve_in_stack(self, columns: Columns, dtype: str | None, fill: object) -> Iterator[Leaf]:
        fill = fill if self.inherits_fill else None
        each = [list(one.resolve_in_stack(columns, None, fill)) for one in self.operands]
        if len(counts := {*map(len, each)} - {1}) > 1:
            raise DataError(
                f"stacks of {min(counts)} and {max(counts)} columns cannot be combined, as "
                f"{self.label} are. Give both the same number, or one a single column."
            )
        for number in range(max(counts, default=1)):
            operands = tuple(own[number % len(own)] for own in each)
            if len(shapes := {one.shape for one in operands} - {()}) > 1:
                hint = ". Flatten a column of shape [rows, 1] with np.ravel." * ((1,) in shapes)
                raise DataError(f"{self.label} have rows of {shapes}, and cannot be combined{hint}")
            for one in operands:
                check_ids_fit(one.id_count or 0, "float64", one.label)
            yield replace(self, operands=operands).for_stack(dtype)

    def compute(self, chunk: Chunk, columns: Columns, dtype: str) -> Array:
        shape = (len(chunk.positions), *(self.shape or ()))
        program = self._program("float64" if dtype in HALF_FLOATS else dtype)
        inputs = [_spread(values_of(one, chunk, columns, "float64"), shape) for one in program.read]
        if (values := program.run(inputs, shape)) is not None and dtype not in HALF_FLOATS:
            return values
        subject = f"the result for {self.label}"
        floats = cast(Array, self._program("float64").run(inputs, shape))
        values = cast_to(floats, dtype, subject)
        if not is_float(dtype):
            raise DataError(
                f"{subject} reaches {np.abs(floats).max():.0f}. It is computed in float64, which "
                f"may round integers from {EXACT} on. Ask for a float dtype."
            )
        return values

    @cached_property
    def _programs(self) -> dict[str, _TableProgram]:
        return {}

    def _program(self, dtype: str) -> _TableProgram:
        if dtype not in self._programs:
            program = _TableProgram()
            program.push(self)
            program.end(dtype)
            self._programs[dtype] = program
        return self._programs[dtype]

    def teach(self, learner: Learner, scope: Scope) -> None:
        assert isinstance(learner, StatisticLearner)
        values = values_of(self.inputs[0], scope.chunk, scope.columns, "float64")
        matrix = values.reshape(len(values), self.width)
        learner.statistic.add(matrix, cast(range, scope.rows), scope.lengths)

    def by_position(self, statistics: Sequence[float]) -> Fitted:
        return tuple(statistics) if self.shape else statistics[0]

    def unfitted(self) -> DataError:
        return DataError(
            f"the {self.kind} of {self.label} is not fitted. Use the features that "
            "dataset.fit(features) returns."
        )


@dataclass(frozen=True)
class Numeric(Computed, Measured):
    """One that gives floats, and rounds them if it is the outermost."""

    dtype: str | None = field(default=None, kw_only=True)

    def for_stack(self, dtype: str | None) -> Self:
        return replace(self, dtype=dtype or self.dtype or "float32")

    def unrounded(self) -> Self:
        return replace(self, dtype="float64", fitted=False, size=None)

    @property
    def null_value(self) -> float | None:
        return math.nan if is_float(str(self.dtype)) else None


NUMERIC_MEMBERS = "operands", "dtype", "fitted", "size"


class _TableProgram(ArrayProgram):
    def __init__(self) -> None:
        super().__init__()
        self.read: list[Leaf] = []
        """The leaves that it needs the values of."""

    def push(self, leaf: Leaf) -> None:
        if isinstance(leaf, Computed):
            leaf.add_steps(self)
        else:
            self.load(len(self.read), FLOAT)
            self.read.append(leaf)


def _spread(values: Array, shape: tuple[int, ...]) -> Array:
    """A single value stands for each of its row."""
    whole = values if values.shape == shape else values.repeat(math.prod(shape[1:]))
    return np.ascontiguousarray(whole).reshape(shape)


def applied(make: Callable[..., Computed], *given: object) -> Feature:
    """`make(operands=...)`. Of a stack it is a stack, and of lists it is lists."""
    operands = [_operand(one) for one in given]
    if max(map(_depth, operands)) >= MAX_DEPTH:
        raise ArgumentError(
            f"features nest at most {MAX_DEPTH} deep. Add up a long sum in several groups."
        )
    lists = [one for one in operands if isinstance(one, Lists)]
    leaf = make(operands=tuple(one.leaf if isinstance(one, Lists) else one for one in operands))
    if any(one.is_stacked for one in operands):
        if lists:
            raise ArgumentTypeError("a stack cannot be combined with a ragged feature")
        return Stack((leaf,))
    if len({(one.max_len, one.keep) for one in lists}) > 1:
        raise ArgumentError("ragged features can be combined only if max_len and keep are equal")
    return Lists(leaf, lists[0].max_len, lists[0].keep) if lists else leaf


def _operand(given: object) -> Feature:
    if not isinstance(given, str | Feature):
        raise ArgumentTypeError(f"x must be a feature or a column's name, not {given!r}")
    return (Column(str(given)) if isinstance(given, str) else given).unrounded()


def _depth(feature: Feature) -> int:
    return 1 + max(map(_depth, feature.children), default=0)


def real_number(name: str, value: object) -> float:
    """A bool is refused, since it is what a stray `==` gives."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        hint = ". `==` compares definitions, not values" if isinstance(value, bool) else ""
        raise ArgumentTypeError(f"{name} must be a number, not {value!r}{hint}")
    try:
        number = float(value)
    except OverflowError:
        number = math.nan
    if math.isnan(number):
        raise ArgumentError(f"{name} must be a number that float64 holds, not {value!r}")
    return number


def by_position_context(*statistics: Fitted) -> Array:
    """For `position_count` and `statistic_at`."""
    table = np.array(statistics, np.float64).reshape(len(statistics), -1)
    return np.append(np.int64(table.shape[1]).view(np.float64), table)


@always_inline
def position_count(context: int) -> int:
    return words_at(context)[0]


@always_inline
def statistic_at(context: int, number: int, position: int) -> float:
    return floats_at(context)[1 + number * position_count(context) + position]
