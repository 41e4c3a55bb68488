"""One small transfer, checked and made in one call.

It holds the GIL throughout, so no other transfer can begin and no connection end meanwhile.
"""

from __future__ import annotations

from select import PIPE_BUF

import numpy as np

from rowlane._compile.addresses import on_stack, stack_words, words_at
from rowlane._compile.copying import copy_bytes, fetch_add
from rowlane._compile.cpython import address_of, bytes_size, bytes_start, dict_size
from rowlane._compile.heap import array_at
from rowlane._compile.intrinsics import call_program, clock, item_at
from rowlane._compile.kernel import inline
from rowlane._compile.records import Record
from rowlane._system.syscalls import is_ready
from rowlane._torch.objects import SIGNED, copy_as_words, dense, is_special
from rowlane._transfer import framing
from rowlane._transfer.limits import MAX_INLINE_BYTES
from rowlane._transfer.moving.cpu import DONE
from rowlane._transfer.moving.native import Listing, rewind
from rowlane._transfer.serving.cpu import Grant
from rowlane._transfer.streaming import mailbox
from rowlane._transfer.streaming.cpu import (
    CHUNK_BYTES,
    NOTHING,
    SIZE,
    SIZE_BYTES,
    SPIN,
    Stream,
    expect_one,
)
from rowlane._transfer.transports.control_page import EPOCH, IS_TRACING, USES

DECLINED, MOVED = 0, 1
"""Any other outcome is the time at which a request went out, whose reply is still to be taken."""
END_TO_END = -2
"""As the length of the local list, where there is none."""
MAX_BLOCKS, MAX_MAPPED_BYTES = 1024, CHUNK_BYTES

_WAIT_NANOSECONDS = 60_000  # about what the long way costs
# In the staging buffer: a word that ends in the request's size, the request, and the local list.
_HEAD, _TABLE, _LOCAL_TABLE = 8, 8 + framing.HEAD_BYTES + framing.PART_BYTES, CHUNK_BYTES // 2


class Target(Record):
    """A region as it was last described."""

    stream: Stream
    known_types: int
    number: int
    nbytes: int
    is_writable: int
    mapping: int
    page: int
    epoch: int
    may_overlap: int
    """Whether a buffer may be the owner's own view of the mapped memory."""


@inline
def _take_list(target: Target, listing: Listing, given: int, length: int, to: int) -> bool:
    """Copies a table, or indices, and measures that."""
    view = dense(given, target.known_types)
    if view.size == 0 or view.family != SIGNED or view.item_size < 4 or not 1 <= view.rank <= 2:
        return False
    rows, width = words_at(view.shape)[0], words_at(view.shape)[1] if view.rank == 2 else 1
    if rows > MAX_BLOCKS or width > 4:
        return False
    copy_as_words(view, rows * width, to)
    listing.table, listing.rows, listing.width, listing.length = to, rows, width, length
    return _measures(target.stream, listing)


@inline
def _measures(stream: Stream, listing: Listing) -> bool:
    rewind(listing)
    listing.origin_count = 1
    is_possible = call_program(stream.functions.measure, (listing.address,))
    return is_possible != 0 and listing.count <= MAX_BLOCKS


@inline
def _copy(stream: Stream, listing: Listing, flat: int, size: int, is_gather: int) -> None:
    call_program(stream.functions.copy, (listing.address, stream.pieces, flat, size, is_gather, 0))


@inline
def _move_mapped(target: Target, far: Listing, near: Listing, size: int, is_write: int) -> int:
    stream, page, origin = target.stream, array_at(target.page, 4, np.int64), words_at(near.origins)
    if page[IS_TRACING] or is_ready(stream.socket, False, 0):  # which shows a dead owner
        return DECLINED
    fetch_add(page, USES, 1)
    is_current = fetch_add(page, EPOCH, 0) == target.epoch
    if is_current and near.count == 1 and not target.may_overlap:
        _copy(stream, far, origin[0] + near.low * origin[1], size, 1 - is_write)
    elif is_current:
        _copy(stream, near if is_write else far, stream.messages, size, 1)
        _copy(stream, far if is_write else near, stream.messages, size, 0)
    fetch_add(page, USES, 1)
    return MOVED if is_current else DECLINED


@inline
def _is_answered_by_mail(stream: Stream, length: int, until: int) -> bool:
    """If not, and the request has been posted, nothing is pending any more."""
    words_at(stream.ring)[0] = length
    copy_bytes(stream.ring + 8, stream.staging + _HEAD, length)
    if not mailbox.change(stream, mailbox.OPEN, mailbox.POSTED):
        return False
    stream.stop_pending = 0
    return mailbox.is_answered(stream, until)


