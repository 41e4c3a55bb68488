"""Many reads in one call. Taking the GIL back after each would cost more than the read."""

from __future__ import annotations

import os
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from rowlane._compile.kernel import kernel
from rowlane._system.memory import Array
from rowlane._system.syscalls import END_OF_FILE, file_io


@kernel
def _read_all(descriptor: int, reads: Array) -> int:
    for offset, address, size in reads:
        status = file_io(descriptor, offset, address, size, False)
        if status:
            return status
    return 0


def read_ranges(descriptor: int, ranges: Sequence[tuple[int, int]]) -> list[pa.Buffer]:
    """Each `(offset, size)` of a file, in memory from Arrow's pool, which seldom faults."""
    buffers = [pa.allocate_buffer(size) for _, size in ranges]
    reads = [(at, own.address, size) for (at, size), own in zip(ranges, buffers, strict=True)]
    read_into(descriptor, np.array(reads, np.int64).reshape(-1, 3))
    return buffers


def read_into(descriptor: int, reads: Array) -> None:
    """Each row is an offset in the file, an address and a size."""
    status = _read_all(descriptor, reads)
    if status == END_OF_FILE:
        raise EOFError("it ends before its data does")
    if status:
        raise OSError(-status, os.strerror(-status))
