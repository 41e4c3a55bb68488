"""The kernels that turn decompressed zstd frames into Arrow's strings."""

from __future__ import annotations

import numpy as np

from rowlane._native.kernel import kernel
from rowlane._native.lanes import LANES, load, load_one, store
from rowlane._native.memory import Array

PREFIX = 4
OVERRUN = 8 * LANES


@kernel
def count_before(flags: Array, rows: Array, out: Array) -> None:
    """`out[at]` is how many flags are set before the ascending `rows[at]`."""
    count = row = 0
    for at in range(len(rows)):
        while row < rows[at]:
            count += flags[np.uint64(row)]
            row += 1
        out[at] = count


@kernel
def split_strings(
    frame: tuple[int, int], strings: Array, present: Array, offsets: Array, out: int
) -> bool:
    """Appends some of a frame's strings, each of which follows its length. False for a misfit.

    `frame` is an address and a size. `strings` ascend, and count from its first. Both it and `out`
    may be touched for `OVERRUN` bytes more.
    """
    at, stop, string, written = frame[0], frame[0] + frame[1], 0, np.int64(offsets[0])
    for row in range(len(strings)):
        while present[row] and string <= strings[row]:
            size, at = load_one(at, PREFIX), at + PREFIX
            if size > stop - at:
                return False
            if string == strings[row]:
                for copied in range(0, size, OVERRUN):
                    store(out + written + copied, 8, load(at + copied, 8))
                written += size
            at, string = at + size, string + 1
        offsets[row + 1] = written
    return True
