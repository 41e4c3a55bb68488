"""Copies along walks. A walk is expanded into batches of (address, size) pieces."""

from __future__ import annotations

from rowlane._compile.addresses import data_of, words_at
from rowlane._compile.copying import copy_bytes, fence, fetch_add, stream_bytes
from rowlane._compile.intrinsics import clock, prefetch
from rowlane._compile.kernel import always_inline, gil_kernel, inline, kernel
from rowlane._compile.vector import CACHE_LINE
from rowlane._system.memory import Array
from rowlane._system.syscalls import file_io, is_ready
from rowlane._transfer.lists.cpu import run_at
from rowlane._transfer.moving.walk import IN_FILE, MAX_FILE_BYTES, OFFSET_BITS, Walk

DONE, PAUSED, CLOSED = range(3)
"""A kernel pauses a few times a second, so that Python sees signals and deadlines."""
SLICE_NANOSECONDS = 200_000_000
SHARE_BYTES = 1 << 20
"""What a thread takes on at a time."""
UNCACHED_FROM = 8 << 20
"""A transfer of this size would only flush the cache, so it writes past it."""
BOUNCE_BYTES = 64 << 10

BYTES, FLAT_SIDE, SOCKET, CLAIMED = range(4)
"""The words that the threads of a copy share. It ends early if anything happens on the socket."""
SOURCE, TARGET, NEITHER = range(3)
"""Which side has long stretches. If neither, bytes go through a buffer, so that both prefetch."""

_BYTES_AHEAD, _MAX_PIECES_AHEAD = 4096, 32
_SHORT_BYTES = 512
_MIN_STREAMED = 1024  # where the next piece does not fill the rest of its last line


@inline
def expand(walk: Walk, pieces: Array, budget: int) -> tuple[int, int]:
    """Lists up to `budget` bytes, with neighbours merged. Returns how many pieces and bytes."""
    table, origins, cursor = walk.table, walk.origins, walk.cursor
    origin, row, block, done = cursor[0], cursor[1], cursor[2], cursor[3]
    count, listed, end = 0, 0, -1
    while listed < budget and count < len(pieces) and origin < len(origins):
        start, length, stride, blocks = run_at(table, row, walk.length)
        if stride == length or length == 0 or blocks == 0:
            length, blocks = length * blocks, 1
        base, unit = origins[origin, 0], origins[origin, 1]
        address = base + (start + block * stride) * unit + done
        size = min(length * unit - done, budget - listed)
        if address == end:
            pieces[count - 1, 1] += size
            end += size
        elif size:
            pieces[count, 0], pieces[count, 1] = address, size
            count, end = count + 1, address + size
        listed, done = listed + size, done + size
        if done == length * unit:
            block, done = block + 1, 0
            if block == blocks:
                row, block = row + 1, 0
                if row == len(table):
                    origin, row = origin + 1, 0
    cursor[0], cursor[1], cursor[2], cursor[3] = origin, row, block, done
    return count, listed


@inline
def _skip(walk: Walk, amount: int) -> None:
    """Moves on by `amount` bytes, which must leave some."""
    table, origins, cursor = walk.table, walk.origins, walk.cursor
    origin, row, block, done = cursor[0], cursor[1], cursor[2], cursor[3]
    rows_at_once = len(table) if table.shape[1] == 1 else 1
    while True:
        _, length, stride, blocks = run_at(table, row, walk.length)
        if stride == length or length == 0 or blocks == 0:
            length, blocks = length * blocks, 1
        size = length * origins[origin, 1]
        left = (blocks - block if rows_at_once == 1 else len(table) - row) * size - done
        if amount < left:
            break
        amount, row, block, done = amount - left, row + rows_at_once, 0, 0
        if row >= len(table):
            origin, row = origin + 1, 0
    passed = (done + amount) // size
    row, block = (row, block + passed) if rows_at_once == 1 else (row + passed, 0)
    cursor[0], cursor[1], cursor[2], cursor[3] = origin, row, block, (done + amount) % size


