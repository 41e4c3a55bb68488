"""Finding runs of records among the ranks' shards, and fetching those of other hosts."""

from __future__ import annotations

import numpy as np

from rowlane._compile.addresses import fill_bytes, words_at
from rowlane._compile.copying import copy_bytes
from rowlane._compile.heap import allocate, array_at, release
from rowlane._compile.intrinsics import (
    call_program,
    clock,
    compare_and_swap,
    item_at,
    sleep_microseconds,
    store_release,
)
from rowlane._compile.kernel import always_inline, inline
from rowlane._compile.native import NativeFunction, record_at
from rowlane._compile.records import Record, size_of
from rowlane._compile.vector import OVERREAD
from rowlane._records.pace import NO_TRIAL, TUNING, next_pace, note_trial
from rowlane._stores.cpu import DONE, FAILED, LISTS, MAX_ITEMS, OUTSIDE, TOO_SMALL, UNCHECKED
from rowlane._transfer import framing
from rowlane._transfer.moving import cpu as moving
from rowlane._transfer.streaming.cpu import (
    CHUNK_BYTES,
    NO_WAIT,
    NOTHING,
    SIZE,
    SIZE_BYTES,
    SLEEP,
    SPIN,
    Stream,
    expect_one,
)

HERE = 0
"""In place of a gateway's number, for the shards that are mapped."""
FREE, TAKEN, BROKEN = range(3)
"""A line's states. Python mends a broken one, when a take gives UNCHECKED."""

_ASKING, _RECEIVING, _FINISHED = range(3)
_TABLE = 8 + framing.HEAD_BYTES + framing.PART_BYTES  # after a word that ends in the request's size
_TURN_NANOSECONDS = 2_000_000
_SOON_SENT_BYTES = 64 << 10  # for more, spinning would only keep a core from other work
_GATEWAY_BITS = 16


class Shard(Record):
    """A rank's records."""

    stop: int
    origin: int
    """Where the section would begin if all lay as these do, in this process or its gateway's."""
    gateway: int


class Lines(Record):
    """Each line has a connection to every gateway, and serves one take at a time."""

    is_open: int
    count: int
    states: int
    width: int
    """The gateways, and one for `HERE`."""
    streams: int
    """The address of each connection's `Stream`, line by line."""
    tolerance: int
    """The nanoseconds of silence after which a take gives up its line."""


class Section(Record):
    shards: int
    shard_count: int
    guide: int
    """The shard of every `2**shift`-th record as uint16, so that a search seldom takes a step."""
    shift: int
    size: int
    no_bytes: int
    lines: Lines
    regions: int
    """The number of the section's region at each gateway."""
    most_runs: int
    """In one request."""
    fetch: int


class Share(Record):
    """What one take needs of a gateway."""

    runs: int
    nbytes: int
    request: int
    request_end: int
    landing: int
    next_landing: int
    stage: int


class Unpack(Record):
    """For a section's records, by their addresses."""

    section: Section
    program: int
    tables: int
    output: int
    """Of a heap: its feature's number."""


class Take(Record):
    unpacks: int
    """That of the records, and then each heap's."""
    heap_count: int
    output_count: int
    tuning: int


@always_inline
def _locate(
    section: Section, spans: int, count: int, width: int, out: int, places: int, shares: int
) -> bool:
    """Each run's address and place, and what each gateway is asked for in all.

    A place is a gateway's number, and above that the run's among those of the gateway.
    """
    size, shards, guide, shift = section.size, section.shards, section.guide, section.shift
    rows, no_bytes = Shard(shards, section.shard_count - 1).stop, section.no_bytes
    for row in range(count):
        start = words_at(spans)[width * row]
        length = words_at(spans)[2 * row + 1] if width == 2 else 1
        if length < 0 or not 0 <= start <= rows - length:
            return False
        gateway, address = HERE, no_bytes  # an unpack may read a little even if it needs no byte
        if size and length:
            shard = Shard(shards, int(np.int64(item_at(guide, start >> shift, np.uint16(0)))))
            while start >= shard.stop:
                shard = Shard(shard.address, 1)
            if width == 2 and length > shard.stop - start:
                return False
            gateway, address = shard.gateway, shard.origin + start * size
        share = Share(shares, gateway)
        place, share.runs = gateway | share.runs << _GATEWAY_BITS, share.runs + 1
        words_at(out)[width * row], words_at(places)[row] = address, place
        if width == 2:
            words_at(out)[2 * row + 1], share.nbytes = length, share.nbytes + length * size
    return True


