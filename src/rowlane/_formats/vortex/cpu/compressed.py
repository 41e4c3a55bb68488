"""The rules for numbers that vortex-data decompresses.

vortex-data aborts the process if an allocation fails, so the sizes that it would trust are checked.
"""

from __future__ import annotations

from rowlane._compile.routine import routine
from rowlane._decode import cpu_plan as plans
from rowlane._formats.vortex.cpu import nodes, texts, types, wire
from rowlane._formats.vortex.cpu.nodes import (
    EncodingError,
    Node,
    Outline,
    expect,
    metadata_of,
    rule,
    spend,
    valid_at,
)
from rowlane._formats.vortex.cpu.wire import NOTHING


@routine
def _compressed_numbers(node: Node) -> Outline:
    walk, kind = node.walk, node.kind
    spend(walk, node.length)
    walk.held_bytes += node.length * kind.size
    values = plans.plain(node.arena, node.length, 0, kind.size, kind.sign)
    wanted = nodes.numbers(values)
    wanted.node, wanted.following, walk.compressed = node, walk.compressed, wanted
    return nodes.numbers(values, valid_at(node, 0))


@rule("vortex.pco")
def _pco(node: Node) -> Outline:
    expect(node, types.NUMERIC)
    chunk, rows = wire.next_blob(metadata_of(node), 2, NOTHING), node.length
    while chunk.start:
        page = wire.next_blob(chunk, 1, NOTHING)
        while page.start:
            rows -= wire.count(page, 1)
            if rows < 0:
                raise EncodingError("has more values than rows")
            page = wire.next_blob(chunk, 1, page)
        chunk = wire.next_blob(metadata_of(node), 2, chunk)
    return _compressed_numbers(node)


@rule("vortex.zstd")
def _zstd(node: Node) -> Outline:
    if node.kind.traits & types.TEXT:
        return texts.zstd_frames(node)
    expect(node, types.NUMERIC)
    frame, room = wire.next_blob(metadata_of(node), 2, NOTHING), node.length * node.kind.size
    while frame.start:
        room -= wire.count(frame, 1)
        if room < 0:
            raise EncodingError("has more values than rows")
        frame = wire.next_blob(metadata_of(node), 2, frame)
    return _compressed_numbers(node)
