"""Emits the code that turns a record's fields into values, a vector at a time.

One piece of code may serve several packs, and several groups. A number that is the same for all of
them is a constant in the code, and one that differs is loaded. An index is clamped before it
reaches a table, so damaged records cannot lead astray.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

from rowlane._compile.vector import Program, Value
from rowlane._records.codecs.field import Field
from rowlane._records.directory import PackDirectory
from rowlane._records.tables import Tables
from rowlane._system.memory import Array

MAX_WIDE_VARIANTS = 48  # narrow numbers cost an instruction, but more blocks fit in the cache
ALL_ONES = 2**64 - 1

OwnField = TypeVar("OwnField", bound=Field)


class PlacedField(NamedTuple):
    field: Field
    bit: int


Variants: TypeAlias = tuple[PlacedField, ...]
"""Where one value lies: for each pack, in each of the groups that share the code."""


@dataclasses.dataclass(frozen=True)
class RecordReader:
    code: Program
    tables: Tables
    tables_address: Value
    packs: PackDirectory | None
    record: Value
    block: Value
    """The address of the numbers that are the pack's own."""
    turn: Value | int = 0
    """Which of the groups that share the code is being read."""

    def at(self, record: Value) -> RecordReader:
        return dataclasses.replace(self, record=record)

    def number(self, values: Sequence[int]) -> Value | int:
        """Of one value for each variant, the one that applies."""
        if len(set(values)) == 1:
            return values[0]
        return self._load(_narrowed(np.array(values, np.uint64)), self.code.load)

    def numbers(self, lanes: Sequence[Sequence[int]]) -> Value | list[int]:
        """As `number`, for each lane of a vector."""
        if all(len(set(values)) == 1 for values in lanes):
            return [values[0] for values in lanes]
        table = np.array(lanes, np.uint64).T
        if len(table) > MAX_WIDE_VARIANTS:
            table = _narrowed(table)
        return self._load(table, lambda at, size: self.code.load_lanes(at, len(lanes), size))

    def _load(self, by_variant: Array, load: Callable[[Value, int], Value]) -> Value:
        def load_turn(first: Value) -> Value:
            return load(first + self.turn * by_variant[0].nbytes, by_variant.itemsize)

        by_pack = by_variant.reshape(self.packs.count if self.packs else 1, -1)
        if self.packs and (by_pack != by_pack[0]).any():
            return load_turn(self.block + self.packs.hold(by_pack))
        with self.code.before_loop():
            return load_turn(self.code.constant(by_pack[0].tobytes()))

    def code_of(self, variants: Variants) -> Value:
        starts, shifts = _word_places(variants)
        word = self.code.load(self.record + self.number(starts))
        mask = self.number([2**field.width - 1 for field, _ in variants])
        return (word >> self.number(shifts)) & mask

    def entry_address(self, variants: Variants, index: Value) -> Value:
        places = [self.tables.places[field] for field, _ in variants]
        last = self.number([max(len(field.table) - 1, 0) for field, _ in variants])
        table = self.tables_address + self.number([place.start for place in places])
        return table + index.at_most(last) * self.number([place.entry_size for place in places])

    def entry(self, variants: Variants, index: Value) -> Value:
        sizes = [self.tables.places[field].entry_size for field, _ in variants]
        loaded = self.code.load(self.entry_address(variants, index), max(sizes))
        return loaded & self.number([256**size - 1 for size in sizes])

    def copy(self, variants: Variants, size: int, target: Value) -> None:
        self.code.copy(target, self.record + self.number([bit // 8 for _, bit in variants]), size)

    def unpack(self, lanes: Sequence[Variants], item_size: int, target: Value) -> None:
        """Stores adjacent values, a vector at a time. The last may overlap the one before."""
        done = 0
        while done < len(lanes):
            covering = 1 << (len(lanes) - done - 1).bit_length()
            count = min(self.code.shape.lanes, covering)
            if count > len(lanes):
                count //= 2
            first = min(done, len(lanes) - count)
            self._unpack_vector(lanes[first : first + count], item_size, target + first * item_size)
            done = first + count

    def _unpack_vector(self, lanes: Sequence[Variants], item_size: int, target: Value) -> None:
        def each(fact: Callable[[Field], int]) -> Value | list[int]:
            return self.numbers([[fact(field) % 2**64 for field, _ in lane] for lane in lanes])

        codes = self._words(lanes) & each(lambda field: 2**field.width - 1)
        points = codes * each(lambda field: field.step) + each(lambda field: field.reference)
        values = points.narrow(item_size)
        for kind in dict.fromkeys(type(field) for lane in lanes for field, _ in lane):
            values = kind.unpack(FieldVector(kind, self, lanes, points, item_size), values)

        exceptions = [max(field.exceptions for field, _ in lane) for lane in lanes]
        if any(exceptions):
            # The first exception may be frequent, so it is blended in without a branch.
            marker_codes, markers = each(_marker_code), each(_marker)
            markers = markers.narrow(item_size) if isinstance(markers, Value) else markers
            is_marker = codes.equals(marker_codes) & [count > 0 for count in exceptions]
            values = values.replace(is_marker, markers)
        self.code.store(target, values)

        if any(has_outliers := [count > 1 for count in exceptions]):
            with self.code.rarely((codes.exceeds(marker_codes) & has_outliers).any()):
                for at, lane in enumerate(lanes):
                    if has_outliers[at]:
                        self._store_if_outlier(lane, item_size, target + at * item_size)

    def _store_if_outlier(self, variants: Variants, item_size: int, target: Value) -> None:
        code = self.code_of(variants)
        marker_code = self.number([_marker_code(field) for field, _ in variants])
        with self.code.rarely(code.exceeds(marker_code)):
            self.code.store(target, self.entry(variants, code - marker_code).narrow(item_size))

    def _words(self, lanes: Sequence[Variants]) -> Value:
        """Each lane's code, in its low bits."""
        starts, shifts = zip(*map(_word_places, lanes), strict=True)
        if all(len(set(own)) == 1 for own in starts):
            words = self.code.load_words(self.record, [own[0] for own in starts])
        else:
            words = self.code.gather_words([self.record + self.number(own) for own in starts])
        return words >> self.numbers(shifts)


@dataclasses.dataclass(frozen=True)
class FieldVector(Generic[OwnField]):
    """What a codec's `unpack` works with. Some lanes may be another codec's, in some packs."""

    _kind: type[OwnField]
    _reader: RecordReader
    _lanes: Sequence[Variants]
    points: Value
    """`reference + code * step`, in lanes of 64 bits."""
    item_size: int

    def each(self, fact: Callable[[OwnField], int], otherwise: int = 0) -> Value | list[int]:
        """A number from the field of each of its own lanes."""
        return self._reader.numbers([self._facts(lane, fact, otherwise) for lane in self._lanes])

    def put(self, values: Value, own: Value) -> Value:
        """`values`, with the low bytes of `own` in its own lanes."""
        flags = self.each(lambda field: 1)
        is_own = flags.exceeds(0) if isinstance(flags, Value) else list(map(bool, flags))
        return values.replace(is_own, own.narrow(self.item_size))

    def own_lanes(self) -> list[int]:
        return [at for at in range(len(self._lanes)) if any(self._own_variants(at))]

    def code(self, lane: int) -> Value:
        return self._reader.code_of(self._lanes[lane])

    def entry(self, lane: int, index: Value) -> Value:
        """From the lane's table. An index past its end gives the last."""
        return self._reader.entry(self._lanes[lane], index)

    def put_lane(self, values: Value, lane: int, own: Value) -> Value:
        """As `put`, for one of `own_lanes`."""
        value, is_own = own.narrow(self.item_size), self._reader.number(self._own_variants(lane))
        if isinstance(is_own, Value):
            value = value.replace(is_own.equals(0), values.lane(lane))
        return values.with_lane(lane, value)

    def _own_variants(self, lane: int) -> list[int]:
        return self._facts(self._lanes[lane], lambda field: 1, 0)

    def _facts(self, lane: Variants, fact: Callable[[OwnField], int], otherwise: int) -> list[int]:
        return [
            fact(field) % 2**64 if type(field) is self._kind else otherwise for field, _ in lane
        ]


def _word_places(variants: Variants) -> tuple[list[int], list[int]]:
    """For each variant, the first of eight bytes that hold the code, and its first bit in them.

    All get the same bytes if they can, so that the load stays a constant one.
    """
    starts = [bit // 8 for _, bit in variants]
    least = min(starts)
    if all(bit + max(field.width, 1) <= 8 * least + 64 for field, bit in variants):
        starts = [least] * len(variants)
    return starts, [bit - 8 * start for (_, bit), start in zip(variants, starts, strict=True)]


def _marker_code(field: Field) -> int:
    """Only a verbatim field can hold ALL_ONES, and there that code stands for itself."""
    return field.first_exception if field.exceptions else ALL_ONES


def _marker(field: Field) -> int:
    return int(field.table[0]) if field.exceptions else ALL_ONES


def _narrowed(values: Array) -> Array:
    return values.astype(np.min_scalar_type(values.max()))
