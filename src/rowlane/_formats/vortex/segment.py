"""A serialized array: a tree of encodings over some buffers."""

from __future__ import annotations

import struct
from typing import NamedTuple

import pyarrow as pa

from rowlane._decode.plan import DamagedError
from rowlane._formats.vortex.footer import id_at
from rowlane._formats.vortex.wire import U16, U32, Allowance, Table, allowance_for

_BUFFER = struct.Struct("<HBBI")


class Node(NamedTuple):
    """It stores neither its type nor its length: its parent knows both."""

    id: str
    metadata: bytes
    buffers: list[pa.Buffer]
    children: list[Node]
    path: tuple[int, ...]
    """Which child leads here, at each level."""

    def __str__(self) -> str:
        name = self.id.removeprefix("vortex.").removeprefix("fastlanes.")
        return f"{name}({', '.join(map(str, self.children))})" if self.children else name


def parse_segment(data: pa.Buffer, ids: list[str]) -> Node:
    view = memoryview(data)
    end = data.size - U32.size
    if end < 0 or (start := end - U32.unpack_from(view, end)[0]) < 0:
        raise DamagedError("a segment is shorter than its metadata")
    metadata = bytes(view[start:end])
    array, buffers, at = Table(metadata), [], 0
    for padding, _, compression, size in array.structs(1, _BUFFER):
        at += padding + size
        if at > start or compression:
            raise DamagedError("a buffer lies beyond its segment, or is compressed")
        buffers.append(data.slice(at - size, size))
    return _node(array.table(0), (), buffers, ids, allowance_for(metadata))


def _node(
    table: Table,
    path: tuple[int, ...],
    buffers: list[pa.Buffer],
    ids: list[str],
    allowance: Allowance,
) -> Node:
    metadata, numbers = table.raw(1), table.structs(3, U16)
    allowance.spend(8 + len(metadata) + len(numbers), len(path))
    if numbers and max(numbers)[0] >= len(buffers):
        raise DamagedError("an encoding names a buffer that is not there")
    children = [
        _node(child, (*path, number), buffers, ids, allowance)
        for number, child in enumerate(table.tables(2))
    ]
    own = [buffers[number] for (number,) in numbers]
    return Node(id_at(ids, table.number(0, U16)), metadata, own, children, path)
