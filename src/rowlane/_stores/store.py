"""What every holder of records offers, and the one that reads them from a mapped pack."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rowlane._errors import FormatError
from rowlane._features import fitted
from rowlane._features.ragged import Ragged
from rowlane._lazy import cached_property
from rowlane._records import cpu, layout
from rowlane._records.container import Container, damaged, verify
from rowlane._records.layout import RECORDS, FieldGroup, Record
from rowlane._records.unpack import Unpacker
from rowlane._stores import digests
from rowlane._stores.watch import Watch
from rowlane._system.mapping import catch_bus_errors
from rowlane._system.memory import Array, address
from rowlane._system.recycling import pooled
from rowlane._torch.tensors import storage_dtype
from rowlane.trace import _recorder
from rowlane.trace._events import now
from rowlane.trace._spans import past_span, stage

Allocate = Callable[[FieldGroup, int], tuple[Array, int]]
"""Gives a contiguous array for some rows of a group, and its address."""


class NativeTake(NamedTuple):
    """Call `program(records, tables, indices, count, outputs, timed)`, while the store lives."""

    program: int
    tables: int
    records: int


def allocate_new(group: FieldGroup, rows: int) -> tuple[Array, int]:
    array = np.empty((rows, *group.shape), storage_dtype(group.dtype))
    return array, address(array)


class Store(abc.ABC):
    """Records, wherever they lie. Indices are checked, contiguous and int64."""

    features: fitted.Features
    rows: int
    nbytes: int
    groups: list[FieldGroup]
    """The arrays that `take_records` fills. Callers may not rely on their fields."""
    heaps: Collection[str]
    """The ragged features."""
    least_take_rows = 0
    """A take of fewer rows spends most of its time on messages."""

    @property
    def bounds(self) -> list[int]:
        """Where each part that was packed on its own begins, and then the number of rows."""
        return [0, self.rows]

    @property
    def checksum(self) -> str:
        """Equal for stores of equal bytes. Ranks that packed together need none."""
        return ""

    @cached_property
    def content_digest(self) -> str:
        """Equal for equal rows. It reads them all."""
        return digests.of_bytes(*(one.encode() for _, one in sorted(digests.of_all(self).items())))

    def sample_digests(self, bounds: tuple[int, ...], run_rows: int) -> dict[str, str]:
        if (known := self._samples.get((bounds, run_rows))) is None:
            known = self._samples[bounds, run_rows] = digests.of_sample(self, bounds, run_rows)
        return known

    @cached_property
    def _samples(self) -> dict[tuple[tuple[int, ...], int], dict[str, str]]:
        return {}

    @property
    def paged_bytes(self) -> int:
        """What a shuffle needs in this host's page cache. Rows that lie elsewhere need none."""
        return 0

    @property
    @abc.abstractmethod
    def row_bytes(self) -> int:
        """The mean size of an unpacked row."""

    def take(self, indices: Array, allocate: Allocate = allocate_new) -> dict[str, Any]:
        with self.reading():
            arrays = self.take_records(indices, allocate)
            for name in self.heaps:
                arrays[name] = self.take_lists(name, arrays[name])
        return arrays

    def check(self) -> None:  # noqa: B027
        """Raises if what has been read so far cannot be trusted."""

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Ends in a `check`, whose error comes before any that garbage has caused."""
        catch_bus_errors()
        try:
            yield
        except Exception:
            self.check()
            raise
        self.check()

    @abc.abstractmethod
    def take_records(self, indices: Array, allocate: Allocate) -> dict[str, Any]:
        """As `take`, but a ragged feature is still (start, length)."""

    @abc.abstractmethod
    def take_lists(self, feature: str, spans: Array) -> Ragged:
        """The items of the lists that `take_records` gave."""


class RemoteStore(Store):
    """Records of one layout, which may have to come from other processes."""

    layout: dict[str, Record]

    @abc.abstractmethod
    def fetch(self, indices: Array, out: Array) -> None:
        """Copies whole records into contiguous `[len(indices), record size]` bytes."""


class HostStore(Store):
    """Records in one or more mapped packs, which one compiled program a section unpacks."""

    heaps: dict[str, str]
    """Each ragged feature's section."""
    firsts: Array
    """Each member's first row, and then the number of rows."""

    @property
    @abc.abstractmethod
    def members(self) -> Sequence[MappedStore]: ...

    @abc.abstractmethod
    def _program(self, section: str) -> tuple[Unpacker, int]:
        """A section's unpacker, and what it takes as `records`."""

    @abc.abstractmethod
    def _verify_rows(self, indices: Array) -> None: ...

    @abc.abstractmethod
    def _list_offsets(self, feature: str, spans: Array) -> Array:
        """The lists' offsets, once each is known to lie in its heap and to pass its checksum."""

    @cached_property
    def row_bytes(self) -> int:
        lists = sum(
            one.container.sections[heap].shape[0] * one.layout[heap].groups[0].row_bytes
            for one in self.members
            for heap in self.heaps.values()
        )
        return max(1, sum(group.row_bytes for group in self.groups) + lists // max(self.rows, 1))

    @property
    def paged_bytes(self) -> int:
        return sum(one.nbytes for one in set(self.members))

    @property
    def bounds(self) -> list[int]:
        return list(self.firsts.tolist())

    @cached_property
    def checksum(self) -> str:
        return digests.of_bytes(*(one.container.content_checksum for one in self.members))

    @cached_property
    def record_bytes(self) -> int:
        """The mean size of a record."""
        size = sum(one.rows * one.layout[RECORDS].size for one in self.members)
        return size // max(self.rows, 1)

    @cached_property
    def _watch(self) -> Watch:
        return Watch(one.container for one in self.members)

    def check(self) -> None:
        self._watch.check()

    def native_take(self) -> NativeTake:
        """Lets a kernel take records without Python. The caller sees to the checksums."""
        unpacker, records = self._program(RECORDS)
        return NativeTake(*unpacker.entry, records)

    def verify_records(self) -> None:
        verify(one.container.sections[RECORDS] for one in self.members)

    def take_records(self, indices: Array, allocate: Allocate) -> dict[str, Any]:
        self._verify_rows(indices)
        arrays, addresses = {}, np.empty(len(self.groups), np.int64)
        for number, group in enumerate(self.groups):
            arrays[group.feature], addresses[number] = allocate(group, len(indices))
        unpacker, records = self._program(RECORDS)
        if (recorder := _recorder.active) is None:
            unpacker.take(records, indices, addresses)
            return arrays
        start = now()
        fetched = start + unpacker.take(records, indices, addresses, timed=True)
        stop = now()
        past_span(recorder, "fetch", start, fetched)
        past_span(recorder, "unpack", fetched + 1, stop)
        recorder.count("rows", len(indices))
        recorder.count("bytes", len(indices) * self.record_bytes)
        return arrays

    def take_lists(self, feature: str, spans: Array) -> Ragged:
        self.check()  # garbage could ask for any amount of memory
        name, offsets = self.heaps[feature], self._list_offsets(feature, spans)
        (group,) = self.members[0].layout[name].groups
        values = pooled((int(offsets[-1]), *group.shape), storage_dtype(group.dtype))
        unpacker, records = self._program(name)
        with stage("unpack", lambda: {"feature": feature, "items": len(values)}):
            unpacker.take_lists(records, spans, offsets, values)
        return Ragged(values, offsets)


class MappedStore(HostStore):
    """Everything that a kernel relies on is checked here, when the pack is opened."""

    def __init__(self, container: Container) -> None:
        self.container = container
        sections = container.sections
        try:
            origin = container.origin.strip("'")
            self.features = fitted.from_bytes(sections["features"].read().tobytes(), origin)
            self.layout = layout.parse(
                self.features,
                container.metadata["fields"],
                sections["tables"].read(),
                container.origin,
            )
            for name, record in self.layout.items():
                if sections[name].shape[1:] != (record.size,):
                    raise ValueError("the records and their fields differ in size")
        except FormatError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise damaged(container.origin, "its layout is malformed") from error
        self._records = sections[RECORDS]
        self.rows: int = self._records.shape[0]
        self.groups = self.layout[RECORDS].groups
        self.nbytes = len(container.bytes)
        self.firsts = np.array([0, self.rows])
        self.heaps = {
            record.groups[0].feature: name
            for name, record in self.layout.items()
            if name != RECORDS
        }

    @property
    def members(self) -> Sequence[MappedStore]:
        return [self]

    @cached_property
    def _unpackers(self) -> dict[str, Unpacker]:
        return {
            name: Unpacker(record, lists=name != RECORDS) for name, record in self.layout.items()
        }

    def _program(self, section: str) -> tuple[Unpacker, int]:
        return self._unpackers[section], self.container.sections[section].address

    def _verify_rows(self, indices: Array) -> None:
        if not self._records.is_verified:
            self._records.verify_rows(indices)

    def _list_offsets(self, feature: str, spans: Array) -> Array:
        heap = self.container.sections[self.heaps[feature]]
        offsets = np.empty(len(spans) + 1, np.int64)
        if not cpu.list_offsets(spans, heap.shape[0], offsets):
            raise damaged(self.container.origin, f"a list of {feature!r} lies outside its heap")
        if not heap.is_verified:
            heap.verify_rows(spans[:, 0], spans[:, 1])
        return offsets
