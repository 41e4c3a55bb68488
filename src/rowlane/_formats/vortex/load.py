"""From chunks to plans: few large reads, each planned as soon as it is there."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from rowlane._decode.batch import Blame
from rowlane._decode.columns import Chunks, Dictionary, Planned, through
from rowlane._formats.reader import Ranges, SourceFile
from rowlane._formats.vortex import foreign, generic, numeric, zstd
from rowlane._formats.vortex.layout import Chunk
from rowlane._formats.vortex.planner import Context, as_numbers
from rowlane._formats.vortex.segment import Node, parse_segment
from rowlane._formats.vortex.shelf import Shelf, Slot
from rowlane._formats.vortex.wire import UnsupportedError
from rowlane._queue import Queue
from rowlane._queue.mapping import map_parts
from rowlane.trace._spans import stage

RULES = numeric.RULES | generic.RULES | foreign.RULES | zstd.RULES

# Neighbours are read as one, over a gap that costs less than another request would.
LOCAL_GAP, REMOTE_GAP = 1 << 12, 1 << 16
LOCAL_READ, REMOTE_READ = 2 << 20, 16 << 20
REMOTE_REQUESTS = 16

SCANNED = Shelf(128 << 20)
"""Dictionaries, and the chunks that reach into another part."""
MAPPED = Shelf(256 << 20)
"""Plans that point into a mapping, and may run only while its file cannot shrink."""


@functools.cache
def _requests() -> Queue:
    return Queue._internal("reads", workers=REMOTE_REQUESTS)


class Loader:
    def __init__(self, file: SourceFile, ids: list[str], blame: Blame) -> None:
        self._file, self._ids, self._blame = file, ids, blame
        self._shelved: set[Chunk] = set()
        for shelf in SCANNED, MAPPED:
            weakref.finalize(self, shelf.drop, self._shelved).atexit = False

    def load(
        self, chunks: Sequence[Chunk], keeps: Callable[[Chunk], bool], mapping: pa.Buffer | None
    ) -> dict[Chunk, Planned | UnsupportedError]:
        """Plans each chunk, or finds its plan. Those that `keeps` picks go on the shelf."""
        shelf = SCANNED if mapping is None else MAPPED
        kept = [chunk for chunk in chunks if keeps(chunk)]
        slots = shelf.slots(kept)
        slots |= {chunk: Slot() for chunk in chunks if chunk not in slots}
        if missing := [chunk for chunk in chunks if slots[chunk].value is None]:
            shared = shelf.slots(chunk.dictionary for chunk in missing if chunk.dictionary)
            self._shelved.update(kept, shared)
            self._fill(shared, {}, shelf, mapping)
            self._fill(slots, shared, shelf, mapping)
        return {chunk: slot.value for chunk, slot in slots.items()}

    def _fill(
        self,
        slots: dict[Chunk, Slot],
        dictionaries: dict[Chunk, Slot],
        shelf: Shelf,
        mapping: pa.Buffer | None,
    ) -> None:
        def plan_chunks(group: tuple[list[Chunk], Callable[[], pa.Buffer]]) -> None:
            chunks, read = group
            data, first = read(), chunks[0].segment.offset
            for chunk in chunks:
                own = data.slice(chunk.segment.offset - first, chunk.segment.size)
                values = dictionaries[chunk.dictionary].value if chunk.dictionary else None
                slots[chunk].value, held = self._plan(chunk, own, values)
                shelf.weigh(chunk, held + (data.size if mapping is None else 0))

        while missing := [chunk for chunk, slot in slots.items() if slot.value is None]:
            with contextlib.ExitStack() as stack:
                claimed = []
                for chunk in missing:
                    # It may wait for one that another thread loads only while it holds no lock.
                    if slots[chunk].lock.acquire(blocking=False):
                        stack.callback(slots[chunk].lock.release)
                        claimed += [chunk] * (slots[chunk].value is None)
                if claimed:
                    map_parts(plan_chunks, stack.enter_context(self._reads(claimed, mapping)))
            if not claimed:
                with stage("wait"), slots[missing[0]].lock:
                    pass

    @contextlib.contextmanager
    def _reads(
        self, chunks: list[Chunk], mapping: pa.Buffer | None
    ) -> Iterator[list[tuple[list[Chunk], Callable[[], pa.Buffer]]]]:
        """Groups of neighbours, each with a function that gives their bytes."""
        if mapping is not None:
            yield [([one], functools.partial(mapping.slice, *one.segment)) for one in chunks]
            return
        with self._file.ranges() as ranges:
            if self._file.is_local:
                groups = _neighbours(chunks, LOCAL_GAP, LOCAL_READ)
                yield [(group, functools.partial(_read, ranges, group)) for group in groups]
                return
            groups = _neighbours(chunks, REMOTE_GAP, REMOTE_READ)
            events = [_requests().submit(_read, ranges, group) for group in groups]
            try:
                yield [(group, event.result) for group, event in zip(groups, events, strict=True)]
            finally:
                for event in [event for event in events if not event.cancel()]:
                    with contextlib.suppress(Exception):  # the first failure is on its way
                        event.wait()

    def _plan(self, chunk: Chunk, data: pa.Buffer, values: Any) -> tuple[Any, int]:
        """Also returns the bytes that the plan holds."""
        if isinstance(values, UnsupportedError):
            return values, 0
        with self._blame(chunk.column), stage("plan", lambda: {"column": chunk.column}):
            context = Context(data, self._ids, RULES)
            try:
                planned = plan_chunk(chunk, parse_segment(data, self._ids), context)
                if chunk.is_dictionary:
                    return Dictionary(planned), context.held_bytes + 32 * planned.length
                if values is not None:
                    pieces = [
                        (start, through(as_numbers(codes), values))
                        for start, codes in planned.pieces()
                    ]
                    planned = Chunks(values.values.type, planned.length, pieces)
            except UnsupportedError as error:
                return error.with_traceback(None), 0
            return planned, context.held_bytes


def plan_chunk(chunk: Chunk, root: Node, context: Context) -> Planned:
    if chunk.is_dictionary:
        context.values.spend(len(chunk.rows))
    return context.plan(root, chunk.kind, len(chunk.rows))


def _neighbours(chunks: list[Chunk], gap: int, most: int) -> list[list[Chunk]]:
    groups: list[list[Chunk]] = []
    start = stop = 0
    for chunk in sorted(chunks, key=lambda chunk: chunk.segment):
        offset, size = chunk.segment
        if not groups or offset > stop + gap or offset + size - start > most:
            groups.append([])
            start = offset
        groups[-1].append(chunk)
        stop = offset + size
    return groups


def _read(ranges: Ranges, group: list[Chunk]) -> pa.Buffer:
    start = group[0].segment.offset
    return ranges.buffer_at(start, max(sum(chunk.segment) for chunk in group) - start)
