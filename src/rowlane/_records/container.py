"""The packed file: safetensors of byte sections, with a checksum for every block of each.

The safetensors library cannot stream, so the header is written here.
"""

from __future__ import annotations

import errno
import json
import math
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from rowlane._compile.vector import OVERREAD
from rowlane._errors import FileError, FormatError, file_error
from rowlane._queue import Steps, run_parts
from rowlane._queue.ranks import ALONE, Ranks
from rowlane._system.files import mark_in_use, write_at
from rowlane._system.mapping import MappedFile
from rowlane._system.memory import HUGE_PAGE, Array, address
from rowlane.trace._spans import stage

VERSION = 1
HEADER_ALIGNMENT = 4096
MAX_HEADER_BYTES = 100_000_000  # as in safetensors
BLOCK_BYTES = 1 << 20
BLOCK = np.dtype([("is_checked", bool), ("is_wanted", bool)])
VERIFIED_AT_ONCE_BYTES = 16 << 20
SETTLING_SECONDS = 2.0
"""A write sets a file's time as it begins, and may go on for this long."""
_USE_STEP_NS = 999_983  # a prime, so that no clock ticks in multiples of it
_SIGNATURE = b'{"__metadata__":{"format":"rowlane",'
_LENGTH_BYTES = 8
_KEY_WITHIN_BYTES = 256
_ROOM_FOR_SIDE_SECTIONS = 1024  # in the header, whose size is fixed before theirs are known


def _checksum(data: bytes | Array) -> int:
    import xxhash

    return xxhash.xxh3_64_intdigest(data)  # type: ignore[arg-type]


