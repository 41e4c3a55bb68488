"""A serialized array: a tree of encodings over some buffers."""

from __future__ import annotations

import struct

import pyarrow as pa

from rowlane._decode.plan import DamagedError
from rowlane._formats.vortex.footer import id_at
from rowlane._formats.vortex.wire import U16, U32, FlatTable, allowance_for

_BUFFER = struct.Struct("<HBBI")


class SerializedArray:
    """The buffers of a segment, and the flatbuffer that describes its encodings."""

    def __init__(self, data: pa.Buffer, ids: tuple[str, ...]) -> None:
        view, end = memoryview(data), data.size - U32.size
        if end < 0 or (start := end - U32.unpack_from(view, end)[0]) < 0:
            raise DamagedError("a segment is shorter than its metadata")
        self.data, self.ids, self.metadata = data, ids, view[start:end].tobytes()
        self.allowance = allowance_for(self.metadata)
        self._array, self._extents, at = FlatTable(self.metadata), [], 0
        for padding, _, compression, size in _BUFFER.iter_unpack(self._array.raw(1, _BUFFER.size)):
            at += padding + size
            if at > start or compression:
                raise DamagedError("a buffer lies beyond its segment, or is compressed")
            self._extents.append((at - size, size))

    def root(self) -> EncodingNode:
        return EncodingNode(self, self._array.table(0), ())

    def buffer(self, number: int) -> pa.Buffer:
        if number >= len(self._extents):
            raise DamagedError("an encoding names a buffer that is not there")
        return self.data.slice(*self._extents[number])


class EncodingNode:
    """It stores neither its type nor its length: its parent knows both."""

    __slots__ = ("_pointers", "_segment", "_table", "child_count", "id", "path")

    def __init__(self, segment: SerializedArray, table: FlatTable, path: tuple[int, ...]) -> None:
        self._segment, self._table, self._pointers = segment, table, table.pointers(2)
        self.id, self.child_count = id_at(segment.ids, table.number(0, U16)), len(self._pointers)
        self.path = path
        """Which child leads here, at each level."""
        segment.allowance.spend(8, len(path))

    def metadata(self) -> bytes:
        found = self._table.raw(1)
        self._segment.allowance.spend(len(found))
        return found

    def buffers(self) -> list[pa.Buffer]:
        numbers = self._table.raw(3, U16.size)
        self._segment.allowance.spend(len(numbers))
        if len(numbers) == U16.size:  # as most have
            return [self._segment.buffer(U16.unpack(numbers)[0])]
        return [self._segment.buffer(number) for (number,) in U16.iter_unpack(numbers)]

    def child(self, number: int) -> EncodingNode:
        if number >= self.child_count:
            raise DamagedError(f"{self.id} lacks a child")
        table = FlatTable(self._segment.metadata, self._pointers[number])
        return EncodingNode(self._segment, table, (*self.path, number))

    def __str__(self) -> str:
        name = self.id.removeprefix("vortex.").removeprefix("fastlanes.")
        children = ", ".join(str(self.child(number)) for number in range(self.child_count))
        return f"{name}({children})" if children else name
