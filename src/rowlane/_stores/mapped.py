"""Builds the native take of records that are mapped into this process, in one or more parts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rowlane._compile.native import Native
from rowlane._lazy import cached_property
from rowlane._records.container import Section
from rowlane._records.layout import RECORDS, Record
from rowlane._records.unpack import Unpacker
from rowlane._stores import cpu
from rowlane._stores.store import Store
from rowlane._system.memory import address


class Part(NamedTuple):
    """Records that lie end to end, and are numbered from `first`."""

    record: Record
    first: int
    stop: int
    address: int
    checksums: Section | None = None


class MappedSection:
    """The records of the rows, or the items of one ragged feature."""

    def __init__(self, name: str, parts: Sequence[Part]) -> None:
        self.parts, self._has_lists = parts, name != RECORDS
        self.unverified = [one.checksums for one in parts if one.checksums]
        blocks = [address(one.checksums.blocks) if one.checksums else 0 for one in parts]
        self._table = np.array(
            [
                (one.first, one.stop, one.record.size, at)
                for one, at in zip(parts, blocks, strict=True)
            ],
            cpu.PART,
        )
        self.context = np.zeros(1, cpu.SECTION)
        self.context["parts"], self.context["part_count"] = address(self._table), len(parts)
        self.context["is_verified"] = not self.unverified
        self.note_verified()

    def note_verified(self) -> None:
        """Once all parts are, a take no longer looks at each row's block."""
        unverified = self.unverified
        if unverified and unverified[-1].is_verified:
            self.unverified = unverified = [one for one in unverified if not one.is_verified]
            if not unverified:
                self.context["is_verified"] = True

    @cached_property
    def examine(self) -> Native:
        return Native(cpu.examine, self.context, self._table)

    @cached_property
    def unpacker(self) -> tuple[Unpacker, int]:
        """With what it takes as `records`."""
        firsts = np.array([*(one.first for one in self.parts), self.parts[-1].stop])
        records = (one.record for one in self.parts)
        unpacker = Unpacker(*records, firsts=firsts, lists=self._has_lists)
        return unpacker, unpacker.place([one.address for one in self.parts])

    def compile(self) -> int:
        """Completes the context, and returns its address."""
        context, (unpacker, records) = self.context, self.unpacker
        (context["program"], context["tables"]), context["records"] = unpacker.entry, records
        if self._has_lists or not context["is_verified"][0]:
            context["examine"] = self.examine.function
        return address(context)


def native_take(store: Store, sections: Mapping[str, MappedSection]) -> Native:
    sections[RECORDS].compile()
    records = Native(cpu.take_records, sections[RECORDS].context, sections)
    if not store.heaps:
        return records
    outputs = {name: number for number, name in enumerate(store.features)}
    each = [(sections[heap].compile(), outputs[name]) for name, heap in store.heaps.items()]
    heaps = np.array(each, cpu.HEAP)
    plan = records.function, records.context, len(outputs), address(heaps), len(heaps)
    return Native(cpu.take_with_lists, np.array([plan], cpu.WITH_LISTS), records, heaps)
