"""A reader's batches with other rows or wider types, and still undecoded where that can be."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
from pyarrow import types

from rowlane._decode.batch import AnyBatch, PlannedBatch
from rowlane._decode.columns import Planned, positions
from rowlane._features import arrow, bfloat16
from rowlane._features.sparse.column import is_sparse
from rowlane._formats.reader import BATCH_ROWS
from rowlane._system.memory import Array


def without_columns(rows: int) -> Iterator[pa.RecordBatch]:
    for start in range(0, rows, BATCH_ROWS):
        yield pa.RecordBatch.from_arrays([pa.nulls(min(BATCH_ROWS, rows - start))], [""]).select([])


def with_columns(batch: AnyBatch, columns: Mapping[str, Planned | pa.Array]) -> AnyBatch:
    """The same rows."""
    if isinstance(batch, PlannedBatch):
        return PlannedBatch(columns, batch.rows, batch.blame)
    return pa.RecordBatch.from_arrays([*columns.values()], [*columns]) if columns else batch


def only(batches: Iterator[AnyBatch], mask: Array) -> Iterator[AnyBatch]:
    """The rows that `mask` keeps. Those beyond its end are not read."""
    for batch in batches:
        here, mask = mask[: batch.num_rows], mask[batch.num_rows :]
        kept = batch[: len(here)]
        yield kept if here.all() else _filtered(kept, here)
        if len(mask) == 0:
            return


def _filtered(batch: AnyBatch, keeps: Array) -> AnyBatch:
    if not isinstance(batch, PlannedBatch):
        return batch.filter(arrow.from_numpy(keeps))
    columns = {
        name: one if isinstance(one, Planned) else one.filter(arrow.from_numpy(keeps))
        for name, one in batch.columns.items()
    }
    return PlannedBatch(columns, positions(batch.rows)[keeps], batch.blame)


def as_type(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """A cast to a wider type, also where a struct gains fields or a list's items were all null."""
    if array.type == kind:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), kind)
    if is_sparse(kind):
        return kind.wrap_array(as_type(array.storage, kind.storage_type))
    if array.type == bfloat16.TYPE:
        return as_type(arrow.from_numpy(arrow.numbers(array), arrow.validity(array)), kind)
    if isinstance(array.type, pa.BaseExtensionType | pa.RunEndEncodedType):
        return as_type(arrow.decoded(array), kind)
    if types.is_struct(kind):
        children = dict(zip(array.type.names, array.flatten(), strict=True))
        arrays = [
            as_type(children.get(field.name, pa.nulls(len(array))), field.type) for field in kind
        ]
        return pa.StructArray.from_arrays(arrays, fields=list(kind), mask=array.is_null())
    if types.is_list(kind) or types.is_large_list(kind):
        counted = array.value_lengths()
        offsets = np.zeros(len(array) + 1, np.int64)
        np.cumsum(arrow.numbers(counted.fill_null(0)), out=offsets[1:])
        builder = pa.ListArray if types.is_list(kind) else pa.LargeListArray
        items = as_type(array.flatten(), kind.value_type)
        return builder.from_arrays(offsets, items, type=kind, mask=array.is_null())
    if types.is_fixed_size_list(kind) and (size := getattr(array.type, "list_size", 0)):
        items = as_type(array.values.slice(array.offset * size, len(array) * size), kind.value_type)
        return pa.FixedSizeListArray.from_arrays(items, type=kind, mask=array.is_null())
    if types.is_dictionary(array.type) and not types.is_dictionary(kind):
        return as_type(array.dictionary, kind).take(array.indices)
    return array.cast(kind)
