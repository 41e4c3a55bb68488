"""Checks that a dataset's columns can be served from its files as they are, and maps those."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from rowlane._dataset.union import Union
from rowlane._features import arrow
from rowlane._features.columns import Columns
from rowlane._features.fitted import Features
from rowlane._features.kinds.base import Feature
from rowlane._features.kinds.column import Column
from rowlane._features.resolve import FeatureSpecs, by_name, source_columns
from rowlane._formats.reader import BATCH_ROWS, Reader, RowsInFile, not_in_place
from rowlane._records.layout import RECORDS, groups_of
from rowlane._stores.arrays.files import Shard, ShardFiles
from rowlane._stores.arrays.store import ArrayStore

_NOT_A_TIME = -(2**63)


def store_of(union: Union, names: FeatureSpecs) -> ArrayStore:
    columns = union.names
    features = {name: _as_stored(name, one, columns) for name, one in by_name(names).items()}
    union = union.holding(source_columns(features.values(), columns))
    readers = [one for one in union.readers if any(one.part_rows)] or union.readers[:1]
    places = {
        name: np.array(_places(union, readers, columns.path(one.column)), np.int64)
        for name, one in features.items()
    }
    rows = [sum(one.part_rows) for one in readers]
    widths = {one.feature: one.row_bytes for one in groups_of(features)[RECORDS]}
    widest = max(widths, key=widths.__getitem__)
    offsets, strides, _ = places[widest].T
    ends = offsets + np.maximum((np.array(rows) - 1) * strides + widths[widest], 0)
    shards = [
        Shard(file.path, file.name, file.stamp, count, min(end, file.size))
        for (file,), count, end in zip(
            (one.files for one in readers), rows, ends.tolist(), strict=True
        )
    ]
    files = ShardFiles(shards, sum(rows) * sum(widths.values()))
    store = ArrayStore(Features(features), files, places)
    _refuse_null_times(store, features)
    return store


def _as_stored(name: str, feature: Feature, columns: Columns) -> Column:
    """Without a size, which only reading every row could vouch for."""
    if isinstance(feature, Column) and not (feature.nan_is_null and feature.fill is not None):
        kind = columns.type(feature.column)
        if arrow.is_number(arrow.element_type(kind)[0]):
            own, asked = Column(feature.column).for_rows(kind), feature.for_rows(kind)
            if (own.dtype, own.unit) == (asked.dtype, asked.unit):
                return replace(asked, fitted=True, size=None, first_fit=set())
    raise not_in_place(f"{name!r} is not a column's own numbers, with one shape for all rows")


def _places(union: Union, readers: Sequence[Reader], path: tuple[str, ...]) -> list[RowsInFile]:
    name, checked, places = path[0], None, []
    for reader in readers:
        if reader.schema is not checked:  # shards mostly share one
            if name not in reader.schema.names:
                raise not_in_place(f"{reader.name!r} does not store the column {name!r}")
            own, common = (one.schema.field(name).type for one in (reader, union))
            if own != common:
                own, common = arrow.type_name(own), arrow.type_name(common)
                raise not_in_place(
                    f"{name!r} is {own} in {reader.name!r}, and would become {common}"
                )
            checked = reader.schema
        places.append(reader.in_place(path))
    return places


def _refuse_null_times(store: ArrayStore, features: Mapping[str, Column]) -> None:
    for name in (name for name, one in features.items() if one.unit):
        times = store.select([name])
        for start in range(0, store.rows, step := max(1, 8 * BATCH_ROWS // times.row_bytes)):
            rows = np.arange(start, min(start + step, store.rows))
            if (times.take(rows)[name] == _NOT_A_TIME).any():
                raise not_in_place(f"{name!r} holds NaT, which is null and needs a fill")
