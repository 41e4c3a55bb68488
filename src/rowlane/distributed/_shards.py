"""One section of a pack, of which each rank holds a stretch in its memory."""

from __future__ import annotations

import itertools
from typing import NamedTuple, cast

import numpy as np

from rowlane._compile.native import Native
from rowlane._compile.vector import OVERREAD
from rowlane._errors import DataError, NoMemoryError
from rowlane._lazy import cached_property
from rowlane._records.layout import Record
from rowlane._stores.cpu import DONE, FAILED, OUTSIDE
from rowlane._stores.mapped import Part
from rowlane._system.memory import HUGE_PAGE, Array, address
from rowlane._system.recycling import pooled
from rowlane._system.shared import side_by_side
from rowlane._transfer.limits import MAX_ROWS
from rowlane.distributed import _cpu
from rowlane.distributed._gateways import Gateways
from rowlane.distributed._team import Team
from rowlane.trace._spans import stage

GUIDE_BITS = 13

_NO_BYTES = np.zeros(OVERREAD, np.uint8)


class Located(NamedTuple):
    """Where runs of records can be read, for as long as this and the shards live."""

    addresses: Array
    landing: Array


def native_fetch(
    shards: Array, size: int, lines: _cpu.Lines, regions: Array, *kept: object
) -> Native:
    """`_cpu.fetch` for a table of `_cpu.Shard`."""
    count = int(shards["stop"][-1])
    shift = max(0, count.bit_length() - GUIDE_BITS)
    marks = np.arange((count >> shift) + 1) << shift
    guide = np.searchsorted(shards["stop"], marks, "right").astype(np.uint16)
    section = np.zeros(1, _cpu.Section.dtype)
    section["shards"], section["shard_count"] = address(shards), len(shards)
    section["guide"], section["shift"] = address(guide), shift
    section["size"], section["no_bytes"] = size, address(_NO_BYTES)
    section["lines"], section["regions"] = lines.address, address(regions)
    section["most_runs"], section["fetch"] = MAX_ROWS, cast(int, _cpu.fetch.compiled.address)
    return Native(_cpu.fetch, section, shards, guide, lines, regions, *kept)


class Shards:
    gateways: Gateways

    def __init__(self, team: Team, name: str, size: int, firsts: list[int]) -> None:
        self._team, self._name, self._size, self.count = team, name, size, firsts[-1]
        self._bounds = [(first * size, stop * size) for first, stop in itertools.pairwise(firsts)]
        self._firsts, (start, stop) = firsts, self._bounds[team.rank]
        # It lies within its huge page as it would in the whole section.
        own = team.agent.empty(name, start % HUGE_PAGE + stop - start + OVERREAD, "uint8")
        self._mapped = {team.rank: self._records_in(own, team.rank)}

    def write(self, offset: int, data: Array) -> None:
        """Into this rank's stretch, at a byte of the whole section."""
        rank = self._team.rank
        self._mapped[rank][offset - self._bounds[rank][0] :][: len(data)] = data

    def map_neighbours(self) -> dict[int, Array]:
        """The shards on this host, by rank. They are read where they lie."""
        team = self._team
        for rank, peer in team.peers.items():
            if team.members[rank].host == team.members[team.rank].host:
                with team.blaming(rank):
                    memory = peer._map(self._name)
                if memory is not None:
                    self._mapped[rank] = self._records_in(memory, rank)
        return self._mapped

    def route(self, gateways: Gateways) -> None:
        self.gateways = gateways
        self.remote_count = sum(
            start < stop and rank not in self._mapped
            for rank, (start, stop) in enumerate(self._bounds)
        )
        """The shards that hold something, and are not mapped."""

    def as_part(self, record: Record) -> Part:
        """A section without remote shards, as if it were one pack's."""
        return Part(record, 0, self.count, address(self._whole))

    @property
    def context(self) -> int:
        """The address of its `_cpu.Section`."""
        return self._fetch.context

    def locate(self, spans: Array) -> Located:
        """Brings records, or (start, length) runs of them, within reach."""
        spans = np.ascontiguousarray(spans, np.int64)
        if spans.ndim == 2 and (spans.view(np.uint64) > self.count).any():
            raise _outside()
        records = len(spans) if spans.ndim == 1 else int(spans[:, 1].sum())
        size = records * self._size if self.remote_count else 0
        located = Located(np.empty_like(spans), pooled((size + OVERREAD,), np.dtype(np.uint8)))
        arguments = address(spans), len(spans), spans.ndim, *map(address, located)
        with stage("fetch", lambda: {"section": self._name, "runs": len(spans)}):
            while (status := self._fetch(*arguments)) != DONE:
                if status == OUTSIDE:
                    raise _outside()
                if status == FAILED:
                    raise NoMemoryError(
                        "there is no memory to take these rows. Take fewer at a time."
                    )
                self.gateways.mend()
        return located

    def _records_in(self, region: Array, rank: int) -> Array:
        start, stop = self._bounds[rank]
        return region[start % HUGE_PAGE :][: stop - start]

    @cached_property
    def _whole(self) -> Array:
        return side_by_side([self._mapped[rank] for rank in sorted(self._mapped)], OVERREAD)

    @cached_property
    def _fetch(self) -> Native:
        gateways, name = self.gateways, self._name
        places = gateways.places(name) | {
            rank: (address(memory), _cpu.HERE) for rank, memory in self._mapped.items()
        }
        shards = [
            (self._firsts[rank + 1], base - self._bounds[rank][0], gateway)
            for rank, (base, gateway) in sorted(places.items())
        ]
        table, kept = np.array(shards, _cpu.Shard.dtype), (gateways, self._mapped)
        return native_fetch(table, self._size, gateways.lines, gateways.regions(name), *kept)


def _outside() -> DataError:
    return DataError("a list lies outside its shard, so a network or a memory is faulty")
