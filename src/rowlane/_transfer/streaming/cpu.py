"""The socket loop. All its state is in a `Stream`, so that it can pause and go on."""

from __future__ import annotations

import numpy as np

from rowlane._compile.addresses import words_at
from rowlane._compile.copying import fence
from rowlane._compile.intrinsics import call_program, clock, item_at, yield_core
from rowlane._compile.kernel import inline
from rowlane._compile.matrices import matrix_at
from rowlane._compile.native import NativeFunction
from rowlane._compile.records import Record, Within
from rowlane._system.syscalls import INTERRUPTED, MAX_PIECES, WOULD_BLOCK, is_ready, socket_io
from rowlane._transfer.moving.cpu import CLOSED, DONE, PAUSED, UNCACHED_FROM, expand
from rowlane._transfer.moving.native import Functions, Listing, walk_of

DIRECT, STAGED, RING = range(3)
"""How data goes: the socket takes the pieces; it takes a buffer of them; or it only signals."""
NOTHING, SIZE, BODY, ARRIVED = range(4)
"""What is awaited of a message. One that has arrived is yet to be taken."""
NO_WAIT, SPIN, SLEEP = range(3)
"""What to do when the socket is not ready. One that spins sleeps after a while."""
BLOCKED = CLOSED + 1
"""A status, in place of a wait."""
CHUNK_BYTES, RING_SLOTS = 256 << 10, 8
SIZE_BYTES = 4
SPIN_NANOSECONDS = 200_000  # a few times what it costs to sleep and be woken

_DIRECT_BYTES = 4 << 20
# Smaller blocks cost the system more than a copy that prefetches. A sender has less time for one.
_SENT_DIRECTLY_FROM, _RECEIVED_DIRECTLY_FROM = 1 << 10, 16 << 10
_LONG_YIELD, _CROWDED_FOR = 1_000_000, 50_000_000


class Spinner(Record):
    """Spinning beside a thread that never sleeps costs a whole time slice for each try."""

    crowded_until: int


class Stream(Record):
    signal: int
    """Its first byte is sent and received where only the arrival matters."""
    socket: int
    ring: int
    staging: int
    messages: int
    """Where a message arrives, unless it has more bytes than `capacity`."""
    pieces: int
    pump: int
    functions: Within[Functions]
    spinner: Within[Spinner]

    first_pending: int
    """The pieces that the socket must move before anything else happens."""
    stop_pending: int
    pending_is_outgoing: int

    data: Within[Listing]
    is_sending: int
    route: int
    past_cache: int
    unclaimed: int
    """Bytes of data that are in no chunk yet."""
    uncopied: int
    """The size of the current chunk, until it is copied."""
    chunks: int
    error: int
    """Minus the errno of a file."""

    awaited: int
    capacity: int
    size: int
    asked_at: int
    """When the shortcut last sent a request."""
    traffic: int
    """Bytes through the socket, which show that the other side lives."""


@inline
def expect(stream: Stream, count: int, is_outgoing: int) -> None:
    """The first pieces become pending. Python calls this too."""
    stream.first_pending, stream.stop_pending, stream.pending_is_outgoing = 0, count, is_outgoing


@inline
def expect_one(stream: Stream, address: int, size: int, is_outgoing: int) -> None:
    pieces = words_at(stream.pieces)
    pieces[0], pieces[1] = address, size
    expect(stream, 1, is_outgoing)


@inline
def expect_data(stream: Stream, nbytes: int, mean_piece: int, is_sending: int) -> None:
    """Those of `stream.data` follow what is pending. Python calls this too."""
    is_direct = mean_piece >= (_SENT_DIRECTLY_FROM if is_sending else _RECEIVED_DIRECTLY_FROM)
    stream.route = RING if stream.ring else DIRECT if is_direct else STAGED
    stream.is_sending, stream.unclaimed = is_sending, nbytes
    stream.past_cache = 0 if is_sending or nbytes < UNCACHED_FROM else 1
    stream.uncopied = stream.chunks = stream.error = 0


@inline
def spins(spinner: Spinner, until: int) -> bool:
    """Lets others run, and says whether to try again without sleeping."""
    before = clock()
    if not spinner.crowded_until < before < until:
        return False
    yield_core()
    after = clock()
    if after - before > _LONG_YIELD:
        spinner.crowded_until = after + _CROWDED_FOR
    return True


