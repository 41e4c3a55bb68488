"""The store of one pack, and what it has in common with a concatenation of them."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from rowlane._compile.native import Native
from rowlane._errors import Error, FileError, FormatError, file_error
from rowlane._features import fitted
from rowlane._features.strings import as_stored
from rowlane._lazy import cached_property
from rowlane._records import layout
from rowlane._records.container import Container, damaged, verify
from rowlane._records.layout import RECORDS
from rowlane._stores import digests, pieces
from rowlane._stores.heap import Heap, mapped_heap
from rowlane._stores.mapped import MappedSection, Part, native_take
from rowlane._stores.store import DeviceStore, Store
from rowlane._system.files import write_at
from rowlane._system.memory import Array
from rowlane._types import TorchDevice

MEMBER_SHIFT = 44
"""The items of the lists of pack m are numbered from `m << MEMBER_SHIFT`."""


class FileStore(Store):
    """Packs in this host's files, one after another. None is empty, unless it is the only one."""

    def __init__(self, members: Sequence[PackStore], features: fitted.Features) -> None:
        self.firsts = np.cumsum([0, *(one.rows for one in members)])
        """Each member's first row, and then the number of rows."""
        self.groups = members[0].layout[RECORDS].groups
        self.sections = {
            name: MappedSection(name, [self._part(name, *pair) for pair in enumerate(members)])
            for name in members[0].layout
        }
        items = {
            section.parts[0].record.groups[0].feature: sum(p.stop - p.first for p in section.parts)
            for name, section in self.sections.items()
            if name != RECORDS
        }
        nbytes = sum(len(one.container.bytes) for one in members)
        super().__init__(features, int(self.firsts[-1]), nbytes, items)
        size = sum(one.rows * one.layout[RECORDS].size for one in members)
        self.record_bytes = size // (self.rows or 1)

    @property
    def members(self) -> Sequence[PackStore]:
        raise NotImplementedError

    def _part(self, name: str, number: int, member: PackStore) -> Part:
        section, record = member.stored[name], member.layout[name]
        first = int(self.firsts[number]) if name == RECORDS else number << MEMBER_SHIFT
        if name == RECORDS and number and len(member.layout) > 1:
            record = copy.copy(record)
            record.groups = list(record.groups)
            for at, group in enumerate(record.groups):
                if group.feature in member.heaps:
                    start, length = group.fields
                    fields = start.plus(number << MEMBER_SHIFT), length
                    record.groups[at] = group._replace(fields=fields)
        return Part(record, first, first + section.shape[0], section.address, section)

    @property
    def native(self) -> Native:
        for section in self.sections.values():
            section.note_verified()
        return self._native

    @cached_property
    def _native(self) -> Native:
        return native_take(self, self.sections)

    def heap(self) -> Heap:
        return mapped_heap(self, self.sections)

    def expect(self, rows: int) -> None:
        self.sections[RECORDS].expect(rows)

    def verify_wanted(self) -> None:
        for section in self.sections.values():
            verify(section.unverified, wanted=True)
            section.note_verified()

    @property
    def is_verified(self) -> bool:
        return all(one.is_verified for own in self.sections.values() for one in own.unverified)

    @property
    def containers(self) -> list[pieces.Mapped]:
        return list(dict.fromkeys(one.container for one in self.members))

    @property
    def mapped_records(self) -> MappedSection:
        return self.sections[RECORDS]

    def record_pieces(self, ranges: Array) -> set[pieces.Piece]:
        return pieces.of_records(self, ranges)

    def list_pieces(self, ranges: Array) -> set[pieces.Piece]:
        return pieces.of_lists(self, ranges) if self.heaps else set()

    def on_device(self, device: TorchDevice) -> DeviceStore:
        from rowlane._stores.device.staged import StagedStore

        return StagedStore(self, device)

    def copied_to(self, device: TorchDevice) -> DeviceStore:
        from rowlane._stores.device.resident import ResidentStore

        return ResidentStore(self, device)

    @property
    def bounds(self) -> list[int]:
        return list(self.firsts.tolist())

    @property
    def most_string_bytes(self) -> int:
        return max(layout.most_string_bytes(one.layout) for one in self.members)

    @cached_property
    def checksum(self) -> str:
        return digests.of_bytes(*(one.container.content_checksum for one in self.members))


class PackStore(FileStore):
    """Everything that a kernel relies on is checked here, when the pack is opened."""

    def __init__(self, container: Container, features: fitted.Features | None = None) -> None:
        """Whoever has just written the pack can give its `features`."""
        self.container, self.origin, sections = container, container.origin, container.sections
        try:
            if features is None:
                saved = sections["features"].read().tobytes()
                features = fitted.from_bytes(saved, self.origin.strip("'"))
            if list(as_stored(features)) != list(features):
                raise ValueError("strings lack their nulls")
            tables = sections["tables"].read()
            self.layout = layout.parse(features, container.metadata["fields"], tables, self.origin)
            for name, record in self.layout.items():
                if sections[name].shape[1:] != (record.size,):
                    raise ValueError("the records and their fields differ in size")
        except FormatError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise damaged(self.origin, "its layout is malformed") from error
        self.rows = sections[RECORDS].shape[0]
        self.stored = {name: sections[name] for name in self.layout}
        """The file's section for each of the layout's."""
        super().__init__([self], features)

    @property
    def members(self) -> Sequence[PackStore]:
        return [self]  # not kept: a cycle would keep the file open

    def check(self) -> None:
        self.container.check_unchanged()

    def _select(self, names: Sequence[str]) -> PackStore:
        return SelectedPack(self, names)

    def __reduce__(self) -> tuple[Callable[..., PackStore], tuple[object, ...]]:
        if self.container.path is None:
            return _from_bytes, (self.container.bytes.tobytes(),)
        return _reopen, (self.container.path, self.container.fingerprint)


class SelectedPack(PackStore):
    """The same records, with a layout that has only some of their fields."""

    def __init__(self, whole: PackStore, names: Sequence[str]) -> None:
        features = fitted.Features({name: whole.features[name] for name in names})
        self._whole, self.container, self.origin = whole, whole.container, whole.origin
        self.rows, (self.layout, sections) = whole.rows, layout.selected(whole.layout, features)
        self.stored = {name: whole.stored[old] for name, old in sections.items()}
        FileStore.__init__(self, [self], features)
        for heap in self.heaps.values():  # whose unpack then compiles only once
            self.sections[heap] = whole.sections[sections[heap]]

    def _select(self, names: Sequence[str]) -> PackStore:
        return SelectedPack(self._whole, names)

    def __reduce__(self) -> tuple[Callable[..., PackStore], tuple[object, ...]]:
        return SelectedPack, (self._whole, list(self.features))


def open_container(path: Path) -> Container:
    try:
        if path.exists() and not path.is_file():
            raise FormatError(f"{str(path)!r} is not a file, so it is not a pack")
        with path.open("rb") as file:
            return Container(file.fileno(), path)
    except Error:
        raise
    except OSError as error:
        raise file_error("open the pack", path, error) from error


def _reopen(path: Path, fingerprint: int) -> PackStore:
    if (container := open_container(path)).fingerprint != fingerprint:
        raise FileError(f"{container.origin} now holds other rows than were pickled. Pack again.")
    return PackStore(container)


def _from_bytes(data: bytes) -> PackStore:
    with tempfile.TemporaryFile() as file:
        write_at(file.fileno(), data, 0)
        return PackStore(Container(file.fileno(), None))
