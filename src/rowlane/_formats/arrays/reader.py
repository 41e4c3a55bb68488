"""The arrays of one file as columns. An array's first axis is its rows."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import pyarrow as pa

from rowlane._errors import DataError
from rowlane._formats.arrays.floats import BFLOAT16
from rowlane._formats.arrays.rows import OpenFile
from rowlane._formats.arrays.stored import StoredArray
from rowlane._formats.arrays.values import Rows, described, is_plain, to_column
from rowlane._formats.reader import (
    FileReader,
    Reader,
    Request,
    RowsInFile,
    batch_rows,
    not_in_place,
)
from rowlane._formats.source_file import SourceFile
from rowlane._system.memory import Array

MAX_PARTS = 1 << 16
_SHOWN_ARRAYS = 8
_SINGLE = "it is a single value, with no rows"


class _Table:
    """What follows from a header, which many shards may share."""

    def __init__(self, named: Iterable[tuple[str, StoredArray]]) -> None:
        self.arrays = arrays = dict(named)
        with_rows = {name: one for name, one in arrays.items() if one.shape}
        self.schema, obstacles = described(
            tuple(
                (name, Rows(one.dtype, one.shape[1:], one.code)) for name, one in with_rows.items()
            )
        )
        self.obstacles = obstacles | {name: _SINGLE for name in arrays if name not in with_rows}
        usable = {name: one for name, one in with_rows.items() if name not in obstacles}
        self.lengths = {name: one.shape[0] for name, one in (usable or with_rows).items()}
        self.is_uneven = len(set(self.lengths.values())) > 1
        rows = 0 if self.is_uneven else next(iter(self.lengths.values()), 0)
        self.batch_rows = batch_rows(rows, sum(one.nbytes for one in usable.values()))
        # What is compressed can be read only from its start.
        is_compressed = any(one.member is not None for one in usable.values())
        step = max(self.batch_rows, rows if is_compressed else rows // MAX_PARTS)
        self.part_rows = [min(step, rows - start) for start in range(0, rows, step)]
        self.picks_rows = not (is_compressed or any(one.is_fortran for one in usable.values()))


_table_of = functools.lru_cache(64)(_Table)


class ArrayReader(FileReader):
    has_shapes = True

    def __init__(self, file: SourceFile, format: str, arrays: Mapping[str, StoredArray]) -> None:
        super().__init__(file)
        self.format, table = format, _table_of(tuple(arrays.items()))
        self.schema, self.part_rows = table.schema, table.part_rows
        self.is_uneven, self.picks_rows = table.is_uneven, table.picks_rows
        self._arrays, self._lengths, self._step = table.arrays, table.lengths, table.batch_rows
        self._of_length: dict[int, ArrayReader] = {}
        self.unavailable = {
            name: f"column {name!r} of {file.name!r} cannot be read: {reason}. "
            "Save it in another form, or leave it out."
            for name, reason in table.obstacles.items()
        }

    def holding(self, columns: Collection[str]) -> Reader:
        if not self.is_uneven:
            return self
        own = [name for name in dict.fromkeys(columns) if name in self._lengths]
        if len(lengths := {self._lengths[name] for name in own}) > 1:
            raise DataError(
                f"the arrays of {self.name!r} differ in length, so they are not the columns of one "
                f"table: {self._shown(own)}. Ask only for arrays of one length at a time."
            )
        if not lengths:
            remedy = (
                f"It lacks {next(iter(columns))!r}, so leave it out, or ask for one of its own too."
                if columns
                else "Ask for some by name, as in "
                f"len(dataset.in_place([{next(iter(self._lengths))!r}]))."
            )
            raise DataError(
                f"{self.name!r} has no one number of rows, since its arrays differ in length: "
                f"{self._shown(self._lengths)}. {remedy}"
            )
        if (rows := lengths.pop()) not in self._of_length:
            arrays = {name: self._arrays[name] for name, n in self._lengths.items() if n == rows}
            self._of_length.setdefault(rows, ArrayReader(self.file, self.format, arrays))
        return self._of_length[rows]

    def _shown(self, names: Iterable[str]) -> str:
        """An array of each length."""
        each = {self._lengths[name]: name for name in reversed([*names])}
        shown = [f"{name!r} has {rows:,} rows" for rows, name in reversed(each.items())]
        return ", ".join(shown[:_SHOWN_ARRAYS]) + ", and more" * (len(shown) > _SHOWN_ARRAYS)

    def in_place(self, path: Sequence[str]) -> RowsInFile:
        array = self._arrays[path[0]]
        dtype, offset = array.dtype, array.offset
        for name in path[1:]:
            if fields := dtype.fields:  # or else it is a list of structs, which is not plain
                dtype, offset = fields[name][0], offset + fields[name][1]
        if not self.file.is_local:
            flaw = "is not on a local file system"
        elif array.member is not None:
            flaw = "is compressed"
        elif array.is_fortran:
            flaw = "is in Fortran order"
        elif array.code not in ("", BFLOAT16) or not is_plain(dtype.base):
            flaw = f"is {array.code or dtype.base}, which has to be converted"
        elif path[1:] and array.shape[1:]:
            flaw = "has other fields between its values"
        else:
            return RowsInFile(offset, array.row_bytes, not dtype.base.isnative)
        raise not_in_place(f"{'.'.join(path)!r} of {self.name!r} {flaw}")

    def _decode(self, part: int, request: Request) -> Iterator[pa.RecordBatch]:
        rows = range(*self.part_starts[part : part + 2])
        batches = [rows[at : at + self._step] for at in range(0, len(rows), self._step)]
        arrays = [self._arrays[name] for name in request.columns]
        with self.file.ranges() as ranges:
            file = OpenFile(self.file, ranges)
            for values in zip(*(file.in_turn(one, batches) for one in arrays), strict=True):
                yield self._batch(request.columns, values)

    def take(self, rows: Array, request: Request) -> Iterator[pa.RecordBatch]:
        self.file.check_unchanged()
        with self.file.reading(), self.file.ranges() as ranges:
            file = OpenFile(self.file, ranges)
            for first in range(0, len(rows), self._step):
                some = rows[first : first + self._step]
                values = [file.picked(self._arrays[name], some) for name in request.columns]
                self.file.check_unchanged()
                yield self._batch(request.columns, values)

    def _batch(self, names: list[str], values: Iterable[Array]) -> pa.RecordBatch:
        pairs = zip(names, values, strict=True)
        columns = [to_column(own, self._arrays[name].code) for name, own in pairs]
        return pa.RecordBatch.from_arrays(columns, names)
