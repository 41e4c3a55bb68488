"""The packed file: safetensors of byte sections, with a checksum for every block of each."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from rowlane import _safetensors
from rowlane._compile.vector import OVERREAD
from rowlane._errors import FileError, FormatError, file_error
from rowlane._lazy import cached_property
from rowlane._queue import Steps, run_parts
from rowlane._safetensors import LENGTH_BYTES, MAX_HEADER_BYTES, PACK_SIGNATURE
from rowlane._system.files import mark_in_use
from rowlane._system.mapping import MappedFile
from rowlane._system.memory import Array, address
from rowlane.trace._spans import stage

VERSION = 3
"""The newest. A pack is written as the earliest that can hold it."""
BLOCK_BYTES = 1 << 20
BLOCK = np.dtype([("is_checked", bool), ("is_wanted", bool)])
VERIFIED_AT_ONCE_BYTES = 16 << 20
SETTLING_SECONDS = 2.0
"""A write sets a file's time as it begins, and may go on for this long."""
_USE_STEP_NS = 999_983  # a prime, so that no clock ticks in multiples of it
_KEY_WITHIN_BYTES = 256


def checksum(data: bytes | Array) -> int:
    import xxhash

    return xxhash.xxh3_64_intdigest(data)  # type: ignore[arg-type]


