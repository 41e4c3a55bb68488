"""One section of a pack, of which each rank holds a stretch in its memory."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rowlane._compile.vector import OVERREAD
from rowlane._errors import DataError
from rowlane._queue import Event
from rowlane._records.layout import Record
from rowlane._stores.mapped import Part
from rowlane._system.memory import Array, address
from rowlane._system.recycling import pooled
from rowlane._transfer.limits import MAX_ROWS
from rowlane.distributed import _cpu
from rowlane.distributed._team import Team
from rowlane.trace._spans import stage

GUIDE_BITS = 13


class Located(NamedTuple):
    """Where runs of records can be read, for as long as this and the shards live."""

    addresses: Array
    staging: Array | None


def guide_to(firsts: Sequence[int]) -> tuple[Array, int]:
    """The shard of every `2**shift`-th record up to one past the last, and that shift."""
    shift = max(0, int(firsts[-1]).bit_length() - GUIDE_BITS)
    marks = np.arange((firsts[-1] >> shift) + 1) << shift
    return (np.searchsorted(firsts[:-1], marks, "right") - 1).astype(np.uint16), shift


def _outside() -> DataError:
    return DataError("a list lies outside its shard, so a network or a memory is faulty")


class Shards:
    def __init__(self, team: Team, name: str, size: int, firsts: list[int]) -> None:
        self._team, self._name, self._size, self.count = team, name, size, firsts[-1]
        self._table = np.array([(*pair, 0, 1) for pair in itertools.pairwise(firsts)], _cpu.SHARD)
        self._guide = guide_to(firsts)
        self._first_byte = firsts[team.rank] * size
        self._own = team.agent.empty(name, self.bytes_of(team.rank) + OVERREAD, "uint8")
        self._memory: list[Array] = []
        self._use(team.rank, self._own)

    def bytes_of(self, rank: int) -> int:
        return int(self._table[rank]["stop"] - self._table[rank]["first"]) * self._size

    def write(self, offset: int, data: Array) -> None:
        """Into this rank's stretch, at a byte of the whole section."""
        self._own[offset - self._first_byte :][: len(data)] = data

    def map_neighbours(self) -> None:
        """The shards on this host are read where they lie, with no work for their owners."""
        for rank, peer in self._team.peers.items():
            with self._team.blaming(rank):
                memory = peer._map(self._name)
            if memory is not None:
                self._use(rank, memory)
            elif self.bytes_of(rank) == 0:
                self._use(rank, self._own)  # only runs of no bytes lie there

    @property
    def remote_count(self) -> int:
        return len(self._table) - len(self._memory)

    def parts(self, record: Record) -> list[Part]:
        """Of a section without remote shards."""
        return [
            Part(record, *shard) for shard in self._table[["first", "stop", "address"]].tolist()
        ]

    def locate(self, starts: Array, lengths: Array | None = None) -> Located:
        """Brings runs of records within reach, with one descriptor list for each remote shard.

        Without `lengths`, each is one record, and the caller has checked that it exists.
        """
        if lengths is not None and ((starts | lengths) < 0).any() | (starts > self.count).any():
            raise _outside()
        owners, addresses = np.empty(len(starts), np.uint16), np.empty(len(starts), np.int64)
        _cpu.locate(starts, self._size, self._table, *self._guide, owners, addresses)
        if lengths is not None and (lengths > self._table["stop"][owners] - starts).any():
            raise _outside()
        if not self.remote_count:
            return Located(addresses, None)
        sizes = np.full(len(starts), self._size) if lengths is None else lengths * self._size
        with stage("fetch", lambda: {"section": self._name, "runs": len(starts)}):
            return Located(addresses, self._fetch_remote(owners, sizes, addresses))

    def _use(self, rank: int, memory: Array) -> None:
        self._memory.append(memory)
        self._table["address"][rank], self._table["is_remote"][rank] = address(memory), False

    def _fetch_remote(self, owners: Array, sizes: Array, addresses: Array) -> Array:
        shares, cursors = np.zeros((2, len(self._table)), _cpu.SHARE)
        _cpu.tally(owners, sizes, shares)
        runs, remote_bytes = shares["runs"], shares["bytes"] * self._table["is_remote"]
        first_runs, first_bytes = runs.cumsum() - runs, remote_bytes.cumsum() - remote_bytes
        staging = pooled((int(remote_bytes.sum()) + OVERREAD,), np.dtype(np.uint8))
        wanted = pooled((len(owners), 2), np.dtype(np.int64))
        cursors["runs"], cursors["bytes"] = first_runs, first_bytes + address(staging)
        _cpu.stage_remote(owners, sizes, self._table, cursors, addresses, wanted)
        reads: list[tuple[int, Event]] = []
        for rank in (rank for rank in self._team.peers if remote_bytes[rank]):
            own, out = wanted[first_runs[rank] :][: runs[rank]], staging[first_bytes[rank] :]
            reads += [(rank, event) for event in self._read(rank, own, out)]
        self._team.wait(reads)
        return staging

    def _read(self, rank: int, descriptors: Array, out: Array) -> list[Event]:
        with self._team.blaming(rank):
            first, rest = descriptors[:MAX_ROWS], descriptors[MAX_ROWS:]
            event = self._team.peers[rank].read(self._name, first, out=out)
        return [event, *(self._read(rank, rest, out[first[:, 1].sum() :]) if len(rest) else ())]