@inline
def _write_heads(section: Section, width: int, shares: int, requests: int, landing: int) -> int:
    """Gives each gateway its memory, and returns where the last one's records end."""
    for gateway in range(section.lines.width):
        share, words = Share(shares, gateway), words_at(requests)
        share.request, share.landing, share.next_landing = requests, landing, landing
        share.nbytes = share.nbytes if width == 2 else share.runs * section.size
        share.stage = _ASKING if gateway != HERE and share.runs else _FINISHED
        requests = share.request_end = requests + _TABLE + 8 * width * share.runs
        words[0], words[2] = (requests - share.request - 8) << 32, section.size
        words[1] = framing.head_of(framing.READ, width, 1, share.runs)
        words[3], words[4] = words_at(section.regions)[gateway], 1
        landing += 0 if gateway == HERE else share.nbytes
    return landing


@always_inline
def _list_runs(size: int, count: int, width: int, out: int, places: int, shares: int) -> None:
    """Points the remote ones to where they will land. It has no branch that the order decides."""
    for row in range(count):
        place, address = words_at(places)[row], words_at(out)[width * row]
        gateway, number = place & (1 << _GATEWAY_BITS) - 1, place >> _GATEWAY_BITS
        share = Share(shares, gateway)
        run, landing = words_at(share.request + _TABLE + 8 * width * number), share.next_landing
        if width == 2:
            run[1] = nbytes = size * words_at(out)[2 * row + 1]
            share.next_landing = landing + nbytes
        else:
            landing += number * size
        run[0], words_at(out)[width * row] = (
            address,
            address + (landing - address) * min(gateway, 1),
        )


@inline
def _take_line(lines: Lines) -> int:
    """Its number, or -1 if one needs mending first."""
    states = array_at(lines.states, lines.count, np.int64)
    while lines.is_open:
        for line in range(lines.count):
            if compare_and_swap(states, line, FREE, TAKEN):
                return line
            if states[line] == BROKEN:
                return -1
        sleep_microseconds(np.uint32(20))
    return -1


@inline
def _advance(share: Share, stream: Stream, wait: int) -> bool:
    """False if the connection has ended, or the gateway has refused. `wait` is in nanoseconds."""
    waiting = NO_WAIT if not wait else SPIN if share.nbytes < _SOON_SENT_BYTES else SLEEP
    while share.stage != _FINISHED:
        status = call_program(stream.pump, (stream.address, clock() + wait, waiting))
        if status != moving.DONE:
            return status != moving.CLOSED
        if share.stage == _ASKING:
            if not 0 < stream.size <= stream.capacity or item_at(stream.messages, 0, np.uint8(0)):
                return False
            stream.awaited = NOTHING
            expect_one(stream, share.landing, share.nbytes, 0)
        share.stage += 1
    return True


@inline
def _exchange(lines: Lines, streams: int, shares: int) -> bool:
    """Asks all gateways at once, and waits for one while it looks after the others."""
    for gateway in range(1, lines.width):
        share, stream = Share(shares, gateway), Stream(words_at(streams)[gateway])
        if share.stage == _ASKING:
            start = share.request + 8 - SIZE_BYTES
            expect_one(stream, start, share.request_end - start, 1)
            stream.awaited, stream.capacity = SIZE, CHUNK_BYTES
    awaited, wait, heard_at = HERE, 0, clock()
    while clock() - heard_at < lines.tolerance:
        first_unfinished, unfinished = HERE, 0
        for gateway in range(lines.width - 1, 0, -1):
            share, stream = Share(shares, gateway), Stream(words_at(streams)[gateway])
            traffic = stream.traffic
            if not _advance(share, stream, wait if gateway == awaited else 0):
                return False
            heard_at = heard_at if stream.traffic == traffic else clock()
            if share.stage != _FINISHED:
                first_unfinished, unfinished = gateway, unfinished + 1
        if not unfinished:
            return True
        awaited = first_unfinished
        wait = _TURN_NANOSECONDS if unfinished > 1 else moving.SLICE_NANOSECONDS
    return False


@inline
def _read_remote(lines: Lines, shares: int) -> int:
    line = _take_line(lines)
    if line < 0:
        return UNCHECKED
    is_done = _exchange(lines, lines.streams + 8 * line * lines.width, shares)
    store_release(array_at(lines.states, lines.count, np.int64), line, FREE if is_done else BROKEN)
    return DONE if is_done else UNCHECKED


