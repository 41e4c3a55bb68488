"""What an agent offers, and which transfers are using it."""

from __future__ import annotations

import contextlib
import itertools
import os
import stat
import threading
import weakref
from collections.abc import Iterator, Sequence

from rowlane._errors import (
    AccessError,
    ArgumentError,
    ArgumentTypeError,
    DeviceError,
    FileError,
    RowIndexError,
    UnknownNameError,
    file_error,
    unknown_name,
)
from rowlane._system.syscalls import END_OF_FILE
from rowlane._transfer.buffers import CallerBuffer
from rowlane._transfer.limits import MAX_NAME_BYTES, MAX_OFFSET
from rowlane._transfer.lists.blocks import NO_RANGES, Blocks, ByteRanges
from rowlane._transfer.moving.walk import IN_FILE, MAX_DESCRIPTOR, MAX_FILE_BYTES, OFFSET_BITS
from rowlane._transfer.serving.grants import Grants
from rowlane._transfer.wire import Description, Storage
from rowlane._types import TorchDevice

_numbers = itertools.count(1)


class Region:
    """It keeps its memory and its `descriptor` for as long as it lives. No number is used twice."""

    def __init__(
        self,
        name: str,
        storage: Storage,
        base: int,
        nbytes: int,
        *,
        writable: bool,
        buffer: CallerBuffer | None = None,
        descriptor: int = -1,
    ) -> None:
        self.name, self.base, self.buffer, self.descriptor = name, base, buffer, descriptor
        rows, layout = (buffer.rows, buffer.layout) if buffer else (0, "")
        self.description = Description(next(_numbers), nbytes, rows, writable, storage, layout)
        self.readable = self.writable = ByteRanges.whole(nbytes)
        self.device = buffer.device if buffer else None
        self.keeps: object = None
        """Whatever else must live as long as the region."""
        if descriptor >= 0:
            weakref.finalize(self, os.close, descriptor).atexit = False

    @staticmethod
    def in_memory(
        name: str, buffer: CallerBuffer, *, writable: bool, descriptor: int = -1
    ) -> Region:
        """With a `descriptor`, peers on this host can map it."""
        storage = Storage.MEMORY if descriptor < 0 else Storage.SHARED
        extent = buffer.contiguous()[0], buffer.nbytes
        return Region(
            name, storage, *extent, writable=writable, buffer=buffer, descriptor=descriptor
        )

    @staticmethod
    def in_file(name: str, path: str | os.PathLike[str], *, writable: bool) -> Region:
        """It is read with system calls: a mapping would kill this process if the file shrank."""
        flags = (os.O_RDWR if writable else os.O_RDONLY) | os.O_NONBLOCK  # or a pipe would hang
        try:
            descriptor = os.open(os.path.expanduser(path), flags)
        except OSError as error:
            raise file_error("register", path, error) from error
        except ValueError as error:
            raise ArgumentError(f"cannot register {path!r:.80}: {error}") from None
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            fault = "it is not a regular file"
        elif status.st_size > MAX_FILE_BYTES or descriptor > MAX_DESCRIPTOR:
            fault = f"it has 16 TiB or more, or over {MAX_DESCRIPTOR:,} files are open"
        else:
            extent = IN_FILE | descriptor << OFFSET_BITS, status.st_size
            return Region(name, Storage.FILE, *extent, writable=writable, descriptor=descriptor)
        os.close(descriptor)
        raise FileError(f"cannot register {str(path)!r}: {fault}")

    @staticmethod
    def of_ranges(name: str, *, in_files: bool, device: TorchDevice | None = None) -> Region:
        """All of memory, of a GPU's or of the open files, of which its maker grants ranges."""
        region = Region(name, Storage.RANGES, IN_FILE * in_files, MAX_OFFSET, writable=True)
        region.readable = region.writable = NO_RANGES
        region.device = device
        return region

    def check(self, blocks: Blocks | None, unit: int, is_write: bool) -> None:
        if is_write and not self.description.is_writable:
            raise read_only(self.name)
        if self.buffer is not None and self.buffer.has_left(self.base):
            raise DeviceError(
                f"the tensor of the region {self.name!r} has been resized or freed, or moved as by "
                "share_memory_(). Its owner must unregister it, and register it again."
            )
        ranges = self.writable if is_write else self.readable
        if blocks is not None and (outside := ranges.first_outside(blocks, unit)) is not None:
            if is_write and self.readable.first_outside(blocks, unit) is None:
                raise AccessError(f"a block at {outside:#x} of {self.name!r} is read-only")
            raise RowIndexError(f"a block at {outside:#x} is outside what {self.name!r} covers")


