"""The table of functions that the page loop calls for a leaf. An encoding is a line here."""

from __future__ import annotations

import functools

import numpy as np

from rowlane._formats.parquet.cpu import crc, levels, numbers, runs, snappy, text
from rowlane._formats.parquet.cpu import records as r
from rowlane._system import zstd
from rowlane._system.memory import Array, address

_FIXED_SIZE = {r.PLAIN: numbers.read_plain, r.DICTIONARY: numbers.read_coded}
_DECODERS = {
    r.INTEGERS: _FIXED_SIZE
    | {r.BYTE_STREAM_SPLIT: numbers.read_split, r.DELTA: numbers.read_delta},
    r.FLOATS: _FIXED_SIZE | {r.BYTE_STREAM_SPLIT: numbers.read_split},
    r.BOOLS: {r.PLAIN: numbers.read_bools, r.RLE: numbers.read_bools},
    r.BIG_ENDIAN: {r.PLAIN: numbers.read_big_endian, r.DICTIONARY: numbers.read_coded},
    r.TEXT: {
        r.PLAIN: text.read_plain,
        r.DICTIONARY: text.read_coded,
        r.DELTA_LENGTHS: text.read_delta,
        r.DELTA_PREFIXES: text.read_delta,
    },
}
"""Each takes a cursor, a count and an address. It writes that many values, and gives a status."""

_tables: list[Array] = []


@functools.cache
def table_for(form: int, is_nested: bool, needs: int) -> int:
    """Compiles the functions that are needed, and gives its address. 0 if one does not exist."""
    functions = _DECODERS[form] | {
        r.READ_RUNS: runs.read_runs,
        r.READ_LEVELS: levels.read_nested if is_nested else levels.read_flat,
        r.CHECKSUM: crc.crc32,
        r.CODECS + r.SNAPPY: snappy.decompress,
    }
    places = {at for at in range(needs.bit_length()) if needs >> at & 1}
    places = places - {r.CODECS + r.UNCOMPRESSED} | {r.READ_RUNS, r.READ_LEVELS}
    if needs == r.UNKNOWN or not places <= {*functions, r.CODECS + r.ZSTD}:
        return 0
    table = np.zeros(max(places) + 1, np.int64)
    for at in places:
        is_ours = at in functions
        table[at] = functions[at].compiled.address or 0 if is_ours else zstd.decompressor().function
    _tables.append(table)
    return address(table)
