"""The parts of packs that hold ranges of rows, to be read before they are needed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rowlane._records.container import BLOCK_BYTES, Container, Section
from rowlane._records.layout import RECORDS
from rowlane._system import paging
from rowlane._system.memory import HUGE_PAGE, Array, address
from rowlane._torch.tensors import storage_dtype
from rowlane.trace._spans import stage

if TYPE_CHECKING:
    from rowlane._stores.pack import FileStore


class Piece(NamedTuple):
    """One checksummed block of a section."""

    container: Container
    section: Section
    block: int

    @property
    def addresses(self) -> tuple[int, int]:
        start, size = self.block * BLOCK_BYTES, self.section.shape[0] * self.section.shape[1]
        return self.section.address + start, self.section.address + min(start + BLOCK_BYTES, size)

    @property
    def huge_pages(self) -> set[tuple[int, int]]:
        """The addresses of the huge pages that it lies in, as far as they belong to its file."""
        (start, stop), file = self.addresses, self.container.bytes
        origin = address(file)
        firsts = range((start - origin) // HUGE_PAGE * HUGE_PAGE, stop - origin, HUGE_PAGE)
        return {(origin + first, origin + min(first + HUGE_PAGE, len(file))) for first in firsts}


def of_records(store: FileStore, ranges: Array) -> set[Piece]:
    """Where the records of some (start, stop) ranges of rows lie."""
    return {piece for cut in _cut(store, ranges) for piece in _covering(store, RECORDS, *cut)}


def of_lists(store: FileStore, ranges: Array) -> set[Piece]:
    """Where their lists lie. A heap is in the rows' order, so a range's first and last row tell."""
    cuts = np.array(list(_cut(store, ranges)))
    ends, unpack = (cuts[:, 1:] - [0, 1]).ravel(), store.sections[RECORDS].unpack
    arrays = {
        group.feature: np.empty((len(ends), *group.shape), storage_dtype(group.dtype))
        for group in store.groups
    }
    unpack.unpacker.take(unpack.records, ends, np.array(list(map(address, arrays.values()))))
    pieces = set[Piece]()
    for feature, heap in store.heaps.items():
        spans = arrays[feature].reshape(-1, 4).tolist()
        for member, (start, _, last, length) in zip(cuts[:, 0], spans, strict=True):
            pieces.update(_covering(store, heap, member, start, last + length))
    return pieces


def _cut(store: FileStore, ranges: Array) -> Iterator[tuple[int, int, int]]:
    """The ranges as (member, start, stop)."""
    owners = store.firsts.searchsorted(ranges - [0, 1], "right") - 1
    for (start, stop), (low, high) in zip(ranges.tolist(), owners.tolist(), strict=True):
        for member, part in enumerate(store.sections[RECORDS].parts[low : high + 1], low):
            yield member, max(start, part.first), min(stop, part.stop)


def _covering(store: FileStore, name: str, member: int, start: int, stop: int) -> Iterator[Piece]:
    container, part = store.members[member].container, store.sections[name].parts[member]
    first = max(start - part.first, 0) * part.record.size
    last = (min(stop, part.stop) - part.first) * part.record.size
    for block in range(first // BLOCK_BYTES, -(-last // BLOCK_BYTES)) if first < last else ():
        yield Piece(container, container.sections[name], block)


def load(pieces: Sequence[Piece]) -> None:
    """Reads pieces, and checks those that have not been checked before."""
    with stage("read", lambda: {"bytes": len(pieces) * BLOCK_BYTES}):
        paging.read_in(np.array([piece.addresses for piece in pieces]))
    for piece in pieces:
        piece.section.verify_block(piece.block)
