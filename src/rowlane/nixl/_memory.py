"""An agent's own registered memory and files."""

from __future__ import annotations

import contextlib
import os
import stat
import sys
import threading
from collections.abc import Iterator

import numpy as np

from rowlane._errors import DeviceError, MissingPackageError
from rowlane._system.memory import Array
from rowlane._system.shared import mapped_ranges
from rowlane._torch.gpu import runs_triton
from rowlane._torch.tensors import resolve_device
from rowlane._transfer.buffers import staging_device
from rowlane._transfer.lists.blocks import Blocks, ByteRanges
from rowlane._transfer.moving.walk import MAX_DESCRIPTOR, MAX_FILE_BYTES, Origin, PlacedBlocks
from rowlane._transfer.regions import Region, Regions
from rowlane._types import Tensor, TorchDevice
from rowlane.nixl._coverage import Coverage, is_constant, ranges_of
from rowlane.nixl._exceptions import nixlInvalidParamError, nixlNotFoundError, nixlNotSupportedError

NO_ROWS = np.empty((0, 3), np.int64)


def region_name(gpu: int | None) -> str:
    """The engine's region for all that an agent has registered on the host, or on one GPU."""
    return "DRAM" if gpu is None else f"VRAM {gpu}"


class Registrations:
    """Of the host, its files or one GPU. They may overlap, and each is deregistered as given."""

    def __init__(
        self, owner: str, regions: Regions, *, in_files: bool = False, gpu: int | None = None
    ) -> None:
        self._owner, self._regions, self._in_files = owner, regions, in_files
        name, device = "FILE" if in_files else region_name(gpu), None if gpu is None else _gpu(gpu)
        self._region = Region.of_ranges(name, in_files=in_files, device=device)
        self._lock = threading.Lock()
        self._tensors: dict[int, Tensor] = {}
        self._region.keeps = self._tensors  # until the engine has stopped serving
        self._publish(NO_ROWS, np.empty(0, bool))
        regions.add(self._region)
        self.slot = regions.grants.slot_of(self._region.description.number)
        """Where a shortcut finds the ranges, or 0."""

    def add(self, rows: Array, tensors: list[Tensor]) -> None:
        if self._in_files:
            is_writable = _check_files(rows)
        else:
            is_writable = check_mapped(rows[:, 0], rows[:, 1], self._region.device)
        with self._lock:  # a view keeps the memory, even if the tensor is given other `data`
            self._tensors |= {tensor.data_ptr(): tensor.detach() for tensor in tensors}
            self._publish(np.vstack([self.rows, rows]), np.append(self._is_writable, is_writable))

    def remove(self, rows: Array) -> None:
        """Once this returns, no transfer touches memory that is no longer registered."""
        with self._lock:
            stays = _without(self.rows, rows)
            self._publish(self.rows[stays], self._is_writable[stays])
            self._regions.wait_for_users(self._region)
            kept = np.fromiter(self._tensors, np.int64)
            gone = list(map(self._tensors.pop, kept[~np.isin(kept, self.rows[:, 0])].tolist()))
        gone.clear()  # which can run finalizers, so not under the lock

    @contextlib.contextmanager
    def hold(self, blocks: Blocks, is_written: bool) -> Iterator[PlacedBlocks]:
        with self._regions.hold([(self._region.description.number, 1)], blocks, is_written):
            yield PlacedBlocks(blocks, [Origin(self._region.base, 1)], [self._region.device])

    def _publish(self, rows: Array, is_writable: Array) -> None:
        self.rows, self._is_writable = rows, is_writable
        ranges = (ranges_of(one, in_files=self._in_files) for one in (rows, rows[is_writable]))
        self._regions.set_ranges(self._region, *ranges)
        self.coverage = Coverage(rows, self._owner, in_files=self._in_files)


class Gpus:
    """The registrations of each GPU, which begin with its first."""

    def __init__(self, owner: str, regions: Regions) -> None:
        self._owner, self._regions, self._lock = owner, regions, threading.Lock()
        self._by_number: dict[int, Registrations] = {}

    def __getitem__(self, gpu: int) -> Registrations:
        if gpu not in self._by_number:
            with self._lock:
                if gpu not in self._by_number:
                    self._by_number[gpu] = Registrations(self._owner, self._regions, gpu=gpu)
        return self._by_number[gpu]

    @property
    def rows(self) -> Array:
        return np.vstack([NO_ROWS, *(one.rows for one in self._by_number.copy().values())])

    @property
    def coverage(self) -> Coverage:
        return Coverage(self.rows, self._owner)

    def add(self, rows: Array, tensors: list[Tensor]) -> None:
        if len(rows):
            self[only_gpu(rows[:, 2])].add(rows, tensors)

    def remove(self, rows: Array) -> None:
        if len(rows):
            self[only_gpu(rows[:, 2])].remove(rows)


def only_gpu(devices: Array) -> int:
    if not is_constant(devices):
        raise nixlNotSupportedError("a list of VRAM must lie on one GPU. Make a list for each.")
    return int(devices[0])


def _gpu(number: int) -> TorchDevice | None:
    try:
        if number == 0 and runs_triton(host := resolve_device("cpu")):
            return host
        return staging_device(resolve_device(f"cuda:{number}"))
    except (DeviceError, MissingPackageError) as error:
        raise nixlNotSupportedError(f"VRAM cannot be used: {error}") from None


def _held_by_torch(device: TorchDevice) -> tuple[Array, Array]:
    """As `mapped_ranges`. Only torch can tell in one way for every make of GPU."""
    segments = sys.modules["torch"].cuda.memory_snapshot()
    own = [(one["address"], one["total_size"]) for one in segments if one["device"] == device.index]
    ranges = np.array(own, np.int64).reshape(-1, 2).cumsum(axis=1)
    return ranges, ranges


def check_mapped(starts: Array, lengths: Array, device: TorchDevice | None = None) -> Array:
    """Refuses what this process cannot read, and says of each range whether it can write it."""
    is_on_gpu = device is not None and device.type == "cuda"
    try:
        known = _held_by_torch(device) if is_on_gpu else mapped_ranges()
    except OSError as error:
        raise nixlNotSupportedError(
            f"raw addresses are checked in Linux's /proc: {error}"
        ) from None
    readable, writable = (ByteRanges(*ranges.T) for ranges in known)
    stops = starts + lengths
    is_sane = (starts | lengths | stops) >= 0
    if not (is_mapped := is_sane & (readable.hold(starts, stops) | (lengths == 0))).all():
        start, length = (column.item(is_mapped.argmin()) % 2**64 for column in (starts, lengths))
        fault = f"allocated by torch on {device}" if is_on_gpu else "mapped"
        raise nixlInvalidParamError(f"the {length:,} bytes at {start:#x} are not {fault}")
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
