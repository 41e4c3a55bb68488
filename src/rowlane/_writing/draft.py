"""A pack's file while it is written. The safetensors library cannot stream, so this does."""

from __future__ import annotations

import contextlib
import errno
import json
import math
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from rowlane._compile.vector import OVERREAD
from rowlane._queue import Steps, WorkerPool
from rowlane._queue.ranks import ALONE, Ranks
from rowlane._records.container import BLOCK_BYTES, block_count, checksum
from rowlane._safetensors import LENGTH_BYTES
from rowlane._system import flushing
from rowlane._system.files import write_at
from rowlane._system.filling import WriteQueue, reserve
from rowlane._system.memory import HUGE_PAGE, Array
from rowlane._system.recycling import pooled
from rowlane.trace._spans import stage

if TYPE_CHECKING:
    import xxhash

HEADER_ALIGNMENT = 4096
READ_BLOCKS = 64
"""That a thread checksums at once. Of most it reads just the end."""
SYNC_SECONDS = 0.05
_ROOM_FOR_SIDE_SECTIONS = 1024  # in the header, whose size is fixed before theirs are known


@contextlib.contextmanager
def syncing(descriptor: int) -> Iterator[None]:
    """Lets the disk work during the block, which leaves the last `fsync` little to wait for."""
    is_over = threading.Event()

    def sync() -> None:
        while not is_over.wait(SYNC_SECONDS):
            os.fsync(descriptor)

    with WorkerPool("disk", workers=1) as queue:
        # Nobody waits for a file without a name, or for a marked one.
        if os.fstat(descriptor).st_nlink and not flushing.is_marked(descriptor):
            queue.submit(sync)
        try:
            yield
        finally:
            is_over.set()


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
        reserve(descriptor, size)
        self._sums: dict[int, int] = {}
        """Of the blocks that one write covered, by their offsets."""
        self._begun: dict[int, tuple[xxhash.xxh3_64, int]] = {}
        """Of the blocks in which a write ended: the checksum so far, and up to which offset."""
        self._pages: dict[int, _Page] = {}
        self._writes = WriteQueue(descriptor, _write)
        self._lock = threading.Lock()

    def _lay_out(self, header_size: int) -> bytes:
        """Places the sections after a header of this size, and returns the header."""
        entries: dict[str, object] = {"__metadata__": {"format": "rowlane", **self._metadata}}
        self._spans: dict[str, range] = {}
        stop = 0
        for name, shape in self._shapes.items():
            start, stop = stop, stop + math.prod(shape)
            entries[name] = {"dtype": "U8", "shape": shape, "data_offsets": (start, stop)}
            self._spans[name] = range(header_size + start, header_size + stop)
        text = json.dumps(entries, separators=(",", ":")).encode().ljust(header_size - LENGTH_BYTES)
        return len(text).to_bytes(LENGTH_BYTES, "little") + text

    def start_of(self, section: str) -> int:
        return self._spans[section].start

    def write(self, section: str, offset: int, data: Array) -> None:
        """The file gets whole huge pages, where other writes bring the rest of them.

        Linux sizes page-cache entries by the writes that create them, and a shuffle over huge ones
        misses the TLB far less.
        """
        span, view = self._spans[section], data.data
        start, stop = span.start + offset, span.start + offset + len(view)
        self._hash(span, start, view)
        low = start if start == span.start else min(start + -start % HUGE_PAGE, stop)
        high = stop if stop == span.stop else max(stop - stop % HUGE_PAGE, low)
        if start < low:
            self._add_to_page(span, start, data[: low - start])
        if low < high:
            self._writes.put(view[low - start : high - start], low)
        if high < stop:
            self._add_to_page(span, high, data[high - start :])

    def _hash(self, section: range, start: int, data: memoryview) -> None:
        """The blocks that begin within the data."""
        import xxhash

        for at in range((section.start - start) % BLOCK_BYTES, len(data), BLOCK_BYTES):
            block, first = data[at : at + BLOCK_BYTES], start + at
            if len(block) == BLOCK_BYTES or first + len(block) == section.stop:
                self._sums[first] = xxhash.xxh3_64_intdigest(block)
            else:
                (begun := xxhash.xxh3_64()).update(block)
                self._begun[first] = begun, first + len(block)

    def _add_to_page(self, section: range, start: int, data: Array) -> None:
        first = start - start % HUGE_PAGE
        span = range(max(first, section.start), min(first + HUGE_PAGE, section.stop))
        with self._lock:
            page = self._pages[span.start] = self._pages.get(span.start) or _Page(span)
        page.bytes[start - span.start :][: len(data)] = data
        with self._lock:
            page.filled.append(range(start, start + len(data)))
            if sum(map(len, page.filled)) < len(span):
                return
            del self._pages[span.start]
        self._writes.put(page.bytes.data, span.start)

    def flush(self) -> None:
        """Writes the beginnings and ends of pages whose other bytes come from elsewhere."""
        while self._pages:
            _, page = self._pages.popitem()
            for piece in page.filled:
                data = page.bytes[piece.start - page.span.start :][: len(piece)]
                self._writes.put(data.data, piece.start)

    def seal(self, side_sections: Mapping[str, bytes], ranks: Ranks = ALONE) -> int:
        """Appends sections and checksums. The header comes last: without it this is not a pack.

        The ranks have one file open. Returns a checksum of all sections.
        """
        side_sections = {**side_sections, "slack": bytes(OVERREAD)}
        self._shapes |= {name: (len(data),) for name, data in side_sections.items()}
        count = sum(block_count(math.prod(shape)) for shape in self._shapes.values())
        self._shapes["checksums"] = (1 + count, 8)
        header = self._lay_out(self._header_size)
        for name, data in side_sections.items() if ranks.rank == 0 else ():
            self._hash(span := self._spans[name], span.start, memoryview(data))
            write_at(self._descriptor, data, span.start)
        ranks.barrier()
        stops = {
            first: min(first + BLOCK_BYTES, span.stop)
            for name, span in self._spans.items()
            if name != "checksums"
            for first in span[::BLOCK_BYTES]
        }
        for theirs in ranks.others(np.array([*self._sums.items()], np.uint64).reshape(-1)):
            self._sums.update(zip(theirs[::2].tolist(), theirs[1::2].tolist(), strict=True))
        missing = [range(first, stops[first]) for first in stops if first not in self._sums]
        found = self._read_and_hash(missing, ranks)
        self._sums.update(zip((block.start for block in missing), found, strict=True))
        sums = np.array([checksum(header), *map(self._sums.__getitem__, stops)], "<u8")
        if ranks.rank == 0:
            write_at(self._descriptor, sums.tobytes(), self._spans["checksums"].start)
            write_at(self._descriptor, header, 0)
        return checksum(sums[1:])

    def _read_and_hash(self, blocks: Sequence[range], ranks: Ranks) -> list[int]:
        import xxhash

        found, step = np.empty(len(blocks), np.uint64), READ_BLOCKS

        def hash_blocks(number: int) -> Steps:
            for at, block in enumerate(blocks[number * step :][:step], number * step):
                begun, start = self._begun.get(block.start) or (xxhash.xxh3_64(), block.start)
                begun.update(os.pread(self._descriptor, block.stop - start, start))
                found[at] = begun.intdigest()
                yield 1

        sizes = [min(step, len(blocks) - at) for at in range(0, len(blocks), step)]
        own = ranks.run(hash_blocks, sizes, label="Checksumming")
        return list(
            np.concatenate(ranks.gather(found[own.start * step : own.stop * step])).tolist()
        )


def _write(descriptor: int, data: memoryview, offset: int) -> None:
    with stage("write", lambda: {"bytes": len(data)}):
        write_at(descriptor, data, offset)


class _Page:
    """A huge page of the file, which is put together from several writes."""

    def __init__(self, span: range) -> None:
        self.span, self.bytes = span, pooled((len(span),), np.dtype(np.uint8))
        self.filled: list[range] = []
