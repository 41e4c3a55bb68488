"""Checks features against a schema, and freezes their columns, types, shapes and units."""

from __future__ import annotations

import fnmatch
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from rowlane._errors import ArgumentError, ArgumentTypeError, DataError, UnknownNameError
from rowlane._features import arrow
from rowlane._features.arrow import Columns
from rowlane._features.cast import cast, is_float
from rowlane._features.keys import key_family
from rowlane._features.specs import (
    Column,
    Feature,
    Hashed,
    Leaf,
    Lists,
    RowIndex,
    Stack,
    Valid,
    Vocab,
    leaves,
    with_leaves,
)
from rowlane._torch.tensors import BFLOAT16

PANDAS_INDEX = "__index_level_"  # a frame gains such a column merely by being shuffled


def resolve(features: Any, columns: Columns) -> dict[str, Feature]:
    """Features that are already resolved stay as they are, if this schema can give them."""
    named = _share_vocabularies(_named(features))
    return {name: _resolve(feature, columns) for name, feature in named.items()}


def _named(features: Any) -> dict[str, Feature]:
    if isinstance(features, Mapping):
        pairs = list(features.items())
    elif isinstance(features, Iterable) and not isinstance(features, str | bytes):
        pairs = [(name, name) for name in features]
    else:
        raise ArgumentTypeError(
            f"features must be a dict of features or a list of column names, not {features!r}"
        )
    if not pairs:
        raise ArgumentError("there are no features: name at least one column")
    for name, feature in pairs:
        if not isinstance(name, str):
            raise ArgumentTypeError(f"each feature needs a name, as in {{'x': {name!r}}}")
        if not isinstance(feature, str | Feature):
            raise ArgumentTypeError(
                f"feature {name!r} must be a column's name, or come from rl.column, rl.stack, "
                f"rl.vocab, rl.hashed, rl.ragged, rl.valid or rl.row_index; not {feature!r}"
            )
    return {str(name): Column(str(one)) if isinstance(one, str) else one for name, one in pairs}


def _share_vocabularies(features: dict[str, Feature]) -> dict[str, Feature]:
    """Gives every member of a shared vocabulary the options that any of them sets."""
    defaults = {"min_count": 1, "max_size": None, "vocabulary": None}
    options: dict[str | None, dict[str, Any]] = {}
    for leaf in (leaf for feature in features.values() for leaf in leaves(feature)):
        if isinstance(leaf, Vocab) and leaf.shared is not None:
            agreed = options.setdefault(leaf.shared, {})
            for option in ("reserve", *defaults):
                value = getattr(leaf, option)
                if value != defaults.get(option) and agreed.setdefault(option, value) != value:
                    raise ArgumentError(
                        f"the features that share the vocabulary {leaf.shared!r} disagree on its "
                        f"{'values' if option == 'vocabulary' else option}"
                    )

    def adopt(leaf: Leaf) -> Leaf:
        return replace(leaf, **options.get(leaf.shared, {})) if isinstance(leaf, Vocab) else leaf

    return {name: with_leaves(one, map(adopt, leaves(one))) for name, one in features.items()}


def _resolve(feature: Feature, columns: Columns) -> Feature:
    if isinstance(feature, Stack):
        return _resolve_stack(feature, columns)
    if isinstance(feature, Lists):
        name = feature.leaf.column
        kind = arrow.plain_type(columns.type(name))
        if arrow.is_variable_list(kind) or types.is_fixed_size_list(kind):
            kind = kind.value_type
        elif not types.is_null(kind):
            raise DataError(f"rl.ragged needs a column of lists, but {name!r} is {kind}")
        return with_leaves(feature, [_resolve_values(feature.leaf, kind)])
    if (
        isinstance(feature, Column | Vocab | Hashed)
        and feature.shape is None
        and arrow.is_variable_list(arrow.plain_type(columns.type(feature.column)))
    ):
        return _resolve(Lists(feature), columns)
    return _resolve_leaf(feature, columns)


def _resolve_leaf(leaf: Leaf, columns: Columns) -> Leaf:
    if isinstance(leaf, RowIndex):
        return leaf
    kind = columns.type(leaf.column)
    return leaf if isinstance(leaf, Valid) else _resolve_values(leaf, kind)


def _resolve_values(leaf: Column | Vocab | Hashed, column_type: pa.DataType) -> Leaf:
    name = leaf.column
    kind, shape = arrow.element_type(column_type)
    if leaf.shape is not None and leaf.shape != shape:
        if not types.is_null(column_type):
            raise DataError(f"column {name!r} was fitted with rows of {leaf.shape}, not {shape}")
        shape = leaf.shape
    axes = list(getattr(arrow.plain_type(column_type), "permutation", None) or ())
    if axes != sorted(axes):
        raise DataError(f"column {name!r} holds permuted tensors. Store them in row-major order.")
    if isinstance(leaf, Column):
        return _resolve_column(replace(leaf, shape=shape), kind)
    family = key_family(kind, name)
    if isinstance(leaf, Hashed):
        if len({family, leaf.family} - {""}) > 1:
            raise DataError(
                f"column {name!r} was fitted with {leaf.family} keys, but is {kind} here, which "
                "would hash differently. Cast the column, or fit the features again."
            )
        return replace(
            leaf, shape=shape, unit=_frozen_unit(leaf, kind), family=leaf.family or family
        )
    has_values = leaf.vocabulary is not None and len(leaf.values) > 0
    if has_values and family not in ("", key_family(leaf.values.type, name)):
        raise DataError(
            f"column {name!r} is {kind}, but its vocabulary holds {leaf.values.type}. "
            "Cast the column, or fit the features again."
        )
    return replace(leaf, shape=shape)


