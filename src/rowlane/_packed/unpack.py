"""Records to arrays: generates the fused fetch and unpack for one layout.

Every shift, mask and shuffle is a constant, which makes this over twice as fast as a loop driven
by a table. A code is clamped before it indexes anything, so damaged records cannot lead astray.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rowlane._native.memory import Array, address
from rowlane._native.vector import CACHE_LINE, OVERREAD, Compiled, Program, Stopwatch, Target, Value
from rowlane._packed.layout import Field, Group, Record
from rowlane.trace._spans import stage

TILE_BYTES = 64 << 10
MAX_TILE_ROWS = 384
MAX_FETCHED_BYTES = 512  # a longer record streams well enough from where it lies
PREFETCH_BYTES = 6 << 10
MAX_PREFETCH_ROWS = 32
OUTPUT_AHEAD_BYTES = 4 << 10
VECTORS_A_LOOP = 16  # bounds the time to compile, which grows faster than a loop's length
PERIOD = 8  # after this many values of any width, the next begins at the same bit of a byte


class Lane(NamedTuple):
    field: Field
    bit: int


class _Tables:
    """All tables of a record, end to end, and as narrow as they can be: they share the cache."""

    def __init__(self, record: Record) -> None:
        self.places: dict[Field, tuple[int, int]] = {}
        """Each table's first byte, and the size of its entries."""
        pieces, first = [], 0
        for field in (field for group in record.groups for field in group.fields):
            if len(field.table):
                table = field.table.astype(np.min_scalar_type(field.table.max()))
                self.places[field] = first, table.itemsize
                pieces.append(table.tobytes() + bytes(-table.nbytes % 8))
                first += len(pieces[-1])
        self.bytes = np.frombuffer(b"".join(pieces), np.uint8)


class Unpacker:
    """Compiled code for one record. The caller has checked every index and span."""

    def __init__(
        self, record: Record, *, lists: bool = False, target: Target | None = None
    ) -> None:
        self._tables = _Tables(record)
        self._tables_address = address(self._tables.bytes)
        generator = _Generator(record, self._tables, target)
        with stage("compile"):
            self._program = generator.lists() if lists else generator.rows()

    @property
    def entry(self) -> tuple[int, int]:
        """For a kernel that calls `take` itself: the code's address, and the tables'."""
        return self._program.address, self._tables_address

    def take(self, records: int, indices: Array, outputs: Array, *, timed: bool = False) -> int:
        """Unpacks the records at `indices`. `outputs` holds each group's address.

        If `timed`, returns the nanoseconds that went to fetching.
        """
        arguments = address(indices), len(indices), address(outputs), timed
        return self._program.call(records, self._tables_address, *arguments)

    def take_lists(self, records: int, spans: Array, offsets: Array, out: Array) -> None:
        """Unpacks each (start, length) run of records to its offset in `out`."""
        arguments = address(spans), len(spans), address(offsets), address(out)
        self._program.call(records, self._tables_address, *arguments)


