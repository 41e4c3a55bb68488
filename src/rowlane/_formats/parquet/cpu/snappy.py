"""Snappy. Pages of numbers have an element every few bytes, so the usual ones take no branch."""

from __future__ import annotations

import numpy as np

from rowlane._compile.choosing import choose
from rowlane._compile.copying import copy_bytes
from rowlane._compile.kernel import always_inline
from rowlane._compile.lanes import LANES, load, load_one, store
from rowlane._compile.native import NativeFunction
from rowlane._formats.parquet.cpu.thrift import varint

_LITERAL, _NEAR_COPY, _COPY, _FAR_COPY = range(4)
_LONGEST_SHORT_LITERAL = 60
_MOVE = 16
_NEVER = 2**31 - 1


def _element(tag: int) -> tuple[int, int, int, int]:
    kind, rest = tag & 3, tag >> 2
    size, high = (4 + (rest & 7), rest >> 3 << 8) if kind == _NEAR_COPY else (rest + 1, 0)
    least = _NEVER if size > _MOVE or kind == _FAR_COPY else 0 if kind == _LITERAL else size
    return size, high, (0, 0xFF, 0xFFFF, 0)[kind], least


# By tag: how many bytes it gives; the high bits of its distance; which bits of the next two bytes
# are the others; and the least distance at which one move does it.
_SIZES, _HIGH_BITS, _MASKS, _LEAST_DISTANCES = np.array(
    [_element(tag) for tag in range(256)], np.int32
).T.copy()


@always_inline
def _move(target: int, source: int) -> None:
    store(target, _MOVE // LANES, load(source, _MOVE // LANES))


@always_inline
def _repeat(target: int, distance: int, size: int) -> None:
    """Copies earlier output, which may overlap what it writes."""
    source, stop = target - distance, target + size
    while target - source < _MOVE and target < stop:  # each move doubles the pattern
        _move(target, source)
        target += target - source
    for done in range(0, stop - target, _MOVE):
        _move(target + done, source + done)


@NativeFunction
def decompress(context: int, start: int, size: int, at: int, stored: int) -> int:
    """As libzstd's function, but it needs no context. Gives `size` if it is right, and else -1."""
    end, out, stop = at + stored, start, start + size
    claimed, at = varint(at)
    while at < end and out < stop:
        byte = load_one(at, 1)
        tag = np.uint64(byte)
        kind, length = byte & 3, _SIZES[tag] + 0
        distance = (load_one(at + 1, 2) & _MASKS[tag]) + _HIGH_BITS[tag]
        if _LEAST_DISTANCES[tag] <= distance <= out - start:
            _move(out, choose(kind == _LITERAL, at + 1, out - distance))
            at = choose(kind == _LITERAL, at + 2 + (byte >> 2), at + 1 + kind)
        elif kind == _LITERAL:
            extra = max(length - _LONGEST_SHORT_LITERAL, 0)
            if extra:
                length = (load_one(at + 1, 4) & ((1 << 8 * extra) - 1)) + 1
            at += 1 + extra
            if length > min(end - at, stop - out):
                return -1
            copy_bytes(out, at, length)
            at += length
        else:
            if kind == _FAR_COPY:
                distance, at = load_one(at + 1, 4), at + 1
            if not 0 < distance <= out - start:
                return -1
            _repeat(out, distance, length)
            at += 1 + kind
        out += length
    return size if claimed == size and at == end and out == stop else -1
