"""Turns Arrow batches into the numbers of resolved features, one array for each column."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types

from rowlane._decode import plan, run
from rowlane._decode.batch import AnyBatch, PlannedBatch
from rowlane._decode.run import ChunkPlan, OutputColumn, unfused
from rowlane._errors import DataError
from rowlane._features import arrow, fuse, keys
from rowlane._features.arrow import Columns
from rowlane._features.cast import cast, is_float
from rowlane._features.specs import (
    RESERVED_IDS,
    Column,
    Feature,
    Hashed,
    Leaf,
    Lists,
    RowIndex,
    Valid,
    Vocab,
    leaves,
)
from rowlane._queue.parallel import map_parts
from rowlane._system.memory import Array, bits
from rowlane._system.recycling import pooled
from rowlane._torch.tensors import storage_dtype
from rowlane.trace._spans import stage


class Chunk(NamedTuple):
    """Some rows of a dataset."""

    batch: AnyBatch
    positions: range | Array
    origin: str
    """Where they come from, for errors."""

    def cut(self, rows: slice) -> Chunk:
        is_whole = rows == slice(0, len(self.positions))
        return self if is_whole else Chunk(self.batch[rows], self.positions[rows], self.origin)


class Part(NamedTuple):
    """Consecutive rows that can be read without any others."""

    start: int
    stop: int
    read: Callable[..., Iterator[Chunk]]
    """Takes the names of columns, and a hint `batch_rows=`."""


class Encoded(NamedTuple):
    """A feature's values in a chunk."""

    columns: list[Array]
    """A contiguous array for each leaf, whose first axis is rows, or the items of all lists."""
    lengths: Array | None = None


def source_columns(features: Mapping[str, Feature], columns: Columns) -> list[str]:
    """The top-level columns that features read."""
    used = (leaf for feature in features.values() for leaf in leaves(feature))
    names = (columns.path(leaf.column)[0] for leaf in used if not isinstance(leaf, RowIndex))
    return list(dict.fromkeys(names))


def encode(feature: Feature, chunk: Chunk, columns: Columns) -> Encoded:
    with _converting(chunk):
        if isinstance(feature, Lists):
            is_planned = isinstance(chunk.batch, PlannedBatch)
            with _unfused(feature.leaf) if is_planned else contextlib.nullcontext():
                items, lengths = list_items(feature, chunk, columns)
                return Encoded([_values(feature.leaf, items)], lengths)
        dtype = str(feature.dtype)
        if not isinstance(chunk.batch, PlannedBatch):
            return Encoded([_leaf(leaf, dtype, chunk, columns) for leaf in leaves(feature)])
        arrays = []
        for leaf in leaves(feature):
            arrays.append(pooled((len(chunk.positions), *(leaf.shape or ())), storage_dtype(dtype)))
            _decode_into(arrays[-1], [leaf], dtype, chunk, columns)
        return Encoded(arrays)


def encode_into(out: Any, feature: Feature, chunk: Chunk, columns: Columns) -> None:
    """Writes a feature of fixed size straight from a planned batch, in one pass.

    `out` is an array, or a tensor for the GPU's kernel.
    """
    with _converting(chunk):
        _decode_into(out, leaves(feature), str(feature.dtype), chunk, columns)


@contextlib.contextmanager
def _converting(chunk: Chunk) -> Iterator[None]:
    try:
        with stage("convert"):
            yield
    except DataError as error:
        raise DataError(f"{chunk.origin}: {error}") from None


def _decode_into(
    out: Any, members: Sequence[Leaf], dtype: str, chunk: Chunk, columns: Columns
) -> None:
    batch = chunk.batch
    assert isinstance(batch, PlannedBatch)

    def convert_chunk(task: tuple[int, slice]) -> ChunkPlan:
        number, cut = task
        with _unfused(members[number]):
            values = _leaf(members[number], dtype, chunk.cut(cut), columns)
        return ChunkPlan(cut.start * span, plan.from_array(bits(values)))

    def completed(fused: list[OutputColumn | None]) -> list[OutputColumn]:
        """Takes the long way, through Arrow and a chunk at a time, for each job that is missing."""
        pieces: dict[int, list[ChunkPlan]] = {n: [] for n, job in enumerate(fused) if job is None}
        tasks = [
            (number, cut) for number in pieces for cut in _cuts(members[number], batch, columns)
        ]
        for (number, _), piece in zip(tasks, map_parts(convert_chunk, tasks), strict=True):
            pieces[number].append(piece)
        return [
            job or OutputColumn(pieces[number], is_gathered=True)
            for number, job in enumerate(fused)
        ]

    span, decode = math.prod(members[0].shape or ()), _decoder(out)
    fused = [fuse.job(leaf, dtype, batch, columns, _values) for leaf in members]
    if not decode(completed(fused), batch.rows, out, span):
        # The kernel knows only that a value is wrong. The long way names it, and the remedy.
        decode(completed([None] * len(members)), batch.rows, out, span)


def _decoder(out: Any) -> Callable[..., bool]:
    if isinstance(out, np.ndarray):
        return run.decode
    from rowlane._decode import run_device

    return run_device.decode


def _unfused(leaf: Leaf) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if isinstance(leaf, RowIndex) else unfused(leaf.column)


def _cuts(leaf: Leaf, batch: PlannedBatch, columns: Columns) -> list[slice]:
    if isinstance(leaf, RowIndex):
        return [slice(0, batch.num_rows)]
    return batch.cuts(columns.path(leaf.column)[0])


