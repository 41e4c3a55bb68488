"""Walks the page headers of column chunks, and decides whether the page loop can decode them."""

from __future__ import annotations

import numpy as np

from rowlane._compile.intrinsics import call_program
from rowlane._compile.kernel import inline, spliced
from rowlane._compile.native import Native, NativeFunction, record_at, words
from rowlane._formats.parquet.cpu import records as r
from rowlane._formats.parquet.cpu import thrift
from rowlane._formats.parquet.cpu.pages import fetch
from rowlane._formats.parquet.cpu.records import CHUNK, CURSOR, PAGE, UNKNOWN, WORKER, Record
from rowlane._formats.parquet.cpu.thrift import ABSENT, path
from rowlane._system.memory import Array, address

LONGEST_HEADER = 1 << 16
_USUAL_HEADER, _USUAL_PAGE_SLOTS = 256, 10_000
_MOST, _PAGE_BYTES = 2**31 - 1, PAGE.itemsize
_BEST_SNAPPY_RATIO, _BEST_ZSTD_RATIO = 22, 1 << 15  # 64 bytes from 3, and 128 KiB from 4

_WALK = words("pick", "paths", "leaves", "groups", "pages", "room")
_HEADER, _PATHS = thrift.table(
    kind=path(1),
    size=path(2),
    stored=path(3),
    checksum=path(4),
    v1_slots=path(5, 1),
    v1_encoding=path(5, 2),
    v1_definition_encoding=path(5, 3),
    v1_repetition_encoding=path(5, 4),
    entries=path(7, 1),
    entry_encoding=path(7, 2),
    v2_slots=path(8, 1),
    v2_encoding=path(8, 4),
    v2_definition_bytes=path(8, 5),
    v2_repetition_bytes=path(8, 6),
    v2_is_compressed=path(8, 7),
)


@inline
def _describe(page: Record, header: Record, leaf: Record, codec: int) -> bool:
    """Fills in what a header says. False unless it is consistent, and of a kind that we decode."""
    page.kind, page.codec, page.size, page.stored = header.kind, codec, header.size, header.stored
    page.checksum = UNKNOWN if header.checksum == ABSENT else header.checksum & 0xFFFFFFFF
    page.repetition_bytes = page.definition_bytes = 0
    if page.kind == r.DICTIONARY_PAGE:
        page.slots, page.encoding = header.entries, r.PLAIN
        if header.entry_encoding not in (r.PLAIN, r.PLAIN_DICTIONARY) or leaf.form == r.BOOLS:
            return False
    elif page.kind == r.DATA_PAGE:
        page.slots, page.encoding = header.v1_slots, header.v1_encoding
        if leaf.value_level and header.v1_definition_encoding != r.RLE:
            return False
        if leaf.item_level and header.v1_repetition_encoding != r.RLE:
            return False
    elif page.kind == r.DATA_PAGE_V2:
        page.slots, page.encoding = header.v2_slots, header.v2_encoding
        page.repetition_bytes = header.v2_repetition_bytes
        page.definition_bytes = header.v2_definition_bytes
        if header.v2_is_compressed == 0:
            page.codec = r.UNCOMPRESSED
    else:
        return False
    if page.encoding == r.PLAIN_DICTIONARY:
        page.encoding = r.DICTIONARY
    for claim in page.size, page.stored, page.slots, page.repetition_bytes, page.definition_bytes:
        if not 0 <= claim <= _MOST:
            return False
    ratio = _BEST_ZSTD_RATIO if page.codec == r.ZSTD else _BEST_SNAPPY_RATIO
    return (
        page.repetition_bytes + page.definition_bytes <= min(page.size, page.stored)
        and (page.size <= page.stored * ratio)
        and (page.size == page.stored or page.codec != r.UNCOMPRESSED)
        and (page.kind != r.DICTIONARY_PAGE or page.slots * leaf.stored_size <= page.size)
        and 0 <= page.encoding < r.ENCODINGS
    )


