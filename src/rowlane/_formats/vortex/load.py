"""From chunks to plans, on idle threads, and each only once."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Generator, Sequence
from typing import Any

import pyarrow as pa

from rowlane._decode.batch import ErrorWording
from rowlane._decode.columns import Chunks, Dictionary, Planned, through
from rowlane._formats.reader import SourceFile
from rowlane._formats.vortex import foreign, generic, numeric, zstd
from rowlane._formats.vortex.fetch import Fetched, Mapping, Share, fetching
from rowlane._formats.vortex.layout import ChunkPlans, StoredChunk
from rowlane._formats.vortex.plan_cache import CacheEntry, PlanCache
from rowlane._formats.vortex.planner import SegmentPlanner, as_numbers
from rowlane._formats.vortex.segment import SerializedArray
from rowlane._formats.vortex.wire import UnsupportedError
from rowlane._queue.parallel import map_parts
from rowlane.trace._spans import stage

RULES = numeric.RULES | generic.RULES | foreign.RULES | zstd.RULES

LONGEST_TURN_SECONDS = 0.1  # turns only save time, so nothing waits long for one

SCANNED = PlanCache(128 << 20)
"""Dictionaries, and the chunks that reach into another part."""
MAPPED = PlanCache(256 << 20)
"""Plans that point into a mapping, and may run only while its file cannot shrink."""


class ChunkPlanner:
    def __init__(self, file: SourceFile, ids: tuple[str, ...], blame: ErrorWording) -> None:
        self._file, self._ids, self._blame = file, ids, blame
        self._decompresses, self._turn = False, threading.Lock()
        self._shelved: set[StoredChunk] = set()
        for cache in SCANNED, MAPPED:
            weakref.finalize(self, cache.drop, self._shelved).atexit = False

    def load(
        self, chunks: Sequence[StoredChunk], reach: range, mapping: Mapping | None
    ) -> ChunkPlans:
        """Plans each chunk, or finds its plan. A scan shelves those with rows beyond `reach`."""
        cache, kept = MAPPED, chunks
        if mapping is None or not mapping.is_kept:
            cache = SCANNED
            kept = [
                one for one in chunks if one.rows.start < reach.start or one.rows.stop > reach.stop
            ]
        slots = cache.slots(kept)
        slots |= {chunk: CacheEntry() for chunk in chunks if chunk not in slots}
        if missing := [chunk for chunk in chunks if slots[chunk].value is None]:
            shared = cache.slots(chunk.dictionary for chunk in missing if chunk.dictionary)
            self._shelved.update(kept, shared)
            self._fill(shared, {}, cache, mapping)
            self._fill(slots, shared, cache, mapping)
        return {chunk: slot.value for chunk, slot in slots.items()}

    def _fill(
        self,
        slots: dict[StoredChunk, CacheEntry],
        dictionaries: dict[StoredChunk, CacheEntry],
        cache: PlanCache,
        mapping: Mapping | None,
    ) -> None:
        def plan_chunks(share: Share) -> None:
            with contextlib.closing(self._in_turn(share())) as fetched:
                for chunk, data in fetched:
                    plan_one(chunk, data)

        def plan_one(chunk: StoredChunk, data: pa.Buffer) -> None:
            slot, size = slots[chunk], 0
            if slot.size and cache is SCANNED:  # a slice would keep the whole read on the shelf
                data, size = pa.py_buffer(data.to_pybytes()), data.size
            values = dictionaries[chunk.dictionary].value if chunk.dictionary else None
            slot.value, held = self._plan(chunk, data, values)
            if slot.size:
                cache.weigh(chunk, size + held)

        while missing := [chunk for chunk, slot in slots.items() if slot.value is None]:
            with contextlib.ExitStack() as stack:
                claimed = []
                for chunk in missing:
                    # It may wait for one that another thread loads only while it holds no lock.
                    if slots[chunk].lock.acquire(blocking=False):
                        stack.callback(slots[chunk].lock.release)
                        claimed += [chunk] * (slots[chunk].value is None)
                if claimed:
                    shares = stack.enter_context(fetching(self._file, claimed, mapping))
                    # Planning holds the GIL. Threads help only to read, or to decompress.
                    is_shared = cache is SCANNED or self._decompresses
                    list((map_parts if is_shared else map)(plan_chunks, shares))
            if not claimed:
                with stage("wait"), slots[missing[0]].lock:
                    pass

    def _in_turn(self, fetched: Fetched) -> Generator[tuple[StoredChunk, pa.Buffer], None, None]:
        """Planning holds the GIL. If threads take turns at it, one can decode while the next plans.

        Sharing the GIL instead, all would finish planning together, and late.
        """
        rest = iter(fetched)
        if not self._decompresses and self._turn.acquire(timeout=LONGEST_TURN_SECONDS):
            try:
                for one in rest:
                    yield one
                    if self._decompresses:
                        break
            finally:
                self._turn.release()
        yield from rest

    def _plan(self, chunk: StoredChunk, data: pa.Buffer, values: Any) -> tuple[Any, int]:
        """Also returns the bytes that the plan holds."""
        if isinstance(values, str):
            return values, 0
        with self._blame(chunk.column), stage("plan", lambda: {"column": chunk.column}):
            planner = SegmentPlanner(SerializedArray(data, self._ids), RULES)
            try:
                planned = plan_chunk(chunk, planner)
                self._decompresses |= planner.has_decompressed
                if chunk.is_dictionary:
                    return Dictionary(planned), planner.held_bytes + 32 * planned.length
                if values is not None:
                    pieces = [
                        (start, through(as_numbers(codes), values))
                        for start, codes in planned.pieces()
                    ]
                    planned = Chunks(values.values.type, planned.length, pieces)
            except UnsupportedError as error:
                return str(error), 0
            return planned, planner.held_bytes


def plan_chunk(chunk: StoredChunk, planner: SegmentPlanner) -> Planned:
    if chunk.is_dictionary:
        planner.values.spend(len(chunk.rows))
    return planner.plan(planner.segment.root(), chunk.kind, len(chunk.rows))
