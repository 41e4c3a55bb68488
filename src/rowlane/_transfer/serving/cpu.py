"""Notifications, and reads and writes of memory, parsed, checked and served without the GIL.

This only ever accepts. Whatever it does not accept goes to Python as it came, which serves it or
words the refusal.
"""

from __future__ import annotations

from select import PIPE_BUF

import numpy as np
from numba import types

from rowlane._compile.addresses import fill_bytes, on_stack, stack_words, words_at
from rowlane._compile.copying import copy_bytes, fence
from rowlane._compile.heap import allocate, release
from rowlane._compile.intrinsics import call_program, clock
from rowlane._compile.kernel import inline
from rowlane._compile.native import NativeFunction
from rowlane._compile.records import Record, Within
from rowlane._compile.vector import CACHE_LINE
from rowlane._system import epoll
from rowlane._transfer import framing
from rowlane._transfer.framing import HEAD_BYTES, PART_BYTES
from rowlane._transfer.limits import (
    MAX_BLOCKS,
    MAX_INLINE_BYTES,
    MAX_MESSAGE_BYTES,
    MAX_OFFSET,
    MAX_REGIONS,
    MAX_ROWS,
)
from rowlane._transfer.moving.cpu import CLOSED, DONE, PAUSED
from rowlane._transfer.moving.native import Ranges, rewind
from rowlane._transfer.streaming import mailbox
from rowlane._transfer.streaming.cpu import (
    ARRIVED,
    BLOCKED,
    CHUNK_BYTES,
    NO_WAIT,
    NOTHING,
    SIZE,
    SIZE_BYTES,
    SPIN_NANOSECONDS,
    Spinner,
    Stream,
    expect_data,
    expect_one,
    spins,
)

SLOTS = 1 << 16
"""A region's grant lies in the slot of its number, modulo this."""
ASKING, CHECKING, ACCEPTING, FILLING, REPLYING, LOST = range(6)
"""A guest's phases. A write is accepted, filled and replied to; a read is one reply."""

_FOR_PYTHON = BLOCKED + 1
_TURN_NANOSECONDS, _IDLE_SPIN_NANOSECONDS = 2_000_000, 50_000
_MAX_EVENTS = 32
_REPLY_HEAD = SIZE_BYTES + 1

_write = types.ExternalFunction("write", types.int64(types.int32, types.int64, types.int64))


class Grant(Record):
    """What may be done with a region here. It never changes."""

    number: int
    base: int
    readable: Within[Ranges]
    writable: Within[Ranges]
    data_word: int
    """Of a tensor, or 0. Once this word differs from `data`, torch has freed the memory."""
    data: int


class NoticePipe(Record):
    """A pipe into the inbox. Each notification follows its size, as a word."""

    pipe: int
    is_open: int


class Guest(Record):
    """A peer's connection."""

    stream: Stream
    phase: int
    uses: int
    """Odd from before a request looks at the grants or takes effect, until after its reply."""
    numbers: int
    """The address of those of the regions in use. There are `stream.data.origin_count`."""
    origins: int
    long_message: int
    """From malloc, for one that does not fit the stream's buffer."""
    nbytes: int
    mean_piece: int
    is_answered: int
    """Whether its last reply went through the mailbox."""
    awaits: int
    """What epoll reports of its socket."""


class Poller(Record):
    """A thread, and the guests in its epoll."""

    epoll: int
    to_python: int
    """A pipe for guests' addresses."""
    slots: int
    notice_pipe: NoticePipe
    is_tracing: int
    latest: Guest
    """The one whose mailbox is open, if any."""
    spinner: Within[Spinner]


@inline
def listen(guest: Guest) -> None:
    """Python calls this too."""
    stream = guest.stream
    guest.phase, stream.awaited, stream.capacity = ASKING, SIZE, CHUNK_BYTES


@inline
def _parse(guest: Guest, message: int, size: int) -> int:
    """Fills in the guest's list, and returns the bytes that follow it, or -1."""
    data, head = guest.stream.data, words_at(message)[0]
    width, parts, rows = framing.width_of(head), framing.parts_of(head), framing.rows_of(head)
    start = HEAD_BYTES + parts * PART_BYTES
    rest = size - start - 8 * width * rows
    is_sound = (width == 1) | (width == 2) | (width == 4)
    # The last bounds the work between two pauses.
    is_sound &= (parts > 0) & (parts <= MAX_REGIONS) & (rows > 0) & (rows * parts <= 2 * MAX_ROWS)
    if not is_sound or rows > MAX_ROWS or rest < 0:
        return -1
    data.table, data.rows, data.width = message + start, rows, width
    data.length, data.origins, data.origin_count = words_at(message)[1], guest.origins, parts
    rewind(data)
    if not call_program(guest.stream.functions.measure, (data.address,)):
        return -1
    units = 0.0
    for part in range(parts):
        pair = words_at(message + HEAD_BYTES + part * PART_BYTES)
        if pair[1] <= 0:
            return -1
        words_at(guest.numbers)[part], words_at(guest.origins)[2 * part + 1] = pair[0], pair[1]
        units += pair[1]
    if data.total == 0 or data.count > MAX_BLOCKS // parts or units * data.total > MAX_OFFSET // 2:
        return -1
    return rest


