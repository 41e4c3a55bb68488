"""Several readers as one table, with one schema."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rowlane._dataset.schemas import partly_integers, unite
from rowlane._decode.batch import AnyBatch, PlannedBatch
from rowlane._decode.columns import Planned
from rowlane._errors import DataError
from rowlane._features import arrow
from rowlane._features.columns import Columns
from rowlane._formats import Reader
from rowlane._formats.batches import as_type, only, with_columns, without_columns
from rowlane._formats.reader import BATCH_ROWS, Request
from rowlane._lazy import cached_property
from rowlane._sources.folders import Constants, FolderColumns, Folders
from rowlane._system.memory import Array


class Piece(NamedTuple):
    """One part of one reader."""

    reader: Reader
    part: int
    rows: int
    constants: Constants


class Union:
    def __init__(
        self,
        readers: Sequence[Reader],
        paths: Sequence[Folders] = (),
        dropped: Sequence[Folders] = (),
        whole: Callable[[], Union] | None = None,
    ) -> None:
        """A column that only `dropped` files have is looked for in the `whole` table."""
        stored, self.unavailable = unite(readers)
        self._paths = paths, dropped
        paths = [*(paths or [Folders()] * len(readers)), *dropped]
        folders = FolderColumns(paths, dict(zip(stored.names, stored.types, strict=True)))
        self.readers, self._whole = readers, whole
        self._constants = folders.constants[: len(readers)]
        self.schema = pa.schema([*stored, *folders.types.items()], stored.metadata)
        self._types = dict(zip(self.schema.names, self.schema.types, strict=True))
        unmatched = folders.only_above | _stored_nowhere(readers)
        self._partly_integers = partly_integers(stored, readers)
        others = whole and self._whole_names
        self.names = Columns(
            self.schema, unmatched, self.unavailable, others, self._partly_integers
        )
        for reader in readers:
            self.names.remarks |= reader.remarks
            self.names.nan_is_null |= reader.nan_is_null
        pairs = list(zip(readers, self._constants, strict=True))
        self.folder_keys = {
            key for one, keys in pairs for key in keys if key not in one.schema.names
        }
        """The columns that some file takes from its folders."""
        self.is_uneven = any(reader.is_uneven for reader in readers)
        self._tables: dict[tuple[Reader, ...], Union] = {}
        self._unprepared = readers
        self.pieces = [
            Piece(reader, part, rows, constants)
            for reader, constants in pairs
            for part, rows in enumerate(reader.part_rows)
            if rows
        ]

    def holding(self, columns: Collection[str]) -> Union:
        """The table that has these columns, which is this one unless it `is_uneven`."""
        if not self.is_uneven:
            self._refuse_other_tables(columns)
            return self
        readers = tuple(reader.holding(columns) for reader in self.readers)
        if readers not in self._tables:
            self._tables.setdefault(readers, Union(readers, *self._paths, self._whole))
        return self._tables[readers].holding(columns)

    @cached_property
    def _array_names(self) -> dict[frozenset[str], Reader]:
        """Each set of arrays that a file with rows has, and the first such file."""
        files = [one for one in reversed(self.readers) if one.has_shapes and one.part_rows]
        alike = {id(one.schema): one for one in files}  # shards mostly share one
        return {frozenset(one.schema.names): one for one in alike.values()}

    def _refuse_other_tables(self, columns: Collection[str]) -> None:
        """A file of statistics among shards would add rows of nothing but nulls."""
        shards = [names for names in self._array_names if not names.isdisjoint(columns)]
        known = frozenset[str]().union(*shards)
        for names, other in self._array_names.items() if shards else ():
            if names.isdisjoint(known):
                raise DataError(
                    f"{other.name!r} is no shard of the table in "
                    f"{self._array_names[shards[0]].name!r}, since it has none of its arrays. "
                    "Choose the files with a glob, or open them apart."
                )

    def _whole_names(self) -> Columns:
        assert self._whole is not None
        return self._whole().names

    def _type(self, name: str) -> pa.DataType:
        return self._types[name] if name in self._types else self.names.type(name)

    def prepare(self) -> None:
        for reader in self._unprepared:
            reader.prepare()
        self._unprepared = ()

    def identity(self) -> list[object] | None:
        """What a cache key knows of the data. Memory can change unseen, so it has no identity."""
        files = [one.identity() for one in self.readers]
        return None if None in files else [files, self._constants]

    def read(self, piece: Piece, request: Request, rows: Array | None = None) -> Iterator[AnyBatch]:
        """A piece, or some `rows` of its reader, with the united schema's columns and types."""
        own = piece.reader.schema
        stored = [name for name in request.columns if own.get_field_index(name) >= 0]
        asked, count = request._replace(columns=stored), piece.rows if rows is None else len(rows)
        if not stored:
            return self._united(without_columns(count), stored, piece, request)
        if rows is None:
            return self._united(piece.reader.read(piece.part, asked), stored, piece, request)
        if piece.reader.picks_rows:
            return self._united(piece.reader.take(rows, asked), stored, piece, request)
        if request.batch_rows < BATCH_ROWS:  # the caller wants that many to be left
            wanted = min(BATCH_ROWS, request.batch_rows * piece.rows // count)
            request = request._replace(batch_rows=wanted)
        inner = rows - piece.reader.part_starts[piece.part]
        mask = np.zeros(inner[-1] + 1, bool)
        mask[inner] = True
        return only(self.read(piece, request), mask)

    def _united(
        self, batches: Iterator[AnyBatch], stored: list[str], piece: Piece, request: Request
    ) -> Iterator[AnyBatch]:
        known = set(stored)
        for batch in batches:
            planned = batch.columns if isinstance(batch, PlannedBatch) else {}
            arrays = {
                name: self._stored(batch, name, piece, request)
                if name in known
                else self._absent(batch, name, piece)
                for name in request.columns
                if name not in planned or not self._serves(name, planned[name])
            }
            yield with_columns(batch, planned | arrays)

    def _serves(self, name: str, column: Planned | pa.Array) -> bool:
        """Features take strings with any width of offsets, and with or without a dictionary."""
        if column.type == (kind := self._types[name]):
            return name not in self._partly_integers  # keys are cast from an array
        return arrow.is_text(arrow.plain_type(kind)) and arrow.is_text(column.type)

    def _stored(self, batch: AnyBatch, name: str, piece: Piece, request: Request) -> pa.Array:
        array, kind = batch.column(name), self._types[name]
        is_coded = pa.types.is_dictionary(array.type) and arrow.is_text(array.type.value_type)
        if request.encoded and is_coded and arrow.is_text(kind):
            return array
        try:
            return as_type(array, kind)
        except pa.ArrowException as error:
            raise DataError(
                f"column {name!r} of {piece.reader.name!r} cannot become {kind}, the type that it "
                f"has in the dataset: {error}. Write the files with one type."
            ) from error

    def _absent(self, batch: AnyBatch, name: str, piece: Piece) -> pa.Array:
        value, kind = piece.constants.get(name), self._type(name)
        if value is None:
            return pa.nulls(batch.num_rows, kind)
        try:
            return pa.repeat(pa.scalar(str(value)).cast(kind), batch.num_rows)
        except pa.ArrowException as error:
            raise DataError(
                f"the folder {name}={value} of {piece.reader.name!r} is not {kind}, "
                "the type of that column in the other files"
            ) from error


def _stored_nowhere(readers: Sequence[Reader]) -> set[str]:
    return {
        name
        for name in {name for one in readers for name in one.unstored}
        if all(name in one.unstored or name not in one.schema.names for one in readers)
    }
