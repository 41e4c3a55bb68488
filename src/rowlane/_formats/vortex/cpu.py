"""The kernel that turns a decompressed zstd frame into Arrow's strings."""

from __future__ import annotations

from typing import Any

import numpy as np

from rowlane._native.intrinsics import load_u32, load_u64, store_u64
from rowlane._native.kernel import kernel
from rowlane._native.memory import Array

PREFIX = 4
OVERRUN = 8


@kernel
def split_strings(frame: Array, wanted: Array, ends: Array, out: Array) -> int:
    """Copies the `wanted` of a frame's strings, each of which follows its length, end to end.

    `out` is `OVERRUN` bytes longer than the frame. Returns its bytes in use, or -1 for a misfit.
    """
    at = written = number = 0
    for string in range(wanted[-1] + 1):
        if at + PREFIX > len(frame):
            return -1
        size: Any = np.int64(load_u32(frame, at))
        at += PREFIX
        if size > len(frame) - at:
            return -1
        if string == wanted[number]:
            if at + size + OVERRUN <= len(frame):
                for word in range(0, size, 8):
                    store_u64(out, written + word, load_u64(frame, at + word))
            else:
                for byte in range(size):
                    out[written + byte] = frame[at + byte]
            written += size
            ends[number] = written
            number += 1
        at += size
    return written