@inline
def _is_granted(guest: Guest, slots: int, is_write: bool) -> bool:
    """If so, the list has been laid over its regions."""
    stream, origins, nbytes = guest.stream, words_at(guest.origins), 0
    data = stream.data
    for part in range(data.origin_count):
        number, unit = words_at(guest.numbers)[part], origins[2 * part + 1]
        grant = Grant(words_at(slots)[number & (SLOTS - 1)])
        if not grant or grant.number != number:
            return False
        if grant.data_word and words_at(grant.data_word)[0] != grant.data:
            return False
        ranges = grant.writable if is_write else grant.readable
        if not call_program(stream.functions.covers, (ranges.address, data.address, unit)):
            return False
        origins[2 * part], nbytes = grant.base, nbytes + unit * data.total
    run = words_at(data.table)
    is_dense = data.rows == 1 and data.width == 4 and run[1] == run[2]
    guest.nbytes = nbytes
    guest.mean_piece = nbytes // (data.origin_count * (1 if is_dense else data.count))
    return True


@inline
def _reply(stream: Stream, payload_bytes: int) -> None:
    """The payload is to lie in the staging buffer, from its second cache line."""
    words_at(stream.staging + CACHE_LINE - 8)[0] = (1 + payload_bytes) << 8 * (8 - _REPLY_HEAD)
    expect_one(stream, stream.staging + CACHE_LINE - _REPLY_HEAD, _REPLY_HEAD + payload_bytes, 1)


@inline
def _notify(guest: Guest, message: int, notice_pipe: NoticePipe) -> bool:
    """Only as much as a pipe takes in one piece, and only while this one has room."""
    stream, head = guest.stream, words_at(message)
    if not (notice_pipe.is_open and HEAD_BYTES <= stream.size <= PIPE_BUF and head[1] == 0):
        return False
    head[1] = stream.size - HEAD_BYTES
    _count_use(guest)  # an owner who closes on seeing it must wait for the reply
    is_posted, head[1] = _write(notice_pipe.pipe, message + 8, stream.size - 8) > 0, 0
    if is_posted:
        guest.phase, stream.awaited = REPLYING, NOTHING
        _reply(stream, 0)
    else:
        _count_use(guest)
    return is_posted


@inline
def _begin(guest: Guest, poller: Poller) -> bool:
    """Whether the request that has arrived is served here."""
    stream = guest.stream
    message = guest.long_message if guest.long_message else stream.messages
    if poller.is_tracing:
        return False
    if words_at(message)[0] == framing.NOTIFY:
        return _notify(guest, message, poller.notice_pipe)
    verb = framing.verb_of(words_at(message)[0])
    is_write = (verb == framing.WRITE) | (verb == framing.PUT)
    is_inline = (verb == framing.GET) | (verb == framing.PUT)
    if not (is_write | is_inline | (verb == framing.READ)):
        return False
    rest = _parse(guest, message, stream.size)
    if rest < 0:
        return False
    guest.phase = CHECKING
    _count_use(guest)
    if (
        not _is_granted(guest, poller.slots, is_write)
        or rest != (guest.nbytes if verb == framing.PUT else 0)
        or (is_inline and guest.nbytes > MAX_INLINE_BYTES)
    ):
        guest.phase = ASKING
        _count_use(guest)
        return False
    fence()
    guest.phase, stream.awaited = ACCEPTING if verb == framing.WRITE else REPLYING, NOTHING
    payload, payload_bytes = stream.staging + CACHE_LINE, 0
    if is_inline:
        flat = message + stream.size - rest if is_write else payload
        how = flat, guest.nbytes, np.int64(not is_write), 0
        call_program(stream.functions.copy, (stream.data.address, stream.pieces, *how))
        payload_bytes = guest.nbytes - rest
    elif not is_write:
        # Lines the data up in the socket's buffers as it lies in memory, or copies run far slower.
        first = words_at(guest.origins)
        payload_bytes = (first[0] + stream.data.low * first[1] - _REPLY_HEAD) & (CACHE_LINE - 1)
        fill_bytes(payload, 0, payload_bytes)
        expect_data(stream, guest.nbytes, guest.mean_piece, 1)
    _reply(stream, payload_bytes)
    return True


@inline
def _count_use(guest: Guest) -> None:
    """Of this and a thread that withdraws a grant, at least one sees what the other has done."""
    fence()
    guest.uses += 1
    fence()


