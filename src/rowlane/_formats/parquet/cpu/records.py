"""What the native functions and their callers tell one another: numbers, records and statuses."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from rowlane._compile.native import words


class Record(Protocol):
    """An element of an array of one of the types below, as a native function sees it."""

    def __getattr__(self, name: str) -> int: ...

    def __setattr__(self, name: str, value: object) -> None: ...


class Cursor(Record, Protocol):
    leaf: Record
    index: Record
    output: Record
    page: Record
    piece: Record
    repetitions: Record
    definitions: Record
    codes: Record


SLACK = 128
PIECE = 4096
"""How many slots are decoded at once. A slot is a value, a null or an empty list."""
UNKNOWN = -1

# Parquet's numbers for its codecs, pages and encodings.
UNCOMPRESSED, SNAPPY, ZSTD = 0, 1, 6
DATA_PAGE, DICTIONARY_PAGE, DATA_PAGE_V2 = 0, 2, 3
PLAIN, PLAIN_DICTIONARY, RLE, DELTA = 0, 2, 3, 5
DELTA_LENGTHS, DELTA_PREFIXES, DICTIONARY, BYTE_STREAM_SPLIT = 6, 7, 8, 9

# The forms that values have.
INTEGERS, FLOATS, BOOLS, BIG_ENDIAN, TEXT = range(5)

# Places in a leaf's table of functions. That of an encoding is its number.
ENCODINGS = 16
READ_RUNS, READ_LEVELS, CHECKSUM, CODECS = range(ENCODINGS, ENCODINGS + 4)

# A negative status is that of a failed read.
DONE, AT_GOAL, NEEDS_ITEM_ROOM, NEEDS_TEXT_ROOM = range(4)
BAD_CHECKSUM, BAD_COMPRESSION, BAD_LEVELS, BAD_CODES, BAD_VALUES, BAD_ROWS = range(4, 10)
DAMAGE = {
    BAD_CHECKSUM: "a page does not match its CRC checksum",
    BAD_COMPRESSION: "a page does not decompress to the size that it claims",
    BAD_LEVELS: "a page's levels, which mark its nulls and lists, are impossible",
    BAD_CODES: "a page's codes end early, or lie beyond their dictionary",
    BAD_VALUES: "a page does not hold the values that it claims",
    BAD_ROWS: "its data and its footer disagree on the number of rows",
}

CHUNK = words("offset", "stored", "codec", "slots", "rows")
"""One leaf's pages in one row group."""

PAGE = words(
    *("kind", "encoding", "codec", "checksum"),
    *("offset", "stored", "size"),  # of what follows the header
    *("repetition_bytes", "definition_bytes"),  # in version 2, where these are not compressed
    *("slots", "begins_chunk"),
    "first_row",  # the first that begins in it, or UNKNOWN
    *("first_entry", "entries"),  # of its chunk's dictionary, among those of all chunks
)

LEAF = words(
    "form",
    "stored_size",  # the bytes of a number in a page
    "size",  # and in the output. For text, those of an offset
    "sign_bit",  # of a number in a page, or 0
    "value_level",  # the definition level of a value that is not null
    "item_level",  # that of a list's item, null or not; 0 outside lists
    "list_size",  # if all lists have the same, and else 0
    "is_nested",  # in a list or a struct
)
"""A physical column."""

INDEX = words(
    "needs",  # a bit for each place in the table of functions. UNKNOWN if a header is unusable
    "functions",
    *("pages", "page_count"),
    *("rows", "slots"),
    "text_bytes",  # of all strings, roughly
    *("page_room", "dictionary_page_room", "most_stored"),  # in bytes, for any one page
    "coded_rows",  # before the first page that does not use a dictionary
    *("entries", "entry_bytes"),
    *("dictionary", "dictionary_text"),  # as an OUTPUT's `values` and `text`
)
"""What is known of a leaf in some row groups, once their page headers have been read."""

OUTPUT = words(
    *("start", "stop"),  # its rows
    "is_coded",  # whether `values` gets positions in the dictionary
    *("size", "room"),
    "values",  # one for each item, after a zero. A null repeats the one before. Text has its ends
    "valid",  # a byte for each item, unless there are no nulls
    *("offsets", "row_levels"),  # within lists or structs: an int32 and a byte for each row
    *("text", "text_room"),
    *("items", "nulls", "text_size"),  # so far
)

RUNS = words("at", "end", "width", "left", "value", "packed", "taken")
"""A place among runs. The current one has `left` values: at `packed`, or else copies of `value`."""

DELTAS = words(
    *("at", "end", "left", "value", "is_begun"),
    *("miniblocks", "miniblock_size"),
    *("least", "widths", "miniblocks_left"),  # of the current block
    *("packed", "width", "taken"),  # of the current miniblock
)

CURSOR = np.dtype(
    [
        *(("leaf", LEAF), ("index", INDEX), ("output", OUTPUT), ("page", PAGE)),
        *((name, RUNS) for name in ("repetitions", "definitions", "codes")),
        *((name, DELTAS) for name in ("deltas", "prefixes")),
        ("piece", words("slots", "rows", "items", "values")),  # as its levels count them
        *words(
            *("reads_dictionaries", "scratch"),
            *("next_page", "buffer", "slots_left", "is_page_new", "are_values_new"),
            *("row", "goal"),
            *("at", "end", "stride"),  # of the page's values
            *("previous", "previous_size"),  # the string that the next shares a prefix with
            "first_row",  # in the output
        ).descr,
    ]
)
"""A place in a leaf's pages. The current page lies decompressed at `buffer`."""

WORKER = words(
    "descriptor",  # negative if the pages' offsets are addresses
    "stored",  # room for any page as it is stored
    *("scratch", "zstd_context"),
    *("bytes_read", "read_time", "decompress_time"),
    "cursor",  # the number of the one that a status is about
)
"""What one call has to itself."""

# Places in the scratch memory.
_TILE = 8 * PIECE + 2 * SLACK
REPETITIONS, DEFINITIONS, ROW_STARTS, CODES, LENGTHS, PREFIXES, DENSE, SAVED, SCRATCH_BYTES = (
    SLACK + number * _TILE for number in range(9)
)