@inline
def _move_pending(stream: Stream, pause_at: int, waiting: int) -> int:
    pieces, is_outgoing = matrix_at(stream.pieces, MAX_PIECES, 2), stream.pending_is_outgoing != 0
    # A packet costs more than copying its 64 KiB, so a head or a chunk's end shares the next.
    more_follows = stream.unclaimed > 0 and stream.route != RING
    while stream.first_pending < stream.stop_pending:
        first, stop = stream.first_pending, stream.stop_pending
        moved = socket_io(stream.socket, pieces, first, stop, is_outgoing, more_follows)
        if moved > 0:
            stream.traffic += moved
            while first < stop and moved >= pieces[first, 1]:
                first, moved = first + 1, moved - pieces[first, 1]
            if moved:
                pieces[first, 0] += moved
                pieces[first, 1] -= moved
            stream.first_pending = first
        elif moved != WOULD_BLOCK and moved != INTERRUPTED:
            return CLOSED
        elif waiting == NO_WAIT:
            return BLOCKED
        elif not _becomes_ready(stream, is_outgoing, pause_at, waiting):
            return PAUSED
    return DONE


@inline
def _becomes_ready(stream: Stream, is_outgoing: bool, pause_at: int, waiting: int) -> bool:
    sleep_at = min(clock() + SPIN_NANOSECONDS, pause_at)
    while waiting == SPIN and spins(stream.spinner, sleep_at):
        if is_ready(stream.socket, is_outgoing, 0):
            return True
    left = pause_at - clock()
    return left > 0 and is_ready(stream.socket, is_outgoing, left >> 20)


@inline
def _slot(stream: Stream) -> int:
    if stream.route == RING:
        return stream.ring + stream.chunks % RING_SLOTS * CHUNK_BYTES
    return stream.staging


@inline
def _copy_chunk(stream: Stream) -> None:
    slot, size, is_sending = _slot(stream), stream.uncopied, stream.is_sending
    arguments = stream.data.address, stream.pieces, slot, size, is_sending, stream.past_cache
    stream.error = min(stream.error, call_program(stream.functions.copy, arguments))
    fence()
    stream.uncopied, stream.chunks = 0, stream.chunks + 1
    if stream.route != RING:
        if is_sending:
            expect_one(stream, slot, size, 1)
    # A slot is announced when it is full, and when it is free if it will be needed again.
    elif is_sending or stream.unclaimed > (RING_SLOTS - 1) * CHUNK_BYTES:
        expect_one(stream, stream.address, 1, 1)


@inline
def _claim_chunk(stream: Stream) -> None:
    if stream.route == DIRECT:
        budget = min(stream.unclaimed, _DIRECT_BYTES)
        count, size = expand(walk_of(stream.data), matrix_at(stream.pieces, MAX_PIECES, 2), budget)
        expect(stream, count, stream.is_sending)
    else:
        size = stream.uncopied = min(stream.unclaimed, CHUNK_BYTES)
        if stream.route == RING and (not stream.is_sending or stream.chunks >= RING_SLOTS):
            expect_one(stream, stream.address, 1, 0)
        elif not stream.is_sending:
            expect_one(stream, _slot(stream), size, 0)
    stream.unclaimed -= size


@inline
def _go_on_with_message(stream: Stream) -> None:
    if stream.awaited == SIZE:
        expect_one(stream, stream.messages, SIZE_BYTES, 0)
    else:
        stream.size = item_at(stream.messages, 0, np.uint32(0))
        if 0 < stream.size <= stream.capacity:
            expect_one(stream, stream.messages, stream.size, 0)
    stream.awaited += 1


@NativeFunction
def pump(address: int, pause_at: int, waiting: int) -> int:
    """Moves what is pending, then any data, and then receives any message that is awaited."""
    stream = Stream(address)
    while True:
        status = _move_pending(stream, pause_at, waiting)
        if status != DONE:
            return status
        if stream.uncopied:
            _copy_chunk(stream)
        elif stream.unclaimed:
            if clock() > pause_at:
                return PAUSED
            _claim_chunk(stream)
        elif NOTHING < stream.awaited < ARRIVED:
            _go_on_with_message(stream)
        else:
            return DONE
