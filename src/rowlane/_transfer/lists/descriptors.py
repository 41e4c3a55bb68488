"""`rl.Descriptors`."""

from __future__ import annotations

import numbers
from typing import Any, overload

import numpy as np

from rowlane._transfer.lists.blocks import Blocks
from rowlane._transfer.lists.parse import integer_rows, integers


class Descriptors:
    """A list of byte ranges, from rows of (offset, length) or (offset, length, stride, count).

    The rows are an array, a tensor or a list of tuples, and are copied. `len` and indexing count
    blocks, with strides expanded. An integer gives (offset, length); an array, list or slice
    gives new descriptors.
    """

    __slots__ = ("_blocks",)

    _blocks: Blocks

    def __init__(self, rows: Any) -> None:
        self._blocks = blocks_of(rows)

    @property
    def nbytes(self) -> int:
        """The total length of the blocks."""
        return self._blocks.total

    def __len__(self) -> int:
        return self._blocks.count

    @overload
    def __getitem__(self, indices: int) -> tuple[int, int]: ...
    @overload
    def __getitem__(self, indices: Any) -> Descriptors: ...
    def __getitem__(self, indices: Any) -> tuple[int, int] | Descriptors:
        if isinstance(indices, numbers.Integral):
            starts, lengths = self._blocks.select(integers([indices]), from_end=True).expanded()
            return int(starts[0]), int(lengths[0])
        if isinstance(indices, slice):
            indices = np.arange(*indices.indices(len(self)))
        chosen = object.__new__(Descriptors)
        chosen._blocks = self._blocks.select(integers(indices), from_end=True)
        return chosen

    def __repr__(self) -> str:
        return f"<rowlane.Descriptors of {len(self):,} blocks and {self.nbytes:,} bytes>"


def blocks_of(descs: Any) -> Blocks:
    """From descriptors, or anything that they can be made of."""
    if isinstance(descs, Descriptors):
        return descs._blocks
    return Blocks.of(integer_rows(descs, (2, 4)))
