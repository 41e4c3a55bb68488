"""What surrounds a call of the kernels: its memory, its span in a trace, and its errors."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rowlane._formats.parquet.cpu import records, scratch
from rowlane._formats.parquet.memory import Regions, allocate
from rowlane._formats.ranges import trace_read
from rowlane._formats.source_file import SourceFile
from rowlane._system import zstd
from rowlane._system.memory import Array, address
from rowlane.trace import _recorder
from rowlane.trace._events import now
from rowlane.trace._spans import past_span, stage

USUAL_PAGE_BYTES = 3 << 19


class Source(NamedTuple):
    """Where the kernels find pages."""

    file: SourceFile
    descriptor: int
    """Negative if they have been downloaded."""
    has_zstd: bool


@contextlib.contextmanager
def calling(source: Source, most_stored: int) -> Iterator[Array]:
    """Gives a `Worker`, for pages that are stored in up to that many bytes."""
    block = allocate(scratch.SIZE + USUAL_PAGE_BYTES)
    stored = address(block) + scratch.SIZE
    if most_stored > USUAL_PAGE_BYTES:
        (stored,) = (_memory := Regions(np.array([most_stored]))).addresses
    context = zstd.decompressor().context if source.has_zstd else 0
    given = source.descriptor, stored, address(block), context
    worker = np.array([(*given, 0, 0, 0, 0)], records.Worker.dtype)
    with stage("decode", lambda: {"file": source.file.name}):
        start = now()
        yield worker
        if (recorder := _recorder.active) is not None:  # as if all pages had been taken at once
            read = start + int(worker["read_time"][0])
            if size := int(worker["bytes_read"][0]):
                trace_read(start, read, size)
            if spent := int(worker["decompress_time"][0]):
                past_span(recorder, "decompress", read, read + spent)


def share_out(costs: Sequence[int], count: int) -> list[slice]:
    """Up to `count` runs of neighbours, which cost about the same."""
    if count < 2:
        return [slice(0, len(costs))]
    total, cuts = sum(costs), [0]
    for stop, spent in enumerate(itertools.accumulate(costs[:-1]), 1):
        if len(cuts) < count and (2 * spent + costs[stop]) * count > 2 * total * len(cuts):
            cuts.append(stop)
    return list(itertools.starmap(slice, itertools.pairwise([*cuts, len(costs)])))
