"""CRC-32, as zlib computes it, in portable vector code.

Its polynomial divides x^300 + x^155 + x^117 + x^89 + 1, and so also the eighth power of that, whose
exponents count bytes. So a byte can be dropped from the front of a message, if it is XORed into
those that lie 145, 183, 211 and 300 further on. Only the last 300 then need a table.
"""

from __future__ import annotations

import zlib

import numpy as np

from rowlane._compile.addresses import fill_bytes
from rowlane._compile.copying import copy_bytes
from rowlane._compile.lanes import LANES, load, load_one, store, store_one
from rowlane._compile.native import NativeFunction

_ALL = 0xFFFFFFFF
_TABLE = np.array([zlib.crc32(bytes([byte]), _ALL) ^ _ALL for byte in range(256)], np.int64)
_UNIT = 2  # bytes for each power, which keeps the nearest load clear of the latest stores
_A, _B, _C, _REACH = (_UNIT * distance for distance in (145, 183, 211, 300))
_VECTOR, _BLOCK = 8 * LANES, 1 << 13


@NativeFunction
def crc32(data: int, size: int, scratch: int) -> int:
    """`scratch` has room for a block, and for the reach on both sides of it."""
    dropped, block = max(size - _REACH, 0) & -_VECTOR, scratch + _REACH
    fill_bytes(scratch, 0, _REACH + _VECTOR)
    # The register begins as ones. That is a flip of the first four bytes, which these ones cause.
    store_one(scratch, 4, _ALL if dropped else 0)
    for first in range(0, dropped, _BLOCK):
        count = min(_BLOCK, dropped - first)
        for done in range(0, count, _VECTOR):
            at = block + done
            pushed = load(at - _A, 8) ^ load(at - _B, 8) ^ load(at - _C, 8) ^ load(at - _REACH, 8)
            store(at, 8, load(data + first + done, 8) ^ pushed)
        copy_bytes(scratch, scratch + count, _REACH)
    fill_bytes(block, 0, _REACH + _VECTOR)
    register = 0 if dropped else _ALL
    for done in range(size - dropped):
        at = block + done
        pushed = load_one(at - _A, 1) ^ load_one(at - _B, 1) ^ load_one(at - _C, 1)
        byte = load_one(data + dropped + done, 1) ^ pushed ^ load_one(at - _REACH, 1)
        register = _TABLE[np.uint64((register ^ byte) & 0xFF)] ^ (register >> 8)
    return register ^ _ALL
