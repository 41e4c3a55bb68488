"""Batches that may not fit in memory wait in nameless files, which go when their batches do.

All sources share one file until it is full. Its mapping then keeps it alive, so that any number of
sources of any size hold one descriptor between them.
"""

from __future__ import annotations

import os
import tempfile
import weakref
from pathlib import Path
from typing import IO, NamedTuple

import pyarrow as pa

from rowlane._errors import file_error
from rowlane._lock import Lock
from rowlane._system.cache_folder import cache_folder, made_folder
from rowlane._system.files import write_at
from rowlane._system.mapping import NamelessMapping

FILE_BYTES = 128 << 20
_ALIGNMENT = 64


class Spilled(NamedTuple):
    """A batch on disk. Any thread may read it, and so may a forked child."""

    rows: int
    stream: pa.Buffer

    def read(self) -> pa.RecordBatch:
        """Copies nothing, so a column that is not looked at is not read."""
        return pa.ipc.open_stream(self.stream).read_next_batch()


def append(batch: pa.RecordBatch) -> Spilled:
    """From any thread. Batches need not share a schema."""
    _write_stream(batch, counter := pa.MockOutputStream())
    stream = pa.allocate_buffer(counter.size())
    _write_stream(batch, pa.FixedSizeBufferWriter(stream))
    try:
        mapping, file, offset = _shelf.reserve(stream.size)
        write_at(file.descriptor, memoryview(stream), offset)
    except OSError as error:
        remedy = "Free some space, or set ROWLANE_CACHE to another place."
        raise file_error("spill rows to", cache_folder(), error, remedy) from error
    return Spilled(batch.num_rows, pa.foreign_buffer(mapping.start + offset, stream.size, mapping))


def _write_stream(batch: pa.RecordBatch, sink: pa.NativeFile) -> None:
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)


class _File:
    """Open for as long as someone may write to it."""

    def __init__(self) -> None:
        self.folder = cache_folder()
        with nameless_file() as file:
            self.descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.descriptor).atexit = False


def nameless_file() -> IO[bytes]:
    """In the cache folder if that can be written to, since the temporary one may be RAM."""
    try:
        return tempfile.TemporaryFile(dir=made_folder())
    except OSError:
        return tempfile.TemporaryFile()


class _Shelf:
    """Hands out the room in the latest file, which it holds only while a batch lies there."""

    def __init__(self) -> None:
        self.start_anew()

    def start_anew(self) -> None:
        self._lock, self._used = Lock(), 0
        self._latest: weakref.WeakKeyDictionary[NamelessMapping, _File]
        self._latest = weakref.WeakKeyDictionary()

    def reserve(self, size: int) -> tuple[NamelessMapping, _File, int]:
        with self._lock:
            mapping, file = self._with_room(size, cache_folder())
            offset, self._used = self._used, self._used + size + -size % _ALIGNMENT
            return mapping, file, offset

    def _with_room(self, size: int, folder: Path) -> tuple[NamelessMapping, _File]:
        for mapping, file in list(self._latest.items()):
            if self._used + size <= mapping.size and file.folder == folder:
                return mapping, file
        file = _File()
        mapping = NamelessMapping(file.descriptor, max(size, FILE_BYTES))
        self._latest, self._used = weakref.WeakKeyDictionary({mapping: file}), 0
        return mapping, file


_shelf = _Shelf()
os.register_at_fork(after_in_child=_shelf.start_anew)  # or both would write to the same places