def list_items(feature: Lists, chunk: Chunk, columns: Columns) -> tuple[pa.Array, Array]:
    """The kept items of all lists, end to end, and each list's length."""
    name = feature.leaf.column
    lists = arrow.decoded(columns.select(chunk.batch, name))
    if types.is_null(lists.type):
        return pa.nulls(0), np.zeros(len(lists), np.int64)
    import pyarrow.compute as pc

    counted = pc.list_value_length(lists)
    lengths = _zero_nulls(arrow.numbers(counted), arrow.validity(counted)).astype(np.int64)
    items = lists.flatten()
    if feature.max_len is None or lengths.max(initial=0) <= feature.max_len:
        return items, lengths
    if feature.keep is None:
        row = int(lengths.argmax())
        raise DataError(
            f"column {name!r} has a list of {lengths[row]} items in row {chunk.positions[row]}, "
            f"over max_len={feature.max_len}. Raise max_len, or pass keep='first' or keep='last'."
        )
    kept = np.minimum(lengths, feature.max_len)
    dropped = lengths - kept
    dropped_before = dropped.cumsum() - (dropped if feature.keep == "first" else 0)
    return items.take(
        arrow.from_numpy(np.arange(kept.sum()) + np.repeat(dropped_before, kept))
    ), kept


def _leaf(leaf: Leaf, dtype: str, chunk: Chunk, columns: Columns) -> Array:
    if isinstance(leaf, RowIndex):
        rows = chunk.positions
        values = np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows
        return cast(values, dtype, "the row index")
    array = columns.select(chunk.batch, leaf.column)
    if isinstance(leaf, Valid):
        present = arrow.validity(arrow.decoded(array))
        values = np.ones(len(array), bool) if present is None else present
    else:
        values = _values(leaf, array)
    return values if leaf.dtype == dtype else cast(values, dtype, f"column {leaf.column!r}")


def _values(leaf: Column | Vocab | Hashed, array: pa.Array) -> Array:
    shape = leaf.shape or ()
    flat = arrow.elements(array, shape)
    if isinstance(leaf, Column):
        values = _numbers(leaf, arrow.decoded(flat))
    elif isinstance(leaf, Vocab):
        values = _ids(leaf, flat)
    else:
        values = keys.map_keys(flat, functools.partial(_buckets, leaf), null=0)
    return values.reshape(len(array), *shape)


def _numbers(leaf: Column, array: pa.Array) -> Array:
    name, dtype = leaf.column, str(leaf.dtype)
    present = arrow.validity(array)
    if present is not None and leaf.fill is None and not is_float(dtype):
        raise DataError(
            f"column {name!r} has nulls, which {dtype} cannot hold. Give it a fill, as in "
            f"rl.column({name!r}, fill=0), or a float dtype."
        )
    if types.is_null(array.type):
        source = np.zeros(len(array), np.uint8)
    elif types.is_decimal(array.type):
        source = _nearest_floats(array) if is_float(dtype) else _whole_numbers(array, dtype, name)
    else:
        source = arrow.numbers(arrow.in_unit(array, leaf.unit or "", name))
    values = cast(_zero_nulls(source, present), dtype, f"column {name!r}")
    if present is None:
        return values
    fill = bits(cast(np.array([math.nan if leaf.fill is None else leaf.fill]), dtype, "the fill"))
    return (bits(values) | fill * ~present).view(values.dtype) if fill[0] else values


def _zero_nulls(values: Array, present: Array | None) -> Array:
    """Arithmetic on the bits: scattered nulls would make a branch for each value mispredict."""
    return values if present is None else (bits(values) * present).view(values.dtype)


def _nearest_floats(decimals: pa.Array) -> Array:
    """pyarrow's own cast multiplies by an inexact 0.01, and makes 0.35 into 0.35000000000000003."""
    kind = decimals.type
    if kind.precision <= 15 and 0 <= kind.scale <= 22 and len(decimals):  # both sides are exact
        size, width = kind.byte_width, min(kind.byte_width, 8)
        low_words = np.ndarray(
            len(decimals), f"i{width}", decimals.buffers()[1], decimals.offset * size, (size,)
        )
        return low_words / 10.0**kind.scale
    return arrow.numbers(decimals.cast(pa.large_string()).cast(pa.float64()))


def _whole_numbers(array: pa.Array, dtype: str, name: str) -> Array:
    try:
        return arrow.numbers(array.cast(pa.uint64() if dtype == "uint64" else pa.int64()))
    except pa.ArrowInvalid as error:
        raise DataError(
            f"column {name!r} holds decimals that do not fit {dtype}: {error}. Use a float dtype."
        ) from error


def _ids(leaf: Vocab, array: pa.Array) -> Array:
    assert leaf.vocabulary is not None
    positions = leaf.vocabulary.positions(array, leaf.column)
    if leaf.reserve:
        return positions + RESERVED_IDS  # NULL becomes 0, and ABSENT becomes 1
    if positions.min(initial=0) < 0:
        value = array[int(positions.argmin())].as_py()
        raise DataError(
            f"column {leaf.column!r} holds {'a null' if value is None else repr(value)}, which its "
            "vocabulary has no id for. Filter such rows out, or use reserve=True."
        )
    return positions


def _buckets(leaf: Hashed, array: pa.Array) -> Array:
    hashes = keys.hash_keys(arrow.in_unit(array, leaf.unit or "", leaf.column))
    buckets = np.uint64(leaf.size)
    whole = hashes // buckets  # NumPy vectorises this division, but not `%`
    whole *= buckets
    return np.subtract(hashes, whole, out=hashes)
