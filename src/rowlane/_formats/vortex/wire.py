"""FlatBuffers tables and protobuf messages. The format has no checksums, so nothing is trusted."""

from __future__ import annotations

import struct
from collections.abc import Iterator

from rowlane._decode.plan import DamagedError

MAX_DEPTH = 32
"""How deep types, layouts, encodings and scalars may each nest."""

U8, I8, U16, U32, U64 = map(struct.Struct, ("<B", "<b", "<H", "<I", "<Q"))
_u16, _u32, _i32 = U16.unpack_from, U32.unpack_from, struct.Struct("<i").unpack_from
_MOST_FIELDS = 5
_SLOTS = [struct.Struct(f"<{count}H") for count in range(_MOST_FIELDS + 1)]
_ABSENT = (0,) * _MOST_FIELDS


class UnsupportedError(Exception):
    """Something that may well be sound, and that only vortex-data can decode."""


class FlatTable:
    """A position beyond the buffer raises `struct.error`."""

    __slots__ = ("_at", "_data", "_slots")

    def __init__(self, data: bytes, pointer: int = 0) -> None:
        self._data = data
        self._at = at = pointer + _u32(data, pointer)[0]
        vtable = at - _i32(data, at)[0]
        if vtable < 0 or (count := _u16(data, vtable)[0] // 2 - 2) < 0:
            raise DamagedError("a table of its metadata is malformed")
        self._slots = _SLOTS[min(count, _MOST_FIELDS)].unpack_from(data, vtable + 4) + _ABSENT

    def has(self, field: int) -> bool:
        return self._slots[field] != 0

    def number(self, field: int, kind: struct.Struct) -> int:
        slot = self._slots[field]
        return kind.unpack_from(self._data, self._at + slot)[0] if slot else 0

    def table(self, field: int) -> FlatTable:
        if not self._slots[field]:
            raise DamagedError("a table of its metadata is missing")
        return FlatTable(self._data, self._at + self._slots[field])

    def _vector(self, field: int, size: int) -> tuple[int, int]:
        """Where its elements start and stop."""
        if not (slot := self._slots[field]):
            return 0, 0
        data, pointer = self._data, self._at + slot
        start = pointer + _u32(data, pointer)[0] + 4
        stop = start + size * _u32(data, start - 4)[0]
        if stop > len(data):
            raise DamagedError("a list runs past the end of its metadata")
        return start, stop

    def raw(self, field: int, size: int = 1) -> bytes:
        """The bytes of a string, or of a vector whose elements have `size` bytes."""
        start, stop = self._vector(field, size)
        return self._data[start:stop]

    def pointers(self, field: int) -> range:
        """Where the pointer to each table or string of a vector lies."""
        return range(*self._vector(field, 4), 4)

    def tables(self, field: int) -> list[FlatTable]:
        return [FlatTable(self._data, pointer) for pointer in self.pointers(field)]

    def strings(self, field: int, allowance: Allowance) -> Iterator[str]:
        for pointer in self.pointers(field):
            start = pointer + _u32(self._data, pointer)[0] + 4
            size = _u32(self._data, start - 4)[0]
            allowance.spend(size)
            yield self._data[start : start + size].decode()


class Allowance:
    """Tables can share children, so a few bytes can describe a tree of any size."""

    __slots__ = ("_amount", "_excess", "spent")

    def __init__(self, amount: int, excess: str) -> None:
        self.spent, self._amount, self._excess = 0, amount, excess

    def spend(self, amount: int, depth: int = 0) -> None:
        self.spent += amount
        if self.spent > self._amount:
            raise DamagedError(self._excess.format(limit=self._amount))
        if depth > MAX_DEPTH:
            raise DamagedError(f"it nests more than {MAX_DEPTH} levels deep")


def allowance_for(metadata: bytes) -> Allowance:
    """In bytes: what a tree would take if it shared nothing is near what it does take."""
    return Allowance(4 * len(metadata), "its metadata repeats itself beyond reason")


class Message:
    """A protobuf message. A field that is left out is zero or empty."""

    __slots__ = ("blobs", "numbers")

    def __init__(self, data: bytes) -> None:
        self.numbers: dict[int, int] = {}
        self.blobs: dict[int, list[bytes]] = {}
        at = 0
        while at < len(data):
            key, at = _varint(data, at)
            field, kind = key >> 3, key & 7
            if kind == 0:
                self.numbers[field], at = _varint(data, at)
                continue
            size, at = _varint(data, at) if kind == 2 else ({1: 8, 5: 4}.get(kind, len(data)), at)
            if at + size > len(data):
                raise DamagedError("an encoding's metadata is malformed")
            if kind == 2:
                self.blobs.setdefault(field, []).append(data[at : at + size])
            else:
                self.numbers[field] = int.from_bytes(data[at : at + size], "little")
            at += size

    def __getitem__(self, field: int) -> int:
        return self.numbers.get(field, 0)

    def blob(self, field: int) -> bytes:
        return self.blobs.get(field, [b""])[-1]

    def messages(self, field: int) -> list[Message]:
        return [Message(data) for data in self.blobs.get(field, ())]

    def packed(self, field: int) -> list[int]:
        data, at, values = self.blob(field), 0, []
        while at < len(data):
            value, at = _varint(data, at)
            values.append(value)
        return values


def _varint(data: bytes, at: int) -> tuple[int, int]:
    if at < len(data) and data[at] < 0x80:  # as most are
        return data[at], at + 1
    value = shift = 0
    for byte in data[at : at + 10]:
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value % 2**64, at + shift // 7 + 1
        shift += 7
    raise DamagedError("an encoding's metadata is malformed")
