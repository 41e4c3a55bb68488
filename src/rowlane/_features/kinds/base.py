"""What every kind of feature offers.

A feature is an immutable value with three stages. A user writes one; `resolve` freezes its columns
and types against a schema; fitting adds what only the data can tell.
"""

from __future__ import annotations

import abc
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, ClassVar, Self, TypeAlias, cast

import pyarrow as pa

from rowlane._decode.batch import PlannedBatch
from rowlane._decode.run import OutputColumn
from rowlane._errors import ArgumentTypeError
from rowlane._features import arrow
from rowlane._features.chunks import Chunk, Encoded, Scope
from rowlane._features.columns import Columns
from rowlane._features.learners import Learner
from rowlane._features.padding import Padding
from rowlane._features.requests.forms import Form
from rowlane._system.memory import Array

if TYPE_CHECKING:
    from rowlane._features.requests.program import RequestProgram

KINDS: dict[str, type[Feature]] = {}
Operand: TypeAlias = "Feature | float"


@dataclass(frozen=True)
class Feature(abc.ABC):
    """One entry of a batch. A subclass that gives `kind=` is registered under that name."""

    kind: ClassVar[str]
    saved_members: ClassVar[tuple[str, ...]]
    """Its saved form, which is also its share of a cache key."""
    later_members: ClassVar[tuple[str, ...]] = ()
    """Saved too, unless they are None, and then only in version 2 of the format."""
    since_version: ClassVar[int] = 1
    """Of the saved format."""
    is_ragged: ClassVar[bool] = False
    is_stacked: ClassVar[bool] = False
    """Then each leaf is one column of a matrix."""

    first_fit: set[str] = field(default_factory=set, compare=False, repr=False, kw_only=True)
    """The `meaning` that the user's object was first fitted to. Its copies share the set."""

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind is not None:
            cls.kind, KINDS[kind] = kind, cls

    if TYPE_CHECKING:  # each kind has these as fields, constants or properties

        @property
        def dtype(self) -> str | None: ...
        @property
        def shape(self) -> tuple[int, ...] | None: ...
        @property
        def size(self) -> int | None: ...
        @property
        def values(self) -> pa.Array: ...

    @property
    @abc.abstractmethod
    def leaves(self) -> tuple[Leaf, ...]: ...

    @abc.abstractmethod
    def with_leaves(self, leaves: Iterable[Leaf]) -> Feature: ...

    @abc.abstractmethod
    def resolve(self, columns: Columns) -> Feature:
        """Freezes what the schema tells. What is frozen stays, if this schema can give it."""

    def resolve_in_stack(self, columns: Columns, dtype: str | None, fill: object) -> Iterator[Leaf]:
        """As `resolve`, with the stack's defaults. A glob gives several."""
        yield from self.resolve(columns).leaves

    @property
    def children(self) -> tuple[Feature, ...]:
        """The features that it is made of."""
        return self.leaves

    def with_children(self, children: Iterable[Feature]) -> Feature:
        return self.with_leaves(cast(Iterable[Leaf], children))

    def nodes(self) -> list[Feature]:
        """All the features within it, each after its children, and then itself."""
        return [*(node for child in self.children for node in child.nodes()), self]

    def mapped(self, change: Callable[[Feature], Feature]) -> Feature:
        """With `change` applied to each of its `nodes`, in their order."""
        children = [child.mapped(change) for child in self.children]
        is_same = all(map(operator.is_, children, self.children))
        return change(self if is_same else self.with_children(children))

    def unrounded(self) -> Feature:
        """As an operand, which is computed with in float64."""
        return self.with_children(child.unrounded() for child in self.children)

    @property
    def sizes(self) -> tuple[int | None, ...]:
        """For each column, how many rows an embedding table needs; None if it holds no ids."""
        return tuple(leaf.size for leaf in self.leaves)

    @property
    def padding(self) -> Padding | None:
        """If a store gives it as lists, and users get a matrix as wide as the longest."""
        return None

    @property
    def meaning(self) -> str:
        """Equal for two fits of one feature if their values can stand in for one another."""
        return repr([leaf.meaning for leaf in self.leaves])

    def scope(self, chunk: Chunk, columns: Columns) -> Scope:
        return Scope(chunk, columns, chunk.positions)

    def encode(self, chunk: Chunk, columns: Columns) -> Encoded:
        return Encoded([leaf.compute(chunk, columns, str(self.dtype)) for leaf in self.leaves])

    def cuts(self, chunk: Chunk, columns: Columns, size: int) -> list[int]:
        """Rows that lie about `size` bytes apart, if it makes far more of a chunk than is there."""
        return []

    def source_type(self, leaf: Leaf, columns: Columns) -> pa.DataType:
        """The type of `source_values`."""
        return leaf.view_of(columns).type(leaf.sources[0])

    def source_values(self, leaf: Leaf, chunk: Chunk, columns: Columns) -> pa.Array:
        """What a leaf reads of its first column."""
        return leaf.view_of(columns).select(chunk.batch, leaf.sources[0])

    def __reduce__(self) -> tuple[object, ...]:
        from rowlane._features.fitted import Features

        return operator.getitem, (Features({"": self}), "")

    __array_ufunc__ = None  # so that a NumPy number on the left leaves the operator to us

    def __add__(self, other: Operand) -> Feature:
        return _combined("+", self, other)

    def __radd__(self, other: float) -> Feature:
        return _combined("+", other, self)

    def __sub__(self, other: Operand) -> Feature:
        return _combined("-", self, other)

    def __rsub__(self, other: float) -> Feature:
        return _combined("-", other, self)

    def __mul__(self, other: Operand) -> Feature:
        return _combined("*", self, other)

    def __rmul__(self, other: float) -> Feature:
        return _combined("*", other, self)

    def __truediv__(self, other: Operand) -> Feature:
        return _combined("/", self, other)

    def __rtruediv__(self, other: float) -> Feature:
        return _combined("/", other, self)

    def __neg__(self) -> Feature:
        return _combined("*", -1, self)

    def __lt__(self, other: Operand) -> Feature:
        return _combined("<", self, other)

    def __le__(self, other: Operand) -> Feature:
        return _combined("<=", self, other)

    def __gt__(self, other: Operand) -> Feature:
        return _combined("<", other, self)

    def __ge__(self, other: Operand) -> Feature:
        return _combined("<=", other, self)

    def __bool__(self) -> bool:
        return all(leaf is self or leaf for leaf in self.leaves)  # a comparison refuses


