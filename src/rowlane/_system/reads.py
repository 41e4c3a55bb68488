"""Many reads in one call. Taking the GIL back after each would cost more than the read."""

from __future__ import annotations

import os
from collections.abc import Sequence

import numpy as np
from numba import types

from rowlane._compile.kernel import kernel
from rowlane._system.memory import Array, address

_pread = types.ExternalFunction("pread", types.int64(types.int32, *[types.int64] * 3))


@kernel
def _read_until_short(descriptor: int, ranges: Array, target: int) -> int:
    """Returns how many ranges were read whole."""
    for number, (offset, size, at) in enumerate(ranges):
        if _pread(descriptor, target + at, size, offset) != size:
            return number
    return len(ranges)


def read_ranges(descriptor: int, ranges: Sequence[tuple[int, int, int]], out: Array) -> None:
    """Each `(offset, size, at)` into `out[at:]`. Raises EOFError if the file is too short."""
    assert all(0 <= at <= at + size <= out.nbytes for _, size, at in ranges)
    done = _read_until_short(descriptor, np.array(ranges, np.int64), address(out))
    # What is left met a signal, a limit on one read or an error. Python knows what to do then.
    for offset, size, at in ranges[done:]:
        stop = at + size
        while at < stop:
            if not (count := os.preadv(descriptor, [out[at:stop].data], offset)):
                raise EOFError("it ends before its data does")
            at, offset = at + count, offset + count
