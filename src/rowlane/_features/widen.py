"""The narrowest Arrow type that holds every value of two others."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
from pyarrow import types

from rowlane._features.arrow import (
    is_floating,
    is_text,
    is_variable_list,
    numpy_type,
    time_type,
    time_unit,
)
from rowlane._features.sparse.column import SparseType, is_sparse

_STEPS = ("s", "ms", "us", "ns")


def widen(first: pa.DataType, second: pa.DataType, *, checked: bool = False) -> pa.DataType | None:
    """The common type, or None if every candidate would lose something.

    If the values will be `checked` as they are cast, 64-bit integers may become float64.
    """
    if first == second or types.is_null(second):
        return first
    if types.is_null(first):
        return second
    if types.is_dictionary(first):
        return widen(first.value_type, second, checked=checked)
    if types.is_dictionary(second):
        return widen(first, second.value_type, checked=checked)
    pair = first, second
    if all(types.is_integer(kind) or is_floating(kind) for kind in pair):
        return _widen_numbers(first, second, checked)
    if all(map(is_sparse, pair)) and first.shape == second.shape:
        values = widen(first.value_type, second.value_type, checked=checked)
        return None if values is None else SparseType(values, first.shape)
    if all(map(is_text, pair)):
        strings = all(kind in (pa.string(), pa.large_string(), pa.string_view()) for kind in pair)
        return pa.large_string() if strings else pa.large_binary()
    if all(map(time_unit, pair)):
        return _widen_times(*pair)
    if all(map(types.is_decimal, pair)):
        scale = max(kind.scale for kind in pair)
        digits = scale + max(kind.precision - kind.scale for kind in pair)
        if digits > 76:
            return None
        return pa.decimal128(digits, scale) if digits <= 38 else pa.decimal256(digits, scale)
    if all(is_variable_list(kind) or types.is_fixed_size_list(kind) for kind in pair):
        return _widen_lists(first, second, checked)
    if all(map(types.is_struct, pair)):
        members = {field.name: field.type for field in first}
        for field in second:
            known = members.get(field.name, pa.null())
            members[field.name] = widen(known, field.type, checked=checked)
        return None if any(kind is None for kind in members.values()) else pa.struct(members)
    if all(map(types.is_map, pair)):
        key = widen(first.key_type, second.key_type)
        item = widen(first.item_type, second.item_type, checked=checked)
        return None if key is None or item is None else pa.map_(key, item)
    return None


def _widen_numbers(first: pa.DataType, second: pa.DataType, checked: bool) -> pa.DataType | None:
    pair = numpy_type(first), numpy_type(second)
    common = np.promote_types(*pair)
    # NumPy settles for float64 where no type holds both.
    if common.kind == "f" and any(kind.kind != "f" and kind.itemsize == 8 for kind in pair):
        return pa.float64() if checked and any(kind.kind == "f" for kind in pair) else None
    return pa.from_numpy_dtype(common)


def _widen_times(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    if types.is_date(first) and types.is_date(second):
        return pa.date64()
    name, other_name = (time_unit(kind).partition("[")[0] for kind in (first, second))
    zone, other_zone = (getattr(kind, "tz", None) for kind in (first, second))
    if name != other_name or (zone is None) != (other_zone is None):
        return None
    step = max(first.unit, second.unit, key=_STEPS.index)
    if zone != other_zone:  # both are instants, and only print differently
        return pa.timestamp(step, "UTC")
    return time_type(f"{name}[{step}]", first)


def _widen_lists(first: pa.DataType, second: pa.DataType, checked: bool) -> pa.DataType | None:
    inner = widen(first.value_type, second.value_type, checked=checked)
    if inner is None:
        return None
    sizes = {getattr(kind, "list_size", None) for kind in (first, second)}
    if len(sizes) == 1 and None not in sizes:
        return pa.list_(inner, sizes.pop())
    large = types.is_large_list(first) or types.is_large_list(second)
    return pa.large_list(inner) if large else pa.list_(inner)
