"""Arrow types and arrays, taken apart into what kernels read.

Buffers are viewed directly: pyarrow's own conversions import pandas, which takes longer than a
first batch.
"""

from __future__ import annotations

import datetime
import math
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
from pyarrow import types

from rowlane._errors import DataError
from rowlane._features import bfloat16
from rowlane._system.memory import Array, bits

_OFFSET_BYTES = {pa.string(): 4, pa.binary(): 4, pa.large_string(): 8, pa.large_binary(): 8}
_TEXT_IDS = {one.id for one in (*_OFFSET_BYTES, pa.string_view(), pa.binary_view(), pa.binary(1))}


class CompactType(pa.ExtensionType):  # type: ignore[misc]
    """One of ours, whose values take far more memory once they are expanded."""

    @property
    def plain(self) -> pa.DataType:
        raise NotImplementedError

    def expanded(self, array: pa.Array) -> pa.Array:
        """As `plain`."""
        raise NotImplementedError


def is_text(kind: pa.DataType) -> bool:
    """Strings and bytes."""
    return kind.id in _TEXT_IDS


def is_floating(kind: pa.DataType) -> bool:
    """Arrow's own floats, and bfloat16."""
    return types.is_floating(kind) or kind == bfloat16.TYPE


def is_number(kind: pa.DataType) -> bool:
    """Whether values have a numeric form, as bools and times do."""
    tests = types.is_boolean, types.is_integer, is_floating, types.is_decimal, time_unit
    return any(test(kind) for test in tests)


def is_variable_list(kind: pa.DataType) -> bool:
    return isinstance(
        kind, pa.ListType | pa.LargeListType | pa.ListViewType | pa.LargeListViewType
    ) and not types.is_map(kind)


def plain_type(kind: pa.DataType) -> pa.DataType:
    """The type of the values, whatever their encoding."""
    if isinstance(kind, pa.FixedShapeTensorType) or kind == bfloat16.TYPE:
        return kind
    if isinstance(kind, pa.Bool8Type):
        return pa.bool_()
    if isinstance(kind, CompactType):
        return kind.plain
    if isinstance(kind, pa.BaseExtensionType):
        return plain_type(kind.storage_type)
    if isinstance(kind, pa.DictionaryType | pa.RunEndEncodedType):
        return plain_type(kind.value_type)
    return kind


def element_type(
    kind: pa.DataType, expected: tuple[int, ...] = ()
) -> tuple[pa.DataType, tuple[int, ...]]:
    """The type inside any nesting of fixed-size lists, and the shape that they make.

    Plain lists and nulls count too, as far as a shape is `expected`.
    """
    kind = plain_type(kind)
    if isinstance(kind, pa.FixedShapeTensorType):
        return kind.value_type, tuple(kind.shape)
    if types.is_fixed_size_list(kind) or (expected and is_variable_list(kind)):
        inner, shape = element_type(kind.value_type, expected[1:])
        return inner, (kind.list_size if types.is_fixed_size_list(kind) else expected[0], *shape)
    return kind, expected if types.is_null(kind) else ()


def type_name(kind: pa.DataType) -> str:
    """For people: fixed-size lists as a shape, as in float16[4, 768]."""
    shape = []
    while types.is_fixed_size_list(kind):
        shape.append(kind.list_size)
        kind = kind.value_type
    if kind == bfloat16.TYPE:
        return f"bfloat16{shape or ''}"
    return (
        f"float{kind.bit_width}{shape}"
        if shape and types.is_floating(kind)
        else f"{kind}{shape or ''}"
    )


def time_unit(kind: pa.DataType) -> str:
    """What the integers of a temporal type count. Empty for other types."""
    if types.is_date(kind):
        return "date"
    for name, test in (
        ("timestamp", types.is_timestamp),
        ("time", types.is_time),
        ("duration", types.is_duration),
    ):
        if test(kind):
            return f"{name}[{kind.unit}]"
    return ""


def has_zone(kind: pa.DataType) -> bool | None:
    """None for all but timestamps."""
    return kind.tz is not None if types.is_timestamp(kind) else None


