"""A dict of arrays, tensors, memmaps or lists."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import cast

import numpy as np
import pyarrow as pa

from rowlane._errors import ArgumentError, ArgumentTypeError, Error
from rowlane._features import arrow, bfloat16
from rowlane._features.ragged import Ragged
from rowlane._features.sparse.matrices import Matrix, is_matrix
from rowlane._formats.memory import polars_frames, sparse
from rowlane._formats.memory.sliced import CONVERSION_ERRORS, SlicedReader, is_a
from rowlane._formats.reader import Reader, size_of
from rowlane._system.memory import Array, bits
from rowlane._torch.tensors import BFLOAT16, dtype_name, host_view, is_tensor
from rowlane._types import Tensor


def accepts(source: object) -> bool:
    return isinstance(source, Mapping)


def open_held(given: Mapping[object, object]) -> Reader:
    columns, unconvertible = {}, {}
    for name, value in given.items():
        if not isinstance(name, str):
            raise ArgumentTypeError(f"a column's name must be a string, not {name!r}")
        column = list(value) if isinstance(value, Iterator) else value
        column = Matrix(value, f"column {name!r}") if is_matrix(value) else column
        _check_is_column(name, column)
        try:
            columns[name] = _sliceable(name, column)
        except CONVERSION_ERRORS as error:
            if isinstance(error, Error):
                raise
            if isinstance(column, Ragged) or not isinstance(column, Sized):
                raise ArgumentTypeError(
                    f"column {name!r} cannot become an Arrow array: {error}"
                ) from error
            columns[name], unconvertible[name] = pa.nulls(len(column)), error
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) != 1:
        raise ArgumentError(f"a dict needs columns of one length, not {lengths}")

    def slicer(names: list[str] | None, start: int, stop: int) -> pa.Table:
        return pa.table({name: _to_arrow(columns[name][start:stop]) for name in names or columns})

    size = sum(map(size_of, columns.values()))
    cuts = [row for one in columns.values() if isinstance(one, sparse.Rows) for row in one.cuts]
    return SlicedReader(max(lengths.values()), size, slicer, unconvertible, cuts)


def from_array(values: Array) -> pa.Array:
    """With its further axes as fixed-size lists."""
    return _to_arrow(_sliceable("", values))


def _check_is_column(name: str, column: object) -> None:
    if is_a(column, "datasets", "Dataset", "IterableDataset"):
        raise ArgumentTypeError(
            f"a DatasetDict holds several tables: open one, as in data[{name!r}]"
        )
    if is_a(column, "anndata.abc", "CSRDataset", "CSCDataset"):
        raise ArgumentTypeError(
            f"column {name!r} is a matrix that lies in a file. Open its rows in batches, as in "
            f"rl.open({{{name!r}: x[at : at + 2000]}} for at in range(0, x.shape[0], 2000))."
        )
    is_single = column is None or isinstance(column, int | float | str | bytes)
    if (
        is_single
        or isinstance(column, Mapping | set | frozenset)
        or getattr(column, "ndim", 1) == 0
    ):
        raise ArgumentTypeError(f"column {name!r} must be an array or a list with a value a row")


def _sliceable(name: str, column: object) -> Array | Tensor | pa.Array:
    """Numbers stay where they are, to be converted a slice at a time. The rest becomes Arrow."""
    if isinstance(column, Ragged):
        return _lists(name, column)
    if isinstance(column, Matrix):
        return sparse.sliceable(column)
    if is_tensor(column) and not (tensor := cast(Tensor, column)).is_complex():
        return tensor.detach().to_dense().resolve_neg()
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    if _is_like_an_array(column):
        return _sliceable_array(np.asanyarray(column))
    cells, dtype = cast(Iterable[object], column), getattr(column, "dtype", None)
    if is_a(column, "polars", "Series"):
        if reason := polars_frames.obstacle(dtype):
            raise TypeError(reason)
    elif dtype == np.dtype(object) and arrow.holds_sets(cells):
        return arrow.from_python(list(cells))
    if hasattr(column, "__arrow_c_stream__"):
        return pa.chunked_array(column)
    return arrow.from_python(cells)


def _is_like_an_array(column: object) -> bool:
    """As those of JAX, h5py and Zarr are. pandas has its own idea of what is null."""
    has_type = isinstance(getattr(column, "dtype", None), np.dtype) and hasattr(column, "__array__")
    return isinstance(column, memoryview) or (
        has_type and not is_a(column, "pandas", "Series", "Index")
    )


def _sliceable_array(values: Array) -> Array | pa.Array:
    if (values.dtype.kind in "biuf" and values.itemsize <= 8) or values.dtype.name == BFLOAT16:
        return values
    flat = values.reshape(-1)
    if flat.dtype.kind in "SU":  # pyarrow would end each at its first zero byte
        kind = pa.large_binary() if flat.dtype.kind == "S" else pa.large_string()
        return shaped(pa.array(flat.tolist(), kind), values.shape)
    return shaped(arrow.from_python(flat), values.shape)


def _lists(name: str, ragged: Ragged) -> pa.Array:
    try:
        values, offsets = (_to_arrow(_sliceable(name, one)) for one in ragged)
        lists = pa.LargeListArray.from_arrays(offsets.cast(pa.int64()), values)
        lists.validate(full=True)
    except pa.ArrowException as error:
        raise ArgumentError(f"the offsets of {name!r} do not fit its values: {error}") from error
    return lists


def _to_arrow(column: Array | Tensor | pa.Array) -> pa.Array:
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    dtype = dtype_name(column.dtype)
    if not isinstance(column, np.ndarray):
        column = host_view((column.float() if dtype.startswith("float8") else column).cpu())
    present = (
        ~np.ma.getmaskarray(column).reshape(-1) if isinstance(column, np.ma.MaskedArray) else None
    )
    values: Array = np.ascontiguousarray(column, column.dtype.newbyteorder("="))
    if dtype == BFLOAT16:
        return shaped(bfloat16.from_bits(bits(values).reshape(-1), present), column.shape)
    return shaped(arrow.from_numpy(values.reshape(-1), present), column.shape)


def shaped(flat: pa.Array, shape: tuple[int, ...]) -> pa.Array:
    for axis in range(len(shape) - 1, 0, -1):
        kind, length = pa.list_(flat.type, shape[axis]), int(np.prod(shape[:axis]))
        flat = pa.Array.from_buffers(kind, length, [None], children=[flat])
    return flat
