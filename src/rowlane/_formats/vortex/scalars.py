"""The single values in encodings' metadata: constants, fills and references."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from rowlane._decode import plan
from rowlane._decode.columns import TEXTS, Coded, Decoded, Dictionary, Numbers, Planned, bitmap
from rowlane._decode.nested import FixedLists, Struct, VariableLists
from rowlane._decode.plan import DamagedError
from rowlane._formats.vortex.kinds import FLAG, INT64, VortexType
from rowlane._formats.vortex.wire import Allowance, Message

NULL, BOOL, SIGNED, UNSIGNED, FLOAT32, FLOAT64, STRING, BYTES, LIST, FLOAT16 = range(1, 11)
_FLOATS = {2: FLOAT16, 4: FLOAT32, 8: FLOAT64}
_NULL_SCALAR = Message(bytes([NULL << 3, 0]))


def integer(scalar: Message) -> int:
    if SIGNED in scalar.numbers:
        return scalar[SIGNED] >> 1 ^ -(scalar[SIGNED] & 1)
    if UNSIGNED in scalar.numbers:
        return scalar[UNSIGNED]
    raise DamagedError("a scalar should be an integer, and is not")


def fitting(value: int, dtype: np.dtype[np.generic]) -> int:
    span = 1 << 8 * dtype.itemsize
    if not 0 <= value + (span // 2 if dtype.kind == "i" else 0) < span:
        raise DamagedError(f"{value} does not fit {dtype}")
    return value


def number(scalar: Message, kind: VortexType) -> int | None:
    """What a lane would hold, or None for a null. A decimal may be too wide for one."""
    assert kind.dtype is not None
    if NULL in scalar.numbers:
        return None
    if BYTES in scalar.blobs and pa.types.is_decimal(kind.arrow):
        return int.from_bytes(scalar.blob(BYTES)[: kind.arrow.byte_width], "little", signed=True)
    if kind.dtype.kind in "iu":
        return fitting(integer(scalar), kind.dtype)
    field = BOOL if kind.dtype.kind == "b" else _FLOATS[kind.dtype.itemsize]
    if field == FLOAT16 and UNSIGNED in scalar.numbers:  # as older writers had it
        field = UNSIGNED
    if field not in scalar.numbers or scalar[field] >> 8 * kind.dtype.itemsize:
        raise DamagedError(f"a scalar is not {kind.arrow}")
    return min(scalar[field], 1) if field == BOOL else scalar[field]


def repeated(scalar: Message, kind: VortexType, length: int, allowance: Allowance) -> Planned:
    if kind.dtype is not None:
        value = number(scalar, kind)
        if value is None or not pa.types.is_decimal(kind.arrow) or value == plan.word(value):
            valid = plan.sequence(length, 0) if value is None else None
            return Numbers(kind.arrow, kind.dtype, plan.sequence(length, value or 0), valid)
    codes = Numbers(INT64.arrow, np.dtype(np.int64), plan.sequence(length, 0))
    return Coded(codes, Dictionary(_column([scalar], kind, allowance)))


def _column(scalars: Sequence[Message], kind: VortexType, allowance: Allowance) -> Planned:
    allowance.spend(8 * len(scalars))  # each is an object here, and later a value
    present = np.array([NULL not in scalar.numbers for scalar in scalars], bool)
    if pa.types.is_null(kind.arrow):
        return Decoded(pa.nulls(len(scalars)))
    if kind.dtype is not None:
        size = kind.arrow.byte_width if pa.types.is_decimal(kind.arrow) else kind.dtype.itemsize
        values = ((number(scalar, kind) or 0) % 256**size for scalar in scalars)
        data = b"".join(value.to_bytes(size, "little") for value in values)
        buffers = [bitmap(np.frombuffer(data, bool)) if kind.dtype == bool else pa.py_buffer(data)]
    elif kind.arrow in TEXTS:
        texts = [scalar.blob(STRING) or scalar.blob(BYTES) for scalar in scalars]
        offsets = np.cumsum([0, *map(len, texts)], dtype=np.int32)
        buffers = [pa.py_buffer(offsets), pa.py_buffer(b"".join(texts))]
    else:
        valid = Numbers(FLAG.arrow, present.dtype, plan.from_array(present))
        return _nested(scalars, kind, valid, allowance)
    array = pa.Array.from_buffers(kind.arrow, len(scalars), [bitmap(present), *buffers])
    array.validate(full=True)
    return Decoded(array)


def _nested(
    scalars: Sequence[Message], kind: VortexType, valid: Numbers, allowance: Allowance
) -> Planned:
    is_struct = pa.types.is_struct(kind.arrow)
    size = len(kind.children) if is_struct else getattr(kind.arrow, "list_size", None)
    allowance.spend(8 * len(scalars) * (size or 0))
    rows = [
        [_NULL_SCALAR] * (size or 0) if NULL in one.numbers else Message(one.blob(LIST)).messages(1)
        for one in scalars
    ]
    if size is not None and any(len(row) != size for row in rows):
        raise DamagedError(f"a scalar is not {kind.arrow}")
    if is_struct:
        fields = [
            _column([row[at] for row in rows], kind.child(at), allowance)
            for at in range(len(kind.children))
        ]
        return Struct(kind.arrow, len(rows), fields, valid)
    items = _column([item for row in rows for item in row], kind.child(0), allowance)
    if size is not None:
        return FixedLists(kind.arrow, len(rows), items, valid)
    return VariableLists(
        kind.arrow, items, plan.from_array(np.cumsum([0, *map(len, rows)])), None, valid
    )
