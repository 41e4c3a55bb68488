"""Records to arrays without a compile for the layout: a list of steps, each for a few fields.

A step's code serves all fields of one codec and size, and reads their numbers from a table. So a
new layout is ready in microseconds, where compiling for it takes as long as a million rows.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rowlane._compile.addresses import stack_words, words_at
from rowlane._compile.copying import copy_bytes
from rowlane._compile.intrinsics import call_program, clock, item_at, prefetch
from rowlane._compile.native import NativeFunction, record_at, words
from rowlane._compile.vector import CACHE_LINE, Compiled, Program, Value
from rowlane._records.codecs.field import Field
from rowlane._records.layout import FieldGroup, Record
from rowlane._records.reader import Fact, FieldReader, PlacedField, Variants, last_entry
from rowlane._system.memory import Array, address
from rowlane.trace._spans import stage

LANES = 4
TILE_BYTES, MIN_TILE_ROWS, MAX_TILE_ROWS = 16 << 10, 8, 256
AHEAD, FETCHED_BYTES = 24, 512  # a longer record streams well enough from where it lies

PLAN = words("steps", "step_count", "record_size", "tile_rows")
STEP = words("function", "numbers", "output", "offset", "row_bytes", "size", "items", "width")
"""It writes `size` bytes at `offset` in each row of an output, and then again for an array's other
`items`, which lie `width` bits apart. Without a function, it copies from byte `numbers` on."""


class _Kind(NamedTuple):
    """All that a step's code depends on."""

    codec: type[Field]
    item_size: int
    lanes: int
    has_steps: bool
    has_exceptions: bool


class _Code(NamedTuple):
    compiled: Compiled
    numbers: list[tuple[int, Fact, int]]
    """What it reads from its table: for each number, the lane, the fact and the size."""


_codes: dict[_Kind, _Code] = {}