def _combined(symbol: str, left: Operand, right: Operand) -> Feature:
    from rowlane._features.kinds.arithmetic import combined

    return combined(symbol, left, right)


class NoStepsError(Exception):
    """A feature cannot be encoded by steps, and must go by way of a table."""


@dataclass(frozen=True)
class Leaf(Feature):
    """A feature that can be a column of a stack, and is one field of a record."""

    nan_is_null: bool | None = field(default=None, compare=False, repr=False, kw_only=True)
    """True if it reads a column itself, and was fitted on a pandas frame."""

    @property
    @abc.abstractmethod
    def sources(self) -> tuple[str, ...]:
        """The columns that it reads."""

    @abc.abstractmethod
    def compute(self, chunk: Chunk, columns: Columns, dtype: str) -> Array:
        """The values as `dtype`, which is its own or its stack's."""

    @property
    def form(self) -> Form:
        """What it takes from a request, if it reads a column itself."""
        return Form()

    def add_steps(self, program: RequestProgram) -> None:
        """The bits of `compute` in its own dtype, as steps that leave them in one more register."""
        raise NoStepsError

    def validity(self, array: pa.Array) -> Array | None:
        return arrow.validity_without_nan(array) if self.nan_is_null else arrow.validity(array)

    @property
    def is_resolved(self) -> bool:
        """False if it cannot tell."""
        return False

    def view_of(self, columns: Columns) -> Columns:
        """The columns as it reads them."""
        return columns

    def fused(self, batch: PlannedBatch, columns: Columns, dtype: str) -> OutputColumn | None:
        """The bits of `compute`, as further steps of the plan that decodes its column."""
        return None

    @property
    def leaves(self) -> tuple[Leaf, ...]:
        return (self,)

    def with_leaves(self, leaves: Iterable[Leaf]) -> Leaf:
        (leaf,) = leaves
        return leaf

    def resolve(self, columns: Columns) -> Feature:
        for name in self.sources:
            columns.path(name)
        return self

    @property
    def children(self) -> tuple[Feature, ...]:
        return ()

    def unrounded(self) -> Feature:
        return self

    @property
    def meaning(self) -> str:
        return repr((self.sources, self.shape, self.learned))

    @property
    def learned(self) -> dict[str, object]:
        """The statistics that fitting finds, by the names of their attributes."""
        return {}

    @property
    def positional(self) -> dict[str, tuple[float, ...]]:
        """Those of them that have a number for each position of its shape."""
        return {name: one for name, one in self.learned.items() if isinstance(one, tuple)}

    @property
    def label(self) -> str:
        """As errors call it."""
        return " and ".join(map(repr, self.sources))

    @property
    def formula(self) -> str:
        """As `describe` shows it."""
        return f"{self.kind}({', '.join(self.sources)})"

    @property
    def group(self) -> str | None:
        """Leaves of one kind and group are fitted together."""
        return None

    @classmethod
    def agree(cls, members: Sequence[Self]) -> Sequence[Self]:
        """The members of a group, each with the options that any of them sets."""
        return members

    def learner(self) -> Learner | None:
        """None if it can give values as it is."""
        return None

    def extender(self) -> Learner | None:
        """One that adds to what it has learned, if it can without changing any of that."""
        return None

    def lenient(self) -> Leaf:
        """One that shows what this one would refuse, such as a null, as well as it can."""
        return self

    @property
    def null_id(self) -> int | None:
        """An id that only a null gives."""
        return None

    @property
    def unknown_id(self) -> int | None:
        """Once it is fitted: the id of the values that fitting did not keep."""
        return None

    @property
    def id_count(self) -> int | None:
        """If it gives ids, how many there are. They must not round, and need no survey."""
        return None

    @property
    def null_value(self) -> float | None:
        """What a null becomes, if that may lie far from the other values."""
        return None

    @property
    def needs_range(self) -> bool:
        """Whether fitting must find its least and greatest value."""
        return False

    def with_range(self, extremes: tuple[int, int] | None) -> Leaf:
        """Fitted, with a size that holds for integers between these. None if it gave none."""
        return self

    def without_measures(self) -> Leaf:
        """Without what may differ between packs whose values mean the same."""
        return self

    def covering(self, other: Self) -> Leaf | None:
        """A leaf whose measures hold for both packs, or None if they conflict."""
        return self

    def conflict(self, other: Self) -> str:
        """Then how the other differs, in words that follow "its"."""
        return "times have a zone in only one of the packs"