def _block_count(size: int) -> int:
    return -(-size // BLOCK_BYTES)


def is_pack(path: Path) -> bool:
    """Whether a file begins as packs do, whatever its version or state."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(_LENGTH_BYTES + len(_SIGNATURE))[_LENGTH_BYTES:] == _SIGNATURE


def lacks_key(path: Path, key: str) -> bool:
    """Whether a file is a pack, of any version, that was not made for this key."""
    with path.open("rb") as file:
        start = file.read(_KEY_WITHIN_BYTES)[_LENGTH_BYTES:]
    return start.startswith(_SIGNATURE) and f'"key":"{key}"'.encode() not in start


def note_use(path: Path) -> None:
    """Sets a pack's time to about now, in steps that its readers can tell from a write."""
    now, then = time.time_ns(), path.stat().st_mtime_ns
    os.utime(path, ns=(now, now - (now - then) % _USE_STEP_NS))


class Draft:
    """A pack being written. Sections are filled in any order, from any thread, and then sealed."""

    def __init__(
        self, descriptor: int, metadata: Mapping[str, str], shapes: Mapping[str, tuple[int, ...]]
    ) -> None:
        self._descriptor, self._metadata, self._shapes = descriptor, metadata, dict(shapes)
        self._header_size = (
            -(-(len(self._lay_out(0)) + _ROOM_FOR_SIDE_SECTIONS) // HEADER_ALIGNMENT)
            * HEADER_ALIGNMENT
        )
        self._lay_out(self._header_size)
        size, disk = (
            self._header_size + sum(map(math.prod, shapes.values())),
            os.fstatvfs(descriptor),
        )
        if disk.f_blocks and disk.f_bfree * disk.f_frsize < size:
            raise OSError(errno.ENOSPC, f"it needs {size:,} bytes, and the disk has fewer")
        os.ftruncate(descriptor, size)

    def _lay_out(self, header_size: int) -> bytes:
        """Places the sections after a header of this size, and returns the header."""
        entries: dict[str, object] = {
            "__metadata__": {"format": "rowlane", "version": str(VERSION), **self._metadata}
        }
        self._spans: dict[str, range] = {}
        stop = 0
        for name, shape in self._shapes.items():
            start, stop = stop, stop + math.prod(shape)
            entries[name] = {"dtype": "U8", "shape": shape, "data_offsets": (start, stop)}
            self._spans[name] = range(header_size + start, header_size + stop)
        text = (
            json.dumps(entries, separators=(",", ":")).encode().ljust(header_size - _LENGTH_BYTES)
        )
        return len(text).to_bytes(_LENGTH_BYTES, "little") + text

    def start_of(self, section: str) -> int:
        return self._spans[section].start

    def stream(self, section: str, offset: int = 0) -> Stream:
        return Stream(self._descriptor, self.start_of(section) + offset)

    def seal(self, side_sections: Mapping[str, bytes], ranks: Ranks = ALONE) -> int:
        """Appends sections and checksums. The header comes last: without it this is not a pack.

        The ranks have one file open. Returns a checksum of all sections.
        """
        side_sections = {**side_sections, "slack": bytes(OVERREAD)}
        self._shapes |= {name: (len(data),) for name, data in side_sections.items()}
        count = sum(_block_count(math.prod(shape)) for shape in self._shapes.values())
        self._shapes["checksums"] = (1 + count, 8)
        header = self._lay_out(self._header_size)
        for name, data in side_sections.items() if ranks.rank == 0 else ():
            write_at(self._descriptor, data, self._spans[name].start)
        ranks.barrier()
        blocks = [
            span[start : start + BLOCK_BYTES]
            for name, span in self._spans.items()
            for start in range(0, len(span), BLOCK_BYTES)
            if name != "checksums"
        ]
        sums = np.empty(1 + len(blocks), "<u8")
        sums[0] = _checksum(header)

        def hash_block(number: int) -> Steps:
            block = blocks[number]
            sums[1 + number] = _checksum(os.pread(self._descriptor, len(block), block.start))
            yield len(block)

        own = ranks.run(hash_block, [len(block) for block in blocks], label="Checksumming")
        sums[1:] = np.concatenate(ranks.gather(sums[1:][own.start : own.stop]))
        if ranks.rank == 0:
            write_at(self._descriptor, sums.tobytes(), self._spans["checksums"].start)
            write_at(self._descriptor, header, 0)
        return _checksum(sums[1:])


class Stream:
    """Consecutive writes, cut at huge-page boundaries.

    Linux sizes page-cache entries by the writes that create them, and a shuffle over huge ones
    misses the TLB far less.
    """

    def __init__(self, descriptor: int, offset: int) -> None:
        self._descriptor, self._offset, self._held = descriptor, offset, bytearray()

    def write(self, data: Array) -> None:
        rest = data.reshape(-1).data
        missing = -(self._offset + len(self._held)) % HUGE_PAGE
        self._held += rest[:missing]
        if len(rest) >= missing:
            self.flush()
            whole = missing + (len(rest) - missing) // HUGE_PAGE * HUGE_PAGE
            self._put(rest[missing:whole])
            self._held += rest[whole:]

    def flush(self) -> None:
        self._put(memoryview(self._held))
        self._held = bytearray()

    def _put(self, data: memoryview) -> None:
        with stage("write", lambda: {"bytes": len(data)}):
            write_at(self._descriptor, data, self._offset)
        self._offset += len(data)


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

    def _passes(self, block: int) -> bool:
        with stage("verify"):
            return _checksum(self._bytes[block * BLOCK_BYTES :][:BLOCK_BYTES]) == self._sums[block]


class Container:
    """An open pack, whose header has been checked."""

    def __init__(self, descriptor: int, path: Path | None, *, is_fresh: bool = False) -> None:
        """If this process has just written it, it `is_fresh`, and its blocks count as checked."""
        self.path, self.origin = path, "the packed rows" if path is None else repr(str(path))
        size = os.fstat(descriptor).st_size
        start = os.pread(descriptor, _LENGTH_BYTES + len(_SIGNATURE), 0)
        if start[_LENGTH_BYTES:] != _SIGNATURE:
            raise FormatError(
                f"{self.origin} is not a pack. Dataset.pack writes packs, and rl.open reads "
                "Parquet, Vortex and Arrow files."
            )
        header_size = _LENGTH_BYTES + int.from_bytes(start[:_LENGTH_BYTES], "little")
        if header_size > min(size, MAX_HEADER_BYTES):
            raise damaged(self.origin, "it ends within its header")
        mark_in_use(descriptor)
        self._file = MappedFile(descriptor)
        self.bytes, self._stamp = self._file.bytes, self._file.status.st_mtime_ns % _USE_STEP_NS
        self._doubted, self._doubted_at, self._is_changed = self._stamp, 0.0, False
        try:
            self._parse(self.bytes[:header_size].tobytes(), self.bytes[header_size:], is_fresh)
        except FormatError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise damaged(self.origin, "its header is malformed") from error

    def _parse(self, header: bytes, body: Array, is_fresh: bool) -> None:
        entries = json.loads(header[_LENGTH_BYTES:])
        self.metadata: dict[str, str] = entries.pop("__metadata__")
        if (version := self.metadata["version"]) != str(VERSION):
            raise FormatError(
                f"{self.origin} has pack format version {version!r}, and this release reads "
                f"version {VERSION}. Upgrade rowlane, or pack the data again."
            )
        size, arrays = 0, {}
        if (expected := entries["checksums"]["data_offsets"][1]) != len(body):
            sizes = len(header) + len(body), len(header) + expected
            raise damaged(self.origin, "it has {:,} bytes where it should have {:,}".format(*sizes))
        for name, entry in entries.items():
            start, stop = entry["data_offsets"]
            if start != size or not start <= stop <= len(body) or min(entry["shape"]) < 0:
                raise ValueError("the sections do not tile the file")
            arrays[name], size = body[start:stop].reshape(entry["shape"]), stop
        if list(arrays)[-2:] != ["slack", "checksums"] or arrays["slack"].size < OVERREAD:
            raise ValueError("kernels need the slack after every section")
        stored = arrays.pop("checksums").reshape(-1)
        sums = stored.copy().view("<u8")
        self.canary, self.expected_canary = stored[:16].data, sums[:2].tobytes()
        """Mapped bytes that differ once the file is cut short, or holds another pack."""
        if len(sums) != 1 + sum(_block_count(data.size) for data in arrays.values()):
            raise ValueError("the checksums do not match the blocks")
        if _checksum(header) != sums[0]:
            raise damaged(self.origin, "its header fails its checksum")
        self.fingerprint = _checksum(sums)
        layout = self.metadata.get("fields", "").encode()
        self.content_checksum = _checksum(sums[1:].tobytes() + layout).to_bytes(8, "little")
        """As `fingerprint`, but for the key, which tells where the data lay."""
        self.sections: dict[str, Section] = {}
        first = 1
        for name, data in arrays.items():
            own = sums[first : (first := first + _block_count(data.size))]
            self.sections[name] = Section(name, data, own, self.origin, is_fresh)

    def verify(self) -> None:
        """Checks every byte now."""
        verify(self.sections.values())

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
