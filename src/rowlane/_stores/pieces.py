"""The parts of packs that hold ranges of rows, to be read before they are needed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rowlane._records.container import BLOCK_BYTES, Section
from rowlane._records.cpu import MEMBER_SHIFT
from rowlane._records.layout import RECORDS
from rowlane._stores.store import HostStore, MappedStore, allocate_new
from rowlane._system import paging
from rowlane._system.memory import HUGE_PAGE, Array, address
from rowlane.trace._spans import stage


class Piece(NamedTuple):
    """One checksummed block of a section."""

    member: MappedStore
    section: Section
    block: int

    @property
    def addresses(self) -> tuple[int, int]:
        start, size = self.block * BLOCK_BYTES, self.section.shape[0] * self.section.shape[1]
        return self.section.address + start, self.section.address + min(start + BLOCK_BYTES, size)

    @property
    def huge_pages(self) -> set[tuple[int, int]]:
        """The addresses of the huge pages that it lies in, as far as they belong to its file."""
        (start, stop), file = self.addresses, self.member.container.bytes
        origin = address(file)
        firsts = range((start - origin) // HUGE_PAGE * HUGE_PAGE, stop - origin, HUGE_PAGE)
        return {(origin + first, origin + min(first + HUGE_PAGE, len(file))) for first in firsts}


def of_records(store: HostStore, ranges: Array) -> set[Piece]:
    """Where the records of some (start, stop) ranges of rows lie."""
    return {
        piece
        for member, start, stop in _cut(store, ranges)
        for piece in _covering(store.members[member], RECORDS, start, stop)
    }


def of_lists(store: HostStore, ranges: Array) -> set[Piece]:
    """Where their lists lie. A heap is in the rows' order, so a range's first and last row tell."""
    members, starts, stops = np.array(list(_cut(store, ranges))).T
    ends = np.stack([starts, stops - 1], axis=1) + store.firsts[members, None]
    arrays, pieces = store.take_records(ends.reshape(-1), allocate_new), set[Piece]()
    for feature, heap in store.heaps.items():
        spans = arrays[feature].reshape(-1, 4) % (1 << MEMBER_SHIFT)
        for member, (start, _, last, length) in zip(members, spans.tolist(), strict=True):
            pieces.update(_covering(store.members[member], heap, start, last + length))
    return pieces


def _cut(store: HostStore, ranges: Array) -> Iterator[tuple[int, int, int]]:
    """The ranges as (member, start, stop), in each member's own numbering."""
    owners = store.firsts.searchsorted(ranges - [0, 1], "right") - 1
    for (start, stop), (low, high) in zip(ranges.tolist(), owners.tolist(), strict=True):
        for member in range(low, high + 1):
            first, last = store.firsts[member : member + 2].tolist()
            yield member, max(start, first) - first, min(stop, last) - first


def _covering(member: MappedStore, name: str, start: int, stop: int) -> Iterator[Piece]:
    section = member.container.sections[name]
    rows, size = section.shape
    first, last = start * size, min(stop, rows) * size
    for block in range(first // BLOCK_BYTES, -(-last // BLOCK_BYTES)) if first < last else ():
        yield Piece(member, section, block)


def load(pieces: Sequence[Piece]) -> None:
    """Reads pieces, and checks those that have not been checked before."""
    with stage("read", lambda: {"bytes": len(pieces) * BLOCK_BYTES}):
        paging.read_in(np.array([piece.addresses for piece in pieces]))
    for piece in pieces:
        piece.section.verify_blocks([piece.block])