@dataclass(frozen=True)
class Measured(Leaf):
    """One whose integers have a size if none is negative."""

    fitted: bool = field(default=False, kw_only=True)
    size: int | None = field(default=None, kw_only=True)
    """The fitted maximum + 1."""

    @property
    def needs_range(self) -> bool:
        return not self.fitted and "int" in str(self.dtype)

    def with_range(self, extremes: tuple[int, int] | None) -> Leaf:
        if self.fitted:
            return replace(self, size=larger(self.size, size_for(extremes))) if extremes else self
        return replace(self, fitted=True, size=size_for(extremes) if self.needs_range else None)

    def without_measures(self) -> Leaf:
        return replace(self, size=None)

    def covering(self, other: Self) -> Leaf | None:
        return replace(self, size=larger(self.size, other.size))


def column_name(name: object) -> str:
    if not isinstance(name, str):
        raise ArgumentTypeError(f"a column's name must be a string, not {name!r}")
    return str(name)


def size_for(extremes: tuple[int, int] | None) -> int | None:
    """The rows of an embedding table for integers between these, if they can be ids."""
    return extremes[1] + 1 if extremes and extremes[0] >= 0 and extremes[1] < 2**63 else None


def larger(*sizes: int | None) -> int | None:
    return None if None in sizes else max(size or 0 for size in sizes)
