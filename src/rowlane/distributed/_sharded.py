"""`placement="sharded"`: each rank keeps the records that it packed, and serves them."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NoReturn

import numpy as np

from rowlane._compile.native import Native
from rowlane._dataset.dataset import Dataset
from rowlane._errors import ArgumentTypeError, NoMemoryError
from rowlane._features.fitted import Features
from rowlane._features.kinds.base import Feature
from rowlane._features.ragged import offsets_of
from rowlane._lazy import cached_property
from rowlane._records.layout import RECORDS, Record, most_string_bytes, selected
from rowlane._records.pace import TUNING
from rowlane._records.unpack import Unpacker
from rowlane._stores.device.cpu import fetch
from rowlane._stores.heap import Heap, fetched_heap, mapped_heap
from rowlane._stores.mapped import MappedSection, native_take
from rowlane._stores.outputs import Outputs
from rowlane._stores.rows import Rows
from rowlane._stores.store import DeviceStore, Store
from rowlane._stores.views.expanded import expanded
from rowlane._system.cgroups import memory_limit
from rowlane._system.memory import Array, address
from rowlane._system.recycling import pooled
from rowlane._torch.tensors import storage_dtype
from rowlane._types import TorchDevice
from rowlane._writing.plan import PackPlan
from rowlane._writing.writer import write_records
from rowlane.distributed import _cpu
from rowlane.distributed._gateways import Gateways
from rowlane.distributed._service import Service
from rowlane.distributed._shards import Shards
from rowlane.distributed._team import Team
from rowlane.trace._spans import stage

ROWS_A_REQUEST = 1 << 14  # waking both ends costs as much as moving a few thousand records


def pack_sharded(team: Team, dataset: Dataset, features: Mapping[str, Feature]) -> Rows:
    def begin(plan: PackPlan) -> _Sections:
        _check_memory(team, plan)
        return _Sections(
            (name, Shards(team, name, record.size, plan.member_firsts(name)))
            for name, record in plan.sections.items()
        )

    plan, sections = write_records(*dataset._prepared(features, team), begin)
    gateways = Gateways(team, {name: shards.map_neighbours() for name, shards in sections.items()})
    for shards in sections.values():
        shards.route(gateways)
    fitted = Features(plan.fitted_features())
    store = ShardedStore(fitted, plan.sections, sections, team, Service(team))
    team.barrier()
    store.service.start()
    return Rows(expanded(store))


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
    def start_of(self, section: str) -> int:
        return 0

    def write(self, section: str, offset: int, data: Array) -> None:
        self[section].write(offset, data)

    def flush(self) -> None:
        """Nothing is held back."""


class ShardedStore(Store):
    """Rows that lie in the memory of a group's ranks, all in one layout."""

    def __init__(
        self,
        features: Features,
        layout: Mapping[str, Record],
        sections: Mapping[str, Shards],
        team: Team,
        service: Service,
    ) -> None:
        self.layout, self._sections, self.service = layout, sections, service
        self._team, heaps = team, [name for name in sections if name != RECORDS]
        super().__init__(
            features,
            sections[RECORDS].count,
            sum(sections[name].count * one.size for name, one in self.layout.items()),
            {self.layout[name].groups[0].feature: sections[name].count for name in heaps},
        )
        self.record_bytes = self.layout[RECORDS].size
        self._is_mapped = not any(shards.remote_count for shards in sections.values())
        self._gateways = sections[RECORDS].gateways
        self.least_take_rows = 0 if self._is_mapped else ROWS_A_REQUEST * len(self._gateways.ranks)

    def _select(self, names: Sequence[str]) -> Store:
        features = Features({name: self.features[name] for name in names})
        layout, old_names = selected(self.layout, features)
        sections = {name: self._sections[old] for name, old in old_names.items()}
        return ShardedStore(features, layout, sections, self._team, self.service)

    @cached_property
    def native(self) -> Native:
        if self._is_mapped:
            return native_take(self, self._mapped)
        numbers = {self.heaps.get(name): number for number, name in enumerate(self.features)}
        each = [
            (self._sections[name].context, *self._unpackers[name].entry, numbers.get(name, 0))
            for name in (RECORDS, *self.heaps.values())
        ]
        unpacks, tuning = np.array(each, _cpu.Unpack.dtype), np.zeros(1, TUNING)
        plan = address(unpacks), len(self.heaps), len(self.features), address(tuning)
        kept = unpacks, tuning, self._sections, self._unpackers
        return Native(_cpu.take, np.array([plan], _cpu.Take.dtype), *kept)

    @cached_property
    def _mapped(self) -> dict[str, MappedSection]:
        parts = {name: [one.as_part(self.layout[name])] for name, one in self._sections.items()}
        return {name: MappedSection(name, own) for name, own in parts.items()}

    def heap(self) -> Heap:
        if self._is_mapped:
            return mapped_heap(self, self._mapped)
        (name,) = self.heaps
        return fetched_heap(self, self._fill_records, partial(self.take_lists, name))

    @cached_property
    def _unpackers(self) -> dict[str, Unpacker]:
        """For records from anywhere, by their addresses."""
        return {
            name: Unpacker(record, lists=name != RECORDS, by_address=True)
            for name, record in self.layout.items()
        }

    def fill(self, indices: Array, outputs: Outputs) -> None:
        self.check()
        super().fill(indices, outputs)

    def expect(self, rows: int) -> None:
        if self._is_mapped:
            self._mapped[RECORDS].expect(rows)

    def verify_wanted(self) -> None:
        """Shards have no checksums. A take asks for this when it needs new connections."""
        self._gateways.mend()

    def _fill_records(self, indices: Array, arrays: Mapping[str, Array]) -> None:
        located = self._sections[RECORDS].locate(indices)
        addresses = np.array(list(map(address, arrays.values())))
        with stage("unpack"):
            self._unpackers[RECORDS].take(0, located.addresses, addresses)

    def fetch(self, indices: Array, out: Array) -> None:
        """Copies whole records into contiguous `[len(indices), record size]` bytes."""
        self.check()
        located = self._sections[RECORDS].locate(indices)
        size, count = np.array([out.shape[1]]), np.ones(1, np.int64)
        fetch(located.addresses, size, count, out.shape[1], address(out))

    def take_lists(self, feature: str, spans: Array) -> tuple[Array, Array]:
        """The values and offsets of (start, length) lists."""
        name = self.heaps[feature]
        located, offsets = self._sections[name].locate(spans), offsets_of(spans[:, 1].copy())
        (group,) = self.layout[name].groups
        values = pooled((int(offsets[-1]), *group.shape), storage_dtype(group.dtype))
        with stage("unpack", lambda: {"feature": feature, "items": len(values)}):
            self._unpackers[name].take_lists(0, located.addresses, offsets, values)
        return values, offsets

    @property
    def most_string_bytes(self) -> int:
        return most_string_bytes(self.layout)

    def check(self) -> None:
        self.service.check_open()
        self._team.check()

    def on_device(self, device: TorchDevice) -> DeviceStore:
        from rowlane.distributed._device import FetchedStore

        return FetchedStore(self, device)

    def close(self) -> None:
        """While an exception is being handled, it tells the other ranks and does not wait."""
        self.service.finish(sys.exception())

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError(
            "sharded rows belong to their rank's process, and cannot be pickled. Read them with "
            "rl.Loader, which needs no worker processes, or use placement='local'."
        )