def _frozen_unit(leaf: Column | Hashed, kind: pa.DataType) -> str:
    unit = arrow.time_unit(kind)
    if leaf.unit is None:
        return unit
    if not types.is_null(kind) and unit.partition("[")[0] != leaf.unit.partition("[")[0]:
        raise DataError(
            f"column {leaf.column!r} was fitted as {leaf.unit or 'something other than a time'}, "
            f"but is {kind} here. Cast the column, or fit the features again."
        )
    return leaf.unit


def _resolve_column(leaf: Column, kind: pa.DataType) -> Column:
    own_dtype = _own_dtype(kind, leaf.column)
    dtype, unit = leaf.dtype or own_dtype, _frozen_unit(leaf, kind)
    fill = leaf.fill
    if unit and not isinstance(fill, int | float | None):
        try:
            fill = int(arrow.numbers(pa.array([fill]).cast(arrow.time_type(unit, kind)))[0])
        except (pa.ArrowException, TypeError, ValueError) as error:
            raise DataError(f"the fill of {leaf.column!r} is not a {unit}: {error}") from error
    return replace(leaf, dtype=dtype, unit=unit, fill=_checked_fill(fill, dtype, leaf.column))


def _own_dtype(kind: pa.DataType, name: str) -> str:
    if types.is_boolean(kind) or types.is_integer(kind) or types.is_floating(kind):
        return arrow.numpy_type(kind).name
    if types.is_decimal(kind) or types.is_null(kind):
        return "float64"
    if unit := arrow.time_unit(kind):
        return "int32" if unit == "date" else "int64"
    if arrow.is_text(kind):
        remedy = f"Use rl.vocab({name!r}) or rl.hashed({name!r}, buckets)."
    elif types.is_struct(kind) and kind.num_fields:
        remedy = f"Name one of its fields, such as {name + '.' + kind.field(0).name!r}."
    elif arrow.is_variable_list(kind):
        remedy = "A feature can have one level of lists, through rl.ragged and outside a stack."
    else:
        remedy = "Dataset.to_arrow gives it as it is."
    raise DataError(f"column {name!r} holds {kind}, not numbers. {remedy}")


def _checked_fill(fill: Any, dtype: str, name: str) -> float | None:
    """The fill in one spelling, so that equal features compare equal. NaN is the default."""
    if fill is None:
        return None
    if not isinstance(fill, int | float) or np.array(fill).dtype == object:
        raise ArgumentTypeError(f"the fill of {name!r} must be a number of 64 bits, not {fill!r}")
    cast(np.array([fill]), dtype, f"the fill of {name!r}")
    if not is_float(dtype):
        return int(fill)
    return None if math.isnan(fill) else float(fill)


def _resolve_stack(stack: Stack, columns: Columns) -> Stack:
    members = []
    for leaf in (leaf for given in stack.leaves for leaf in _expand_glob(given, columns)):
        if isinstance(leaf, Column):
            fill = stack.fill if leaf.fill is None else leaf.fill
            leaf = replace(leaf, dtype=leaf.dtype or stack.dtype, fill=fill)
        leaf = _resolve_leaf(leaf, columns)
        if leaf.shape:
            raise DataError(
                f"a stack holds one value from each column, but {_label(leaf)} has rows of "
                f"{leaf.shape}. Make it a feature of its own."
            )
        members.append(leaf)
    dtype = stack.dtype or members[0].dtype
    for leaf in members:
        if leaf.dtype != dtype and stack.dtype is None:
            raise DataError(
                f"a stack mixes {dtype} ({_label(members[0])}) with {leaf.dtype} ({_label(leaf)}). "
                "Give it a dtype."
            )
        if leaf.dtype != dtype and leaf.dtype == BFLOAT16:
            raise DataError(f"{_label(leaf)} is bfloat16, so its stack must be too")
    return Stack(tuple(members), dtype)


def _expand_glob(leaf: Leaf, columns: Columns) -> Iterator[Leaf]:
    if not isinstance(leaf, Column) or leaf.shape is not None or leaf.column in columns:
        yield leaf
        return
    pattern = leaf.column
    matches = [
        name
        for name in columns
        if fnmatch.fnmatchcase(name, pattern)
        and len(columns.path(name)) <= pattern.count(".") + 1
        and not name.startswith(PANDAS_INDEX)
    ]
    if not matches and set(pattern) & set("*?["):
        raise UnknownNameError(f"no column matches {pattern!r}. There are {list(columns)[:20]}.")
    yield from (replace(leaf, column=name) for name in matches or [pattern])


def _label(leaf: Leaf) -> str:
    return "the row index" if isinstance(leaf, RowIndex) else repr(leaf.column)
