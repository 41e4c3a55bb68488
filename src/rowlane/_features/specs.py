"""What a feature is, and the public functions that make one.

A feature is an immutable value with three stages. A user writes one; `resolve` freezes its columns
and types against a schema; `fit` adds what only the data can tell.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import pyarrow as pa

from rowlane._errors import ArgumentError, ArgumentTypeError, DataError, whole_number
from rowlane._features.keys import Vocabulary

DTYPES = (
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float16", "bfloat16", "float32", "float64"),
)
RESERVED_IDS = 2  # null, then unknown


@dataclass(frozen=True)
class Column:
    column: str
    dtype: str | None = None
    fill: Any = None
    shape: tuple[int, ...] | None = None
    unit: str | None = None
    """For times, such as "timestamp[ms]"; for other resolved columns, empty."""
    fitted: bool = False
    size: int | None = None
    """The fitted maximum + 1, for non-negative integers."""


@dataclass(frozen=True)
class Vocab:
    column: str
    min_count: int = 1
    max_size: int | None = None
    reserve: bool = True
    shared: str | None = None
    shape: tuple[int, ...] | None = None
    vocabulary: Vocabulary | None = None
    dtype = "int64"

    @property
    def values(self) -> pa.Array:
        """The known values in the order of their ids, without the reserved ones."""
        if self.vocabulary is None:
            raise DataError(
                f"the vocabulary of {self.column!r} is not fitted. Use the features that "
                "dataset.fit(features) returns, or give it values=."
            )
        return self.vocabulary.values

    @property
    def size(self) -> int:
        """How many ids there are, with the reserved ones."""
        return len(self.values) + RESERVED_IDS * self.reserve


@dataclass(frozen=True)
class Hashed:
    column: str
    size: int
    shape: tuple[int, ...] | None = None
    unit: str | None = None
    family: str = ""
    """Frozen, since "4" and 4 hash differently."""
    dtype = "int64"


@dataclass(frozen=True)
class Valid:
    column: str
    dtype, shape, size = "bool", (), None


@dataclass(frozen=True)
class RowIndex:
    fitted: bool = False
    size: int | None = None
    dtype, shape = "int64", ()


Leaf: TypeAlias = Column | Vocab | Hashed | Valid | RowIndex


@dataclass(frozen=True)
class Stack:
    leaves: tuple[Leaf, ...]
    dtype: str | None = None
    fill: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.leaves),)

    @property
    def sizes(self) -> tuple[int | None, ...]:
        """For each column, how many rows an embedding table needs; None if it holds no ids."""
        return tuple(leaf.size for leaf in self.leaves)


@dataclass(frozen=True)
class Lists:
    leaf: Column | Vocab | Hashed
    max_len: int | None = None
    keep: str | None = None

    @property
    def dtype(self) -> str | None:
        return self.leaf.dtype

    @property
    def shape(self) -> tuple[int, ...] | None:
        return self.leaf.shape

    @property
    def size(self) -> int | None:
        return self.leaf.size

    @property
    def values(self) -> pa.Array:
        if not isinstance(self.leaf, Vocab):
            raise AttributeError(f"the lists of {self.leaf.column!r} have no vocabulary")
        return self.leaf.values


Feature: TypeAlias = Leaf | Stack | Lists


def leaves(feature: Feature) -> tuple[Leaf, ...]:
    """The parts of a feature that each read at most one column."""
    if isinstance(feature, Stack):
        return feature.leaves
    return (feature.leaf,) if isinstance(feature, Lists) else (feature,)


def with_leaves(feature: Feature, replacements: Iterable[Any]) -> Feature:
    if isinstance(feature, Stack):
        return dataclasses.replace(feature, leaves=tuple(replacements))
    (leaf,) = replacements
    return dataclasses.replace(feature, leaf=leaf) if isinstance(feature, Lists) else leaf


def column(name: str, *, dtype: Any = None, fill: Any = None) -> Column:
    """One column, as `dtype` or as its own type. Nulls become `fill`, or NaN in floats."""
    return Column(_column_name(name), _dtype_name(dtype), _plain(fill))


def stack(columns: str | Iterable[Any], *, dtype: Any = None, fill: Any = None) -> Stack:
    """A `[rows, columns]` matrix from a glob, or from a list of names, globs and features."""
    listed = (
        columns if isinstance(columns, Iterable) and not isinstance(columns, str) else [columns]
    )
    if isinstance(listed, set | frozenset):
        raise ArgumentTypeError("a stack needs its columns in an order: pass a list, not a set")
    parts = tuple(Column(part) if isinstance(part, str) else part for part in listed)
    for part in parts:
        if not isinstance(part, Leaf):
            raise ArgumentTypeError(f"a stack holds names and one-column features, not {part!r}")
    if not parts:
        raise ArgumentError("a stack needs at least one column")
    return Stack(parts, _dtype_name(dtype), _plain(fill))


def vocab(
    name: str,
    *,
    min_count: int = 1,
    max_size: int | None = None,
    values: Any = None,
    reserve: bool = True,
    shared: str | None = None,
) -> Vocab:
    """Dense int64 ids: 0 for null, 1 for unknown, then the values by falling count.

    With `reserve=False` ids start at 0, and a null or unknown value is an error. Features with the
    same `shared` name get one vocabulary. A given `values` keeps its order, and needs no fitting.
    """
    min_count = whole_number("min_count", min_count, 1)
    max_size = None if max_size is None else whole_number("max_size", max_size, 0)
    if shared is not None and not isinstance(shared, str):
        raise ArgumentTypeError(f"shared must be a name, not {shared!r}")
    vocabulary = None if values is None else Vocabulary.from_user(values, name)
    return Vocab(_column_name(name), min_count, max_size, bool(reserve), shared, None, vocabulary)


def hashed(name: str, buckets: int) -> Hashed:
    """int64 ids below `buckets`: XXH64 of a string or integer, and 0 for null."""
    return Hashed(_column_name(name), whole_number("buckets", buckets, 1))


def ragged(
    feature: str | Column | Vocab | Hashed,
    *,
    max_len: int | None = None,
    keep: Literal["first", "last"] | None = None,
) -> Lists:
    """A list column as an `rl.Ragged`. A list over `max_len` is cut to `keep`, or is an error."""
    leaf = Column(feature) if isinstance(feature, str) else feature
    if not isinstance(leaf, Column | Vocab | Hashed):
        raise ArgumentTypeError(f"ragged takes a name, column, vocab or hashed, not {feature!r}")
    if keep not in (None, "first", "last"):
        raise ArgumentError(f"keep must be 'first' or 'last', not {keep!r}")
    if keep is not None and max_len is None:
        raise ArgumentError("keep needs a max_len")
    return Lists(leaf, None if max_len is None else whole_number("max_len", max_len, 0), keep)


def valid(name: str) -> Valid:
    """True where a column is not null."""
    return Valid(_column_name(name))


def row_index() -> RowIndex:
    """Each row's position in the dataset, as int64."""
    return RowIndex()


def _column_name(name: object) -> str:
    if not isinstance(name, str):
        raise ArgumentTypeError(f"a column's name must be a string, not {name!r}")
    return str(name)


def _dtype_name(dtype: Any) -> str | None:
    """The name of a NumPy, torch or pyarrow type."""
    if dtype is None:
        return None
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        try:
            name = np.dtype(
                dtype.to_pandas_dtype() if isinstance(dtype, pa.DataType) else dtype
            ).name
        except (TypeError, ValueError, NotImplementedError):
            name = ""
    if name not in DTYPES:
        raise ArgumentTypeError(f"dtype must be one of {', '.join(DTYPES)}; not {dtype!r}")
    return name


def _plain(fill: Any) -> Any:
    """NumPy's numbers as Python's. `resolve` checks the value, once it knows the type."""
    return fill.item() if isinstance(fill, np.generic) and fill.dtype.kind in "biuf" else fill
