"""The files of a dataset, of which only those are opened that its filters may keep."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from rowlane._dataset.expressions import Clause, evaluate
from rowlane._dataset.union import Union
from rowlane._errors import FormatError
from rowlane._features import arrow
from rowlane._formats import Format, Reader, together
from rowlane._formats.reader import Request
from rowlane._lazy import cached_property
from rowlane._queue import Steps, run_parts
from rowlane._sources.folders import FolderColumns
from rowlane._sources.member import Member
from rowlane._system.memory import Array
from rowlane.trace._spans import stage

QUICK_OPEN_SECONDS, SPARE_SECONDS = 200e-6, 10e-3


class Files:
    def __init__(self, members: Sequence[Member], format: Format | None) -> None:
        self._members, self._format = members, format
        self._readers: dict[int, Reader] = {}
        folders = FolderColumns([member.folders for member in members], {})
        from_folders = {
            key: pa.array([own.get(key) for own in folders.constants], kind)
            for key, kind in folders.types.items()
            if len({own.get(key) for own in folders.constants}) > 1
        }
        from_logs = _logged_partitions(members)
        self._folder_keys = from_folders.keys() - from_logs.keys()
        self._partitions: dict[str, pa.Array] = from_folders | from_logs
        """The columns that tell files apart, with a value for each."""

    @property
    def partition_columns(self) -> Collection[str]:
        return self._partitions.keys()

    @cached_property
    def _whole(self) -> Union:
        return self._union(range(len(self._members)))

    def whole(self) -> Union:
        return self._whole

    def narrowed(self, filters: Sequence[Clause]) -> Union:
        """Without files in which no row can pass all of the filters."""
        by_name = _may_pass(filters, pa.table(self._partitions))
        kept: Sequence[int] = np.flatnonzero(by_name).tolist()
        keys = sorted(self._folder_keys & {name for one in filters for name in one.columns})
        stored = (name for reader in self._opened(kept) for name in reader.schema.names)
        if not kept or not set(keys).isdisjoint(stored):
            kept = self._kept_by_values(filters, keys, by_name)
        return self.whole() if len(kept) == len(self._members) else self._union(kept)

    def _kept_by_values(
        self, filters: Sequence[Clause], keys: list[str], by_name: Array
    ) -> list[int]:
        """A column that files store wins over their folders, and need not agree with them."""
        readable, kept, are_stored = [], [], []

        def decide(number: int) -> Steps:
            try:
                reader = self._reader(number)
            except FormatError:  # such as one that is still being written
                if by_name[number]:
                    raise
                return
            readable.append(number)
            are_stored.append(all(reader.schema.get_field_index(key) >= 0 for key in keys))
            if keys and are_stored[-1] and _may_hold(reader, filters, keys):
                kept.append(number)
            yield 1

        count = len(self._members)
        run_parts(decide, range(count), label="Opening files", total=count)
        if not all(are_stored):
            return sorted(readable)
        return sorted(kept) or sorted(readable)[:1] or [0]  # one must give the schema

    def _union(self, kept: Sequence[int]) -> Union:
        paths = dict(enumerate(member.folders for member in self._members))
        own = [paths.pop(number) for number in kept]
        readers = together(self._opened(kept))
        return Union(readers, own, list(paths.values()), self.whole if paths else None)

    def _opened(self, numbers: Sequence[int]) -> list[Reader]:
        def open_one(number: int) -> Steps:
            self._reader(number)
            yield 1

        self._open_while_quick(numbers)
        new = [number for number in numbers if number not in self._readers]
        run_parts(open_one, new, label="Opening files", total=len(new))
        return [self._readers[number] for number in numbers]

    def _open_while_quick(self, numbers: Sequence[int]) -> None:
        """While files wait for nothing, threads would only take turns with the GIL."""
        deadline = time.perf_counter() + SPARE_SECONDS
        for number in numbers:
            if not self._members[number].is_local or time.perf_counter() > deadline:
                return
            self._reader(number)
            deadline += QUICK_OPEN_SECONDS

    def _reader(self, number: int) -> Reader:
        if number not in self._readers:
            member = self._members[number]
            with stage("open", lambda: {"file": member.name}):
                self._readers.setdefault(number, member.open(self._format))
        return self._readers[number]


def _logged_partitions(members: Sequence[Member]) -> dict[str, pa.Array]:
    columns = {}
    for name, first in members[0].partition.items():
        values = [member.partition.get(name) for member in members]
        if all(value is not None and value.type == first.type for value in values):
            columns[name] = pa.array(values, first.type)
    return columns


def _may_hold(reader: Reader, filters: Sequence[Clause], keys: list[str]) -> bool:
    if not reader.unavailable.keys().isdisjoint(keys):
        return True
    return any(_may_pass(filters, table).any() for table in _tables(reader, keys))


def _tables(reader: Reader, columns: list[str]) -> Iterator[pa.Table]:
    reader = reader.holding(columns)
    for part, rows in enumerate(reader.part_rows):
        for batch in reader.read(part, Request(columns)) if rows else ():
            yield pa.table({name: batch.column(name) for name in columns})


def _may_pass(filters: Iterable[Clause], table: pa.Table) -> Array:
    """For each row: false only if the filters fail, whatever the columns that it lacks may hold."""
    return np.logical_and.reduce([_may_be_true(one, table) for one in filters])


def _may_be_true(clause: Clause, table: pa.Table) -> Array:
    if clause.columns.issubset(table.schema.names):
        try:
            verdict = evaluate(clause.expression, table).combine_chunks()
            if verdict.type == pa.bool_():
                return arrow.are_true(verdict)
        except (pa.ArrowException, TypeError):  # the rows themselves will tell, or raise it
            pass
    if not clause.sides:
        return np.ones(table.num_rows, bool)
    first, second = (_may_be_true(side, table) for side in clause.sides)
    return first & second if clause.needs_both else first | second