def block_count(size: int) -> int:
    return -(-size // BLOCK_BYTES)


def is_pack(path: Path) -> bool:
    """Whether a file begins as packs do, whatever its version or state."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(LENGTH_BYTES + len(PACK_SIGNATURE))[LENGTH_BYTES:] == PACK_SIGNATURE


def lacks_key(path: Path, key: str) -> bool:
    """Whether a file is a pack, of any version, that was not made for this key."""
    with path.open("rb") as file:
        start = file.read(_KEY_WITHIN_BYTES)[LENGTH_BYTES:]
    return start.startswith(PACK_SIGNATURE) and f'"key":"{key}"'.encode() not in start


def note_use(path: Path) -> None:
    """Sets a pack's time to about now, in steps that its readers can tell from a write."""
    now, then = time.time_ns(), path.stat().st_mtime_ns
    os.utime(path, ns=(now, now - (now - then) % _USE_STEP_NS))


class Section:
    """Mapped bytes, each block of which is checked once, before its first use."""

    def __init__(self, name: str, data: Array, sums: Array, origin: str, is_fresh: bool) -> None:
        self.name, self.shape, self.address = name, data.shape, address(data)
        self._bytes, self._sums, self._origin = data.reshape(-1), sums, origin
        self.blocks, self._has_failed = np.zeros(len(sums), BLOCK), False
        self._checked, self._unchecked = self.blocks["is_checked"], set(range(len(sums)))
        if is_fresh:
            self._checked[:], self._unchecked = True, set()
        elif data.size <= VERIFIED_AT_ONCE_BYTES:
            self.read()

    @property
    def is_verified(self) -> bool:
        return not self._unchecked

    def read(self) -> Array:
        for block in sorted(self._unchecked):
            self.verify_block(block)
        return self._bytes

    def verify_block(self, block: int) -> None:
        if not (self._checked[block] or self._passes(block)):
            self._has_failed = True
            raise damaged(self._origin, f"block {block} of {self.name!r} fails its checksum")
        self._checked[block] = True
        self._unchecked.discard(block)

    def due(self, wanted: bool) -> list[int]:
        """The unchecked blocks, or those that kernels have asked for since the last call."""
        if not wanted:
            return sorted(self._unchecked)
        blocks = np.flatnonzero(self.blocks["is_wanted"])
        self.blocks["is_wanted"][blocks] = False
        return list(blocks.tolist())

    def still_passes(self) -> bool:
        checked = np.flatnonzero(self._checked).tolist()
        return not self._has_failed and all(map(self._passes, checked))

    def copy_to(self, out: Array) -> bool:
        """Says whether the copy passes its checksums."""
        out[:] = self._bytes
        firsts = range(0, len(out), BLOCK_BYTES)
        return [checksum(out[first:][:BLOCK_BYTES]) for first in firsts] == self._sums.tolist()

    def _passes(self, block: int) -> bool:
        with stage("verify"):
            return checksum(self._bytes[block * BLOCK_BYTES :][:BLOCK_BYTES]) == self._sums[block]


class Container:
    """An open pack, whose header has been checked."""

    def __init__(self, descriptor: int, path: Path | None, *, is_fresh: bool = False) -> None:
        """If this process has just written it, it `is_fresh`, and its blocks count as checked."""
        self.path, self.origin = path, "the packed rows" if path is None else repr(str(path))
        size = os.fstat(descriptor).st_size
        start = os.pread(descriptor, LENGTH_BYTES + len(PACK_SIGNATURE), 0)
        if start[LENGTH_BYTES:] != PACK_SIGNATURE:
            raise FormatError(
                f"{self.origin} is not a pack. Dataset.pack writes packs, and rl.open reads "
                "files of tables and arrays."
            )
        header_size = _safetensors.header_size(start)
        if header_size > min(size, MAX_HEADER_BYTES):
            raise damaged(self.origin, "it ends within its header")
        mark_in_use(descriptor)
        self._file = MappedFile(descriptor)
        self.bytes, self._stamp = self._file.bytes, self._file.status.st_mtime_ns % _USE_STEP_NS
        self.nbytes = len(self.bytes)
        self._doubted, self._doubted_at, self._is_changed = self._stamp, 0.0, False
        try:
            self._parse(self.bytes[:header_size].tobytes(), self.bytes[header_size:], is_fresh)
        except FormatError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise damaged(self.origin, "its header is malformed") from error

    def _parse(self, header: bytes, body: Array, is_fresh: bool) -> None:
        self.metadata, entries = _safetensors.parse(header)
        if (version := self.metadata["version"]) not in map(str, range(1, VERSION + 1)):
            raise FormatError(
                f"{self.origin} has pack format version {version!r}, and this release reads "
                f"up to version {VERSION}. Upgrade rowlane, or pack the data again."
            )
        if (expected := _safetensors.body_size(entries.values())) != len(body):
            sizes = len(header) + len(body), len(header) + expected
            raise damaged(self.origin, "it has {:,} bytes where it should have {:,}".format(*sizes))
        starts = [one.start for one in entries.values()]
        if starts != sorted(starts) or not all(one.shape for one in entries.values()):
            raise ValueError("the sections are out of order, or have no rows")
        arrays = {
            name: body[at:stop].reshape(shape) for name, (_, shape, at, stop) in entries.items()
        }
        if list(arrays)[-2:] != ["slack", "checksums"] or arrays["slack"].size < OVERREAD:
            raise ValueError("kernels need the slack after every section")
        stored = arrays.pop("checksums").reshape(-1)
        sums = stored.copy().view("<u8")
        self.canary, self.expected_canary = stored[:16].data, sums[:2].tobytes()
        """Mapped bytes that differ once the file is cut short, or holds another pack."""
        if len(sums) != 1 + sum(block_count(data.size) for data in arrays.values()):
            raise ValueError("the checksums do not match the blocks")
        if checksum(header) != sums[0]:
            raise damaged(self.origin, "its header fails its checksum")
        self.fingerprint = checksum(sums)
        layout = self.metadata.get("fields", "").encode()
        self.content_checksum = checksum(sums[1:].tobytes() + layout).to_bytes(8, "little")
        """As `fingerprint`, but for the key, which tells where the data lay."""
        self.sections: dict[str, Section] = {}
        first = 1
        for name, data in arrays.items():
            own = sums[first : (first := first + block_count(data.size))]
            self.sections[name] = Section(name, data, own, self.origin, is_fresh)

    @property
    def mapped(self) -> MappedFile:
        return self._file

    @cached_property
    def _filled(self) -> list[Section]:
        return [one for one in self.sections.values() if len(one.blocks)]

    @property
    def extents(self) -> Array:
        return np.array([(one.address, np.prod(one.shape)) for one in self._filled], np.int64)

    def verify_block(self, extent: int, block: int) -> None:
        self._filled[extent].verify_block(block)

    def verify(self) -> None:
        """Checks every byte now."""
        verify(self.sections.values())

    def is_beyond_doubt(self) -> bool:
        """Whether its size and time are those that `check_unchanged` has last accepted."""
        try:
            now = os.fstat(self._file.descriptor)
        except OSError:
            return False
        return now.st_size >= self.nbytes and now.st_mtime_ns % _USE_STEP_NS == self._stamp

    def check_unchanged(self) -> None:
        """Raises unless what has been read so far came from the pack that was opened."""
        try:
            status = os.fstat(self._file.descriptor)
        except OSError as error:  # on NFS, once another host has deleted it
            raise file_error("go on reading", self.path, error) from error
        if status.st_size < len(self.bytes):
            self._is_changed = True
        elif (stamp := status.st_mtime_ns % _USE_STEP_NS) != self._stamp and not self._is_changed:
            if stamp != self._doubted:
                self._doubted, self._doubted_at = stamp, time.monotonic()
            is_settled = time.monotonic() - self._doubted_at >= SETTLING_SECONDS
            if not all(section.still_passes() for section in self.sections.values()):
                self._is_changed = True
            elif is_settled:
                self._stamp = stamp
        if self._is_changed or self.canary.tobytes() != self.expected_canary:
            self._is_changed = True
            raise FileError(
                f"{self.origin} was overwritten in place, or became unreadable, while it was open. "
                "Open it again. To replace a pack that is in use, rename another file over it."
            )


def verify(sections: Iterable[Section], *, wanted: bool = False) -> None:
    """Checks the blocks that have not been checked yet, or only the `wanted`, on all threads."""
    blocks = [(one, at) for one in sections for at in one.due(wanted)]

    def check(block: tuple[Section, int]) -> Steps:
        block[0].verify_block(block[1])
        yield 1

    if blocks:
        run_parts(check, blocks, label="Verifying", total=len(blocks))


def damaged(origin: str, reason: str) -> FormatError:
    return FormatError(f"{origin} is damaged: {reason}. Delete it, and pack the data again.")
