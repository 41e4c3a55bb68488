"""The parts of files that hold ranges of rows, to be read before they are needed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Protocol, TypeAlias

import numpy as np

from rowlane._records.container import BLOCK_BYTES
from rowlane._records.layout import RECORDS
from rowlane._system import paging
from rowlane._system.memory import HUGE_PAGE, Array, address
from rowlane._torch.tensors import storage_dtype
from rowlane.trace._spans import stage

if TYPE_CHECKING:
    from rowlane._stores.mapped import MappedSection
    from rowlane._stores.pack import FileStore

Piece: TypeAlias = int
"""A checksummed block of a section, by its address. Objects would keep the collector busy."""


class Mapped(Protocol):
    """A pack, or files of arrays."""

    bytes: Array
    nbytes: int
    """How many of them a shuffle needs in memory."""

    @property
    def extents(self) -> Array:
        """The rising (address, size) of its sections or files, from which blocks count."""

    def verify_block(self, extent: int, block: int) -> None: ...


def of_records(store: FileStore, ranges: Array) -> set[Piece]:
    """Where the records of some (start, stop) ranges of rows lie."""
    return _of_section(store.sections[RECORDS], *cut(store.firsts, ranges))


def of_lists(store: FileStore, ranges: Array) -> set[Piece]:
    """Where their lists lie. A heap is in the rows' order, so a range's first and last row tell."""
    members, starts, stops = cut(store.firsts, ranges)
    ends, unpack = np.stack([starts, stops - 1], 1).ravel(), store.sections[RECORDS].unpack
    arrays = {
        group.feature: np.empty((len(ends), *group.shape), storage_dtype(group.dtype))
        for group in store.groups
    }
    unpack.unpacker.take(unpack.records, ends, np.array(list(map(address, arrays.values()))))
    pieces = set[Piece]()
    for feature, heap in store.heaps.items():
        first, _, last, length = arrays[feature].reshape(-1, 4).T.astype(np.int64)
        pieces |= _of_section(store.sections[heap], members, first, last + length)
    return pieces


def _spread(firsts: Array, lasts: Array) -> tuple[Array, Array]:
    """All numbers from each first to its last, after the place of the pair that each came from."""
    counts = np.maximum(lasts + 1 - firsts, 0)
    pairs = np.arange(len(counts)).repeat(counts)
    return pairs, np.arange(len(pairs)) + (firsts + counts - counts.cumsum())[pairs]


def cut(firsts: Array, ranges: Array) -> tuple[Array, Array, Array]:
    """The members, starts and stops of the ranges' shares of each pack or shard."""
    ranges = ranges[ranges[:, 0] < ranges[:, 1]]
    owners, members = _spread(*(firsts.searchsorted(ranges - [0, 1], "right") - 1).T)
    starts, stops = ranges[owners].T
    return members, np.maximum(starts, firsts[members]), np.minimum(stops, firsts[members + 1])


def _of_section(section: MappedSection, members: Array, starts: Array, stops: Array) -> set[Piece]:
    """What lies outside its member is left out, for a take to refuse."""
    parts = section.table[members]
    low, high = (
        (one.clip(parts["first"], parts["stop"]) - parts["first"]) * parts["record_size"]
        for one in (starts, stops)
    )
    return covering(parts["address"], low, high)


def covering(extents: Array, low: Array, high: Array) -> set[Piece]:
    """Those that hold the bytes from `low` to `high` of the extents at some addresses."""
    owners, blocks = _spread(low // BLOCK_BYTES, np.where(low < high, high - 1, -1) // BLOCK_BYTES)
    return set((extents[owners] + blocks * BLOCK_BYTES).tolist())


class PackFiles:
    """Reads and evicts the pieces of some packs, or files of arrays."""

    def __init__(self, containers: Iterable[Mapped]) -> None:
        self._containers = sorted(containers, key=lambda one: address(one.bytes))
        files = [(address(one.bytes), len(one.bytes)) for one in self._containers]
        self._file_starts, self._file_sizes = np.array(files, np.int64).reshape(-1, 2).T
        each = [one.extents for one in self._containers]
        self._extents = [
            (file, at)
            for file, own in zip(self._containers, each, strict=True)
            for at in range(len(own))
        ]
        self._starts, self._sizes = np.concatenate([np.empty((0, 2), np.int64), *each]).T

    def load(self, pieces: Array) -> None:
        """Reads pieces, and checks those that have not been checked before."""
        owners, stops = self._locate(pieces)
        with stage("read", lambda: {"bytes": int((stops - pieces).sum())}):
            paging.read_in(np.stack([pieces, stops], 1))
        blocks = (pieces - self._starts[owners]) // BLOCK_BYTES
        for owner, block in zip(owners.tolist(), blocks.tolist(), strict=True):
            file, extent = self._extents[owner]
            file.verify_block(extent, block)

    def huge_pages(self, pieces: Array) -> set[int]:
        """The addresses of those that the pieces lie in. They count from their file's start."""
        ends = np.concatenate([pieces, self._locate(pieces)[1] - 1])
        within = ends - self._file_starts[self._file_of(ends)]
        return set((ends - within % HUGE_PAGE).tolist())

    def evict(self, huge_pages: Array) -> None:
        file_stops = (self._file_starts + self._file_sizes)[self._file_of(huge_pages)]
        paging.drop(np.stack([huge_pages, np.minimum(huge_pages + HUGE_PAGE, file_stops)], 1))

    def _file_of(self, addresses: Array) -> Array:
        return self._file_starts.searchsorted(addresses, "right") - 1

    def _locate(self, pieces: Array) -> tuple[Array, Array]:
        """Each one's extent, and where it stops."""
        owners = self._starts.searchsorted(pieces, "right") - 1
        return owners, np.minimum(pieces + BLOCK_BYTES, self._starts[owners] + self._sizes[owners])