@inline
def _note(index: Record, page: Record, leaf: Record) -> None:
    index.page_count += 1
    index.needs |= 1 << page.encoding | 1 << r.CODECS + page.codec
    index.needs |= (page.checksum != UNKNOWN) << r.CHECKSUM
    index.most_stored = max(index.most_stored, page.stored)
    if page.kind == r.DICTIONARY_PAGE:
        index.entries += page.slots
        index.entry_bytes += page.size
        index.dictionary_page_room = max(index.dictionary_page_room, page.size)
        return
    # The last of the strings that share prefixes is kept after its page, and is no longer than it.
    room = 2 * page.size + r.SLACK if page.encoding == r.DELTA_PREFIXES else page.size
    index.page_room = max(index.page_room, room)
    index.slots += page.slots
    if leaf.form == r.TEXT and page.encoding == r.DICTIONARY and index.entries:
        index.text_bytes += page.slots * (index.entry_bytes // index.entries)
    elif leaf.form == r.TEXT:
        index.text_bytes += page.size
    if page.encoding != r.DICTIONARY and page.slots:
        index.coded_rows = min(index.coded_rows, 0 if leaf.item_level else page.first_row)


@inline
def _read_header(offset: int, end: int, worker: Record, walk: Record) -> int:
    """Into the scratch memory. Gives its size, or 0."""
    for most in _USUAL_HEADER, LONGEST_HEADER:
        size, start = min(most, end - offset), worker.stored
        if fetch(worker, offset, start, size):
            return 0
        after = call_program(walk.pick, (walk.paths, start, start + size, 0, worker.scratch, 1))
        if after != thrift.MALFORMED:
            return after - start
    return 0


@spliced
def _walk_chunk(chunk: Record, leaf: Record, index: Record, worker: Record, walk: Record) -> bool:
    """Adds a chunk's pages to those of its leaf. It stops early when there is no more room."""
    header, end = record_at(worker.scratch, 0, _HEADER), chunk.offset + chunk.stored
    offset, slots, first_entry, entries = chunk.offset, 0, index.entries, UNKNOWN
    while slots < chunk.slots and index.page_count < walk.room:
        page = record_at(index.pages, index.page_count, PAGE)
        page.offset = offset + _read_header(offset, end, worker, walk)
        if page.offset == offset or not _describe(page, header, leaf, chunk.codec):
            return False
        if page.kind == r.DICTIONARY_PAGE:
            if offset != chunk.offset:
                return False
            page.first_row, page.begins_chunk, entries = first_entry, True, page.slots
        else:
            before = -(-slots // leaf.list_size) if leaf.list_size else slots
            is_known = slots == 0 or leaf.list_size > 0 or leaf.item_level == 0
            page.first_row = index.rows + before if is_known else UNKNOWN
            page.begins_chunk, slots = slots == 0, slots + page.slots
        page.first_entry, page.entries, offset = first_entry, entries, page.offset + page.stored
        if offset > end:
            return False
        _note(index, page, leaf)
    return slots <= chunk.slots and index.entries <= _MOST


@NativeFunction
def _index_pages(own: int, walking: int, cursors: int, chunks: int) -> int:
    worker, walk = record_at(own, 0, WORKER), record_at(walking, 0, _WALK)
    for number in range(walk.leaves):
        cursor = record_at(cursors, number, CURSOR)
        index = cursor.index
        index.pages, index.coded_rows = walk.pages, 2**63 - 1
        for group in range(walk.groups):
            chunk = record_at(chunks, number * walk.groups + group, CHUNK)
            if not _walk_chunk(chunk, cursor.leaf, index, worker, walk):
                index.needs = UNKNOWN
            index.rows += chunk.rows
        walk.pages += index.page_count * _PAGE_BYTES
        walk.room -= index.page_count
    return walk.room


def index_pages(worker: Array, cursors: Array, chunks: Array) -> Array:
    """Fills each cursor's `index`, and gives the pages. `chunks` has a row for each cursor."""
    # A header takes more than ten bytes, so even a false number of slots asks for little.
    guesses = np.minimum(chunks["slots"] // _USUAL_PAGE_SLOTS, chunks["stored"] // 10)
    room, pick = int(guesses.sum()) + 4 * chunks.size, thrift.pick.compiled.address
    while True:
        cursors["index"], pages = 0, np.empty(room, PAGE)
        walk = np.array([(pick, address(_PATHS), *chunks.shape, address(pages), room)], _WALK)
        if Native(_index_pages, worker)(address(walk), address(cursors), address(chunks)):
            return pages
        room *= 8
