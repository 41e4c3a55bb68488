"""Data that the process already holds: Arrow tables and streams, arrays, Hugging Face datasets."""

from __future__ import annotations

import mmap
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, cast

import numpy as np
import pyarrow as pa

from rowlane._errors import ArgumentError, ArgumentTypeError, DataError, file_error
from rowlane._features import arrow
from rowlane._features.ragged import Ragged
from rowlane._formats.reader import Reader, Request, batch_rows, batches_of, size_of
from rowlane._progress import progress
from rowlane._system.memory import Array
from rowlane._torch.tensors import is_tensor
from rowlane._types import Tensor

if TYPE_CHECKING:
    import datasets


class MemoryReader(Reader):
    """Any table that can be sliced."""

    name = "the data in memory"

    def __init__(
        self, rows: int, size: int, slicer: Callable[[list[str] | None, int, int], pa.Table]
    ) -> None:
        self._slicer, self._step = slicer, batch_rows(rows, size)
        self.schema = slicer(None, 0, 0).schema
        self.part_rows = [min(self._step, rows - start) for start in range(0, rows, self._step)]

    def read(self, part: int, request: Request) -> Iterator[pa.RecordBatch]:
        start = part * self._step
        return batches_of(self._slicer(request.columns, start, start + self.part_rows[part]))


def open_memory(source: object) -> Reader:
    if isinstance(source, Mapping):
        return _from_arrays(source)
    if isinstance(source, getattr(sys.modules.get("datasets"), "Dataset", ())):
        return _from_hugging_face(source)
    if not hasattr(source, "__arrow_c_stream__"):
        raise ArgumentTypeError(
            "rl.open takes paths, an Arrow table or stream, a DataFrame, a Hugging Face Dataset "
            f"or a dict of arrays; not {type(source).__name__}"
        )
    try:
        if type(source).__name__ in ("Table", "RecordBatch", "DataFrame"):
            table = pa.table(_with_sets_sorted(source))
        else:
            table = _spool(pa.RecordBatchReader.from_stream(source))
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise DataError(
            f"cannot read the {type(source).__name__} as Arrow: {error}. Drop or convert that."
        ) from error

    def slicer(columns: list[str] | None, start: int, stop: int) -> pa.Table:
        return (table if columns is None else table.select(columns)).slice(start, stop - start)

    return MemoryReader(table.num_rows, size_of(table), slicer)


def _with_sets_sorted(table: pa.Table) -> pa.Table:
    """A pandas frame's cells can be sets, whose order differs from one process to the next."""
    if type(table).__module__.startswith("pandas"):
        for name, column in table.items():
            if column.dtype == object and arrow.holds_sets(column):
                table = table.copy(deep=False)
                table[name] = column.map(arrow.unambiguous)
    return table


def _spool(stream: pa.RecordBatchReader) -> pa.Table:
    """A stream can be read only once, and may not fit in memory. It goes to a nameless file."""
    with tempfile.TemporaryFile(buffering=0) as file, progress("Spooling", None) as advance:
        try:
            with pa.ipc.new_stream(file, stream.schema) as writer:
                for batch in _batches(stream):
                    writer.write_batch(batch)
                    advance(batch.num_rows)
        except OSError as error:
            remedy = "If the disk is full, free some space or set TMPDIR."
            raise file_error("spool a stream to", tempfile.gettempdir(), error, remedy) from error
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return pa.ipc.open_stream(pa.py_buffer(mapping)).read_all()


def _batches(stream: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
    try:
        yield from stream
    except OSError as error:  # how Arrow's C interface reports any failure of the producer
        raise ValueError(error) from error


def _from_hugging_face(dataset: datasets.Dataset) -> Reader:
    """Slicing the dataset, not its table, respects `select`, `shuffle` and `filter`."""
    if dataset.format["type"] == "custom":
        raise ArgumentError(
            "this Hugging Face Dataset has a transform, which rowlane would not apply. Apply it "
            "with dataset.map, or open the stored rows with dataset.with_format(None)."
        )
    tables = dataset.with_format("arrow")

    def slicer(columns: list[str] | None, start: int, stop: int) -> pa.Table:
        table = tables[start:stop]
        return table if columns is None else table.select(columns)

    size = size_of(dataset.data.table) * len(dataset) // max(dataset.data.num_rows, 1)
    return MemoryReader(len(dataset), size, slicer)


def _from_arrays(given: Mapping[object, object]) -> Reader:
    columns = {name: _sliceable(name, column) for name, column in given.items()}
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) != 1:
        raise ArgumentError(f"a dict needs columns of one length, not {lengths}")

    def slicer(names: list[str] | None, start: int, stop: int) -> pa.Table:
        return pa.table({name: _to_arrow(columns[name][start:stop]) for name in names or columns})

    size = sum(map(size_of, columns.values()))
    return MemoryReader(max(lengths.values()), size, slicer)


def _sliceable(name: object, column: object) -> Array | Tensor | pa.Array:
    """Numbers stay where they are, to be converted a slice at a time. The rest becomes Arrow."""
    if not isinstance(name, str):
        raise ArgumentTypeError(f"a column's name must be a string, not {name!r}")
    if isinstance(column, Ragged):
        return _lists(name, column)
    if (
        isinstance(column, str | bytes | Mapping | set | frozenset)
        or getattr(column, "ndim", 1) == 0
    ):
        raise ArgumentTypeError(f"column {name!r} must be an array or a list with a value a row")
    if is_tensor(column) and not (tensor := cast(Tensor, column)).is_complex():
        return tensor.detach().to_dense()
    if isinstance(column, np.ndarray) and column.dtype.kind in "biuf" and column.itemsize <= 8:
        return column
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    if isinstance(column, getattr(sys.modules.get("datasets"), "Dataset", ())):
        raise ArgumentTypeError(
            f"a DatasetDict holds several tables: open one, as in data[{name!r}]"
        )
    try:
        if isinstance(column, np.ndarray):
            flat = column.reshape(-1)
            if flat.dtype.kind in "SU":  # pyarrow would end each at its first zero byte
                kind = pa.large_binary() if flat.dtype.kind == "S" else pa.large_string()
                return _shaped(pa.array(flat.tolist(), kind), column.shape)
            return _shaped(arrow.from_python(flat), column.shape)
        cells = cast(Iterable[object], column)
        if getattr(column, "dtype", None) == np.dtype(object) and arrow.holds_sets(cells):
            return arrow.from_python(list(cells))
        return (
            pa.chunked_array(column)
            if hasattr(column, "__arrow_c_stream__")
            else arrow.from_python(cells)
        )
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise ArgumentTypeError(f"column {name!r} cannot become an Arrow array: {error}") from error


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
    if not isinstance(column, np.ndarray):
        lacks_numpy_type = str(column.dtype).startswith(("torch.bfloat", "torch.float8"))
        column = (column.float() if lacks_numpy_type else column).cpu().numpy()
    present = (
        ~np.ma.getmaskarray(column).reshape(-1) if isinstance(column, np.ma.MaskedArray) else None
    )
    values: Array = np.ascontiguousarray(column, column.dtype.newbyteorder("="))
    return _shaped(arrow.from_numpy(values.reshape(-1), present), column.shape)


def _shaped(flat: pa.Array, shape: tuple[int, ...]) -> pa.Array:
    for axis in range(len(shape) - 1, 0, -1):
        kind, length = pa.list_(flat.type, shape[axis]), int(np.prod(shape[:axis]))
        flat = pa.Array.from_buffers(kind, length, [None], children=[flat])
    return flat
