"""An array in a file, as its header describes it."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np


class StoredArray(NamedTuple):
    dtype: np.dtype[np.generic]
    shape: tuple[int, ...]
    offset: int
    """Of its values: in the file, or else in its `member`."""
    is_fortran: bool = False
    """Whether its first axis varies fastest, so that no row lies in one piece."""
    code: str = ""
    """The file's name for a type that NumPy lacks. `dtype` then holds the bits, if it can."""
    member: str | None = None
    """If it is compressed, its name in the archive."""

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def check_size(what: str, found: int, expected: int) -> None:
    if found != expected:
        raise ValueError(f"{what} has {found:,} bytes where it should have {expected:,}")
