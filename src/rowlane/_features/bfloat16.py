"""bfloat16, which neither Arrow nor NumPy has: the upper half of a float32."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from rowlane._features.declared import lists_like
from rowlane._queue.parallel import map_parts
from rowlane._system.memory import Array
from rowlane._system.recycling import pooled
from rowlane._torch.tensors import BFLOAT16

TYPE = pa.opaque(pa.binary(2), "bfloat16", "rowlane")
"""Arrow knows opaque types itself, so a file keeps this one in any process. It is stored as
bytes, so that a library which drops it cannot take the bits for integers."""
BITS = np.dtype(np.uint16)
_VALUES_A_PART = 1 << 20


def is_alike(kind: pa.BaseExtensionType) -> bool:
    """Lance's own type, or ours from a library that stores bytes in another way, as Polars does."""
    if isinstance(kind, pa.OpaqueType):
        return (kind.type_name, kind.vendor_name) == (TYPE.type_name, TYPE.vendor_name)
    return kind.extension_name == "lance.bfloat16"


def from_bits(bits: Array, present: Array | None = None) -> pa.Array:
    """A flat uint16 array as an Arrow array of `TYPE`, null where `present` is false."""
    bitmap = None if present is None else pa.py_buffer(np.packbits(present, bitorder="little"))
    data = pa.py_buffer(np.ascontiguousarray(bits, "<u2"))
    return pa.Array.from_buffers(TYPE, len(bits), [bitmap, data])


def bits_of(array: pa.Array) -> Array:
    """Those under nulls are arbitrary."""
    if len(array) == 0:
        return np.empty(0, BITS)
    return np.frombuffer(array.buffers()[1], BITS, len(array), 2 * array.offset)


def widened_type(kind: pa.DataType) -> pa.DataType:
    """With float32 in its place, also within lists and structs."""
    if kind == TYPE:
        return pa.float32()
    if pa.types.is_struct(kind):
        return pa.struct(field.with_type(widened_type(field.type)) for field in kind)
    is_list = isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    if is_list and not pa.types.is_map(kind):
        return lists_like(kind, kind.value_field.with_type(widened_type(kind.value_type)))
    return kind


def widened(bits: Array) -> Array:
    """As float32. No arithmetic is done on floats, so a NaN keeps its payload."""
    flat, words = bits.reshape(-1), pooled((bits.size,), np.dtype(np.uint32))

    def widen(first: int) -> None:
        part = slice(first, first + _VALUES_A_PART)
        np.left_shift(flat[part], 16, out=words[part], dtype=np.uint32)

    map_parts(widen, range(0, bits.size, _VALUES_A_PART))
    return words.view(np.float32).reshape(bits.shape)


def as_numbers(values: Array, dtype: str | None) -> Array:
    """The values of a feature of any `dtype`, with float32 if they are the bits of bfloat16."""
    return widened(values) if dtype == BFLOAT16 and values.dtype == BITS else values
