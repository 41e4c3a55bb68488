"""Which columns the page loop can decode, and how their leaves make them up."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types

from rowlane._decode.plan import sign_bit
from rowlane._features import arrow, bfloat16
from rowlane._formats.parquet.cpu import records
from rowlane._formats.parquet.cpu.levels import DEEPEST_LEVEL
from rowlane._formats.parquet.footer import Footer
from rowlane._formats.reader import with_plain_layouts
from rowlane._system.memory import Array

_PHYSICAL_TYPES = "BOOLEAN", "INT32", "INT64", "INT96", "FLOAT", "DOUBLE", "BYTE_ARRAY"
_FIXED_LENGTH = len(_PHYSICAL_TYPES)
_TEXT_OFFSET_BYTES = {pa.string(): 4, pa.binary(): 4, pa.large_string(): 8, pa.large_binary(): 8}
_WORD = np.dtype(np.int64)


class Leaf(NamedTuple):
    """A physical column. It begins with the fields of `records.Leaf`."""

    form: int
    stored_size: int
    size: int
    sign_bit: int
    value_level: int
    item_level: int
    list_size: int
    is_nested: bool
    number: int
    column: str
    physical_type: int
    kind: pa.DataType
    dtype: np.dtype


class Shape(NamedTuple):
    """A column, or something within one: a struct, a list, or else just its leaf."""

    kind: pa.DataType
    level: int | None
    """The definition level from which it is not null. None if it never is."""
    children: tuple[Shape, ...]
    leaves: tuple[Leaf, ...]
    has_categories: bool = False
    """Whether it is a dictionary in the schema, which we decode as plain strings."""


class _UnsupportedError(Exception):
    pass


def leaf_count(kind: pa.DataType) -> int:
    if isinstance(kind, pa.BaseExtensionType):
        return leaf_count(kind.storage_type)
    return sum(leaf_count(kind.field(at).type) for at in range(kind.num_fields)) or 1


def shape_of(field: pa.Field, numbers: range, footer: Footer) -> Shape | None:
    """Of a column whose leaves have these numbers."""
    kind = with_plain_layouts(field.type)
    place = _Place(iter(numbers), footer, field.name)
    try:
        if types.is_dictionary(kind) and kind.value_type in _TEXT_OFFSET_BYTES:
            return _shape(kind.value_type, field.nullable, place)._replace(has_categories=True)
        return _shape(kind, field.nullable, place)
    except _UnsupportedError:
        return None


def agrees_with_footer(leaves: list[Leaf], footer: Footer) -> Array:
    """For each of these leaves and each row group: whether the page loop may try its chunk."""
    numbers = [leaf.number for leaf in leaves]
    claims, rows = footer.claims[numbers], np.array(footer.group_rows, np.int64)
    facts = [(one.physical_type, one.value_level, one.item_level, one.list_size) for one in leaves]
    physical_type, value_level, item_level, list_size = np.array(facts).reshape(-1, 4).T[..., None]
    slots, is_list = claims["slots"], item_level > 0
    agrees = footer.is_plausible[numbers] & (claims["type"] == physical_type)
    agrees &= np.where(
        is_list & (list_size == 0), slots >= rows, slots == rows * (list_size + ~is_list)
    )
    for name, greatest in ("definition_levels", value_level), ("repetition_levels", is_list):
        agrees &= (claims[name] <= 0) | (claims[name] == greatest + 1)
    return agrees


class _Place(NamedTuple):
    """Where in a column a walk has got to."""

    numbers: Iterator[int]
    footer: Footer
    column: str
    level: int = 0
    item_level: int = 0
    list_size: int = 0
    is_nested: bool = False


def _shape(kind: pa.DataType, nullable: bool, place: _Place) -> Shape:
    level = place.level + nullable
    if kind.num_fields == 0:
        return Shape(kind, level if nullable else None, (), (_leaf(kind, level, place),))
    inner = place._replace(level=level, is_nested=True)
    if place.item_level or level >= DEEPEST_LEVEL - 1:
        raise _UnsupportedError
    if not types.is_struct(kind):
        is_fixed = types.is_fixed_size_list(kind)
        # A null list has one slot, so the number of slots shows that there is none only from 2 on.
        if not (
            kind.list_size > 1 if is_fixed else types.is_list(kind) or types.is_large_list(kind)
        ):
            raise _UnsupportedError
        size = kind.list_size if is_fixed else 0
        inner = inner._replace(level=level + 1, item_level=level + 1, list_size=size)
    fields = map(kind.field, range(kind.num_fields))
    children = tuple(_shape(field.type, field.nullable, inner) for field in fields)
    leaves = tuple(leaf for child in children for leaf in child.leaves)
    return Shape(kind, level if nullable else None, children, leaves)


def _leaf(kind: pa.DataType, level: int, place: _Place) -> Leaf:
    number = next(place.numbers)
    described = place.footer.leaves.column(number)
    name, is_list = described.physical_type, place.item_level > 0
    if (described.max_definition_level, described.max_repetition_level) != (level, is_list):
        raise _UnsupportedError
    physical_type = _PHYSICAL_TYPES.index(name) if name in _PHYSICAL_TYPES else _FIXED_LENGTH
    form, stored_size, stored, dtype = _storage(kind, name, described.length)
    in_pages = form, stored_size, stored.itemsize, sign_bit(stored)
    nesting = level, place.item_level, place.list_size, place.is_nested
    return Leaf(*in_pages, *nesting, number, place.column, physical_type, kind, dtype)


@functools.lru_cache
def _storage(kind: pa.DataType, physical: str, length: int) -> tuple[int, int, np.dtype, np.dtype]:
    """A value's form and least size in a page, its type once decoded, and its own type."""
    if physical == "BYTE_ARRAY" and kind in _TEXT_OFFSET_BYTES:
        offsets = np.dtype(f"i{_TEXT_OFFSET_BYTES[kind]}")
        return records.TEXT, 4, offsets, offsets
    size = {"INT32": 4, "INT64": 8, "FLOAT": 4, "DOUBLE": 8, "BOOLEAN": 1}.get(physical, length)
    if kind == bfloat16.TYPE:
        if physical == "FIXED_LEN_BYTE_ARRAY" and size == kind.byte_width:
            return records.FLOATS, size, bfloat16.BITS, bfloat16.BITS
    elif types.is_decimal(kind):
        if kind.byte_width >= 8 and physical in ("INT32", "INT64"):
            return records.INTEGERS, size, np.dtype(f"i{size}"), _WORD
        if kind.byte_width >= 8 and physical == "FIXED_LEN_BYTE_ARRAY" and 0 < size <= 8:
            return records.BIG_ENDIAN, size, _WORD, _WORD
    elif physical not in ("INT96", "BYTE_ARRAY") and arrow.is_number(kind):
        dtype = arrow.numpy_type(kind)
        if physical == "INT32" and types.is_integer(kind) and dtype.itemsize < size:
            return records.INTEGERS, size, np.dtype(np.int32), dtype
        if dtype.itemsize == size:
            forms = {"b": records.BOOLS, "f": records.FLOATS}
            return forms.get(dtype.kind, records.INTEGERS), size, dtype, dtype
    raise _UnsupportedError