def plan_for(record: Record) -> tuple[Array, object]:
    """What `take_in_steps` needs, and all that this points to."""
    steps, numbers = [], bytearray()
    for output, group in enumerate(record.groups):
        placed = list(map(PlacedField, group.fields, record.starts[group.feature]))
        if group.is_bulk:
            steps.append((0, placed[0].bit // 8, output, 0, group.row_bytes, group.row_bytes, 1, 0))
            continue
        for first, lanes in _vectors(placed):
            code, size = _code_for(group, lanes), group.item_size
            where = output, first * size, group.row_bytes, len(lanes) * size
            steps.append(
                (code.compiled.address, len(numbers), *where, group.count, lanes[0][0].width)
            )
            for lane, fact, size in code.numbers:
                numbers += (fact(*lanes[lane]) % 256**size).to_bytes(size, "little")
    table, memory = np.array(steps, STEP), np.frombuffer(numbers, np.uint8)
    table["numbers"][table["function"] != 0] += address(memory)
    touched = record.size + sum(group.row_bytes for group in record.groups)
    tile_rows = max(MIN_TILE_ROWS, min(MAX_TILE_ROWS, TILE_BYTES // max(touched, 1)))
    plan = np.array([(address(table), len(table), record.size, tile_rows)], PLAN)
    return plan, (table, memory, record)


def _vectors(placed: list[PlacedField]) -> Iterator[tuple[int, list[PlacedField]]]:
    """Neighbours of one codec go together. The last of their vectors may overlap the one before."""
    start = 0
    for _, alike in itertools.groupby(placed, lambda one: type(one.field)):
        stop = start + len(list(alike))
        lanes = LANES if stop - start >= LANES else 1
        for first in range(start, stop, lanes):
            first = min(first, stop - lanes)
            yield first, placed[first : first + lanes]
        start = stop


def _code_for(group: FieldGroup, lanes: Sequence[PlacedField]) -> _Code:
    kind = _Kind(
        type(lanes[0].field),
        group.item_size,
        len(lanes),
        has_steps=any(field.step != 1 for field, _ in lanes),
        has_exceptions=any(field.exceptions for field, _ in lanes),
    )
    if (known := _codes.get(kind)) is None:
        with stage("compile"):
            known = _codes.setdefault(kind, _generate(kind, lanes[0].field))
    return known


def _generate(kind: _Kind, example: Field) -> _Code:
    """A loop over a tile's records. A lane is known by its number, in place of its bit."""
    code = Program(6)
    table, records, count, target, row_bytes, item_bit = code.arguments
    reader = _StepReader(code, records, kind, table, item_bit, [])
    lanes = [(PlacedField(example, lane),) for lane in range(kind.lanes)]
    with code.loop(0, count) as row:
        own = reader.at(code.load(records + row * 8))
        own.unpack_vector(lanes, kind.item_size, target + row * row_bytes)
    return _Code(code.compile(), reader.numbers)


@dataclasses.dataclass(frozen=True)
class _StepReader(FieldReader):
    """Loads every number from a table, and notes how to find it for other fields."""

    kind: _Kind
    table: Value
    item_bit: Value
    """How far the item of an array lies from its first."""
    numbers: list[tuple[int, Fact, int]]

    def fact(self, lane: Variants, fact: Fact) -> Value:
        with self.code.before_loop():
            return self.code.load(self._place([lane], fact, 8))

    def facts(self, lanes: Sequence[Variants], fact: Fact, lane_size: int) -> Value:
        with self.code.before_loop():
            return self.code.load_lanes(self._place(lanes, fact, lane_size), len(lanes), lane_size)

    def _place(self, lanes: Sequence[Variants], fact: Fact, size: int) -> Value:
        place = self.table + sum(size for _, _, size in self.numbers)
        self.numbers.extend((number, fact, size) for ((_, number),) in lanes)
        return place

    def word(self, lane: Variants) -> Value:
        bit = self.fact(lane, lambda _, bit: bit) + self.item_bit
        return self.code.load(self.record + (bit >> 3)) >> (bit & 7)

    def words(self, lanes: Sequence[Variants], lane_size: int) -> Value:
        if len(lanes) == 1:
            return self.code.vector_of([self.word(lanes[0])])
        return super().words(lanes, lane_size)

    def entry(self, lane: Variants, index: Value) -> Value:
        table = self.fact(lane, lambda field, _: address(field.table))
        return self.code.load(table + index.at_most(self.fact(lane, last_entry)) * 8)

    def exceptions(self, lane: Variants) -> int:
        return 2 if self.kind.has_exceptions else 0

    def has_steps(self, lanes: Sequence[Variants]) -> bool:
        return self.kind.has_steps


@NativeFunction
def take_in_steps(
    records: int, context: int, indices: int, count: int, outputs: int, timed: int, _: int, __: int
) -> int:
    """As a compiled unpack, but at a pace of its own. A tile's outputs stay in the first cache.

    Unless it is `timed`, the result means nothing.
    """
    plan, rows, fetch_time = record_at(context, 0, PLAN), words_at(indices), 0
    size, found = plan["record_size"], stack_words(MAX_TILE_ROWS)
    last_fetched, seen = min(size + 6, FETCHED_BYTES), 0  # a step loads eight bytes at a time
    for first in range(0, count, plan["tile_rows"]):
        tile_rows, start = min(plan["tile_rows"], count - first), clock() if timed else 0
        for row in range(tile_rows):
            own = words_at(found)[row] = records + rows[first + row] * size
            later = records + rows[min(first + row + AHEAD, count - 1)] * size
            # The loads hold the prefetches back, of which too many at once would be dropped.
            for offset in range(0, last_fetched, CACHE_LINE):
                prefetch(later + offset)
                seen += item_at(own + offset, 0, np.uint8(0))
            prefetch(later + last_fetched)
            seen += item_at(own + last_fetched, 0, np.uint8(0))
        fetch_time += clock() - start if timed else 0
        for number in range(plan["step_count"]):
            step = record_at(plan["steps"], number, STEP)
            row_bytes = step["row_bytes"]
            target = words_at(outputs)[step["output"]] + first * row_bytes + step["offset"]
            if not step["function"]:
                for row in range(tile_rows):
                    source = words_at(found)[row] + step["numbers"]
                    copy_bytes(target + row * row_bytes, source, row_bytes)
                continue
            for item in range(step["items"]):
                where = target + item * step["size"], row_bytes, item * step["width"]
                call_program(step["function"], (step["numbers"], found, tile_rows, *where))
    return fetch_time if timed else seen
