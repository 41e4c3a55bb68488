"""From chunks to plans, on idle threads, and each only once."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Generator, Sequence
from typing import TypeAlias

import pyarrow as pa

from rowlane._decode.columns import Chunks, Dictionary, Planned, through
from rowlane._formats.reader import SourceFile
from rowlane._formats.vortex import foreign, generic, numeric, zstd
from rowlane._formats.vortex.fetch import Fetch, Fetched, fetching
from rowlane._formats.vortex.layout import ChunkPlans, PlanOutcome, StoredChunk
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
TAKEN = PlanCache(256 << 20)
"""The chunks that takes have touched, with their bytes."""

CacheEntries: TypeAlias = dict[StoredChunk, CacheEntry]


class ChunkPlanner:
    def __init__(self, file: SourceFile, ids: tuple[str, ...]) -> None:
        self._file, self._ids = file, ids
        self._decompresses, self._turn = False, threading.Lock()
        self._cached: set[StoredChunk] = set()
        for cache in SCANNED, TAKEN:
            weakref.finalize(self, cache.drop, self._cached).atexit = False

    def plans(
        self, chunks: Sequence[StoredChunk], kept: Sequence[StoredChunk], cache: PlanCache
    ) -> ChunkPlans:
        """Plans each chunk, or finds its plan. Dictionaries and `kept` chunks stay in `cache`."""
        entries = cache.entries(kept)
        entries |= {chunk: CacheEntry() for chunk in chunks if chunk not in entries}
        if missing := [chunk for chunk in chunks if entries[chunk].value is None]:
            dictionaries = cache.entries(chunk.dictionary for chunk in missing if chunk.dictionary)
            self._cached.update(kept, dictionaries)
            self._fill(dictionaries, {}, cache)
            self._fill(entries, dictionaries, cache)
        return {chunk: entry.value for chunk, entry in entries.items()}

    def _fill(self, entries: CacheEntries, dictionaries: CacheEntries, cache: PlanCache) -> None:
        def plan_chunks(fetch: Fetch) -> None:
            with contextlib.closing(self._in_turn(fetch())) as fetched:
                for chunk, data in fetched:
                    plan_one(chunk, data)

        def plan_one(chunk: StoredChunk, data: pa.Buffer) -> None:
            entry = entries[chunk]
            if entry.size and data.parent is not None:  # a slice would keep its whole request
                data = pa.py_buffer(data.to_pybytes())
            values = dictionaries[chunk.dictionary].value if chunk.dictionary else None
            entry.value, held = self._plan(chunk, data, values)
            if entry.size:
                cache.weigh(chunk, data.size + held)

        while missing := [chunk for chunk, entry in entries.items() if entry.value is None]:
            with (claim := threading.Lock()):
                if own := [chunk for chunk in missing if entries[chunk].try_claim(claim)]:
                    with fetching(self._file, own) as fetches:
                        map_parts(plan_chunks, fetches)
            if not own:  # only a thread that claims nothing may wait for another
                with stage("wait"):
                    entries[missing[0]].wait()

    def _in_turn(self, fetched: Fetched) -> Generator[tuple[StoredChunk, pa.Buffer], None, None]:
        """Planning holds the GIL. If threads take turns at it, one can decode while the next plans.

        Sharing the GIL instead, all would finish planning together, and late.
        """
        rest, turn = iter(fetched), self._turn
        if self._decompresses:
            pass
        elif not turn.acquire(timeout=LONGEST_TURN_SECONDS):
            self._turn = threading.Lock()  # a fork or Ctrl-C may have left it held
        else:
            try:
                for one in rest:
                    yield one
                    if self._decompresses:
                        break
            finally:
                turn.release()
        yield from rest

    def _plan(
        self, chunk: StoredChunk, data: pa.Buffer, values: PlanOutcome | None
    ) -> tuple[PlanOutcome, int]:
        """`values` are those of the chunk's dictionary. Also returns the bytes that it holds."""
        if isinstance(values, str):
            return values, 0
        with self._file.reading(chunk.column), stage("plan", lambda: {"column": chunk.column}):
            planner = SegmentPlanner(SerializedArray(data, self._ids), RULES)
            try:
                planned = plan_chunk(chunk, planner)
                self._decompresses |= planner.has_decompressed
                if chunk.is_dictionary:
                    return Dictionary(planned), planner.held_bytes + 32 * planned.length
                if isinstance(values, Dictionary):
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
