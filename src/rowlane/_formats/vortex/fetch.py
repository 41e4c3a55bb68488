"""Gets chunks' bytes in few large reads, and hands them out in shares for threads to plan.

Files are read and never mapped: touching a mapping of a file that has shrunk kills the process.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rowlane._decode.cpu_copy import copy_ranges
from rowlane._formats.ranges import Ranges, trace_read
from rowlane._formats.source_file import SourceFile
from rowlane._queue import WorkerPool
from rowlane._queue.parallel import idle_threads
from rowlane._system.memory import ALIGNMENT, Array, address
from rowlane._system.reads import read_into
from rowlane._system.recycling import pooled
from rowlane.trace._events import now

LARGEST_GAP = 1 << 16  # between neighbours in one request; it costs less than another would
LARGEST_REQUEST = 16 << 20
REQUESTS_IN_FLIGHT = 16
SHARES_A_THREAD = 4
SMALLEST_SHARE = 4 << 20  # in planned bytes; with less, a share's Python outweighs its work
LARGEST_SHARE = 48 << 20  # Ctrl-C waits for its read, and a cache drops it whole

_BYTE = np.dtype(np.uint8)


class Fetched(NamedTuple):
    chunks: Array
    addresses: Array
    memory: object
    size: int


class Share(NamedTuple):
    fetch: Callable[[], Fetched]
    is_kept: bool
    """What is kept has memory of its own, so that it keeps no other chunks alive."""


@contextlib.contextmanager
def fetching(
    file: SourceFile, chunks: Array, is_kept: Array, growth: float
) -> Iterator[list[Share]]:
    """Chunks with their plans are expected to take `growth` times their stored bytes."""
    if file.is_local:
        with open(file.path, "rb", buffering=0) as stream:
            yield [
                Share(functools.partial(_read_locally, stream.fileno(), share), keeps)
                for some, keeps in _kept_and_others(chunks, is_kept)
                for share in _shares(some, growth)
            ]
        return
    order = chunks["offset"].argsort()
    chunks, is_kept = chunks[order], is_kept[order]
    with file.ranges() as ranges:
        cuts = _neighbours(chunks)
        events = [_requests().submit(_request, ranges, chunks[cut]) for cut in cuts]
        try:
            yield [
                Share(functools.partial(_received, event.result, some, keeps), keeps)
                for cut, event in zip(cuts, events, strict=True)
                for some, keeps in _kept_and_others(chunks[cut], is_kept[cut])
            ]
        finally:
            for event in [event for event in events if not event.cancel()]:
                with contextlib.suppress(Exception):  # the first failure is on its way
                    event.wait()


def _kept_and_others(chunks: Array, is_kept: Array) -> list[tuple[Array, bool]]:
    if (count := np.count_nonzero(is_kept)) in (0, len(chunks)):
        return [(chunks, bool(count))]
    return [(chunks.compress(is_kept), True), (chunks.compress(~is_kept), False)]


def _shares(chunks: Array, growth: float) -> list[Array]:
    """Of about equal size."""
    ends, helpers = chunks["size"].cumsum(), idle_threads()
    size, wanted = int(ends[-1]), SHARES_A_THREAD * (1 + helpers) if helpers else 1
    count = max(min(wanted, int(size * growth / SMALLEST_SHARE)), -(-size // LARGEST_SHARE))
    if count < 2:
        return [chunks]
    cuts = ends.searchsorted([size * share // count for share in range(1, count)]).tolist()
    return [chunks[a:b] for a, b in itertools.pairwise([0, *cuts, len(chunks)]) if a < b]


def _room_for(chunks: Array) -> Fetched:
    sizes = chunks["size"] + (ALIGNMENT - 1) & -ALIGNMENT
    ends = sizes.cumsum()
    memory = pooled((int(ends[-1]),), _BYTE)
    return Fetched(chunks, ends - sizes + address(memory), memory, len(memory))


def _read_locally(descriptor: int, chunks: Array) -> Fetched:
    began, fetched = now(), _room_for(chunks)
    read_into(descriptor, np.array([chunks["offset"], fetched.addresses, chunks["size"]]).T.copy())
    trace_read(began, now(), fetched.size)
    return fetched


def _neighbours(chunks: Array) -> list[slice]:
    """Those that come in one request."""
    firsts, start, end = [], 0, 0
    for place, (offset, size) in enumerate(chunks[["offset", "size"]].tolist()):
        if not place or offset - end > LARGEST_GAP or offset + size - start > LARGEST_REQUEST:
            firsts.append(place)
            start = end = offset
        end = max(end, offset + size)
    return list(itertools.starmap(slice, itertools.pairwise([*firsts, len(chunks)])))


@functools.cache
def _requests() -> WorkerPool:
    return WorkerPool("reads", workers=REQUESTS_IN_FLIGHT)


def _request(ranges: Ranges, chunks: Array) -> tuple[int, pa.Buffer]:
    start, stop = int(chunks["offset"][0]), int((chunks["offset"] + chunks["size"]).max())
    return start, ranges.buffer_at(start, stop - start)


def _received(
    response: Callable[[], tuple[int, pa.Buffer]], chunks: Array, is_kept: bool
) -> Fetched:
    start, data = response()
    addresses = chunks["offset"] + (data.address - start)
    if not is_kept:
        return Fetched(chunks, addresses, data, data.size)
    own = _room_for(chunks)
    copy_ranges(np.column_stack([addresses, chunks["size"], own.addresses]), 0)
    return own