@inline
def _exchange(stream: Stream, length: int, payload_bytes: int) -> int:
    """Sends the staged request. The address of the reply's payload; 0 if late or a refusal."""
    expect_one(stream, stream.staging + _HEAD - SIZE_BYTES, SIZE_BYTES + length, 1)
    stream.awaited, stream.capacity, stream.asked_at = SIZE, CHUNK_BYTES, clock()
    until, payload = stream.asked_at + _WAIT_NANOSECONDS, stream.ring
    if not (stream.ring and _is_answered_by_mail(stream, length, until)):
        status = call_program(stream.pump, (stream.address, until, SPIN))
        payload = stream.messages + 1
        is_whole = status == DONE and stream.size == 1 + payload_bytes
        if not is_whole or item_at(stream.messages, 0, np.uint8(0)) != 0:
            return 0
    stream.awaited = NOTHING
    return payload


@inline
def _is_idle(stream: Stream, unfinished: int) -> bool:
    return stream.socket >= 0 and stream.awaited == NOTHING and dict_size(unfinished) == 0


@inline
def _ask(target: Target, far: Listing, near: Listing, size: int, is_write: int) -> int:
    stream = target.stream
    if size > MAX_INLINE_BYTES or (target.page and words_at(target.page)[EPOCH] != target.epoch):
        return DECLINED
    head = framing.head_of(framing.PUT if is_write else framing.GET, far.width, 1, far.rows)
    end = far.table + 8 * far.rows * far.width
    if is_write:
        _copy(stream, near, end, size, 1)
    length = end + size * is_write - stream.staging - _HEAD
    words = length << 32, head, far.length, target.number, words_at(far.origins)[1]
    copy_bytes(stream.staging, on_stack(words), _TABLE)
    payload = _exchange(stream, length, size * (1 - is_write))
    if not payload:
        return stream.asked_at
    if not is_write:
        _copy(stream, near, payload, size, 0)
    return MOVED


def move(
    address: int,
    is_write: int,
    in_rows: int,
    remote_length: int,
    local_length: int,
    slot: int,
    remote: object,
    local: object,
    buffer: object,
    unfinished: object,
) -> int:
    """The local list lies over `buffer`, or else over the region whose grant is in `slot`."""
    target, far, near = Target(address), Listing(stack_words(16)), Listing(stack_words(16))
    stream, known = target.stream, target.known_types
    if is_special(address_of(buffer), known) or is_write > target.is_writable:
        return DECLINED
    if not _is_idle(stream, address_of(unfinished)):
        return DECLINED
    if not _take_list(target, far, address_of(remote), remote_length, stream.staging + _TABLE):
        return DECLINED
    if local_length == END_TO_END:
        near.table, near.rows, near.width, near.length = on_stack((0,)), 1, 1, far.total
        is_listed = _measures(stream, near)
    else:
        table = stream.staging + _LOCAL_TABLE
        is_listed = _take_list(target, near, address_of(local), local_length, table)
    if not is_listed or near.total != far.total or not 0 < far.total <= MAX_MAPPED_BYTES:
        return DECLINED
    if slot:
        grant = Grant(words_at(slot)[0])
        if not grant:
            return DECLINED
        ranges, base, unit = grant.readable if is_write else grant.writable, grant.base, 1
        fits = call_program(stream.functions.covers, (ranges.address, near.address, 1)) != 0
    else:
        view = dense(address_of(buffer), known)
        if view.size == 0 or view.rank == 0 or not (is_write | view.is_writable):
            return DECLINED
        room = words_at(view.shape)[0] if in_rows else view.size
        base, unit = view.start, view.size // room
        fits = near.high == room if in_rows and local_length == END_TO_END else near.high <= room
    if not fits or unit > MAX_MAPPED_BYTES // far.total or far.high > target.nbytes // unit:
        return DECLINED
    far.origins, near.origins = on_stack((target.mapping, unit)), on_stack((base, unit))
    if target.mapping:
        return _move_mapped(target, far, near, far.total * unit, is_write)
    return _ask(target, far, near, far.total * unit, is_write)


def notify(address: int, message: object, unfinished: object) -> int:
    """`message` is bytes."""
    stream, size = Target(address).stream, bytes_size(address_of(message))
    length = framing.HEAD_BYTES + size
    if length > PIPE_BUF or not _is_idle(stream, address_of(unfinished)):
        return DECLINED
    start = _HEAD + framing.HEAD_BYTES
    copy_bytes(stream.staging, on_stack((length << 32, framing.NOTIFY, 0)), start)
    copy_bytes(stream.staging + start, bytes_start(address_of(message)), size)
    return MOVED if _exchange(stream, length, 0) else stream.asked_at
