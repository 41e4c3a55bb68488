"""Downloads the chunks of a remote file, in few large requests that run side by side."""

from __future__ import annotations

import contextlib
import ctypes
import functools

import numpy as np

from rowlane._formats.parquet.memory import Regions
from rowlane._formats.ranges import Ranges
from rowlane._formats.source_file import SourceFile
from rowlane._queue import WorkerPool
from rowlane._system.memory import Array

LARGEST_GAP = 1 << 16  # between neighbours in one request; it costs less than another would
LARGEST_REQUEST = 16 << 20
REQUESTS_IN_FLIGHT = 16


def download(file: SourceFile, chunks: Array) -> Regions:
    """Replaces the offset of each chunk by the address at which it then lies."""
    flat, spans, homes = chunks.reshape(-1), list[list[int]](), []
    order = np.argsort(flat["offset"])
    for start, size in zip(
        flat["offset"][order].tolist(), flat["stored"][order].tolist(), strict=True
    ):
        if not spans or start > spans[-1][1] + LARGEST_GAP:
            spans.append([start, start])
        spans[-1][1] = max(spans[-1][1], start + size)
        homes.append(len(spans) - 1)
    starts, stops = np.array(spans).T
    memory = Regions(stops - starts)
    shifts = memory.addresses - starts
    with file.ranges() as ranges:
        events = [
            _requests().submit(_request, ranges, at, min(LARGEST_REQUEST, stop - at), memory, shift)
            for (start, stop), shift in zip(spans, shifts.tolist(), strict=True)
            for at in range(start, stop, LARGEST_REQUEST)
        ]
        try:
            for event in events:
                event.wait()
        finally:
            for event in [event for event in events if not event.cancel()]:
                with contextlib.suppress(Exception):  # the first failure is on its way
                    event.wait()
    flat["offset"][order] += shifts[homes]
    return memory


@functools.cache
def _requests() -> WorkerPool:
    return WorkerPool("reads", workers=REQUESTS_IN_FLIGHT)


def _request(ranges: Ranges, offset: int, size: int, memory: Regions, shift: int) -> None:
    """It holds the `memory`, since a second Ctrl-C ends the wait for it."""
    data = ranges.buffer_at(offset, size)
    ctypes.memmove(offset + shift, data.address, size)
