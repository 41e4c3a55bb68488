"""The socket loops. All their state is in a `STATE` record, so that they can pause and go on."""

from __future__ import annotations

import numpy as np

from rowlane._compile.copying import fence
from rowlane._compile.intrinsics import clock, item_at, yield_core
from rowlane._compile.kernel import inline, kernel
from rowlane._system.memory import Array
from rowlane._system.syscalls import INTERRUPTED, WOULD_BLOCK, is_ready, socket_io
from rowlane._transfer.moving.cpu import CLOSED, DONE, PAUSED, SLICE_NANOSECONDS, copy_flat, expand
from rowlane._transfer.moving.walk import Walk

DIRECT, STAGED, RING = range(3)
"""How data goes: the socket takes the pieces; it takes a buffer of them; or it only signals."""
CHUNK_BYTES, RING_SLOTS = 256 << 10, 8
SIZE_BYTES = 4

STATE = np.dtype(
    [
        ("socket", "i8"),
        ("is_sending", "i8"),
        ("route", "i8"),
        ("buffer", "i8"),  # the address of the staging buffer or the ring
        ("signal", "i8"),  # the address of a byte that means nothing
        ("past_cache", "i8"),
        ("unclaimed", "i8"),  # bytes of data that are in no chunk yet
        ("uncopied", "i8"),  # the size of the current chunk, until it is copied
        ("chunks", "i8"),
        ("first_pending", "i8"),  # pieces that the socket must move before anything else happens
        ("stop_pending", "i8"),
        ("pending_is_outgoing", "i8"),
        ("traffic", "i8"),  # bytes through the socket, which show that the other side lives
        ("error", "i8"),  # minus the errno of a file
    ]
)

_SPIN_NANOSECONDS = 200_000  # a few times what it costs to sleep and be woken
_DIRECT_BYTES = 4 << 20


@inline
def _expect(state: np.record, count: int, is_outgoing: bool) -> None:
    state.first_pending, state.stop_pending, state.pending_is_outgoing = 0, count, is_outgoing


@inline
def _expect_one(
    state: np.record, pieces: Array, address: int, size: int, is_outgoing: bool
) -> None:
    pieces[0, 0], pieces[0, 1] = address, size
    _expect(state, 1, is_outgoing)


@inline
def _move_pending(state: np.record, pieces: Array, pause_at: int) -> int:
    is_outgoing, sleep_at = state.pending_is_outgoing != 0, clock() + _SPIN_NANOSECONDS
    while state.first_pending < state.stop_pending:
        first = state.first_pending
        moved = socket_io(state.socket, pieces, first, state.stop_pending, is_outgoing)
        if moved > 0:
            state.traffic += moved
            while first < state.stop_pending and moved >= pieces[first, 1]:
                first, moved = first + 1, moved - pieces[first, 1]
            if moved:
                pieces[first, 0] += moved
                pieces[first, 1] -= moved
            state.first_pending, sleep_at = first, clock() + _SPIN_NANOSECONDS
        elif moved != WOULD_BLOCK and moved != INTERRUPTED:
            return CLOSED
        else:
            while clock() < sleep_at and not is_ready(state.socket, is_outgoing, 0):
                yield_core()
            now = clock()
            if now > pause_at or (
                now >= sleep_at and not is_ready(state.socket, is_outgoing, (pause_at - now) >> 20)
            ):
                return PAUSED
    return DONE


@kernel
def receive_message(states: Array, pieces: Array, capacity: int) -> int:
    """Receives a size into the buffer and, if it fits, that many bytes in its place.

    The size is left in `unclaimed`.
    """
    state, pause_at = states[0], clock() + SLICE_NANOSECONDS
    status = _move_pending(state, pieces, pause_at)
    if status == DONE and state.chunks == 0:
        state.unclaimed, state.chunks = item_at(state.buffer, 0, np.uint32(0)), 1
        if 0 < state.unclaimed <= capacity:
            _expect_one(state, pieces, state.buffer, state.unclaimed, False)
            status = _move_pending(state, pieces, pause_at)
    return status


@kernel
def pump(states: Array, pieces: Array, walk: Walk) -> int:
    """Moves what is pending, and then the data of a walk."""
    state, pause_at = states[0], clock() + SLICE_NANOSECONDS
    is_sending, is_ring = state.is_sending != 0, state.route == RING
    while True:
        status = _move_pending(state, pieces, pause_at)
        if status != DONE:
            return status
        size = state.uncopied
        slot = state.buffer + (state.chunks % RING_SLOTS * CHUNK_BYTES if is_ring else 0)
        if size:
            error = copy_flat(walk, pieces, slot, size, is_sending, state.past_cache != 0)
            fence()
            state.error, state.uncopied, state.chunks = min(state.error, error), 0, state.chunks + 1
            # A slot is announced when it is full, and when it is free if it will be needed again.
            if is_ring and (is_sending or state.unclaimed > (RING_SLOTS - 1) * CHUNK_BYTES):
                _expect_one(state, pieces, state.signal, 1, True)
            elif is_sending:
                _expect_one(state, pieces, slot, size, True)
        elif state.unclaimed == 0:
            return DONE
        elif clock() > pause_at:
            return PAUSED
        elif state.route == DIRECT:
            count, size = expand(walk, pieces, min(state.unclaimed, _DIRECT_BYTES))
            state.unclaimed -= size
            _expect(state, count, is_sending)
        else:
            size = min(state.unclaimed, CHUNK_BYTES)
            state.uncopied, state.unclaimed = size, state.unclaimed - size
            if is_ring and (not is_sending or state.chunks >= RING_SLOTS):
                _expect_one(state, pieces, state.signal, 1, False)
            elif not is_sending:
                _expect_one(state, pieces, slot, size, False)
