"""The kernels that turn decompressed zstd frames into Arrow's strings."""

from __future__ import annotations

import numpy as np

from rowlane._compile.kernel import kernel
from rowlane._compile.lanes import LANES, count_lanes, load, load_one, repeat, store
from rowlane._system.memory import Array

PREFIX = 4
MAX_BYTES = 2**31 - 1
OVERRUN = 8 * LANES
MISFIT, ASCII, OTHER_TEXT = range(3)
_HIGH_BITS = -0x7F7F7F7F7F7F7F80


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
def split_strings(frames: Array, strings: Array, present: Array, offsets: Array, data: int) -> int:
    """Moves the wanted strings, each of which follows its length, to the front of `data`.

    A frame is its size, its first string and one past its last. The frames lie end to end, with
    `OVERRUN` bytes of room on both sides, and hold every one of the ascending `strings`.
    """
    at = stop = data + OVERRUN
    frame, string, last, written, seen = -1, 0, 0, 0, repeat(0)
    offsets[0] = 0
    for row in range(len(strings)):
        while present[row] and string <= strings[row]:
            if strings[row] >= last:
                frame += 1
                at, stop = stop, stop + frames[frame, 0]
                string, last = frames[frame, 1], frames[frame, 2]
            size, at = load_one(at, PREFIX), at + PREFIX
            if size > stop - at:
                return MISFIT
            if string == strings[row]:
                for copied in range(0, size, OVERRUN):
                    text = load(at + copied, 8)
                    store(data + written + copied, 8, text)
                    seen = seen | text
                written += size
            at, string = at + size, string + 1
        offsets[row + 1] = written
    return OTHER_TEXT if count_lanes((seen & _HIGH_BITS) == 0) < LANES else ASCII
