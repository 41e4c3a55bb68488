"""`rl.concat`: several packs as one."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from rowlane._errors import ArgumentError, ArgumentTypeError
from rowlane._features.fitted import covering
from rowlane._lazy import cached_property
from rowlane._records import cpu
from rowlane._records.container import damaged
from rowlane._records.layout import RECORDS, Record
from rowlane._records.unpack import Unpacker
from rowlane._stores.rows import Rows, recipe
from rowlane._stores.store import HostStore, MappedStore
from rowlane._system.memory import Array

MAX_MEMBERS = 2 ** (62 - cpu.MEMBER_SHIFT)


def concat(packs: Iterable[Rows[Any]]) -> ConcatRows:
    """The rows of several packs with equal features, one after another. Nothing is copied."""
    if isinstance(packs, Rows) or not isinstance(packs, Iterable):
        raise ArgumentTypeError(f"rl.concat takes a list of packed rows, not {packs!r}")
    stores: list[HostStore] = []
    for rows in packs:
        if not isinstance(rows, Rows):
            raise ArgumentTypeError(
                "rl.concat takes rows from dataset.pack(features) or rl.open_packed(path), "
                f"not a {type(rows).__name__}"
            )
        if not isinstance(rows._store, HostStore):
            raise ArgumentTypeError(
                "rl.concat takes packs in this host's files, not rows that are sharded over ranks"
            )
        stores.append(rows._store)
    members = [member for store in stores for member in store.members]
    if not 0 < len(members) <= MAX_MEMBERS:
        raise ArgumentError(f"rl.concat takes 1 to {MAX_MEMBERS:,} packs, not {len(members):,}")
    covering([store.features for store in stores])  # an error counts packs as the caller does
    return ConcatRows(ConcatStore([one for one in members if one.rows] or members[:1]))


class ConcatStore(HostStore):
    """No member is empty, unless it is the only one."""

    def __init__(self, members: list[MappedStore]) -> None:
        self._members = members
        self.firsts = np.cumsum([0, *(one.rows for one in members)])
        self.rows, self.nbytes = int(self.firsts[-1]), sum(one.nbytes for one in members)
        self.features = covering([one.features for one in members])
        self.groups, self.heaps = members[0].groups, members[0].heaps
        self._sections = {
            name: [one.container.sections[name] for one in members] for name in members[0].layout
        }
        self._heap_rows = {
            name: np.array([heap.shape[0] for heap in self._sections[name]])
            for name in self.heaps.values()
        }
        self._unverified = set(self._sections)

    @property
    def members(self) -> Sequence[MappedStore]:
        return self._members

    @cached_property
    def _programs(self) -> dict[str, tuple[Unpacker, int]]:
        programs = {}
        for name, sections in self._sections.items():
            records, firsts = [one.layout[name] for one in self._members], self.firsts
            if name == RECORDS:
                records = [self._numbered(record, at) for at, record in enumerate(records)]
            else:
                firsts = np.arange(len(firsts)) << cpu.MEMBER_SHIFT
            unpacker = Unpacker(*records, firsts=firsts, lists=name != RECORDS)
            programs[name] = unpacker, unpacker.place([one.address for one in sections])
        return programs

    def _numbered(self, record: Record, member: int) -> Record:
        """The same layout, but with the member's number in each list's start."""
        mark, numbered = member << cpu.MEMBER_SHIFT, copy.copy(record)
        numbered.groups = list(record.groups)
        for at, group in enumerate(record.groups):
            if group.feature in self.heaps:
                start, length = group.fields
                numbered.groups[at] = group._replace(fields=(start.plus(mark), length))
        return numbered

    def _program(self, section: str) -> tuple[Unpacker, int]:
        return self._programs[section]

    def _verify_rows(self, indices: Array) -> None:
        if RECORDS in self._unverified:
            owners = self.firsts.searchsorted(indices, "right") - 1
            for member, own in self._unverified_shares(RECORDS, owners):
                self._members[member]._verify_rows(indices[own] - self.firsts[member])

    def _list_offsets(self, feature: str, spans: Array) -> Array:
        name, offsets = self.heaps[feature], np.empty(len(spans) + 1, np.int64)
        if not (
            cpu.list_offsets(spans, 2**62, offsets) and cpu.lists_fit(spans, self._heap_rows[name])
        ):
            raise damaged("one of the packs", f"a list of {feature!r} lies outside its heap")
        if name in self._unverified:
            owners, starts = np.divmod(spans[:, 0], 1 << cpu.MEMBER_SHIFT)
            for member, own in self._unverified_shares(name, owners):
                self._sections[name][member].verify_rows(starts[own], spans[own, 1])
        return offsets

    def _unverified_shares(self, name: str, owners: Array) -> Iterator[tuple[int, Array]]:
        """The members whose section has unchecked blocks, each with its places in `owners`."""
        is_open = np.array([not section.is_verified for section in self._sections[name]])
        if not is_open.any():
            self._unverified.discard(name)
        places = np.flatnonzero(is_open[owners])
        places = places[np.argsort(owners[places])]
        for own in np.split(places, np.flatnonzero(np.diff(owners[places])) + 1):
            if len(own):
                yield int(owners[own[0]]), own


class ConcatRows(Rows[ConcatStore]):
    """The rows of several packs. It keeps them open, and closing it does not close them."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_recipes, ([recipe(one.container) for one in self._store.members],)


def _from_recipes(recipes: list[tuple[Any, tuple[Any, ...]]]) -> ConcatRows:
    return concat(make(*arguments) for make, arguments in recipes)
