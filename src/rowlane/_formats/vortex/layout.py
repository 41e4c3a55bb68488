"""Which segments hold a column's rows. The tree of layouts becomes a flat list of chunks."""

from __future__ import annotations

import bisect
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import pyarrow as pa

from rowlane._decode.columns import Chunks, Dictionary, Planned
from rowlane._decode.nested import Struct
from rowlane._decode.plan import DamagedError
from rowlane._decode.run import RowNumbers
from rowlane._formats.vortex.footer import Footer, Segment, id_at
from rowlane._formats.vortex.kinds import FLAG, VortexType, integer_ptype
from rowlane._formats.vortex.wire import (
    U16,
    U32,
    U64,
    FlatTable,
    Message,
    UnsupportedError,
    allowance_for,
)

TYPICAL_COMPRESSION = 4
_ZONED = "vortex.zoned", "vortex.stats"


class StoredChunk:
    """One serialized array. With a `dictionary`, it holds codes into that one."""

    __slots__ = ("column", "dictionary", "is_dictionary", "kind", "rows", "segment")

    def __init__(
        self,
        column: str,
        rows: range,
        segment: Segment,
        kind: VortexType,
        dictionary: StoredChunk | None,
    ) -> None:
        self.column, self.rows, self.segment = column, rows, segment
        self.kind, self.dictionary, self.is_dictionary = kind, dictionary, False


PlanOutcome: TypeAlias = Planned | Dictionary | str
"""A chunk's plans, or the name of what in it is unknown to us."""
ChunkPlans: TypeAlias = Mapping[StoredChunk, PlanOutcome | None]


class ChunkedLayout:
    """Chunks end to end."""

    def __init__(self, kind: VortexType, rows: int, chunks: list[StoredChunk]) -> None:
        stored = sum(chunk.segment.size for chunk in chunks) / max(rows, 1)
        self.row_bytes = max(kind.row_bytes, 0 if kind.dtype else TYPICAL_COMPRESSION * stored)
        """About what a decoded row takes."""
        self._kind, self._rows, self._chunks = kind, rows, chunks
        self._own = set(chunks)
        self._stops = [chunk.rows.stop for chunk in chunks]

    def touched(self, rows: RowNumbers) -> list[StoredChunk]:
        first = bisect.bisect_right(self._stops, int(rows[0]))
        last = bisect.bisect_right(self._stops, int(rows[-1]))
        chunks = self._chunks[first : last + 1]
        if isinstance(rows, range) or len(chunks) <= 2:
            return chunks
        cuts = rows.searchsorted(self._stops[first : last + 1]).tolist()
        return list(itertools.compress(chunks, map(operator.ne, cuts, [0, *cuts])))

    def assembled(self, touched: list[StoredChunk], loaded: ChunkPlans) -> Planned:
        pieces = []
        for chunk in filter(self._own.__contains__, touched):
            if not isinstance(planned := loaded[chunk], Planned):
                raise UnsupportedError(planned)
            pieces.append((chunk.rows.start, planned))
        return Chunks(self._kind.arrow, self._rows, pieces)


class StructLayout(NamedTuple):
    """A struct whose fields are stored apart."""

    kind: VortexType
    rows: int
    fields: Sequence[ColumnLayout]
    valid: ColumnLayout | None

    @property
    def row_bytes(self) -> float:
        return sum(field.row_bytes for field in self.fields)

    def touched(self, rows: RowNumbers) -> list[StoredChunk]:
        parts = filter(None, (*self.fields, self.valid))
        return [chunk for part in parts for chunk in part.touched(rows)]

    def assembled(self, touched: list[StoredChunk], loaded: ChunkPlans) -> Planned:
        fields = [field.assembled(touched, loaded) for field in self.fields]
        valid = None if self.valid is None else self.valid.assembled(touched, loaded)
        return Struct(self.kind.arrow, self.rows, fields, valid)


ColumnLayout: TypeAlias = ChunkedLayout | StructLayout


