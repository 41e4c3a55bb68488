"""An agent's own registered memory and files."""

from __future__ import annotations

import contextlib
import os
import stat
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from rowlane._native.memory import Array
from rowlane._native.shared import mapped_ranges
from rowlane._transfer.lists.blocks import Blocks, Ranges
from rowlane._transfer.moving.walk import MAX_DESCRIPTOR, MAX_FILE_BYTES, Data, Place
from rowlane._transfer.regions import Region, Regions
from rowlane.nixl._coverage import Coverage, ranges_of
from rowlane.nixl._exceptions import nixlInvalidParamError, nixlNotFoundError, nixlNotSupportedError
from rowlane.nixl._lists import nixlRegDList

MEMORY = "DRAM"
"""The engine's region that stands for all of an agent's registered memory."""


class Registrations:
    """Of one memory type. They may repeat and overlap, and each is deregistered as it was given."""

    def __init__(self, owner: str, regions: Regions, *, in_files: bool) -> None:
        self._owner, self._regions, self._in_files = owner, regions, in_files
        self._region = Region.of_ranges("FILE" if in_files else MEMORY, in_files=in_files)
        self._lock = threading.Lock()
        self._tensors: dict[int, Any] = {}
        self._region.keeps = self._tensors  # until the engine has stopped serving
        self._publish(np.empty((0, 3), np.int64), np.empty(0, bool))
        regions.add(self._region)

    def add(self, descs: nixlRegDList) -> None:
        rows = descs._columns().table()
        is_writable = _check_files(rows) if self._in_files else check_mapped(*rows.T[:2])
        with self._lock:
            self._tensors |= {tensor.data_ptr(): tensor for tensor in descs._tensors}
            self._publish(np.vstack([self.rows, rows]), np.append(self._is_writable, is_writable))

    def remove(self, descs: nixlRegDList) -> None:
        """Once this returns, no transfer touches memory that is no longer registered."""
        rows = descs._columns().table()
        with self._lock:
            stays = _without(self.rows, rows)
            self._publish(self.rows[stays], self._is_writable[stays])
            self._regions.wait_for_users(self._region)
            kept = np.fromiter(self._tensors, np.int64)
            for start in kept[~np.isin(kept, self.rows[:, 0])].tolist():
                del self._tensors[start]

    @contextlib.contextmanager
    def hold(self, blocks: Blocks, is_written: bool) -> Iterator[Data]:
        with self._regions.hold([(self._region.description.number, 1)], blocks, is_written):
            yield Data(blocks, [Place(self._region.base, 1)])

    def _publish(self, rows: Array, is_writable: Array) -> None:
        self.rows, self._is_writable = rows, is_writable
        self._region.readable = ranges_of(rows, in_files=self._in_files)
        self._region.writable = ranges_of(rows[is_writable], in_files=self._in_files)
        self.coverage = Coverage(rows, self._owner, in_files=self._in_files)


def check_mapped(starts: Array, lengths: Array) -> Array:
    """Refuses what this process cannot read, and says of each range whether it can write it."""
    try:
        readable, writable = (Ranges(*ranges.T) for ranges in mapped_ranges())
    except OSError as error:
        raise nixlNotSupportedError(
            f"raw addresses are checked in Linux's /proc: {error}"
        ) from None
    stops = starts + lengths
    is_sane = (starts | lengths | stops) >= 0
    if not (is_mapped := is_sane & (readable.hold(starts, stops) | (lengths == 0))).all():
        start, length = (column.item(is_mapped.argmin()) % 2**64 for column in (starts, lengths))
        raise nixlInvalidParamError(f"the {length:,} bytes at {start:#x} are not mapped")
    return writable.hold(starts, stops) | (lengths == 0)


def _check_files(rows: Array) -> Array:
    offsets, lengths, descriptors = rows.view(np.uint64).T
    if (np.maximum(np.maximum(offsets, lengths), offsets + lengths) > MAX_FILE_BYTES).any():
        raise nixlInvalidParamError("a range of a file must end below 16 TiB")
    for descriptor in np.unique(descriptors).tolist():
        try:
            mode = os.fstat(descriptor).st_mode if descriptor <= MAX_DESCRIPTOR else 0
        except OSError:
            mode = 0
        if not (stat.S_ISREG(mode) or stat.S_ISBLK(mode)):
            raise nixlInvalidParamError(
                f"device {descriptor} is no descriptor of an open file, up to {MAX_DESCRIPTOR:,}"
            )
    return np.ones(len(rows), bool)  # the system knows how each was opened


def _without(rows: Array, leaving: Array) -> Array:
    """Which rows stay, when each leaving one takes one equal row with it."""
    both = np.vstack([rows, leaving])
    order = np.lexsort(both.T)  # stable, so the leaving come last among equals
    is_first = np.ones(len(both), bool)
    is_first[1:] = (both[order[1:]] != both[order[:-1]]).any(axis=1)
    group, is_leaving = is_first.cumsum() - 1, order >= len(rows)
    wanted = np.bincount(group[is_leaving], minlength=len(both))[group]
    is_taken = np.arange(len(both)) - np.flatnonzero(is_first)[group] < wanted
    if (missing := is_taken & is_leaving).any():
        start, length, device = both[order[missing.argmax()]].view(np.uint64).tolist()
        raise nixlNotFoundError(f"({start:#x}, {length}, {device}) is not registered")
    stays = np.ones(len(rows), bool)
    stays[order[is_taken]] = False
    return stays