def time_type(unit: str, like: pa.DataType) -> pa.DataType:
    """The type that counts in `unit`, in the time zone of `like`."""
    name, _, step = unit.removesuffix("]").partition("[")
    if name == "timestamp":
        return pa.timestamp(step, getattr(like, "tz", None))
    if name == "time":
        return pa.time32(step) if step in ("s", "ms") else pa.time64(step)
    return pa.duration(step) if name == "duration" else pa.date32()


def in_unit(array: pa.Array, unit: str, column: str) -> pa.Array:
    """Times converted to `unit` without loss."""
    if not unit or array.type == (target := time_type(unit, array.type)):
        return array
    try:
        return array.cast(target)
    except pa.ArrowException as error:
        raise DataError(
            f"column {column!r} cannot become {target} without loss: {error}. "
            "Round the times, or fit the features again."
        ) from error


def decoded(array: pa.Array, *, keep_dictionary: bool = False) -> pa.Array:
    """The array without its dictionary, run or extension encoding. bfloat16 stays as it is."""
    kind = array.type
    if isinstance(kind, pa.Bool8Type):
        return array.storage.cast(pa.bool_())
    if isinstance(kind, CompactType):  # which is kept as a dictionary is
        return array if keep_dictionary else kind.expanded(array)
    if isinstance(kind, pa.BaseExtensionType) and kind != bfloat16.TYPE:
        return decoded(array.storage, keep_dictionary=keep_dictionary)
    if types.is_run_end_encoded(kind):
        import pyarrow.compute as pc

        return decoded(pc.run_end_decode(array))
    if types.is_dictionary(kind) and not keep_dictionary:
        return decoded(array.dictionary_decode())
    return array


class LengthError(DataError):
    """A list has another length than its shape gives it."""

    row: int
    """In the array that was taken apart."""


def elements(array: pa.Array, shape: tuple[int, ...]) -> pa.Array:
    """Lists of that shape laid end to end. A null list gives nulls; a dictionary is kept."""
    rows, array = len(array), decoded(array, keep_dictionary=not shape)
    for size in shape:
        if types.is_fixed_size_list(array.type):
            array = decoded(_fixed_items(array))
        elif is_variable_list(array.type):
            array = decoded(_plain_items(array, size, rows))
    return pa.nulls(rows * math.prod(shape)) if types.is_null(array.type) else array


def _fixed_items(lists: pa.Array) -> pa.Array:
    size, present = lists.type.list_size, validity(lists)
    items = lists.values.slice(lists.offset * size, len(lists) * size)
    if present is None:
        return items
    return items.take(from_numpy(np.arange(len(items)), np.repeat(present, size)))


def _plain_items(lists: pa.Array, size: int, rows: int) -> pa.Array:
    lengths, present = numbers(lists.value_lengths()), validity(lists)
    if (is_other := zero_nulls(lengths != size, present)).any():
        first = int(is_other.argmax())
        error = LengthError(f"a list of {lengths[first]} items where its shape needs {size}")
        error.row = first // (len(lists) // rows)
        raise error
    if present is None:
        return lists.flatten()
    filled = np.repeat(present, size)
    return lists.flatten().take(from_numpy(filled.cumsum() - 1, filled))


def validity(array: pa.Array) -> Array | None:
    """True where a value is present, or None if all are."""
    if array.null_count == 0:
        return None
    if types.is_null(array.type):
        return np.zeros(len(array), bool)
    return _unpack_bits(array.buffers()[0], array.offset, len(array))


def validity_without_nan(array: pa.Array) -> Array | None:
    """As `validity`, if NaN is null too."""
    present = validity(array)
    if not is_floating(array.type) or not (is_nan := np.isnan(numbers(array))).any():
        return present
    return ~is_nan if present is None else present & ~is_nan


def are_true(flags: pa.Array) -> Array:
    present = validity(flags)
    return numbers(flags) if present is None else numbers(flags) & present


def zero_nulls(values: Array, present: Array | None) -> Array:
    """Arithmetic on the bits: scattered nulls would make a branch for each value mispredict."""
    return values if present is None else (bits(values) * present).view(values.dtype)


