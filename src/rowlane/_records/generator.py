"""Records to arrays: generates the fused fetch and unpack for the layouts of some packs.

Every shift, mask and shuffle that the layouts share is a constant, which makes this over twice as
fast as a loop driven by a table. LLVM's time grows much faster than a function's length, and it
cannot be interrupted, so a wide layout becomes many short functions, and small groups share code.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from rowlane._compile.vector import (
    CACHE_LINE,
    OVERREAD,
    Compiled,
    Program,
    Stopwatch,
    Value,
    VectorShape,
)
from rowlane._records.codecs.field import Field
from rowlane._records.directory import PackDirectory
from rowlane._records.layout import FieldGroup, Record
from rowlane._records.reader import PlacedField, RecordReader, Variants
from rowlane._records.tables import Tables

TILE_BYTES = 64 << 10
MIN_TILE_ROWS = 4  # the code of a very wide stack outgrows the cache, and is read once a tile
MAX_TILE_ROWS = 384
MAX_FETCHED_BYTES = 512  # a longer record streams well enough from where it lies
PREFETCH_BYTES = 6 << 10
MAX_PREFETCH_ROWS = 32
LISTS_AHEAD = 16
OUTPUT_AHEAD_BYTES = 4 << 10
WARM_TABLE_BYTES = 64 << 10
MAX_COLD_TABLES = 64
PERIOD = 8  # after this many values of any width, the next begins at the same bit of a byte

VECTORS_A_LOOP = 16
VECTORS_A_FUNCTION = 48  # compiles in a fifth of a second; with fewer, wide stacks run slower
FEW_GROUPS = 64  # beyond these, groups that are alike share their code
MAX_SHARING_VALUES = 2  # a group of more is slower without its constant shuffles


class _Tile(NamedTuple):
    """The rows that are being unpacked. It is all that an unpacking function is passed."""

    records: Value
    tables: Value
    indices: Value
    outputs: Value
    first: Value
    stop: Value
    fetched: Value
    """Copies of their records."""
    found: Value
    """Among several packs: the address of each row's record, and of its pack's block."""


class Generator:
    def __init__(
        self,
        layouts: Sequence[Record],
        tables: Tables,
        packs: PackDirectory | None,
        shape: VectorShape,
        by_address: bool,
    ) -> None:
        self._layouts, self._tables, self._packs, self._shape = layouts, tables, packs, shape
        self._stride = 1 if by_address else layouts[0].size
        self._groups = layouts[0].groups
        self._bulk = {
            at for at in range(len(self._groups)) if all(one.groups[at].is_bulk for one in layouts)
        }
        self._copied_in_fetch = sorted(self._bulk) if len(self._groups) <= FEW_GROUPS else []
        self._fetched_sizes = [self._unpacked_bytes(layout) for layout in layouts]
        most = max(self._fetched_sizes)
        self._fetched_stride = most if most <= MAX_FETCHED_BYTES else 0

    def rows(self) -> list[Compiled]:
        """Fetches a tile of records, and then unpacks it one output at a time.

        The first function is the entry, and it calls the others.
        """
        functions = list(self._unpacking_functions())
        code = Program(6, self._shape)
        records, tables, indices, count, outputs, timed = code.arguments
        size = max(1, *(layout.size for layout in self._layouts))
        tile_rows = max(MIN_TILE_ROWS, min(MAX_TILE_ROWS, TILE_BYTES // size))
        fetched = code.scratch(tile_rows * self._fetched_stride + OVERREAD)
        found = code.scratch((tile_rows + MAX_PREFETCH_ROWS) * 16)
        stopwatch = Stopwatch(code, timed)
        with code.loop(0, count, tile_rows) as first:
            stop = (first + tile_rows).at_most(count)
            tile = _Tile(records, tables, indices, outputs, first, stop, fetched, found)
            with stopwatch.running():
                self._fetch(code, tile, count, size)
            with code.each([function.address for function in functions]) as (_, function):
                code.call(function, *tile)
        return [code.compile(stopwatch.total()), *functions]

    def lists(self) -> list[Compiled]:
        code = Program(6, self._shape)
        records, tables, spans, count, offsets, out = code.arguments
        (group,), lanes = self._groups, self._lanes([0])
        with code.loop(0, count) as row:
            later = spans + (row + LISTS_AHEAD).at_most(count - 1) * 16
            code.prefetch(self._find(code, records, tables, code.load(later)).record, 128)
            reader = self._find(code, records, tables, code.load(spans + row * 16))
            size = reader.number([layout.size for layout in self._layouts])
            target = out + code.load(offsets + row * 8) * group.row_bytes
            length = code.load(spans + row * 16 + 8)
            if all(field.is_verbatim for variants in lanes for field, _ in variants):
                code.copy(target, reader.record, length * size)
            else:
                with code.loop(0, length) as item:
                    own = reader.at(reader.record + item * size)
                    _unpack_row(own, group, lanes, target + item * group.row_bytes)
        return [code.compile()]

    def _lanes(self, groups: Sequence[int]) -> list[Variants]:
        """One for each field of some groups that are alike."""
        each = [
            map(PlacedField, layout.groups[at].fields, layout.starts[self._groups[at].feature])
            for layout in self._layouts
            for at in groups
        ]
        return list(zip(*each, strict=True))

    def _unpacked_bytes(self, layout: Record) -> int:
        """Where the last field ends that is unpacked, and not copied."""
        ends = [
            layout.starts[group.feature][-1] + group.fields[-1].width * group.count
            for at, group in enumerate(layout.groups)
            if at not in self._bulk
        ]
        return (max(ends, default=0) + 7) // 8

    def _likeness(self, at: int) -> Hashable:
        """Equal for groups that can share their code, and lose little speed by it."""
        group = self._groups[at]
        if at in self._bulk:
            return "copied", group.row_bytes, len(group.fields)
        if len(self._groups) <= FEW_GROUPS or math.prod(group.shape) > MAX_SHARING_VALUES:
            return at

        def needs(field: Field) -> Hashable:
            entry_size = self._tables.places[field].entry_size
            return field.codec, field.step == 1, min(field.exceptions, 2), entry_size

        lanes = (frozenset(needs(field) for field, _ in lane) for lane in self._lanes([at]))
        return group.item_size, group.count, *lanes

    def _unpacking_functions(self) -> Iterator[Compiled]:
        alike: dict[Hashable, list[int]] = {}
        for at in range(len(self._groups)):
            if at not in self._copied_in_fetch:
                alike.setdefault(self._likeness(at), []).append(at)
        code, vectors = Program(len(_Tile._fields), self._shape), 0
        most = VECTORS_A_LOOP * self._shape.lanes
        for groups in alike.values():
            lanes = self._lanes(groups)[: 1 if groups[0] in self._bulk else None]
            for first in range(0, len(lanes), most):
                if vectors >= VECTORS_A_FUNCTION:
                    yield code.compile()
                    code, vectors = Program(len(_Tile._fields), self._shape), 0
                self._unpack(code, groups, own := lanes[first : first + most], first)
                # An array's code is for one period, and for what is left over.
                values = len(own) * min(self._groups[groups[0]].count, 2 * PERIOD)
                vectors += 1 + values // self._shape.lanes
        yield code.compile()

    def _find(self, code: Program, records: Value, tables: Value, index: Value) -> RecordReader:
        if self._packs is None:
            record, block = records + index * self._stride, tables
        else:
            record, block = self._packs.find(code, records, index)
        return RecordReader(code, self._tables, tables, self._packs, record, block)

    def _found(self, code: Program, tile: _Tile, row: Value) -> RecordReader:
        """The record of one of the tile's rows, where it lies in its pack."""
        if self._packs is None:
            return self._find(code, tile.records, tile.tables, code.load(tile.indices + row * 8))
        noted = tile.found + (row - tile.first) * 16
        record, block = code.load(noted), code.load(noted + 8)
        return RecordReader(code, self._tables, tile.tables, self._packs, record, block)

    def _fetch(self, code: Program, tile: _Tile, count: Value, size: int) -> None:
        """This loop does little else, so that the most cache misses are in flight at once."""
        ahead = max(1, min(MAX_PREFETCH_ROWS, PREFETCH_BYTES // size))

        def find(row: Value) -> Value:
            """Among several packs, a row is searched for once: while the fetch waits for memory."""
            index = code.load(tile.indices + row.at_most(count - 1) * 8)
            reader = self._find(code, tile.records, tile.tables, index)
            if self._packs is not None:
                noted = tile.found + (row - tile.first) * 16
                code.store(noted, reader.record)
                code.store(noted + 8, reader.block)
            return reader.record

        if self._packs is not None:
            with code.loop(tile.first, tile.first + ahead) as row:
                find(row)
        outputs = {at: code.load(tile.outputs + 8 * at) for at in self._copied_in_fetch}
        with code.loop(tile.first, tile.stop) as row:
            code.prefetch(find(row + ahead), min(size, PREFETCH_BYTES))
            reader = self._found(code, tile, row)
            for variants in self._cold_lanes()[:MAX_COLD_TABLES]:
                code.prefetch(reader.entry_address(variants, reader.code_of(variants)), level=1)
            if self._fetched_stride:
                self._copy_record(reader, tile.fetched + (row - tile.first) * self._fetched_stride)
            for at, output in outputs.items():
                size = self._groups[at].row_bytes
                reader.copy(self._lanes([at])[0], size, output + row * size)

    def _cold_lanes(self) -> list[Variants]:
        """Values from tables that differ between packs, and together outgrow the cache."""
        if self._packs is None:
            return []
        cold = []
        for at, group in enumerate(self._groups):
            for variants in self._lanes([at]) if group.count == 1 else ():
                looked_up = {
                    self._tables.places[field]: len(field.table)
                    for field, _ in variants
                    if len(field.table) > field.exceptions
                }
                total = sum(place.entry_size * entries for place, entries in looked_up.items())
                if len(looked_up) > 1 and total > WARM_TABLE_BYTES:
                    cold.append(variants)
        return cold

    def _copy_record(self, reader: RecordReader, target: Value) -> None:
        """Copies as much as the longest record has, but never from far past this one's end."""
        sizes = self._fetched_sizes
        safe_for_all = min(max(sizes), (min(sizes) + OVERREAD) // 32 * 32)
        reader.code.copy_over(target, reader.record, safe_for_all)
        for offset in range(safe_for_all, max(sizes), 32):
            start = reader.number([min(offset, size) for size in sizes])
            reader.code.copy(target + offset, reader.record + start, 32)

    def _unpack(self, code: Program, groups: list[int], lanes: list[Variants], first: int) -> None:
        """A loop over a tile's rows, for the fields from `first` on of each group in turn."""
        group, tile = self._groups[groups[0]], _Tile(*code.arguments)
        with code.each(groups) as (turn, number):
            first_row = code.load(tile.outputs + number * 8) + first * group.item_size
            with code.loop(tile.first, tile.stop) as row:
                reader = dataclasses.replace(self._found(code, tile, row), turn=turn)
                target = first_row + row * group.row_bytes
                if groups[0] in self._bulk:
                    reader.copy(lanes[0], group.row_bytes, target)
                else:
                    if self._fetched_stride:
                        reader = reader.at(tile.fetched + (row - tile.first) * self._fetched_stride)
                    _prefetch_output(code, group, len(lanes), target)
                    _unpack_row(reader, group, lanes, target)


def _prefetch_output(code: Program, group: FieldGroup, field_count: int, target: Value) -> None:
    """Outputs seldom fit in L2, and a store that misses holds up all that follow it."""
    span = field_count * group.count * group.item_size
    if CACHE_LINE // 2 <= span <= OUTPUT_AHEAD_BYTES:
        ahead = math.ceil(OUTPUT_AHEAD_BYTES / group.row_bytes) * group.row_bytes
        for offset in range(0, span, CACHE_LINE):
            code.prefetch(target + (ahead + offset), level=1)


def _unpack_row(
    reader: RecordReader, group: FieldGroup, lanes: Sequence[Variants], target: Value
) -> None:
    """Some of a stack's fields, or else all values of an array's one field."""
    code, size = reader.code, group.item_size
    if group.count == 1:
        reader.unpack(lanes, size, target)
        return
    (first,) = lanes
    items = [
        tuple(PlacedField(field, bit + at * field.width) for field, bit in first)
        for at in range(PERIOD)
    ]
    period_bytes = reader.number([field.width for field, _ in first])
    periods, rest = divmod(group.count, PERIOD)

    def unpack_period(period: Value, count: int) -> None:
        moved = reader.at(reader.record + period * period_bytes)
        moved.unpack(items[:count], size, target + period * (PERIOD * size))

    with code.loop(0, periods) as period:
        unpack_period(period, PERIOD)
    unpack_period(code.integer(periods), rest)
