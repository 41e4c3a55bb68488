"""Gets chunks' bytes in few large reads, and hands them out in shares for threads to plan.

Files are read and never mapped: touching a mapping of a file that has shrunk kills the process.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import pyarrow as pa

from rowlane._formats.reader import Ranges, SourceFile, trace_read
from rowlane._formats.vortex.layout import StoredChunk
from rowlane._queue import WorkerPool
from rowlane._queue.parallel import idle_threads
from rowlane._system.reads import read_ranges
from rowlane.trace._events import now

LARGEST_GAP = 1 << 16  # between neighbours in one request; it costs less than another would
LARGEST_REQUEST = 16 << 20
REQUESTS_IN_FLIGHT = 16
SHARES_A_THREAD = 7

Fetched: TypeAlias = list[tuple[StoredChunk, pa.Buffer]]
Fetch: TypeAlias = Callable[[], Fetched]


class _RemoteRead(NamedTuple):
    start: int
    stop: int
    chunks: list[StoredChunk]


@contextlib.contextmanager
def fetching(file: SourceFile, chunks: list[StoredChunk]) -> Iterator[list[Fetch]]:
    """Yields functions that each return some of the chunks, with their bytes."""
    chunks = sorted(chunks, key=lambda chunk: chunk.segment)
    if file.is_local:
        count = min(len(chunks), 1 + SHARES_A_THREAD * idle_threads())
        cuts = [len(chunks) * share // count for share in range(count + 1)]
        with open(file.path, "rb", buffering=0) as stream:
            yield [
                functools.partial(_read_locally, stream.fileno(), chunks[first:stop])
                for first, stop in itertools.pairwise(cuts)
            ]
        return
    with file.ranges() as ranges:
        events = [_requests().submit(_request, ranges, read) for read in _merged(chunks)]
        try:
            yield [event.result for event in events]
        finally:
            for event in [event for event in events if not event.cancel()]:
                with contextlib.suppress(Exception):  # the first failure is on its way
                    event.wait()


def _read_locally(descriptor: int, chunks: list[StoredChunk]) -> Fetched:
    began, buffers = now(), read_ranges(descriptor, [chunk.segment for chunk in chunks])
    trace_read(began, now(), sum(buffer.size for buffer in buffers))
    return list(zip(chunks, buffers, strict=True))


def _merged(chunks: list[StoredChunk]) -> list[_RemoteRead]:
    reads: list[_RemoteRead] = []
    for chunk in chunks:
        start, stop = chunk.segment.offset, chunk.segment.offset + chunk.segment.size
        last = reads[-1] if reads else None
        if last and start - last.stop <= LARGEST_GAP and stop - last.start <= LARGEST_REQUEST:
            last.chunks.append(chunk)
            reads[-1] = last._replace(stop=max(stop, last.stop))
        else:
            reads.append(_RemoteRead(start, stop, [chunk]))
    return reads


@functools.cache
def _requests() -> WorkerPool:
    return WorkerPool("reads", workers=REQUESTS_IN_FLIGHT)


def _request(ranges: Ranges, read: _RemoteRead) -> Fetched:
    data = ranges.buffer_at(read.start, read.stop - read.start)
    return [
        (chunk, data.slice(chunk.segment.offset - read.start, chunk.segment.size))
        for chunk in read.chunks
    ]
