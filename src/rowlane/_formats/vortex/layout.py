"""Which segments hold a column's rows. A column is listed when it is first asked for."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from rowlane._compile.forks import hold_during_forks
from rowlane._decode.plan import DamagedError
from rowlane._decode.run import RowNumbers
from rowlane._formats.flat_tables import U16, U64, Allowance, FlatTable
from rowlane._formats.source_file import SourceFile
from rowlane._formats.vortex.cpu import layouts, types
from rowlane._formats.vortex.cpu.layouts import Chunk, Leaf, Listing
from rowlane._formats.vortex.footer import Footer, id_at
from rowlane._formats.vortex.kinds import BASIC_KINDS, FLAG, VortexType
from rowlane._formats.vortex.planner import Field
from rowlane._formats.vortex.unsupported import UnsupportedError
from rowlane._lock import Lock
from rowlane._system.memory import Array, address

TYPICAL_COMPRESSION = 4

_listing = Lock()
hold_during_forks(_listing)


class StructLayout(NamedTuple):
    """A struct whose fields are stored apart. If it is nullable, its validity comes first."""

    kind: VortexType
    parts: Sequence[ColumnLayout]


ColumnLayout: TypeAlias = int | StructLayout
"""For chunks end to end, the number of their field."""


class Projection:
    """Some columns, and the leaves of those whose layouts we know, in order."""

    def __init__(self, owner: Layouts, columns: dict[str, ColumnLayout]) -> None:
        self.columns, self._chunks = columns, owner.chunks
        self.fields = [field for layout in columns.values() for field in _fields_of(layout)]
        self._leaves = np.array([owner.leaves[field] for field in self.fields], Leaf.dtype)
        self._chunk_count = int((self._leaves["stop"] - self._leaves["first"]).sum())
        kinds = (owner.fields[field].kind for field in self.fields)
        stored = (
            self._leaves["stored_bytes"] * (TYPICAL_COMPRESSION / max(owner.rows, 1))
        ).tolist()
        self.row_bytes = round(
            sum(
                max(kind.row_bytes, size if kind.dtype is None else 0)
                for kind, size in zip(kinds, stored, strict=True)
            )
        )
        """About what a decoded row takes."""

    def stored_bytes(self, rows: RowNumbers) -> int:
        return int(self._chunks["size"][self.touched(rows)[0]].sum())

    def touched(self, rows: RowNumbers) -> tuple[Array, Array]:
        """The numbers of the chunks with any of the rows, and where each leaf's end among them."""
        is_range = isinstance(rows, range)
        starts = np.array([rows[0]]) if is_range else np.ascontiguousarray(rows, np.int64)
        found, ends = np.empty(self._chunk_count, np.int64), np.empty(len(self.fields), np.int64)
        wanted = address(starts), len(starts), len(rows) if is_range else 1
        layouts.find_touched(self._chunks, self._leaves, *wanted, found, ends)
        return found[: ends[-1] if len(ends) else 0], ends


def _fields_of(layout: ColumnLayout) -> list[int]:
    if isinstance(layout, int):
        return [layout]
    return [field for part in layout.parts for field in _fields_of(part)]


