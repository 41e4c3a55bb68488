"""FlatBuffers tables and protobuf messages in memory. Every read is checked against their bytes."""

from __future__ import annotations

from typing import NamedTuple

from rowlane._compile.lanes import load_one
from rowlane._compile.routine import routine
from rowlane._decode.plan import DamagedError

POINTER = 4
ABSENT, NUMBER, BLOB = range(3)
HUGE = 1 << 60
"""Stands for any larger count, so that a sum of a few cannot overflow."""


class Span(NamedTuple):
    """Some bytes, or the elements of a vector."""

    start: int
    size: int


class Table(NamedTuple):
    at: int
    start: int
    stop: int
    """The bounds of the flatbuffer."""


class Field(NamedTuple):
    key: int
    kind: int
    value: int
    """A number's bits, or a blob's size."""
    stop: int


@routine
def _read(table: Table, at: int, size: int) -> int:
    if at < table.start or at > table.stop - size:
        raise DamagedError("its metadata points outside itself")
    return load_one(at, size)


@routine
def follow(table: Table, pointer: int) -> Table:
    """What a pointer in the same flatbuffer leads to."""
    return Table(pointer + _read(table, pointer, POINTER), table.start, table.stop)


@routine
def place_of(table: Table, field: int) -> int:
    """The address of a field, or 0 if it is left out."""
    vtable = table.at - ((_read(table, table.at, 4) ^ 1 << 31) - (1 << 31))
    if 2 * field + 6 > _read(table, vtable, 2):
        return 0
    slot = _read(table, vtable + 4 + 2 * field, 2)
    return table.at + slot if slot else 0


@routine
def unsigned(table: Table, field: int, size: int) -> int:
    place = place_of(table, field)
    return clamped(_read(table, place, size)) if place else 0


@routine
def vector(table: Table, field: int, element_size: int) -> Span:
    place = place_of(table, field)
    if not place:
        return Span(0, 0)
    at = follow(table, place).at
    count = _read(table, at, 4)
    if at + 4 + count * element_size > table.stop:
        raise DamagedError("a list runs past the end of its metadata")
    return Span(at + 4, count)


@routine
def clamped(bits: int) -> int:
    return bits if 0 <= bits <= HUGE else HUGE


@routine
def varint(at: int, stop: int) -> Field:
    value = shift = 0
    while at < stop and shift < 64:
        byte = load_one(at, 1)
        value |= (byte & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if byte < 0x80:
            return Field(0, NUMBER, value, at)
    raise DamagedError("an encoding's metadata is malformed")


@routine
def field_at(at: int, stop: int) -> Field:
    tag = varint(at, stop)
    key, wire_type, at = tag.value >> 3, tag.value & 7, tag.stop
    if wire_type == 0 or wire_type == 2:
        given = varint(at, stop)
        if wire_type == 0:
            return Field(key, NUMBER, given.value, given.stop)
        if clamped(given.value) <= stop - given.stop:
            return Field(key, BLOB, given.value, given.stop + given.value)
    size = 8 if wire_type == 1 else 4
    if wire_type & 3 != 1 or size > stop - at:
        raise DamagedError("an encoding's metadata is malformed")
    return Field(key, NUMBER, load_one(at, size), at + size)


@routine
def find(message: Span, key: int, kind: int) -> Field:
    """The last such field. One that is left out is `ABSENT`, and zero or empty."""
    found, at, stop = Field(key, ABSENT, 0, 0), message.start, message.start + message.size
    while at < stop:
        field = field_at(at, stop)
        if field.key == key and field.kind == kind:
            found = field
        at = field.stop
    return found


@routine
def count(message: Span, key: int) -> int:
    return clamped(find(message, key, NUMBER).value)


@routine
def blob(message: Span, key: int) -> Span:
    field = find(message, key, BLOB)
    return Span(field.stop - field.value, field.value)


@routine
def next_blob(message: Span, key: int, previous: Span) -> Span:
    """Of a repeated field. Before the first and after the last is `NOTHING`."""
    at = previous.start + previous.size if previous.start else message.start
    while at < message.start + message.size:
        field = field_at(at, message.start + message.size)
        if field.key == key and field.kind == BLOB:
            return Span(field.stop - field.value, field.value)
        at = field.stop
    return NOTHING


NOTHING = Span(0, 0)
