"""From chunks to plans, on idle threads, and each only once."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from rowlane._formats.vortex.cpu.layouts import NO_DICTIONARY
from rowlane._formats.vortex.fetch import Share, fetching
from rowlane._formats.vortex.plan_cache import Claim, PlanCache, Planning, Shelf, plannings
from rowlane._formats.vortex.planner import ChunkGroup, Source
from rowlane._queue.parallel import map_parts
from rowlane._system.memory import Array
from rowlane.trace._spans import stage

SCANNED = PlanCache(128 << 20)
"""Dictionaries, and the chunks that reach into another part."""
TAKEN = PlanCache(256 << 20)
"""The chunks that takes have touched, with their bytes."""

Keeping: TypeAlias = Callable[[Array], Array]
"""Says which of some chunks will be needed again."""


def keep_all(chunks: Array) -> Array:
    return np.ones(len(chunks), bool)


class ChunkLoader:
    def __init__(self, source: Source, chunks: Array) -> None:
        self._source, self._chunks, self._key = source, chunks, object()
        for cache in SCANNED, TAKEN:
            weakref.finalize(self, cache.drop, self._key).atexit = False

    def load(self, numbers: list[int], cache: PlanCache, keeping: Keeping) -> dict[int, Planning]:
        """Plans each chunk, or finds its plan. Dictionaries always stay in `cache`."""
        shelf = cache.shelf(self._key)
        found = _on(shelf, numbers)
        cache.note_use({group for _, group in found.values()})
        if len(found) == len(numbers):
            return found
        missing, dictionaries = set(numbers).difference(found), {}
        if needed := set(self._chunks["dictionary"][list(missing)].tolist()) - {NO_DICTIONARY}:
            dictionaries = {n: one[1] for n, one in self.load([*needed], cache, keep_all).items()}
        while missing:
            with (lock := threading.Lock()):
                claims = shelf.claims = [one for one in shelf.claims if one.lock.locked()]
                found |= _on(shelf, [*missing])
                missing.difference_update(found)
                if own := missing.difference(*(one.numbers for one in claims)):
                    shelf.claims = [*claims, Claim(lock, own)]
                    found |= self._plan(sorted(own), dictionaries, cache, keeping)
                    missing -= own
            if missing and not own:  # only a thread that claims nothing may wait for another
                with stage("wait"), next(one.lock for one in claims if one.numbers & missing):
                    pass
        return found

    def _plan(
        self,
        numbers: list[int],
        dictionaries: dict[int, ChunkGroup],
        cache: PlanCache,
        keeping: Keeping,
    ) -> dict[int, Planning]:
        chunks, found = self._chunks.take(numbers), dict[int, Planning]()

        def plan_chunks(share: Share) -> None:
            group = ChunkGroup(self._source, share.fetch(), dictionaries)
            found.update(plannings(group))
            if share.is_kept:
                cache.keep(cache.shelf(self._key), group)

        with fetching(self._source.file, chunks, keeping(chunks), self._source.growth) as shares:
            map_parts(plan_chunks, shares)
        return found


def _on(shelf: Shelf, numbers: list[int]) -> dict[int, Planning]:
    found = zip(numbers, map(shelf.chunks.get, numbers), strict=True)
    return {number: planning for number, planning in found if planning}
