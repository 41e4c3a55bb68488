"""Gets chunks' bytes in few large reads, and hands them out in shares for threads to plan."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from rowlane._formats.reader import Ranges, SourceFile, trace_read
from rowlane._formats.vortex.layout import StoredChunk
from rowlane._queue import WorkerPool
from rowlane._queue.parallel import idle_threads
from rowlane._system import paging
from rowlane._system.reads import read_ranges
from rowlane.trace._events import now

# Neighbours are read as one, over a gap that costs less than another request would.
LOCAL_GAP, REMOTE_GAP = 1 << 12, 1 << 16
LARGEST_READ = 16 << 20
REMOTE_REQUESTS = 16
SHARES_A_THREAD = 7

Fetched: TypeAlias = list[tuple[StoredChunk, pa.Buffer]]
Share: TypeAlias = Callable[[], Fetched]


class Mapping(NamedTuple):
    """A whole file, which may be touched only while it cannot shrink."""

    data: pa.Buffer
    is_kept: bool
    """Whether plans may point into it from one call to the next. Otherwise a scan reads ahead."""


class _Read(NamedTuple):
    offset: int
    size: int
    chunks: list[StoredChunk]

    def cut_from(self, data: pa.Buffer, at: int) -> Fetched:
        return [
            (chunk, data.slice(at + chunk.segment.offset - self.offset, chunk.segment.size))
            for chunk in self.chunks
        ]


@contextlib.contextmanager
def fetching(
    file: SourceFile, chunks: list[StoredChunk], mapping: Mapping | None
) -> Iterator[list[Share]]:
    chunks = sorted(chunks, key=lambda chunk: chunk.segment)
    count = min(len(chunks), 1 + SHARES_A_THREAD * idle_threads())
    shares = [
        chunks[len(chunks) * n // count : len(chunks) * (n + 1) // count] for n in range(count)
    ]
    if mapping is not None:
        yield [functools.partial(_from_mapping, mapping, share) for share in shares]
    elif file.is_local:
        with open(file.path, "rb", buffering=0) as stream:
            yield [functools.partial(_read_here, stream.fileno(), share) for share in shares]
    else:
        with file.ranges() as ranges:
            reads = _merged(chunks, REMOTE_GAP)
            events = [_requests().submit(_request, ranges, read) for read in reads]
            try:
                yield [event.result for event in events]
            finally:
                for event in [event for event in events if not event.cancel()]:
                    with contextlib.suppress(Exception):  # the first failure is on its way
                        event.wait()


def _merged(chunks: list[StoredChunk], gap: int) -> list[_Read]:
    reads: list[_Read] = []
    for chunk in chunks:
        offset, size = chunk.segment
        first, length, members = reads[-1] if reads else (-gap - 1, 0, [])
        if offset > first + length + gap or offset + size - first > LARGEST_READ:
            reads.append(_Read(offset, size, [chunk]))
        else:
            members.append(chunk)
            reads[-1] = _Read(first, max(length, offset + size - first), members)
    return reads


def _from_mapping(mapping: Mapping, chunks: list[StoredChunk]) -> Fetched:
    if not mapping.is_kept:
        extents = [(read.offset, read.size) for read in _merged(chunks, LOCAL_GAP) if read.size]
        began = now()
        paging.read_in(mapping.data.address + np.array(extents, np.int64).reshape(-1, 2).cumsum(1))
        trace_read(began, now(), sum(size for _, size in extents))
    return _Read(0, 0, chunks).cut_from(mapping.data, 0)


def _read_here(descriptor: int, chunks: list[StoredChunk]) -> Fetched:
    # Whole cache lines, so that packed words stay as aligned as the writer left them.
    reads = [_Read(at & -64, size + (at & 63), own) for at, size, own in _merged(chunks, LOCAL_GAP)]
    starts = np.cumsum([0, *(-(-read.size // 64) * 64 for read in reads)]).tolist()
    data, began = pa.allocate_buffer(starts[-1]), now()  # Arrow's pool seldom has pages to fault in
    ranges = [(read.offset, read.size, at) for read, at in zip(reads, starts, strict=False)]
    read_ranges(descriptor, ranges, np.frombuffer(data, np.uint8))
    trace_read(began, now(), data.size)
    return [one for read, at in zip(reads, starts, strict=False) for one in read.cut_from(data, at)]


@functools.cache
def _requests() -> WorkerPool:
    return WorkerPool("reads", workers=REMOTE_REQUESTS)


def _request(ranges: Ranges, read: _Read) -> Fetched:
    return read.cut_from(ranges.buffer_at(read.offset, read.size), 0)
