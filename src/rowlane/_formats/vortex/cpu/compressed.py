"""The rules for strings, and for numbers that a library decompresses.

vortex-data aborts the process if an allocation fails, so the sizes that it would trust are checked.
"""

from __future__ import annotations

from rowlane._compile.records import Record, size_of
from rowlane._compile.routine import routine
from rowlane._decode import cpu_plan as plans
from rowlane._decode.cpu_plan import NO_PLAN, allocate
from rowlane._formats.vortex.cpu import nodes, types, wire
from rowlane._formats.vortex.cpu.nodes import (
    EncodingError,
    Node,
    Outline,
    expect,
    given,
    given_kind,
    metadata_of,
    outline_of,
    rule,
    spend,
    valid_at,
)
from rowlane._formats.vortex.cpu.strings import MAX_BYTES, PREFIX
from rowlane._formats.vortex.cpu.wire import NOTHING
from rowlane._formats.vortex.wire import UnsupportedError

_LONGEST_SYMBOL, _LONGEST_TOKEN = 8, 16
_BEST_RATIO = 1 << 15  # four bytes for a block of 128 KiB


class Frame(Record):
    """Of zstd. The first describes the dictionary, which is empty if there is none."""

    data: int
    size: int
    decoded_size: int
    first: int
    stop: int
    """It holds these of the strings that are not null."""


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


@routine
def _zstd_strings(node: Node) -> Outline:
    spend(node.walk, node.length)
    made = outline_of(node.arena, nodes.FRAMES, node.length, valid_at(node, 0))
    made.data = allocate(node.arena, (node.buffer_count + 1) * size_of(Frame))
    frame, first = Frame(made.data), int(given(node, 1) != 0)
    if first:
        frame.data, frame.size = nodes.buffer_at(node, 0)
    described = wire.next_blob(metadata_of(node), 2, NOTHING)
    while described.start:
        buffer, before = nodes.buffer_at(node, first + made.size), frame.stop
        size, count = wire.count(described, 1), wire.count(described, 2)
        if not PREFIX * count <= size <= min(_BEST_RATIO * buffer.size, MAX_BYTES):
            node.walk.cited, node.walk.also_cited = buffer.size, size
            raise EncodingError("has a frame of {:,} bytes that claims {:,}")
        if size and not count:
            raise UnsupportedError("zstd frames without a count")
        made.size += 1
        frame = Frame(made.data, made.size)
        frame.data, frame.size = buffer
        frame.decoded_size, frame.first, frame.stop = size, before, before + count
        described = wire.next_blob(metadata_of(node), 2, described)
    if first + made.size != node.buffer_count:
        raise EncodingError("has more frames than it describes")
    return made


@rule("vortex.zstd")
def _zstd(node: Node) -> Outline:
    if node.kind.traits & types.TEXT:
        return _zstd_strings(node)
    expect(node, types.NUMERIC)
    frame, room = wire.next_blob(metadata_of(node), 2, NOTHING), node.length * node.kind.size
    while frame.start:
        room -= wire.count(frame, 1)
        if room < 0:
            raise EncodingError("has more values than rows")
        frame = wire.next_blob(metadata_of(node), 2, frame)
    return _compressed_numbers(node)


@rule("vortex.varbin", "vortex.varbinview")
def _foreign_texts(node: Node) -> Outline:
    expect(node, types.TEXT)
    made = outline_of(node.arena, nodes.FOREIGN_TEXTS, node.length, NO_PLAN)
    made.node = node
    return made


@routine
def _with_lengths(node: Node, place: int, most_bytes: int) -> Outline:
    spend(node.walk, node.length)
    made = _foreign_texts(node)
    made.sizes, made.size = nodes.operand(node, place, given_kind(node, 1)).values, most_bytes
    return made


@rule("vortex.fsst")
def _fsst(node: Node) -> Outline:
    has_codes_first = node.buffer_count == 2  # as older writers had it
    return _with_lengths(node, int(has_codes_first), _LONGEST_SYMBOL * node.walk.segment_size)


@rule("vortex.onpair")
def _onpair(node: Node) -> Outline:
    tokens, codes = given(node, 3), given(node, 4)
    spend(node.walk, tokens + codes)
    return _with_lengths(node, 3, _LONGEST_TOKEN * codes)
