"""Records to arrays: generates the fused fetch and unpack for the layouts of some packs.

Every shift, mask and shuffle that the layouts share is a constant, which makes this over twice as
fast as a loop driven by a table. A code is clamped before it indexes anything, so damaged records
cannot lead astray.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rowlane._compile.vector import (
    CACHE_LINE,
    OVERREAD,
    Compiled,
    Program,
    Stopwatch,
    Value,
    VectorShape,
)
from rowlane._records.layout import Field, FieldGroup, Record
from rowlane._records.members import Members
from rowlane._records.tables import Tables

TILE_BYTES = 64 << 10
MAX_TILE_ROWS = 384
MAX_FETCHED_BYTES = 512  # a longer record streams well enough from where it lies
PREFETCH_BYTES = 6 << 10
MAX_PREFETCH_ROWS = 32
OUTPUT_AHEAD_BYTES = 4 << 10
WARM_TABLE_BYTES = 64 << 10
VECTORS_A_LOOP = 16  # bounds the time to compile, which grows faster than a loop's length
PERIOD = 8  # after this many values of any width, the next begins at the same bit of a byte
ALL_ONES = 2**64 - 1


class Place(NamedTuple):
    field: Field
    bit: int


Lane = tuple[Place, ...]
"""Where one value lies in each pack's records."""


class Source(NamedTuple):
    """A record's address, and that of the numbers that are its pack's own."""

    record: Value
    block: Value

    def moved(self, offset: Value) -> Source:
        return Source(self.record + offset, self.block)


