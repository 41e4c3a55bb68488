"""Reads the rows of a stored array, a batch at a time."""

from __future__ import annotations

import itertools
import math
import shutil
import zipfile
from collections.abc import Callable, Iterator, Sequence
from typing import IO, TypeAlias

import numpy as np
import pyarrow as pa

from rowlane._formats import spill
from rowlane._formats.arrays import npz
from rowlane._formats.arrays.stored import StoredArray
from rowlane._formats.ranges import Ranges
from rowlane._formats.reader import BATCH_BYTES
from rowlane._formats.source_file import SourceFile
from rowlane._lazy import cached_property
from rowlane._system.memory import Array

LOCAL_GAP_BYTES, REMOTE_GAP_BYTES = 32 << 10, 1 << 20
"""Reading through a gap of this size costs about as much as a further read."""

_ReadAt: TypeAlias = Callable[[int, int], "bytes | pa.Buffer"]


class OpenFile:
    """One descriptor serves any number of arrays."""

    def __init__(self, file: SourceFile, ranges: Ranges) -> None:
        self._ranges, self._gap = ranges, LOCAL_GAP_BYTES if file.is_local else REMOTE_GAP_BYTES

    @cached_property
    def _archive(self) -> zipfile.ZipFile:
        return npz.archive_in(self._ranges)

    def in_turn(self, array: StoredArray, batches: Sequence[range]) -> Iterator[Array]:
        """Consecutive batches. Those of a compressed array must begin at its first row."""
        if array.member is None:
            return (_run(self._ranges.buffer_at, array, rows, self._gap) for rows in batches)
        member = self._archive.open(array.member)  # its last read checks the archive's checksum
        member.read(array.offset)
        if array.is_fortran:
            return _from_a_copy(member, array._replace(offset=0), batches)
        return (_as_rows(member.read(n * array.row_bytes), array, n) for n in map(len, batches))

    def picked(self, array: StoredArray, rows: Array) -> Array:
        """Some ascending rows of an array that lies in the file row by row."""
        data = _gathered(self._ranges.buffer_at, array.offset, array.row_bytes, rows, self._gap)
        return _as_rows(data, array, len(rows))


def _from_a_copy(
    values: IO[bytes], array: StoredArray, batches: Sequence[range]
) -> Iterator[Array]:
    """For one whose first row ends only in its last column."""

    def read_at(offset: int, size: int) -> bytes:
        copy.seek(offset)
        return copy.read(size)

    with spill.nameless_file() as copy:
        shutil.copyfileobj(values, copy)
        yield from (_run(read_at, array, rows, LOCAL_GAP_BYTES) for rows in batches)


def _as_rows(data: bytes | pa.Buffer | Array, array: StoredArray, count: int) -> Array:
    return np.ndarray((count, *array.shape[1:]), array.dtype, data)


def _run(read_at: _ReadAt, array: StoredArray, rows: range, gap: int) -> Array:
    if not array.is_fortran:
        start = array.offset + rows.start * array.row_bytes
        return _as_rows(read_at(start, len(rows) * array.row_bytes), array, len(rows))
    size, columns = array.dtype.itemsize, np.arange(math.prod(array.shape[1:]))
    start, stride = array.offset + rows.start * size, array.shape[0] * size
    data = _gathered(read_at, start, len(rows) * size, columns, gap, stride)
    return np.ndarray((len(rows), *array.shape[1:]), array.dtype, data, order="F")


def _gathered(
    read_at: _ReadAt, start: int, size: int, numbers: Array, gap: int, stride: int | None = None
) -> Array:
    """`size` bytes from `start + number * stride`, for rising numbers. Near ones share a read."""
    stride, out = stride or size, np.empty((len(numbers), size), np.uint8)
    offsets = numbers * stride
    is_apart = (np.diff(offsets) - size > gap) | (np.diff(offsets // BATCH_BYTES) > 0)
    cuts = [0, *(np.flatnonzero(is_apart) + 1).tolist(), len(numbers)]
    for first, stop in itertools.pairwise(cuts if size else ()):
        low, count = int(numbers[first]), int(numbers[stop - 1] - numbers[first]) + 1
        data = read_at(start + low * stride, (count - 1) * stride + size)
        span = np.ndarray((count, size), np.uint8, data, strides=(stride, 1))
        out[first:stop] = span if count == stop - first else span[numbers[first:stop] - low]
    return out
