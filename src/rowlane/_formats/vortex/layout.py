"""Which segments hold a column's rows. The tree of layouts becomes a flat list of chunks."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from rowlane._decode.columns import Chunks, Planned
from rowlane._decode.nested import Struct
from rowlane._decode.plan import DamagedError
from rowlane._decode.run import Rows
from rowlane._formats.vortex.footer import Footer, Segment, id_at
from rowlane._formats.vortex.kinds import FLAG, Kind, integer_ptype
from rowlane._formats.vortex.wire import (
    U16,
    U32,
    U64,
    Allowance,
    Message,
    Table,
    UnsupportedError,
    allowance_for,
)

TYPICAL_COMPRESSION = 4
_ZONED = "vortex.zoned", "vortex.stats"


class Chunk:
    """One serialized array. With a `dictionary`, it holds codes into that one."""

    __slots__ = ("column", "dictionary", "is_dictionary", "kind", "rows", "segment")

    def __init__(
        self, column: str, rows: range, segment: Segment, kind: Kind, dictionary: Chunk | None
    ) -> None:
        self.column, self.rows, self.segment = column, rows, segment
        self.kind, self.dictionary, self.is_dictionary = kind, dictionary, False


class Series:
    """Chunks end to end."""

    def __init__(self, kind: Kind, rows: int, chunks: list[Chunk]) -> None:
        stored = sum(chunk.segment.size for chunk in chunks) / max(rows, 1)
        self.row_bytes = max(kind.row_bytes, 0 if kind.dtype else TYPICAL_COMPRESSION * stored)
        """About what a decoded row takes."""
        self._kind, self._rows, self._chunks = kind, rows, chunks
        self._own = set(chunks)
        self._stops = [chunk.rows.stop for chunk in chunks]

    def touched(self, rows: Rows) -> list[Chunk]:
        first = bisect.bisect_right(self._stops, rows[0])
        last = bisect.bisect_right(self._stops, rows[-1])
        chunks = self._chunks[first : last + 1]
        if isinstance(rows, range) or len(chunks) <= 2:
            return chunks
        counts = np.diff(rows.searchsorted([0, *self._stops[first : last + 1]]))
        return [chunk for chunk, count in zip(chunks, counts.tolist(), strict=True) if count]

    def assembled(self, planned: Mapping[Chunk, Planned]) -> Planned:
        """From those of the planned chunks that are its own."""
        pieces = [(one.rows.start, plans) for one, plans in planned.items() if one in self._own]
        return Chunks(self._kind.arrow, self._rows, pieces)


class Fields(NamedTuple):
    """A struct whose fields are stored apart."""

    kind: Kind
    rows: int
    fields: Sequence[Layout]
    valid: Layout | None

    @property
    def row_bytes(self) -> float:
        return sum(field.row_bytes for field in self.fields)

    def touched(self, rows: Rows) -> list[Chunk]:
        parts = filter(None, (*self.fields, self.valid))
        return [chunk for part in parts for chunk in part.touched(rows)]

    def assembled(self, planned: Mapping[Chunk, Planned]) -> Planned:
        fields = [field.assembled(planned) for field in self.fields]
        valid = self.valid and self.valid.assembled(planned)
        return Struct(self.kind.arrow, self.rows, fields, valid)


Layout: TypeAlias = Series | Fields


class Layouts:
    """Parses a column's layout when it is first asked for, so that wide files open quickly."""

    def __init__(self, footer: Footer) -> None:
        self._footer = footer
        self._parsed: dict[str, Layout | str] = {}
        self._columns: dict[str, tuple[Table, Kind | None]] = {}
        root = footer.layout
        if self._id(root) == "vortex.struct" and not footer.has_null_rows:
            children = _children(root, len(footer.names))
            for child in children:
                _check_rows(child, footer.rows)
            self._columns = dict(
                zip(footer.names, zip(children, footer.kinds, strict=True), strict=True)
            )

    def of(self, column: str) -> Layout:
        """Raises UnsupportedError for a layout or type that only vortex-data knows."""
        if column not in self._parsed:
            try:
                self._parsed[column] = self._parse_column(column)
            except UnsupportedError as error:
                self._parsed[column] = str(error)
        if isinstance(found := self._parsed[column], str):
            raise UnsupportedError(found)
        return found

    def _id(self, layout: Table) -> str:
        return id_at(self._footer.layout_ids, layout.number(0, U16))

    def _parse_column(self, column: str) -> Layout:
        if column not in self._columns:
            raise UnsupportedError("the file's layout")
        layout, kind = self._columns[column]
        if kind is None:
            raise UnsupportedError("its type")
        walk = _Walk(self._footer, column, allowance_for(self._footer.layout_bytes))
        return walk.layout(layout, kind, 0)