class Regions:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_name: dict[str, Region] = {}
        self._by_number: dict[int, Region] = {}
        self._in_flight: dict[threading.Lock, list[Region]] = {}
        self.grants = Grants()

    def add(self, region: Region) -> None:
        with self._lock:
            if region.name in self._by_name:
                raise ArgumentError(f"the region {region.name!r} exists. Unregister it first.")
            self._by_name[region.name] = self._by_number[region.description.number] = region
            self.grants.publish(region)

    def set_ranges(self, region: Region, readable: ByteRanges, writable: ByteRanges) -> None:
        """Of a region of ranges. Transfers that have been checked already go on."""
        with self._lock:
            region.readable, region.writable = readable, writable
            if self.has(region.description.number):
                self.grants.publish(region)

    def named(self, name: str) -> Region:
        with self._lock:
            return self._named(name)

    def numbered(self, number: int) -> Region | None:
        return self._by_number.get(number)

    def has(self, number: int) -> bool:
        return number in self._by_number

    def remove(self, name: str) -> Region:
        with self._lock:
            region = self._named(name)
            del self._by_name[name], self._by_number[region.description.number]
            self.grants.revoke(region.description.number)
        return region

    def clear(self) -> None:
        with self._lock:
            for number in self._by_number:
                self.grants.revoke(number)
            self._by_name, self._by_number = {}, {}

    def wait_for_users(self, region: Region) -> None:
        """Waits for the transfers that hold a region now. Later ones see what has changed."""
        with self._lock:
            users = [user for user, regions in self._in_flight.items() if region in regions]
        for user in users:
            with user:
                pass
        self.grants.wait_for_users(region.description.number)

    @contextlib.contextmanager
    def hold(
        self, parts: Sequence[tuple[int, int]], blocks: Blocks | None, is_write: bool
    ) -> Iterator[list[Region]]:
        """Checks a transfer against numbered regions, which stay usable until it is over."""
        user = threading.Lock()
        with user:
            try:
                with self._lock:
                    if not all(number in self._by_number for number, _ in parts):
                        raise UnknownNameError("a region of the transfer has been unregistered")
                    self._in_flight[user] = regions = [self._by_number[one] for one, _ in parts]
                for region, (_, unit) in zip(regions, parts, strict=True):
                    region.check(blocks, unit, is_write)
                try:
                    yield regions
                finally:
                    for region in regions if is_write else ():
                        if region.buffer is not None:
                            region.buffer.mark_written()
            finally:
                with self._lock:
                    self._in_flight.pop(user, None)

    def _named(self, name: str) -> Region:
        if name not in self._by_name:
            raise unknown_name("region", name, itertools.islice(self._by_name, 1000))
        return self._by_name[name]


def checked_name(name: object, owner: str = "a region") -> str:
    if not isinstance(name, str):
        raise ArgumentTypeError(f"{owner}'s name must be a string, not {name!r:.80}")
    if not (name.isprintable() and 0 < len(name.encode()) <= MAX_NAME_BYTES):
        raise ArgumentError(
            f"{owner}'s name must be 1 to {MAX_NAME_BYTES} bytes of printable text, "
            f"not {name!r:.80}"
        )
    return name


def file_failure(errno: int) -> FileError:
    cause = "it ends before the block does" if errno == -END_OF_FILE else os.strerror(errno)
    return FileError(f"cannot transfer a block of a registered file: {cause}")


def read_only(name: str) -> AccessError:
    return AccessError(f"the region {name!r} is read-only. Its owner must pass writable=True.")
