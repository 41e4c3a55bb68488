"""`placement="sharded"`: each rank keeps the records that it packed, and serves them."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from rowlane._dataset.dataset import Dataset
from rowlane._errors import ArgumentTypeError, DataError, NoMemoryError
from rowlane._features.fitted import Features
from rowlane._features.kinds.base import Feature
from rowlane._features.ragged import Ragged
from rowlane._lazy import cached_property
from rowlane._records.cpu import list_offsets
from rowlane._records.layout import RECORDS
from rowlane._records.unpack import Unpacker
from rowlane._stores.rows import Rows
from rowlane._stores.store import Allocate, RemoteStore, allocate_new
from rowlane._system.cgroups import memory_limit
from rowlane._system.memory import Array, address
from rowlane._writing.plan import PackPlan
from rowlane._writing.writer import SectionWriter, write_records
from rowlane.distributed import _cpu
from rowlane.distributed._service import Service
from rowlane.distributed._shards import Shards
from rowlane.distributed._team import Team
from rowlane.trace import _recorder
from rowlane.trace._spans import stage

ROWS_A_MESSAGE = 1 << 14  # a transfer's Python costs as much as moving a few thousand records


def pack_sharded(team: Team, dataset: Dataset, features: Mapping[str, Feature]) -> ShardedRows:
    begun: list[_Sections] = []

    def begin(plan: PackPlan) -> _Sections:
        for name in begun.pop() if begun else ():
            team.agent.unregister(name)
        _check_memory(team, plan)
        begun.append(
            _Sections(
                (name, Shards(team, name, record.size, plan.member_firsts(name)))
                for name, record in plan.sections.items()
            )
        )
        return begun[0]

    plan, sections = write_records(*dataset._prepared(features, team), begin)
    for shards in sections.values():
        shards.map_neighbours()
    store = ShardedStore(plan, sections, team)
    team.barrier()
    store.service.start()
    return ShardedRows(store)


def _check_memory(team: Team, plan: PackPlan) -> None:
    """A scheduler's limit may be for each rank, so only this one's share is held to it."""
    each = [np.diff(plan.member_firsts(name)) * one.size for name, one in plan.sections.items()]
    sizes = np.sum(each, axis=0)
    is_here = [member.host == team.members[team.rank].host for member in team.members]
    for whose, needed, memory in (
        ("host", sizes[is_here].sum(), os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")),
        ("rank", sizes[team.rank], memory_limit()),
    ):
        if needed > memory:
            raise NoMemoryError(
                f"this {whose}'s share takes {needed:,} bytes, and it has {memory:,} of memory. "
                "Use more hosts, or placement='local' with shuffle='block'."
            )


class _Sections(dict[str, Shards]):
    def stream(self, section: str, offset: int) -> SectionWriter:
        return self[section].stream(offset)


class ShardedStore(RemoteStore):
    """All ranks have one layout, so one unpack serves records from anywhere, by their addresses."""

    def __init__(self, plan: PackPlan, sections: Mapping[str, Shards], team: Team) -> None:
        self.features, self.layout = Features(plan.fitted_features()), plan.sections
        self._sections, self.service = sections, Service(team)
        self.rows, self.groups = sections[RECORDS].count, self.layout[RECORDS].groups
        self.nbytes = sum(sections[name].count * one.size for name, one in self.layout.items())
        self.heaps: dict[str, str] = {
            one.groups[0].feature: name for name, one in self.layout.items() if name != RECORDS
        }
        self.least_take_rows = ROWS_A_MESSAGE * team.size if sections[RECORDS].remote_count else 0

    @cached_property
    def _unpackers(self) -> dict[str, Unpacker]:
        return {
            name: Unpacker(record, lists=name != RECORDS, by_address=True)
            for name, record in self.layout.items()
        }

    @property
    def row_bytes(self) -> int:
        unpacked = sum(
            self._sections[name].count * group.row_bytes
            for name, record in self.layout.items()
            for group in record.groups
        )
        return max(1, unpacked // max(self.rows, 1))

    def fetch(self, indices: Array, out: Array) -> None:
        self.service.check_open()
        located = self._sections[RECORDS].locate(indices)
        _cpu.copy_records(located.addresses, out.shape[1], address(out))

    def take_records(self, indices: Array, allocate: Allocate) -> dict[str, Any]:
        self.service.check_open()
        located = self._sections[RECORDS].locate(indices)
        arrays, outputs = {}, np.empty(len(self.groups), np.int64)
        for number, group in enumerate(self.groups):
            arrays[group.feature], outputs[number] = allocate(group, len(indices))
        with stage("unpack"):
            self._unpackers[RECORDS].take(0, located.addresses, outputs)
        if (recorder := _recorder.active) is not None:
            recorder.count("rows", len(indices))
            recorder.count("bytes", len(indices) * self.layout[RECORDS].size)
        return arrays

    def take_lists(self, feature: str, spans: Array) -> Ragged:
        self.service.check_open()
        name, offsets = self.heaps[feature], np.empty(len(spans) + 1, np.int64)
        if not list_offsets(spans, self._sections[name].count, offsets):
            raise DataError(f"a list of {feature!r} lies outside its heap, so a network is faulty")
        starts, lengths = spans.T.copy()
        located = self._sections[name].locate(starts, lengths)
        values, _ = allocate_new(self.layout[name].groups[0], int(offsets[-1]))
        with stage("unpack", lambda: {"feature": feature, "items": len(values)}):
            runs = np.stack([located.addresses, lengths], axis=1)
            self._unpackers[name].take_lists(0, runs, offsets, values)
        return Ragged(values, offsets)


class ShardedRows(Rows[ShardedStore]):
    """Rows that lie in the memory of a group's ranks."""

    def __init__(self, store: ShardedStore) -> None:
        super().__init__(store)
        self._service = store.service

    def close(self) -> None:
        """Serves the other ranks until all have closed. A pass that is under way fails.

        While an exception is being handled, as in `finally` or at the end of `with`, it tells
        them of that and does not wait.
        """
        super().close()
        self._service.finish(sys.exception())

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError(
            "sharded rows belong to their rank's process, and cannot be pickled. Read them with "
            "rl.Loader, which needs no worker processes, or use placement='local'."
        )