@inline
def copy_pieces(
    pieces: Array, count: int, listed: int, flat: int, is_gather: bool, past_cache: bool
) -> int:
    """Copies the pieces to or from the contiguous bytes at `flat`. Returns minus a file's errno."""
    distance = min(_BYTES_AHEAD * count // listed + 1, _MAX_PIECES_AHEAD)
    error = 0
    for index in range(count):
        address, size = pieces[index, 0], pieces[index, 1]
        target, source = (flat, address) if is_gather else (address, flat)
        upcoming = pieces[min(index + distance, count - 1), 0]
        if address & IN_FILE:
            descriptor, offset = (address ^ IN_FILE) >> OFFSET_BITS, address & MAX_FILE_BYTES
            error = min(error, file_io(descriptor, offset, flat, size, not is_gather))
        elif past_cache and size >= (CACHE_LINE if is_gather else _MIN_STREAMED):
            is_next = is_gather and size <= 4 * _BYTES_AHEAD
            stream_bytes(target, source, size, upcoming if is_next else source + _BYTES_AHEAD)
        else:
            for offset in range(0, min(size, _BYTES_AHEAD), CACHE_LINE):
                prefetch(upcoming + offset)
            prefetch(upcoming + min(size, _BYTES_AHEAD) - 1)
            copy_bytes(target, source, size)
        flat += size
    return error


@inline
def copy_along(
    walk: Walk, pieces: Array, flat: int, size: int, is_gather: bool, past_cache: bool
) -> int:
    """Copies the next `size` bytes of a walk to or from `flat`. Returns minus a file's errno."""
    error = 0
    while size:
        origin, done = walk.cursor[0], walk.cursor[3]
        base, length = walk.origins[origin, 0], walk.length * walk.origins[origin, 1]
        is_short = walk.table.shape[1] == 1 and 0 < length <= _SHORT_BYTES and not base & IN_FILE
        is_short &= not (past_cache and is_gather and length >= CACHE_LINE)
        if is_short and not done and size >= length:
            listed = _copy_short_blocks(walk, flat, size // length, is_gather)
        else:
            budget = min(size, length - done) if is_short else size
            count, listed = expand(walk, pieces, budget)
            error = min(error, copy_pieces(pieces, count, listed, flat, is_gather, past_cache))
        flat, size = flat + listed, size - listed
    return error


@inline
def _copy_short_blocks(walk: Walk, flat: int, most: int, is_gather: bool) -> int:
    """Whole ones of a list of starts, at one origin. Returns their bytes.

    The fewer instructions a block takes, the more misses are in flight. So none becomes a piece.
    """
    starts, rows = words_at(data_of(walk.table)), len(walk.table)
    origin, first = walk.cursor[0], walk.cursor[1]
    base, unit = walk.origins[origin, 0], walk.origins[origin, 1]
    length, stop = walk.length * unit, min(first + most, rows)
    ahead = _BYTES_AHEAD // max(length, CACHE_LINE)
    for row in range(first, stop):
        address = base + starts[row] * unit
        target, source = (flat, address) if is_gather else (address, flat)
        _copy_short_block(target, source, length, base + starts[min(row + ahead, rows - 1)] * unit)
        flat += length
    walk.cursor[0], walk.cursor[1] = (origin, stop) if stop < rows else (origin + 1, 0)
    return (stop - first) * length


@always_inline
def _copy_short_block(target: int, source: int, size: int, upcoming: int) -> None:
    """In whole lines, which need no call. Meanwhile it prefetches as many bytes from `upcoming`."""
    done = 0
    while done < size - CACHE_LINE:
        prefetch(upcoming + done)
        copy_bytes(target + done, source + done, CACHE_LINE)
        done += CACHE_LINE
    prefetch(upcoming + done)
    prefetch(upcoming + size - 1)
    if size < CACHE_LINE:
        copy_bytes(target, source, size)
    else:
        copy_bytes(target + size - CACHE_LINE, source + size - CACHE_LINE, CACHE_LINE)


@kernel
def copy_shares(
    source: Walk, target: Walk, shared: Array, position: int, scratch: Array, bounce: int
) -> tuple[int, int]:
    """Copies between two walks over memory, taking shares of the bytes in turn with other threads.

    Both walks stand at `position`, which is returned after the status.
    """
    nbytes, flat_side, pause_at = shared[BYTES], shared[FLAT_SIDE], clock() + SLICE_NANOSECONDS
    past_cache, is_gather = nbytes >= UNCACHED_FROM, flat_side != SOURCE
    flat_walk, other_walk = (target, source) if is_gather else (source, target)
    stretches, pieces, status = scratch[0], scratch[1], PAUSED
    while status == PAUSED and clock() < pause_at:
        start = fetch_add(shared, CLAIMED, SHARE_BYTES)
        if start >= nbytes:
            status = DONE
            break
        _skip(source, start - position)
        _skip(target, start - position)
        position, stop = start, min(start + SHARE_BYTES, nbytes)
        while position < stop:
            if flat_side == NEITHER:
                listed = min(stop - position, BOUNCE_BYTES)
                for walk, is_inward in (source, True), (target, False):
                    copy_along(
                        walk, pieces, bounce, listed, is_inward, past_cache and not is_inward
                    )
            else:
                count, listed = expand(flat_walk, stretches, stop - position)
                for index in range(count):
                    flat, size = stretches[index, 0], stretches[index, 1]
                    copy_along(other_walk, pieces, flat, size, is_gather, past_cache)
            position += listed
        if is_ready(shared[SOCKET], False, 0):
            status = CLOSED
    fence()
    return status, position


@gil_kernel
def next_pieces(walk: Walk, pieces: Array, budget: int) -> tuple[int, int]:
    return expand(walk, pieces, budget)


@kernel
def paint(starts: Array, stops: Array, winners: Array) -> None:
    """Writes each range's number over it, in turn."""
    for number in range(len(starts)):
        winners[starts[number] : stops[number]] = number


@gil_kernel
def add_then_read(words: Array, added: int, read: int) -> int:
    """Of two sides that each add to one word and read the other's, at least one sees the change."""
    fetch_add(words, added, 1)
    return fetch_add(words, read, 0)