def numpy_type(kind: pa.DataType) -> np.dtype[np.generic]:
    """The type of `numbers`, which for all but bools and bfloat16 is that of the buffer."""
    if kind == bfloat16.TYPE:
        return np.dtype(np.float32)
    if types.is_boolean(kind):
        return np.dtype(bool)
    letter = "f" if types.is_floating(kind) else "u" if types.is_unsigned_integer(kind) else "i"
    return np.dtype(f"{letter}{kind.byte_width}")


def numbers(array: pa.Array) -> Array:
    """The values of a bool, number or time array. Those under nulls are arbitrary."""
    if array.type == bfloat16.TYPE:
        return bfloat16.widened(bfloat16.bits_of(array))
    dtype = numpy_type(array.type)
    if len(array) == 0:
        return np.empty(0, dtype)
    data = array.buffers()[1]
    if dtype.kind == "b":
        return _unpack_bits(data, array.offset, len(array))
    return np.frombuffer(data, dtype, len(array), array.offset * dtype.itemsize)


def text_buffers(array: pa.Array) -> tuple[Array, Array]:
    """The int32 or int64 offsets and the bytes of a string or binary array."""
    if len(array) == 0:
        return np.zeros(1, np.int64), np.empty(0, np.uint8)
    if array.type not in _OFFSET_BYTES:
        array = array.cast(pa.large_binary())
    (_, offsets, data), size = array.buffers(), _OFFSET_BYTES[array.type]
    return (
        np.frombuffer(offsets, f"i{size}", len(array) + 1, array.offset * size),
        np.frombuffer(data or b"", np.uint8),
    )


def from_numpy(values: Array, present: Array | None = None) -> pa.Array:
    """Bools or numbers as an Arrow array, null where `present` is false."""
    data = (
        _pack_bits(values) if values.dtype == bool else pa.py_buffer(np.ascontiguousarray(values))
    )
    buffers = [None if present is None else _pack_bits(present), data]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def from_python(values: Iterable[object]) -> pa.Array:
    """`pa.array`, which by itself reads 3 of `timedelta64[10s]` as 3 s, and a set in any order."""
    if isinstance(values, np.ndarray) and values.dtype != object:
        return pa.array(unambiguous(values))
    values = list(values) if isinstance(values, Iterator) else values
    kind = (array := pa.array(values)).type
    if types.is_timestamp(kind):
        times = (one for one in values if isinstance(one, datetime.datetime))
        if len({one.tzinfo is None for one in times}) > 1:
            raise TypeError("only some of its times have a zone")
    inner = kind.value_type if types.is_list(kind) else kind
    if types.is_temporal(inner) or types.is_nested(inner) or (inner != kind and holds_sets(values)):
        return pa.array([unambiguous(value) for value in values])
    return array


def holds_sets(values: Iterable[object]) -> bool:
    return not {set, frozenset}.isdisjoint(map(type, values))


def unambiguous(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "mM":
        unit, multiple = np.datetime_data(value.dtype.str)
        plain = value if multiple == 1 else value.astype(f"{value.dtype.kind}8[{unit}]")
        if multiple > 1 and not np.array_equal(plain.astype(value.dtype), value, equal_nan=True):
            raise OverflowError(f"its times of {value.dtype} do not fit {plain.dtype}")
        if unit == "D" and value.dtype.kind == "M":
            days = np.asarray(plain)[~np.isnat(plain)].astype(np.int64)
            if (days != days.astype(np.int32)).any():  # pyarrow would wrap them round
                raise OverflowError("its dates lie beyond 32 bits of days")
        return plain
    if isinstance(value, dict):
        return {key: unambiguous(inner) for key, inner in value.items()}
    if isinstance(value, set | frozenset):
        value = sorted(value, key=lambda item: (item is None, item))
    return [unambiguous(item) for item in value] if isinstance(value, list | tuple) else value


def _pack_bits(flags: Array) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def _unpack_bits(buffer: pa.Buffer, offset: int, count: int) -> Array:
    first, skip = divmod(offset, 8)
    packed = np.frombuffer(buffer, np.uint8, (skip + count + 7) // 8, first)
    return np.unpackbits(packed, bitorder="little")[skip : skip + count].view(bool)