class Layouts:
    def __init__(self, file: SourceFile, footer: Footer) -> None:
        self._file, self._footer = file, footer
        self.rows = footer.rows
        self.fields: list[Field] = []
        self.leaves: dict[int, tuple[int, ...]] = {}
        """By their fields' numbers, as `Leaf` has them."""
        self.unsupported: dict[str, str] = {}
        """The columns with a layout or type that only vortex-data knows, and what that is."""
        self._known: dict[str, ColumnLayout] = {}
        self._projections: dict[tuple[str, ...], Projection] = {}
        self._stored: dict[str, tuple[int, VortexType | None]] = {}
        if self._is_struct(footer.layout) and not footer.has_null_rows:
            stored = zip(_children(footer.layout, len(footer.names)), footer.kinds, strict=True)
            self._stored = dict(zip(footer.names, stored, strict=True))
        allowance = Allowance(footer.layout_bytes).left
        self.chunks = np.empty(allowance // layouts.CHUNK_BYTES, Chunk.dtype)
        codes = bytes([layouts.CODES.get(name, layouts.UNKNOWN) for name in footer.layout_ids])
        self._memory = [np.frombuffer(one, np.uint8) for one in (footer.layout_bytes, codes)]
        self._listing = Listing.new(
            flatbuffer=address(self._memory[0]),
            flatbuffer_size=len(footer.layout_bytes),
            rows=footer.rows,
            codes=address(self._memory[1]),
            code_count=len(codes),
            segments=address(footer.segments),
            segment_count=len(footer.segments),
            basic_kinds=address(BASIC_KINDS),
            allowance=allowance,
            chunks=address(self.chunks),
        )

    def _is_struct(self, layout: FlatTable) -> bool:
        return id_at(self._footer.layout_ids, layout.number(0, U16)) == "vortex.struct"

    def projection(self, columns: Iterable[str]) -> Projection:
        names = tuple(columns)
        if (found := self._projections.get(names)) is None:
            with _listing:
                self._list([name for name in dict.fromkeys(names) if name not in self._known])
            known = {name: self._known[name] for name in names if name not in self.unsupported}
            found = Projection(self, known)
            self._projections = {names: found}
        return found

    def _list(self, names: list[str]) -> None:
        leaves: list[tuple[int, ...]] = []
        found = {}
        for name in names:
            pointer, kind = self._stored.get(name, (0, None))
            if kind is None:
                self.unsupported[name] = "its type" if pointer else "the file's layout"
            elif kind.traits & types.STRUCT:
                with self._file.reading(name):
                    found[name] = self._layout(Field(name, kind), pointer, leaves)
            else:
                found[name] = self._leaf(Field(name, kind), pointer, leaves)
        listed = np.array(leaves, Leaf.dtype)
        self._run_kernel(listed)
        self.leaves.update(zip(listed["field"].tolist(), listed.tolist(), strict=True))
        self._known |= found

    def _layout(self, field: Field, pointer: int, leaves: list[tuple[int, ...]]) -> ColumnLayout:
        """It nests no deeper than the type, and has no more leaves."""
        layout, kind = FlatTable(self._footer.layout_bytes, pointer), field.kind
        if not (kind.traits & types.STRUCT and self._is_struct(layout)):
            return self._leaf(field, pointer, leaves)
        if layout.number(1, U64) != self._footer.rows:
            raise DamagedError(layouts.UNEVEN)
        kinds = [FLAG] * kind.nullable + [*kind.children]
        parts = zip(kinds, _children(layout, len(kinds)), strict=True)
        return StructLayout(
            kind, [self._layout(Field(field.column, one), at, leaves) for one, at in parts]
        )

    def _leaf(self, field: Field, pointer: int, leaves: list[tuple[int, ...]]) -> int:
        leaves.append((len(self.fields), field.kind.record.address, pointer, 0, 0, 0))
        self.fields.append(field)
        return len(self.fields) - 1

    def _run_kernel(self, leaves: Array) -> None:
        listing, first = self._listing, 0
        before = listing.allowance, listing.chunk_count
        try:
            while first < len(leaves):
                try:
                    layouts.list_chunks(listing.address, address(leaves), first, len(leaves))
                    return
                except (UnsupportedError, DamagedError) as error:
                    column = self.fields[listing.leaf.field].column
                    if isinstance(error, DamagedError):
                        with self._file.reading(column):
                            raise
                    name = self._footer.layout_ids[listing.last_id]
                    self.unsupported[column] = str(error).format(id=name)
                    first = listing.leaf.field - int(leaves["field"][0]) + 1
        except BaseException:  # so that a later call, for other columns, finds room
            listing.allowance, listing.chunk_count = before
            raise


def _children(layout: FlatTable, count: int) -> range:
    if len(pointers := layout.pointers(3)) != count:
        raise DamagedError(f"a layout has {len(pointers)} children in place of {count}")
    return pointers