class _Walk(NamedTuple):
    footer: Footer
    column: str
    allowance: Allowance

    def _visit(self, layout: Table, depth: int) -> str:
        self.allowance.spend(16, depth)
        return id_at(self.footer.layout_ids, layout.number(0, U16))

    def layout(self, layout: Table, kind: Kind, depth: int) -> Layout:
        rows = layout.number(1, U64)
        if self._visit(layout, depth) != "vortex.struct":
            return Series(kind, rows, list(self._chunks(layout, kind, 0, None, depth)))
        if not hasattr(kind.arrow, "names"):
            raise DamagedError(f"{kind.arrow} is laid out as a struct")
        kinds = [FLAG] * kind.nullable + [kind.child(n) for n in range(len(kind.children))]
        parts = []
        for child, its_kind in zip(_children(layout, len(kinds)), kinds, strict=True):
            _check_rows(child, rows)
            parts.append(self.layout(child, its_kind, depth + 1))
        return Fields(kind, rows, parts[kind.nullable :], parts[0] if kind.nullable else None)

    def _chunks(
        self, layout: Table, kind: Kind, start: int, dictionary: Chunk | None, depth: int
    ) -> Iterator[Chunk]:
        name, rows = self._visit(layout, depth), layout.number(1, U64)
        if name == "vortex.flat":
            if rows:
                yield self._flat(layout, kind, start, dictionary)
            return
        if name in _ZONED:
            children = _children(layout, 2)[:1]
        elif name == "vortex.chunked":
            children = layout.tables(3)
        elif name == "vortex.dict" and dictionary is None:
            values, *children = _children(layout, 2)
            if self._visit(values, depth) != "vortex.flat":
                raise UnsupportedError("a dictionary in several chunks")
            dictionary = self._flat(values, kind, 0, None)
            dictionary.is_dictionary = True
            kind = integer_ptype(Message(layout.raw(2))[1])
        else:
            raise UnsupportedError(f"the layout {name}")
        if sum(child.number(1, U64) for child in children) != rows:
            raise DamagedError("its chunks do not add up to its rows")
        for child in children:
            yield from self._chunks(child, kind, start, dictionary, depth + 1)
            start += child.number(1, U64)

    def _flat(self, layout: Table, kind: Kind, start: int, dictionary: Chunk | None) -> Chunk:
        numbers = layout.structs(4, U32)
        if len(numbers) != 1:
            raise DamagedError(f"a chunk has {len(numbers)} segments")
        rows = range(start, start + min(layout.number(1, U64), 2**62))
        return Chunk(self.column, rows, self.footer.segment(numbers[0][0]), kind, dictionary)


def _children(layout: Table, count: int) -> list[Table]:
    if layout.count(3) != count:
        raise DamagedError(f"a layout has {layout.count(3)} children in place of {count}")
    return layout.tables(3)


def _check_rows(layout: Table, rows: int) -> None:
    if layout.number(1, U64) != rows:
        raise DamagedError("its columns disagree on the number of rows")
