"""Keeps the codes that fitting gave each row, so that packing need not read its keys again."""

from __future__ import annotations

import bisect
import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rowlane._decode import plan
from rowlane._decode.batch import AnyBatch, PlannedBatch
from rowlane._decode.columns import Planned
from rowlane._decode.run import ChunkPlan, RowNumbers, evaluate
from rowlane._features import arrow
from rowlane._features.chunks import Chunk, Part
from rowlane._system.memory import Array

MOST_BYTES = 256 << 20
ENTRY_BYTES = 16
"""What a codebook's entry takes in all: as a provisional id, an id, and a lane of the decoder."""
IDS = pa.opaque(pa.int64(), "ids", "rowlane")
"""The type of a column whose keys have become their ids."""


class Codebook:
    """What some codes stand for."""

    def __init__(self, entries: int = 0) -> None:
        self.entries = entries
        self.ids: Array = np.empty(0, np.uint32)
        """By code, once the leaf is fitted. Until then they are the learner's own."""


class Receipt(NamedTuple):
    """For some values that a learner was given."""

    codes: Array
    book: Codebook


class Recalled(Planned):
    """Stands in a batch for a column that only one leaf reads, and holds that leaf's values."""

    def __init__(self, plans: list[ChunkPlan]) -> None:
        super().__init__(IDS, plans[-1].start + plans[-1].values.length)
        self.plans = plans

    def to_arrow(self, rows: RowNumbers, encoded: bool = False) -> pa.Array:
        return pa.ExtensionArray.from_storage(IDS, arrow.from_numpy(evaluate(self.plans, rows)))


class _Column:
    def __init__(self) -> None:
        self.receipts: dict[int, Receipt] = {}
        """By the position of their first row."""
        self.books: set[Codebook] = set()
        self.nbytes = 0

    def plans(self) -> list[ChunkPlan]:
        tables = {book: plan.from_array(book.ids) for book in self.books}
        return [
            ChunkPlan(start, plan.looked_up(plan.from_array(codes), tables[book]))
            for start, (codes, book) in sorted(self.receipts.items())
        ]


class Recall:
    """A column is kept whole or not at all. One that outgrows the memory is read again."""

    def __init__(self, names: Collection[str]) -> None:
        self._columns, self._lock = {name: _Column() for name in names}, threading.Lock()

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    def keep(self, name: str, position: int, receipt: Receipt | None) -> None:
        with self._lock:
            if (column := self._columns.get(name)) is None:
                return
            if receipt is not None:
                column.receipts[position] = codes, book = receipt
                column.nbytes += codes.nbytes + ENTRY_BYTES * book.entries * (
                    book not in column.books
                )
                column.books.add(book)
            if receipt is None or sum(one.nbytes for one in self._columns.values()) > MOST_BYTES:
                del self._columns[name]

    def books(self, name: str) -> Collection[Codebook]:
        return self._columns[name].books if name in self._columns else ()

    def parts(self, parts: Sequence[Part]) -> list[Part]:
        """Once the leaves are fitted: the same rows, in which the kept columns are `IDS`."""
        plans = {name: column.plans() for name, column in self._columns.items() if column.books}
        return [part._replace(read=functools.partial(_read, part.read, plans)) for part in parts]


def _read(
    read: Callable[..., Iterator[Chunk]],
    plans: Mapping[str, list[ChunkPlan]],
    columns: list[str],
    **hints: int,
) -> Iterator[Chunk]:
    kept, others = [n for n in columns if n in plans], [n for n in columns if n not in plans]
    for chunk in read(others, **hints):
        if kept:
            chunk = chunk._replace(batch=_with_ids(chunk, {name: plans[name] for name in kept}))
        yield chunk


def _with_ids(chunk: Chunk, plans: Mapping[str, list[ChunkPlan]]) -> AnyBatch:
    batch, first, count = chunk.batch, int(chunk.positions[0]), len(chunk.positions)
    if not isinstance(batch, PlannedBatch) and not batch.num_columns:
        batch = PlannedBatch({}, range(count), lambda name: contextlib.nullcontext())
    rows = batch.rows if isinstance(batch, PlannedBatch) else None
    own_rows = rows if isinstance(rows, range) else range(count)
    ids: dict[str, Planned | pa.Array] = {}
    for name, every in plans.items():
        low, high = (
            bisect.bisect(every, row, key=lambda one: one.start)
            for row in (first, first + count - 1)
        )
        shift = own_rows.start - first
        column = Recalled(
            [ChunkPlan(one.start + shift, one.values) for one in every[low - 1 : high]]
        )
        ids[name] = column if own_rows is rows else column.to_arrow(own_rows)
    if isinstance(batch, PlannedBatch):
        return PlannedBatch(batch.columns | ids, batch.rows, batch.blame)
    return pa.RecordBatch.from_arrays([*batch.columns, *ids.values()], [*batch.schema.names, *ids])