@NativeFunction
def fetch(context: int, spans: int, count: int, width: int, out: int, landing: int) -> int:
    """Brings records, or with a `width` of 2 (start, length) runs of them, within reach.

    `out` gets the same with addresses for starts. `landing` has room for all. It gives a take's
    status, and asks each gateway once for every `most_runs`.
    """
    section, status = Section(context), DONE
    most, gateway_count = min(count, section.most_runs), section.lines.width
    share_bytes = gateway_count * size_of(Share)
    shares = allocate(share_bytes + gateway_count * _TABLE + 8 * most * (1 + width))
    if not shares:
        return FAILED
    places = shares + share_bytes
    while count and status == DONE:
        runs = min(count, most)
        fill_bytes(shares, 0, share_bytes)
        if not (  # with a constant width, the loops take a third less time
            _locate(section, spans, runs, 1, out, places, shares)
            if width == 1
            else _locate(section, spans, runs, 2, out, places, shares)
        ):
            status = OUTSIDE
        elif Share(shares, HERE).runs < runs:
            landing = _write_heads(section, width, shares, places + 8 * most, landing)
            if width == 1:
                _list_runs(section.size, runs, 1, out, places, shares)
            else:
                _list_runs(section.size, runs, 2, out, places, shares)
            status = _read_remote(section.lines, shares)
        count, spans, out = count - runs, spans + 8 * width * runs, out + 8 * width * runs
    release(shares)
    return status


@inline
def _unpack(records: Unpack, tuning: np.void, addresses: int, count: int, outputs: int) -> None:
    (pace, trial), began = next_pace(tuning, count), clock()
    where = records.tables, addresses, count, outputs
    call_program(records.program, (0, *where, 0, pace.tile_rows, pace.ahead))
    if trial != NO_TRIAL:
        note_trial(tuning, trial, count, clock() - began)


@inline
def _take_lists(unpack: Unpack, spans: int, count: int, lists: np.void, runs: int) -> int:
    section, offsets = unpack.section, words_at(lists["offsets"])
    offsets[0], lists["needed"] = 0, -1
    rows = Shard(section.shards, section.shard_count - 1).stop
    for row in range(count):
        if not 0 <= words_at(spans)[2 * row + 1] <= min(rows, MAX_ITEMS - offsets[row]):
            return OUTSIDE
        offsets[row + 1] = offsets[row] + words_at(spans)[2 * row + 1]
    lists["needed"] = offsets[count]
    if lists["needed"] > lists["room"]:
        return TOO_SMALL
    landing = allocate(offsets[count] * section.size + OVERREAD)
    if not landing:
        return FAILED
    status = call_program(section.fetch, (section.address, spans, count, 2, runs, landing))
    if status == DONE:
        call_program(
            unpack.program, (0, unpack.tables, runs, count, lists["offsets"], lists["values"])
        )
    elif status == OUTSIDE:
        lists["needed"] = -1
    release(landing)
    return status


@NativeFunction
def take(context: int, indices: int, count: int, outputs: int, fetch_time: int) -> int:
    plan, began = Take(context), clock()
    records, heaps = Unpack(plan.unpacks), plan.heap_count
    section = records.section
    # The addresses for the records' unpack; two words a row for runs, and for each heap's spans.
    words = plan.output_count + 2 * count * (1 + heaps)
    own = allocate(8 * words + count * section.size + OVERREAD)
    if not own:
        return FAILED
    runs = own + 8 * plan.output_count
    status = call_program(
        section.fetch, (section.address, indices, count, 1, runs, own + 8 * words)
    )
    if fetch_time:
        words_at(fetch_time)[0] += clock() - began
    if status == DONE:
        copy_bytes(own, outputs, 8 * plan.output_count)
        for number in range(1, 1 + heaps):
            words_at(own)[Unpack(plan.unpacks, number).output] = runs + 16 * count * number
        _unpack(records, record_at(plan.tuning, 0, TUNING), runs, count, own)
        for number in range(1, 1 + heaps):
            heap = Unpack(plan.unpacks, number)
            lists = record_at(words_at(outputs)[heap.output], 0, LISTS)
            outcome = _take_lists(heap, runs + 16 * count * number, count, lists, runs)
            status = FAILED if min(status, outcome) == FAILED else max(status, outcome)
    release(own)
    return status