class Layouts:
    """Parses a column's layout when it is first asked for, so that wide files open quickly."""

    def __init__(self, footer: Footer) -> None:
        self._footer = footer
        self._columns: dict[str, tuple[FlatTable, VortexType | None]] = {}
        root = footer.layout
        if self._id(root) == "vortex.struct" and not footer.has_null_rows:
            children = _children(root, len(footer.names))
            for child in children:
                _check_rows(child, footer.rows)
            self._columns = dict(
                zip(footer.names, zip(children, footer.kinds, strict=True), strict=True)
            )

    def _id(self, layout: FlatTable) -> str:
        return id_at(self._footer.layout_ids, layout.number(0, U16))

    def parse(self, column: str) -> ColumnLayout:
        """Raises UnsupportedError for a layout or type that only vortex-data knows."""
        if column not in self._columns:
            raise UnsupportedError("the file's layout")
        layout, kind = self._columns[column]
        if kind is None:
            raise UnsupportedError("its type")
        return _LayoutParser(self._footer, column).layout(layout, kind, 0)


class _LayoutParser:
    def __init__(self, footer: Footer, column: str) -> None:
        self._footer, self._column = footer, column
        self._allowance = allowance_for(footer.layout_bytes)

    def _visit(self, layout: FlatTable, depth: int) -> str:
        self._allowance.spend(16, depth)
        return id_at(self._footer.layout_ids, layout.number(0, U16))

    def layout(self, layout: FlatTable, kind: VortexType, depth: int) -> ColumnLayout:
        rows = layout.number(1, U64)
        if self._visit(layout, depth) != "vortex.struct":
            return ChunkedLayout(kind, rows, self._chunks(layout, kind, range(rows), None, depth))
        if not pa.types.is_struct(kind.arrow):
            raise DamagedError(f"{kind.arrow} is laid out as a struct")
        kinds = [FLAG] * kind.nullable + [kind.child(n) for n in range(len(kind.children))]
        parts = []
        for child, its_kind in zip(_children(layout, len(kinds)), kinds, strict=True):
            _check_rows(child, rows)
            parts.append(self.layout(child, its_kind, depth + 1))
        return StructLayout(kind, rows, parts[kind.nullable :], parts[0] if kind.nullable else None)

    def _chunks(
        self,
        layout: FlatTable,
        kind: VortexType,
        rows: range,
        dictionary: StoredChunk | None,
        depth: int,
    ) -> list[StoredChunk]:
        name = self._visit(layout, depth)
        if name == "vortex.flat":
            return [self._flat(layout, kind, rows, dictionary)] if rows else []
        if name in _ZONED:
            children = _children(layout, 2)[:1]
        elif name == "vortex.chunked":
            children = layout.tables(3)
        elif name == "vortex.dict" and dictionary is None:
            values, *children = _children(layout, 2)
            if self._visit(values, depth) != "vortex.flat":
                raise UnsupportedError("a dictionary in several chunks")
            dictionary = self._flat(values, kind, range(min(values.number(1, U64), 2**62)), None)
            dictionary.is_dictionary = True
            kind = integer_ptype(Message(layout.raw(2))[1])
        else:
            raise UnsupportedError(f"the layout {name}")
        counts = [child.number(1, U64) for child in children]
        if sum(counts) != len(rows):
            raise DamagedError("its chunks do not add up to its rows")
        chunks = []
        for child, count in zip(children, counts, strict=True):
            chunks += self._chunks(child, kind, rows[:count], dictionary, depth + 1)
            rows = rows[count:]
        return chunks

    def _flat(
        self, layout: FlatTable, kind: VortexType, rows: range, dictionary: StoredChunk | None
    ) -> StoredChunk:
        if len(numbers := layout.raw(4, U32.size)) != U32.size:
            raise DamagedError(f"a chunk has {len(numbers) // U32.size} segments")
        return StoredChunk(
            self._column, rows, self._footer.segment(*U32.unpack(numbers)), kind, dictionary
        )


def _children(layout: FlatTable, count: int) -> list[FlatTable]:
    if len(layout.pointers(3)) != count:
        raise DamagedError(f"a layout has {len(layout.pointers(3))} children in place of {count}")
    return layout.tables(3)


def _check_rows(layout: FlatTable, rows: int) -> None:
    if layout.number(1, U64) != rows:
        raise DamagedError("its columns disagree on the number of rows")
