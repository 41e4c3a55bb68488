"""A sparse matrix as a column of Arrow: for each row, a list of indices with their values."""

from __future__ import annotations

import json
import math
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from pyarrow import types

from rowlane._features import arrow, bfloat16
from rowlane._features.cast import cast
from rowlane._features.sparse.entries import Entries, check_indices, malformed
from rowlane._system.memory import Array
from rowlane._torch.tensors import BFLOAT16

if TYPE_CHECKING:
    import scipy.sparse

MAX_WIDTH = 2**31 - 1


class SparseType(arrow.CompactType):
    def __init__(self, value_type: pa.DataType, shape: tuple[int, ...]) -> None:
        self.value_type, self.shape, self.width = value_type, shape, math.prod(shape)
        storage = pa.large_list(pa.struct({"index": pa.int32(), "value": value_type}))
        super().__init__(storage, "rowlane.sparse")

    @property
    def plain(self) -> pa.DataType:
        kind = self.value_type
        for length in reversed(self.shape):
            kind = pa.list_(kind, length)
        return kind

    def expanded(self, array: pa.Array) -> pa.Array:
        entries = entries_of(array)
        flat = np.zeros(len(array) * self.width, entries.values.dtype)
        flat[entries.cells(self.width)] = entries.values
        dense = self.values_of(flat)
        for axis in range(len(self.shape) - 1, -1, -1):
            kind, length = pa.list_(dense.type, self.shape[axis]), math.prod(self.shape[:axis])
            bitmap = None if axis else array.is_valid().buffers()[1]
            dense = pa.Array.from_buffers(kind, len(array) * length, [bitmap], children=[dense])
        return dense

    def values_of(self, numbers: Array, present: Array | None = None) -> pa.Array:
        """The reverse of `arrow.numbers`."""
        if self.value_type == bfloat16.TYPE:
            numbers = cast(numbers, BFLOAT16, "a sum of repeated entries")
        buffers = arrow.from_numpy(numbers, present).buffers()
        return pa.Array.from_buffers(self.value_type, len(numbers), buffers)

    def array_of(self, entries: Entries, present: Array | None = None) -> pa.Array:
        indices = arrow.from_numpy(entries.positions.astype(np.int32, copy=False))
        fields = list(self.storage_type.value_type)
        items = pa.StructArray.from_arrays([indices, self.values_of(entries.values)], fields=fields)
        nulls = None if present is None else arrow.from_numpy(~present)
        offsets = arrow.from_numpy(entries.offsets)
        return self.wrap_array(pa.LargeListArray.from_arrays(offsets, items, mask=nulls))

    def __eq__(self, other: object) -> bool:
        """pyarrow's own would overlook the shape."""
        is_alike = isinstance(other, SparseType) and self.shape == other.shape
        return is_alike and super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((self.value_type, self.shape))

    def __str__(self) -> str:
        return f"sparse<{self.value_type}>{list(self.shape)}"

    def __arrow_ext_serialize__(self) -> bytes:
        return json.dumps({"shape": self.shape}).encode()

    @classmethod
    def __arrow_ext_deserialize__(cls, storage: pa.DataType, saved: bytes) -> SparseType:
        shape, values = tuple(json.loads(saved)["shape"]), storage.value_type["value"].type
        kind = cls(values, shape)
        is_number = types.is_boolean(values) or types.is_integer(values)
        is_shape = shape and all(type(one) is int and 0 <= one <= MAX_WIDTH for one in shape)
        is_valid = (is_number or arrow.is_floating(values)) and is_shape and kind.width <= MAX_WIDTH
        if not is_valid or kind.storage_type != storage:
            raise ValueError(f"{storage} with rows of {shape} is no sparse matrix")
        return kind

    def __arrow_ext_class__(self) -> type[SparseArray]:
        return SparseArray

    def __arrow_ext_scalar_class__(self) -> type[SparseRow]:
        return SparseRow


class SparseArray(pa.ExtensionArray):  # type: ignore[misc]
    def to_scipy(self) -> scipy.sparse.csr_array:
        """A copy, as `[rows, width]`. SciPy has no floats of 16 bits, so those are float32."""
        import scipy.sparse

        offsets, positions, values = entries_of(self)
        values = values.astype(np.float32) if values.dtype == np.float16 else values
        shape = len(self), self.type.width
        return scipy.sparse.csr_array((values, positions, offsets), shape, copy=True)


class SparseRow(pa.ExtensionScalar):  # type: ignore[misc]
    def as_py(self, **options: object) -> object:
        """The dense row."""
        if not self.is_valid:
            return None
        dense = arrow.elements(self.type.wrap_array(pa.repeat(self.value, 1)), self.type.shape)
        return arrow.numbers(dense).reshape(self.type.shape).tolist()


def is_sparse(kind: pa.DataType) -> bool:
    return isinstance(kind, SparseType)


def lengths_of(array: pa.Array) -> Array:
    """How many entries each row has stored."""
    counted = array.storage.value_lengths()
    return arrow.zero_nulls(arrow.numbers(counted), arrow.validity(counted))


def checked_items(array: pa.Array, subject: str) -> tuple[Array, pa.Array]:
    """The indices and values of all rows. A file may hold anything."""
    indices, values = array.storage.flatten().flatten()
    if indices.null_count or values.null_count:
        raise malformed(subject, "it has null entries")
    check_indices(positions := arrow.numbers(indices), array.type.width, subject, "columns")
    return positions, values


def entries_of(array: pa.Array) -> Entries:
    """Tidy ones. A null row has none."""
    positions, values = checked_items(array, "a column")
    offsets = np.append(0, lengths_of(array).cumsum())
    return Entries(offsets, positions, arrow.numbers(values)).tidy(array.type.width, "a column")


pa.register_extension_type(SparseType(pa.float32(), (1,)))
