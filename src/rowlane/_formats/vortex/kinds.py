"""Vortex's logical types, and their Arrow forms."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rowlane._decode.plan import DamagedError
from rowlane._formats.vortex.wire import I8, U8, U32, Allowance, FlatTable

NULL, BOOL, PRIMITIVE, DECIMAL, UTF8, BINARY, STRUCT, LIST, EXTENSION, FIXED_LIST = range(1, 11)
TIME_UNITS = "ns", "us", "ms", "s", "days"
MAX_FIXED_SIZE = 1 << 24


class VortexType(NamedTuple):
    arrow: pa.DataType
    dtype: np.dtype | None = None
    """What a lane holds, if the values are numbers."""
    children: tuple[VortexType | None, ...] = ()
    """None stands for a type that only vortex-data knows."""
    nullable: bool = False

    @property
    def row_bytes(self) -> int:
        """About the least that a decoded value takes."""
        if self.dtype is not None:
            return self.dtype.itemsize
        inner = sum(child.row_bytes for child in self.children if child)
        return inner * getattr(self.arrow, "list_size", 1) or 16

    def child(self, number: int) -> VortexType:
        found = self.children[number]
        assert found is not None
        return found


_PTYPES = [
    VortexType(pa.from_numpy_dtype(name), np.dtype(name))
    for name in ("u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8")
]
_BY_DTYPE = {kind.dtype: kind for kind in _PTYPES}
FLAG, INT64, UINT64 = VortexType(pa.bool_(), np.dtype(bool)), _PTYPES[7], _PTYPES[3]


def integer_ptype(number: int) -> VortexType:
    if number >= 8:
        raise DamagedError(f"type number {number} is not that of an integer")
    return _PTYPES[number]


def primitive(letter: str, size: int) -> VortexType:
    return _BY_DTYPE[np.dtype(f"{letter}{size}")]


def parse_columns(
    dtype: FlatTable, allowance: Allowance
) -> tuple[list[str], list[VortexType | None], bool]:
    """The names and types of a table's columns, and whether a whole row can be null."""
    if dtype.number(0, U8) != STRUCT:
        raise DamagedError("it holds a single array, not a table with named columns")
    return *_fields(dtype.table(1), allowance, 0), bool(dtype.table(1).number(2, U8))


def _fields(
    body: FlatTable, allowance: Allowance, depth: int
) -> tuple[list[str], list[VortexType | None]]:
    names = list(body.strings(0, allowance))
    if len(names) != len(body.pointers(1)):
        raise DamagedError("a struct has more names than fields, or fewer")
    return names, [_parse(field, allowance, depth + 1) for field in body.tables(1)]


def _parse(dtype: FlatTable, allowance: Allowance, depth: int) -> VortexType | None:
    allowance.spend(4, depth)
    tag, body = dtype.number(0, U8), dtype.table(1)

    def made(kind: VortexType, nullable_field: int) -> VortexType:
        return VortexType(*kind[:3], bool(body.number(nullable_field, U8)))

    if tag == NULL:
        return VortexType(pa.null(), nullable=True)
    if tag == BOOL:
        return made(FLAG, 0)
    if tag == PRIMITIVE:
        ptype = body.number(0, U8)
        return made(_PTYPES[ptype], 1) if ptype < len(_PTYPES) else None
    if tag in (UTF8, BINARY):
        return made(VortexType(pa.string() if tag == UTF8 else pa.binary()), 0)
    if tag == DECIMAL:
        precision, scale = body.number(0, U8), body.number(1, I8)
        if not 1 <= precision <= 76:
            raise DamagedError(f"a decimal has {precision} digits")
        decimal = pa.decimal128 if precision <= 38 else pa.decimal256
        return made(VortexType(decimal(precision, scale), INT64.dtype), 2)
    if tag == STRUCT:
        names, children = _fields(body, allowance, depth)
        fields = [field_of(name, kind) for name, kind in zip(names, children, strict=True) if kind]
        return (
            made(VortexType(pa.struct(fields), None, tuple(children)), 2) if all(children) else None
        )
    if tag not in (LIST, FIXED_LIST, EXTENSION):
        return None
    inner = _parse(body.table(1 if tag == EXTENSION else 0), allowance, depth + 1)
    if inner is None:
        return None
    if tag == EXTENSION:
        allowance.spend(len(body.raw(0)) + len(body.raw(2)))
        return _temporal(body.raw(0), body.raw(2), inner)
    size = body.number(1, U32) if tag == FIXED_LIST else -1
    if size > MAX_FIXED_SIZE:
        raise DamagedError(f"its lists have {size} items each, and the limit is {MAX_FIXED_SIZE}")
    lists = VortexType(pa.list_(field_of("item", inner), size), None, (inner,))
    return made(lists, 2 if tag == FIXED_LIST else 1)


def field_of(name: str, kind: VortexType) -> pa.Field:
    return pa.field(name, kind.arrow, kind.nullable)


def _temporal(name: bytes, metadata: bytes, storage: VortexType) -> VortexType | None:
    if not metadata or metadata[0] >= len(TIME_UNITS):
        return None
    unit = TIME_UNITS[metadata[0]]
    if name == b"vortex.date" and unit in ("days", "ms"):
        arrow = pa.date32() if unit == "days" else pa.date64()
    elif name == b"vortex.time" and unit != "days":
        arrow = pa.time32(unit) if unit in ("s", "ms") else pa.time64(unit)
    elif name == b"vortex.timestamp" and unit != "days":
        zone = metadata[3 : 3 + int.from_bytes(metadata[1:3], "little")]
        arrow = pa.timestamp(unit, zone.decode() or None)
    else:
        return None
    is_usual = storage.arrow == primitive("i", arrow.byte_width).arrow
    return storage._replace(arrow=arrow) if is_usual else None