class _Generator:
    def __init__(self, record: Record, tables: _Tables, target: Target | None) -> None:
        self._record, self._table_places, self._target = record, tables.places, target

    def _begin(self, argument_count: int) -> list[Value]:
        self._code = Program(2 + argument_count, self._target)
        self._records, self._tables, *arguments = self._code.arguments
        return arguments

    def rows(self) -> Compiled:
        """Fetches a tile of records, and then unpacks it one output at a time.

        The fetch does nothing else, so that the most cache misses are in flight at once.
        """
        indices, count, outputs, timed = self._begin(4)
        code, record = self._code, self._record
        size, packed = record.size, record.packed_size
        is_fetched = 0 < packed <= MAX_FETCHED_BYTES
        tile_rows = max(1, min(MAX_TILE_ROWS, TILE_BYTES // max(size, 1)))
        tile = code.scratch(tile_rows * packed * is_fetched + OVERREAD)
        ahead = max(1, min(MAX_PREFETCH_ROWS, PREFETCH_BYTES // max(size, 1)))
        bases = {one.feature: code.load(outputs + 8 * at) for at, one in enumerate(record.groups)}

        def stored(row: Value) -> Value:
            return self._records + code.load(indices + row * 8) * size

        def output(group: Group, row: Value) -> Value:
            return bases[group.feature] + row * group.row_bytes

        stopwatch = Stopwatch(code, timed)
        with code.loop(0, count, tile_rows) as first:
            stop = (first + tile_rows).at_most(count)
            with stopwatch.running(), code.loop(first, stop) as row:
                if size:
                    code.prefetch(
                        stored((row + ahead).at_most(count - 1)), min(size, PREFETCH_BYTES)
                    )
                source = stored(row)
                if is_fetched:
                    code.copy_over(tile + (row - first) * packed, source, packed)
                for group in record.groups:
                    if group.is_bulk:
                        self._copy(group, source, output(group, row))
            for group in record.groups:
                for items in [] if group.is_bulk else self._passes(group):
                    with code.loop(first, stop) as row:
                        source = tile + (row - first) * packed if is_fetched else stored(row)
                        self._prefetch_output(group, items, output(group, row))
                        self._unpack(group, items, source, output(group, row))
        return code.compile(stopwatch.total())

    def lists(self) -> Compiled:
        spans, count, offsets, out = self._begin(4)
        code, size, (group,) = self._code, self._record.size, self._record.groups
        with code.loop(0, count) as row:
            later = spans + (row + 16).at_most(count - 1) * 16
            code.prefetch(self._records + code.load(later) * size, 128)
            source = self._records + code.load(spans + row * 16) * size
            target = out + code.load(offsets + row * 8) * group.row_bytes
            length = code.load(spans + row * 16 + 8)
            if all(field.codec == "raw" for field in group.fields):
                code.copy(target, source, length * size)
            else:
                with code.loop(0, length) as item:
                    self._unpack(
                        group, range(1), source + item * size, target + item * group.row_bytes
                    )
        return code.compile()

    def _prefetch_output(self, group: Group, fields: range, target: Value) -> None:
        """Outputs seldom fit in L2, and a store that misses holds up all that follow it."""
        span = len(fields) * group.count * group.item_size
        if CACHE_LINE // 2 <= span <= OUTPUT_AHEAD_BYTES:
            ahead = -(-OUTPUT_AHEAD_BYTES // group.row_bytes) * group.row_bytes
            for offset in range(0, span, CACHE_LINE):
                self._code.prefetch(
                    target + (ahead + fields.start * group.item_size + offset), level=1
                )

    def _copy(self, group: Group, source: Value, target: Value) -> None:
        self._code.copy(
            target, source + self._record.starts[group.feature][0] // 8, group.row_bytes
        )

    def _passes(self, group: Group) -> list[range]:
        """The group's fields, in as many parts as there will be loops."""
        most, fields = VECTORS_A_LOOP * self._code.target.lanes, range(len(group.fields))
        return [fields[first : first + most] for first in fields[::most]]

    def _unpack(self, group: Group, fields: range, source: Value, target: Value) -> None:
        """Some fields of one record, to their places in one row."""
        starts = self._record.starts[group.feature]
        lanes = [Lane(group.fields[at], starts[at]) for at in fields]
        if group.count == 1:
            self._run_of(group, lanes, source, target + fields.start * group.item_size)
            return
        (first,) = lanes
        width = first.field.width
        items = [first._replace(bit=first.bit + at * width) for at in range(PERIOD)]
        periods, rest = divmod(group.count, PERIOD)
        step = PERIOD * group.item_size
        with self._code.loop(0, periods) as period:
            self._run_of(group, items, source + period * width, target + period * step)
        self._run_of(group, items[:rest], source + periods * width, target + periods * step)

    def _run_of(self, group: Group, lanes: Sequence[Lane], source: Value, target: Value) -> None:
        """Adjacent values, a vector at a time. Where it can, the last overlaps the one before."""
        done = 0
        while done < len(lanes):
            left = len(lanes) - done
            count = min(self._code.target.lanes, 1 << (left - 1).bit_length())
            if count > len(lanes):
                count //= 2
            first = min(done, len(lanes) - count)
            self._vector(
                group, lanes[first : first + count], source, target + first * group.item_size
            )
            done = first + count

    def _vector(self, group: Group, lanes: Sequence[Lane], source: Value, target: Value) -> None:
        code, size = self._code, group.item_size
        fields = [lane.field for lane in lanes]
        codes = code.load_bits(
            source, [lane.bit for lane in lanes], [field.width for field in fields]
        )
        whole = codes * [field.step for field in fields] + [field.reference for field in fields]
        values = whole.narrow(size)
        if any(is_scaled := [field.codec == "scaled" for field in fields]):
            values = values.replace(
                is_scaled, whole.to_float([10.0**field.exponent for field in fields], size)
            )

        # A table's first entry may be frequent, so it is blended in without a branch.
        entries = [0 if field.codec == "dict" else len(field.table) for field in fields]
        firsts = [field.first_table_code for field in fields]
        if any(entries):
            markers = [int(field.table[0]) if len(field.table) else 0 for field in fields]
            values = values.replace(codes.equals(firsts) & [int(n > 0) for n in entries], markers)
        for at, lane in enumerate(lanes):
            if lane.field.codec == "dict":  # a load for each lane beats the hardware's gather
                entry = self._look_up(lane, self._code_of(lane, source))
                values = values.with_lane(at, entry.narrow(size))
        code.store(target, values)

        if any(has_outliers := [int(n > 1) for n in entries]):
            with code.rarely((codes.exceeds(firsts) & has_outliers).any()):
                for at in itertools.compress(range(len(lanes)), has_outliers):
                    own = self._code_of(lanes[at], source)
                    with code.rarely(own.exceeds(firsts[at])):
                        code.store(target + at * size, self._look_up(lanes[at], own).narrow(size))

    def _code_of(self, lane: Lane, source: Value) -> Value:
        return (self._code.load(source + lane.bit // 8) >> lane.bit % 8) & (2**lane.field.width - 1)

    def _look_up(self, lane: Lane, code: Value) -> Value:
        entry = (code - lane.field.first_table_code).at_most(len(lane.field.table) - 1)
        first, size = self._table_places[lane.field]
        return self._code.load(self._tables + first + entry * size, size)