@inline
def _end(guest: Guest) -> None:
    if guest.uses & 1:
        _count_use(guest)
    release(guest.long_message)
    guest.long_message = 0


@inline
def _take_mail(stream: Stream) -> None:
    """Out of the peer's reach, as if it had come on the socket."""
    size = words_at(stream.ring)[0]
    stream.size, stream.awaited = size if 0 <= size <= stream.capacity else 0, ARRIVED
    stream.traffic += 1
    copy_bytes(stream.messages, stream.ring + 8, stream.size)


@inline
def _answer_mail(guest: Guest) -> None:
    """In place of the pending reply, if that is the last and the peer still waits here."""
    stream = guest.stream
    if guest.phase == REPLYING and not stream.unclaimed:
        size = words_at(stream.pieces)[1] - _REPLY_HEAD
        copy_bytes(stream.ring, stream.staging + CACHE_LINE, size)
        if mailbox.change(stream, mailbox.POSTED, mailbox.OPEN):
            stream.stop_pending, guest.is_answered = 0, 1


@inline
def _advance(guest: Guest, poller: Poller, is_mail: bool) -> int:
    """Takes a guest as far as it can go in one turn, without waiting."""
    stream, pause_at = guest.stream, clock() + _TURN_NANOSECONDS
    if is_mail:
        _take_mail(stream)
    while True:
        status = call_program(stream.pump, (stream.address, pause_at, NO_WAIT))
        if status != DONE:
            return status
        if guest.phase == REPLYING:
            _end(guest)
            listen(guest)
            return DONE
        if guest.phase == ACCEPTING:
            guest.phase = FILLING
            expect_data(stream, guest.nbytes, guest.mean_piece, 0)
        elif guest.phase == FILLING:
            guest.phase = REPLYING
            _reply(stream, 0)
        elif stream.size > stream.capacity and not guest.long_message:
            if stream.size <= MAX_MESSAGE_BYTES:
                guest.long_message = allocate(stream.size)
            if not guest.long_message:
                return _FOR_PYTHON
            expect_one(stream, guest.long_message, stream.size, 0)
        elif not _begin(guest, poller):
            if is_mail:
                mailbox.put(stream, mailbox.DIVERTED)
            return _FOR_PYTHON
        elif is_mail:
            is_mail = False
            _answer_mail(guest)


@inline
def _shuts_mailbox(poller: Poller) -> bool:
    """False if a request lies in it."""
    if poller.latest and not mailbox.change(poller.latest.stream, mailbox.OPEN, mailbox.SHUT):
        return False
    poller.latest = Guest(0)
    return True


@inline
def _take_turn(guest: Guest, poller: Poller, is_mail: bool) -> int:
    """Returns until when it pays to spin afterwards."""
    if guest.address == poller.latest.address:
        if not is_mail:
            _shuts_mailbox(poller)
        poller.latest = Guest(0)
    guest.is_answered = 0
    stream, status = guest.stream, _advance(guest, poller, is_mail)
    if status == DONE and stream.ring and _shuts_mailbox(poller):
        poller.latest = guest
        if not guest.is_answered:
            mailbox.put(stream, mailbox.OPEN)
    if status in (CLOSED, _FOR_PYTHON):
        if status == CLOSED:
            _end(guest)
            guest.phase = LOST
        epoll.stop_watching(poller.epoll, stream.socket)
        _write(poller.to_python, on_stack((guest.address,)), 8)
        return 0
    # A paused guest's socket has room, or must get some, so it comes round again behind the others.
    needs_room = status == PAUSED or (status == BLOCKED and stream.pending_is_outgoing != 0)
    awaits = epoll.WRITABLE if needs_room else epoll.READABLE
    if awaits != guest.awaits:
        guest.awaits = awaits
        epoll.watch_for(poller.epoll, stream.socket, guest.address, awaits)
    return clock() + (_IDLE_SPIN_NANOSECONDS if status == DONE else SPIN_NANOSECONDS)


@NativeFunction
def serve(address: int) -> int:
    """Returns at an event whose word is 0."""
    poller, events, sleep_at = Poller(address), stack_words(64), 0
    while True:
        latest = poller.latest
        if latest and mailbox.state_after(latest.stream, mailbox.OPEN) != mailbox.OPEN:
            sleep_at = max(sleep_at, _take_turn(latest, poller, True))
        is_awake = spins(poller.spinner, sleep_at) or not _shuts_mailbox(poller)
        count = epoll.wait_for_events(poller.epoll, events, _MAX_EVENTS, 0 if is_awake else -1)
        for index in range(count):
            guest = Guest(epoll.word_of_event(events, index))
            if not guest:
                return 0
            sleep_at = max(sleep_at, _take_turn(guest, poller, False))