class Generator:
    def __init__(
        self,
        layouts: Sequence[Record],
        tables: Tables,
        members: Members | None,
        shape: VectorShape | None,
        by_address: bool,
    ) -> None:
        self._stride = 1 if by_address else layouts[0].size
        self._layouts, self._table_places = layouts, tables.places
        self._members, self._shape = members, shape
        self._groups = layouts[0].groups
        self._places = {
            alike[0].feature: [
                list(map(Place, group.fields, layout.starts[group.feature]))
                for group, layout in zip(alike, layouts, strict=True)
            ]
            for alike in zip(*(layout.groups for layout in layouts), strict=True)
        }
        self._bulk = set.intersection(
            *({group.feature for group in layout.groups if group.is_bulk} for layout in layouts)
        )

    def _begin(self, argument_count: int) -> list[Value]:
        self._code = Program(2 + argument_count, self._shape)
        self._records, self._tables, *arguments = self._code.arguments
        return arguments

    def _lanes(self, group: FieldGroup, fields: range) -> list[Lane]:
        return [tuple(own[at] for own in self._places[group.feature]) for at in fields]

    def _number(self, source: Source, values: Sequence[int]) -> Value | int:
        """The one of `values` that is for the source's pack."""
        if self._members is None or len(set(values)) == 1:
            return values[0]
        return self._members.number(self._code, source.block, np.array(values, np.uint64))

    def _numbers(self, source: Source, each: Sequence[Sequence[int]]) -> Value | list[int]:
        """As `_number`, for every lane."""
        if self._members is None or all(len(set(values)) == 1 for values in each):
            return [values[0] for values in each]
        return self._members.numbers(self._code, source.block, np.array(each, np.uint64).T)

    def _find(self, index: Value) -> Source:
        if self._members is None:
            return Source(self._records + index * self._stride, self._tables)
        return Source(*self._members.find(self._code, self._records, index))

    def _packed_sizes(self) -> list[int]:
        """For each pack, where the last field ends that is unpacked and not copied."""
        sizes = [0] * len(self._layouts)
        for group in self._groups:
            for member, places in enumerate(self._places[group.feature]):
                if group.feature not in self._bulk:
                    end = places[-1].bit + places[-1].field.width * group.count
                    sizes[member] = max(sizes[member], -(-end // 8))
        return sizes

    def _cold_lanes(self) -> list[Lane]:
        """Values from dictionaries that differ between packs, and together outgrow the cache."""
        cold = []
        for group in self._groups:
            for lane in self._lanes(group, range(len(group.fields) * (group.count == 1))):
                tables = {self._table_places[f]: len(f.table) for f, _ in lane if _is_dict(f)}
                total = sum(size * entries for (_, size), entries in tables.items())
                if len(tables) > 1 and total > WARM_TABLE_BYTES:
                    cold.append(lane)
        return cold

    def rows(self) -> Compiled:
        """Fetches a tile of records, and then unpacks it one output at a time.

        The fetch does little else, so that the most cache misses are in flight at once.
        """
        indices, count, outputs, timed = self._begin(4)
        code, packed_sizes = self._code, self._packed_sizes()
        size, packed = max(layout.size for layout in self._layouts), max(packed_sizes)
        is_fetched = 0 < packed <= MAX_FETCHED_BYTES
        tile_rows = max(1, min(MAX_TILE_ROWS, TILE_BYTES // max(size, 1)))
        tile = code.scratch(tile_rows * packed * is_fetched + OVERREAD)
        ahead = max(1, min(MAX_PREFETCH_ROWS, PREFETCH_BYTES // max(size, 1)))
        found, cold = code.scratch((tile_rows + ahead) * 16), self._cold_lanes()
        bases = {one.feature: code.load(outputs + 8 * at) for at, one in enumerate(self._groups)}

        def find(row: Value) -> Source:
            """Among several packs, a row is searched for once: while the fetch waits for memory."""
            source = self._find(code.load(indices + row.at_most(count - 1) * 8))
            if self._members is not None:
                for at, value in zip((0, 8), source, strict=True):
                    code.store(found + (row - first) * 16 + at, value)
            return source

        def stored(row: Value) -> Source:
            if self._members is None:
                return self._find(code.load(indices + row * 8))
            return Source(*(code.load(found + (row - first) * 16 + at) for at in (0, 8)))

        def output(group: FieldGroup, row: Value) -> Value:
            return bases[group.feature] + row * group.row_bytes

        stopwatch = Stopwatch(code, timed)
        with code.loop(0, count, tile_rows) as first:
            stop = (first + tile_rows).at_most(count)
            if self._members is not None:
                with code.loop(first, first + ahead) as row:
                    find(row)
            with stopwatch.running(), code.loop(first, stop) as row:
                code.prefetch(find(row + ahead).record, max(1, min(size, PREFETCH_BYTES)))
                source = stored(row)
                for lane in cold:
                    code.prefetch(self._entry(lane, source, self._code_of(lane, source)), level=1)
                if is_fetched:
                    self._fetch(source, tile + (row - first) * packed, packed_sizes)
                for group in self._groups:
                    if group.feature in self._bulk:
                        self._copy(group, source, output(group, row))
            for group in self._groups:
                for items in [] if group.feature in self._bulk else self._passes(group):
                    with code.loop(first, stop) as row:
                        source = stored(row)
                        if is_fetched:
                            source = source._replace(record=tile + (row - first) * packed)
                        self._prefetch_output(group, items, output(group, row))
                        self._unpack(group, items, source, output(group, row))
        return code.compile(stopwatch.total())

    def lists(self) -> Compiled:
        spans, count, offsets, out = self._begin(4)
        code, (group,) = self._code, self._groups
        with code.loop(0, count) as row:
            later = spans + (row + 16).at_most(count - 1) * 16
            code.prefetch(self._find(code.load(later)).record, 128)
            source = self._find(code.load(spans + row * 16))
            size = self._number(source, [layout.size for layout in self._layouts])
            target = out + code.load(offsets + row * 8) * group.row_bytes
            length = code.load(spans + row * 16 + 8)
            if all(one.field.codec == "raw" for own in self._places[group.feature] for one in own):
                code.copy(target, source.record, length * size)
            else:
                with code.loop(0, length) as item:
                    self._unpack(
                        group, range(1), source.moved(item * size), target + item * group.row_bytes
                    )
        return code.compile()

    def _fetch(self, source: Source, target: Value, sizes: list[int]) -> None:
        """Copies as much as the longest record has, but never from far past this one's end."""
        shared = min(max(sizes), (min(sizes) + OVERREAD) // 32 * 32)
        self._code.copy_over(target, source.record, shared)
        for offset in range(shared, max(sizes), 32):
            start = self._number(source, [min(offset, size) for size in sizes])
            self._code.copy(target + offset, source.record + start, 32)

    def _prefetch_output(self, group: FieldGroup, fields: range, target: Value) -> None:
        """Outputs seldom fit in L2, and a store that misses holds up all that follow it."""
        span = len(fields) * group.count * group.item_size
        if CACHE_LINE // 2 <= span <= OUTPUT_AHEAD_BYTES:
            ahead = -(-OUTPUT_AHEAD_BYTES // group.row_bytes) * group.row_bytes
            for offset in range(0, span, CACHE_LINE):
                self._code.prefetch(
                    target + (ahead + fields.start * group.item_size + offset), level=1
                )

    def _copy(self, group: FieldGroup, source: Source, target: Value) -> None:
        start = self._number(source, [own[0].bit // 8 for own in self._places[group.feature]])
        self._code.copy(target, source.record + start, group.row_bytes)

    def _passes(self, group: FieldGroup) -> list[range]:
        """The group's fields, in as many parts as there will be loops."""
        most, fields = VECTORS_A_LOOP * self._code.shape.lanes, range(len(group.fields))
        return [fields[first : first + most] for first in fields[::most]]

    def _unpack(self, group: FieldGroup, fields: range, source: Source, target: Value) -> None:
        """Some fields of one record, to their places in one row."""
        lanes = self._lanes(group, fields)
        if group.count == 1:
            self._run_of(group, lanes, source, target + fields.start * group.item_size)
            return
        (first,) = lanes
        width = self._number(source, [place.field.width for place in first])
        items = [
            tuple(Place(field, bit + at * field.width) for field, bit in first)
            for at in range(PERIOD)
        ]
        periods, rest = divmod(group.count, PERIOD)
        step = PERIOD * group.item_size
        with self._code.loop(0, periods) as period:
            self._run_of(group, items, source.moved(period * width), target + period * step)
        source = source.moved(self._code.integer(periods) * width)
        self._run_of(group, items[:rest], source, target + periods * step)

    def _run_of(
        self, group: FieldGroup, lanes: Sequence[Lane], source: Source, target: Value
    ) -> None:
        """Adjacent values, a vector at a time. Where it can, the last overlaps the one before."""
        done = 0
        while done < len(lanes):
            left = len(lanes) - done
            count = min(self._code.shape.lanes, 1 << (left - 1).bit_length())
            if count > len(lanes):
                count //= 2
            first = min(done, len(lanes) - count)
            self._vector(
                group, lanes[first : first + count], source, target + first * group.item_size
            )
            done = first + count

    def _vector(
        self, group: FieldGroup, lanes: Sequence[Lane], source: Source, target: Value
    ) -> None:
        code, size = self._code, group.item_size

        def each(fact: Callable[[Field], int]) -> Value | list[int]:
            facts = [[fact(place.field) % 2**64 for place in lane] for lane in lanes]
            return self._numbers(source, facts)

        def in_any_pack(test: Callable[[Field], bool]) -> list[int]:
            return [int(any(test(place.field) for place in lane)) for lane in lanes]

        def where(test: Callable[[Field], bool]) -> Value | list[bool]:
            flags = each(test)
            return flags.exceeds(0) if isinstance(flags, Value) else list(map(bool, flags))

        codes = self._codes(lanes, source) & each(lambda field: 2**field.width - 1)
        whole = codes * each(lambda field: field.step) + each(lambda field: field.reference)
        values = whole.narrow(size)
        if any(in_any_pack(_is_scaled)):
            values = values.replace(where(_is_scaled), whole.to_float(each(_divisor_bits), size))

        # A table's first entry may be frequent, so it is blended in without a branch.
        if any(has_marker := in_any_pack(lambda field: _exceptions(field) > 0)):
            firsts, markers = each(_marker_code), each(_marker)
            markers = markers.narrow(size) if isinstance(markers, Value) else markers
            values = values.replace(codes.equals(firsts) & has_marker, markers)
        for at in itertools.compress(range(len(lanes)), in_any_pack(_is_dict)):
            # A load for each lane beats the hardware's gather.
            entry = self._look_up(lanes[at], source, self._code_of(lanes[at], source)).narrow(size)
            is_dict = self._number(source, [_is_dict(place.field) for place in lanes[at]])
            if isinstance(is_dict, Value):
                entry = entry.replace(is_dict.equals(0), values.lane(at))
            values = values.with_lane(at, entry)
        code.store(target, values)

        if any(has_outliers := in_any_pack(lambda field: _exceptions(field) > 1)):
            with code.rarely((codes.exceeds(firsts) & has_outliers).any()):
                for at in itertools.compress(range(len(lanes)), has_outliers):
                    own = self._code_of(lanes[at], source)
                    first = self._number(source, [_marker_code(one.field) for one in lanes[at]])
                    with code.rarely(own.exceeds(first)):
                        entry = self._look_up(lanes[at], source, own)
                        code.store(target + at * size, entry.narrow(size))

    def _codes(self, lanes: Sequence[Lane], source: Source) -> Value:
        """Each lane's code, in its low bits."""
        starts = [_starts(lane) for lane in lanes]
        if all(len(set(own)) == 1 for own in starts):
            words = self._code.load_words(source.record, [own[0] for own in starts])
        else:
            words = self._code.gather_words(
                [source.record + self._number(source, own) for own in starts]
            )
        return words >> self._numbers(source, [_shifts(lane) for lane in lanes])

    def _code_of(self, lane: Lane, source: Source) -> Value:
        word = self._code.load(source.record + self._number(source, _starts(lane)))
        mask = self._number(source, [2**place.field.width - 1 for place in lane])
        return (word >> self._number(source, _shifts(lane))) & mask

    def _look_up(self, lane: Lane, source: Source, code: Value) -> Value:
        size = self._table_places[lane[0].field][1]
        return self._code.load(self._entry(lane, source, code), size)

    def _entry(self, lane: Lane, source: Source, code: Value) -> Value:
        """The address of a code's entry in its table."""
        fields = [place.field for place in lane]
        first = self._number(source, [one.first_table_code % 2**64 for one in fields])
        last = self._number(source, [max(len(one.table) - 1, 0) for one in fields])
        table = self._number(source, [self._table_places[one][0] for one in fields])
        size = self._table_places[fields[0]][1]
        return self._tables + table + (code - first).at_most(last) * size


def _starts(lane: Lane) -> list[int]:
    """For each pack, the first of eight bytes that hold the code. One for all, if that works."""
    least = min(place.bit for place in lane) // 8
    if all(bit + max(field.width, 1) <= 8 * least + 64 for field, bit in lane):
        return [least] * len(lane)
    return [place.bit // 8 for place in lane]


def _shifts(lane: Lane) -> list[int]:
    return [place.bit - 8 * start for place, start in zip(lane, _starts(lane), strict=True)]


def _is_scaled(field: Field) -> bool:
    return field.codec == "scaled"


def _is_dict(field: Field) -> bool:
    return field.codec == "dict"


def _divisor_bits(field: Field) -> int:
    return int(np.float64(10.0**field.exponent).view(np.uint64))


def _exceptions(field: Field) -> int:
    """How many codes stand for a table's entries and not for a point of the grid."""
    return 0 if _is_dict(field) else len(field.table)


def _marker_code(field: Field) -> int:
    """Only a raw field can hold ALL_ONES, and there that code stands for itself."""
    return field.first_table_code if _exceptions(field) else ALL_ONES


def _marker(field: Field) -> int:
    return int(field.table[0]) if _exceptions(field) else ALL_ONES
