"""A pack's file while it is written. The safetensors library cannot stream, so this does."""

from __future__ import annotations

import contextlib
import errno
import json
import math
import os
import threading
from collections.abc import Iterator, Mapping

import numpy as np

from rowlane._compile.vector import OVERREAD
from rowlane._queue import Steps, WorkerPool
from rowlane._queue.ranks import ALONE, Ranks
from rowlane._records.container import BLOCK_BYTES, LENGTH_BYTES, block_count, checksum
from rowlane._system import flushing
from rowlane._system.files import reserve, write_at
from rowlane._system.memory import HUGE_PAGE, Array
from rowlane._system.recycling import pooled
from rowlane.trace._spans import stage

HEADER_ALIGNMENT = 4096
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
        self._pages: dict[int, _Page] = {}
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
        span = self._spans[section]
        start, stop = span.start + offset, span.start + offset + len(data)
        for first in range(start + -offset % BLOCK_BYTES, stop, BLOCK_BYTES):
            if min(first + BLOCK_BYTES, span.stop) <= stop:
                self._sums[first] = checksum(data[first - start :][:BLOCK_BYTES])
        low = start if start == span.start else min(start + -start % HUGE_PAGE, stop)
        high = stop if stop == span.stop else max(stop - stop % HUGE_PAGE, low)
        self._add_to_page(span, start, data[: low - start])
        self._put(low, data[low - start : high - start])
        self._add_to_page(span, high, data[high - start :])

    def _add_to_page(self, section: range, start: int, data: Array) -> None:
        if len(data) == 0:
            return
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
        self._put(span.start, page.bytes)

    def flush(self) -> None:
        """Writes the beginnings and ends of pages whose other bytes come from elsewhere."""
        while self._pages:
            _, page = self._pages.popitem()
            for piece in page.filled:
                self._put(piece.start, page.bytes[piece.start - page.span.start :][: len(piece)])

    def _put(self, offset: int, data: Array) -> None:
        if len(data):
            with stage("write", lambda: {"bytes": len(data)}):
                write_at(self._descriptor, data.data, offset)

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
            write_at(self._descriptor, data, self._spans[name].start)
        ranks.barrier()
        blocks = [
            span[start : start + BLOCK_BYTES]
            for name, span in self._spans.items()
            for start in range(0, len(span), BLOCK_BYTES)
            if name != "checksums"
        ]
        sums = np.empty(1 + len(blocks), "<u8")
        sums[0] = checksum(header)
        for theirs in ranks.others(np.array([*self._sums.items()], np.uint64).reshape(-1)):
            self._sums.update(zip(theirs[::2].tolist(), theirs[1::2].tolist(), strict=True))
        missing = [block for block in blocks if block.start not in self._sums]
        found = np.empty(len(missing), np.uint64)

        def hash_block(number: int) -> Steps:
            block = missing[number]
            found[number] = checksum(os.pread(self._descriptor, len(block), block.start))
            yield len(block)

        own = ranks.run(hash_block, [len(block) for block in missing], label="Checksumming")
        found = np.concatenate(ranks.gather(found[own.start : own.stop]))
        self._sums.update(zip((block.start for block in missing), found.tolist(), strict=True))
        sums[1:] = [self._sums[block.start] for block in blocks]
        if ranks.rank == 0:
            write_at(self._descriptor, sums.tobytes(), self._spans["checksums"].start)
            write_at(self._descriptor, header, 0)
        return checksum(sums[1:])


class _Page:
    """A huge page of the file, which is put together from several writes."""

    def __init__(self, span: range) -> None:
        self.span, self.bytes = span, pooled((len(span),), np.dtype(np.uint8))
        self.filled: list[range] = []
