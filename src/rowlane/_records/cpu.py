"""The CPU kernel that turns narrow tiles into records."""

from __future__ import annotations

from typing import NamedTuple

from rowlane._compile.addresses import data_of, fill_bytes, stack_words, words_at
from rowlane._compile.intrinsics import call_program, prefetch
from rowlane._compile.kernel import always_inline, kernel
from rowlane._compile.lanes import (
    LANES,
    WORD,
    load,
    repeat,
    store,
    transpose,
)
from rowlane._compile.native import record_at, words
from rowlane._decode.cpu_narrow import TILE_WORDS, Tile, aligned
from rowlane._records.cpu_codes import CODES, SCRATCH_WORDS, Coding, fits_as_it_is
from rowlane._system.memory import Array

PLACE = words("coding", "bit")
"""A column's coding, and where its codes go in a record."""


class Encoding(NamedTuple):
    """The addresses of a section's PLACEs and `Coding`s, and of `find_codes`."""

    places: int
    codings: int
    find_codes: int
    size: int
    """Of a record."""


class Codes(NamedTuple):
    """Integers of `size` bytes, which are codes once they have the `addend`."""

    address: int
    size: int
    addend: int
    ahead: int
    """Memory that will be read next."""


@always_inline
def _insert_from(codes: Codes, size: int, count: int, place: tuple[int, int, int]) -> None:
    line, shift, width = place
    source, addend, mask = codes.address, codes.addend, repeat(-1) >> (64 - width)
    for row in range(0, count, LANES):
        prefetch(codes.ahead + row * 4)
        own, at = (load(source + row * size, size) + addend) & mask, line + row * WORD
        store(at, WORD, load(at, WORD) | own << shift)
        if shift + width > 64:
            at += TILE_WORDS * WORD
            store(at, WORD, load(at, WORD) | own >> (64 - shift))


@always_inline
def _insert(codes: Codes, count: int, bit: int, width: int, lines: int) -> None:
    place = lines + (bit >> 6) * TILE_WORDS * WORD, bit & 63, width
    if codes.size == 8:
        _insert_from(codes, 8, count, place)
    elif codes.size == 4:
        _insert_from(codes, 4, count, place)
    elif codes.size == 2:
        _insert_from(codes, 2, count, place)
    else:
        _insert_from(codes, 1, count, place)


@always_inline
def _write_rows(source: int, lines: int, count: int, records: int, size: int, merges: bool) -> None:
    """A record's last word runs over into the next ones, with zeros, so it is written first."""
    stride, last = TILE_WORDS * WORD, lines - LANES
    if merges or last < 0:
        for word in range(lines - 1, -1, -1):
            line, target = words_at(source + word * stride), records + word * WORD
            if merges:
                for row in range(count):
                    words_at(target + row * size)[0] |= line[row]
            else:
                for row in range(count):
                    words_at(target + row * size)[0] = line[row]
        return
    for row in range(0, count, LANES):
        square, target = source + row * WORD, records + row * size
        transpose(square + last * stride, stride, target + last * WORD, size, WORD)
        for word in range(0, last, LANES):
            transpose(square + word * stride, stride, target + word * WORD, size, WORD)


@kernel
def pack(
    tiles: Array,
    data: Array,
    encoding: Encoding,
    rows: tuple[int, int, int],
    lines: Array,
    records: Array,
) -> int:
    """Puts codes into the `records` of the rows from `first` to `stop`.

    `rows` is (first, stop, begun), where those before `begun` hold other columns already.
    Each of the `lines` is for one word of the records in the current tiles, so that each tile takes
    vector operations. They have one to spare, and `records` has LANES more and a word.
    Returns a column with a value that has no code, or -1.
    """
    (first, stop, begun), scratch, columns = rows, aligned(stack_words(SCRATCH_WORDS)), 0
    tiles_at, data_at, records_at = data_of(tiles), data_of(data), data_of(records)
    lines_at, line_count = aligned(data_of(lines)), len(lines) - 1
    while columns < len(tiles) and Tile(tiles_at, columns).first == 0:
        columns += 1
    for number in range(0, len(tiles), columns):
        stretch = Tile(tiles_at, number).first
        start = max(stretch, first)
        count = min(stretch + Tile(tiles_at, number).count, stop) - start
        if count <= 0:
            continue
        for word in range(line_count):
            fill_bytes(lines_at + word * TILE_WORDS * WORD, 0, count * WORD)
        for at in range(number, number + columns):
            tile = Tile(tiles_at, at)
            prefetch(Tile(tiles_at, at + columns).address)
            place = record_at(encoding.places, tile.column, PLACE)
            coding = Coding(encoding.codings, place.coding)
            source = data_at + tile.offset + (start - stretch) * tile.size
            ahead = source + count * tile.size
            given = Codes(source, tile.size, tile.base - coding.reference, ahead)
            if tile.size == 0 or not fits_as_it_is(coding, tile):
                asked = coding.address, tile.address, source, count, scratch, ahead
                if call_program(encoding.find_codes, asked):
                    return tile.column
                given = Codes(scratch + CODES, WORD, 0, ahead)
            if coding.width:
                _insert(given, count, place.bit, coding.width, lines_at)
        target = records_at + (start - first) * encoding.size
        _write_rows(lines_at, line_count, count, target, encoding.size, start < begun)
    return -1
