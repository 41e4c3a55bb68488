"""Memory for results, which is used again once the last view of a result is gone.

malloc returns large blocks to the system, and faulting them in again takes several times as long
as filling them. A training loop asks for the same sizes at every step.
"""

from __future__ import annotations

import collections
import contextlib
import math
import mmap
import sys
import weakref
from collections.abc import Callable
from typing import cast

import numpy as np

from rowlane._errors import NoMemoryError
from rowlane._system.cgroups import memory_limit
from rowlane._system.memory import HUGE_PAGE, Array, address

SMALLEST = 1 << 17
RECLAIMABLE = 32 << 20
"""The system may take back an idle block of this size. For a smaller one, saying so is too slow."""
MAX_BYTES = min(1 << 30, memory_limit() // 16)
MADV_FREE = getattr(mmap, "MADV_FREE", 8)  # Linux's, which conda's Python was built without


class _Block(mmap.mmap):
    __slots__ = ("address", "loan")
    address: int
    loan: _Loan | None


class _Loan(weakref.ref[Array]):
    """Ends with the array that was lent, at which NumPy points every view."""

    __slots__ = ("block",)
    block: _Block


class _Pool:
    """A loan can end anywhere, so there is no lock: who pops one from `ended` has its block."""

    def __init__(self) -> None:
        self.ended = collections.defaultdict[int, list[_Loan]](list)
        """By size, with the block that is likeliest to be in the cache last."""
        self.kept, self._size = collections.OrderedDict[_Block, int](), 0
        """Oldest first. A small block counts while it is lent too, so its return costs nothing."""

    def keep(self, block: _Block) -> None:
        self.kept[block] = size = len(block)
        self._size += size  # with no call in it, after which threads could switch
        while self._size > MAX_BYTES and self.kept:
            oldest, size = self.kept.popitem(last=False)
            self._size -= size
            # Without its loan, a block is freed with its last view.
            loan, oldest.loan = oldest.loan, None
            with contextlib.suppress(ValueError):  # it is still lent
                self.ended[size].remove(cast(_Loan, loan))

    def release(self, block: _Block) -> None:
        size = self.kept.pop(block, 0)
        self._size -= size

    def end_large(self, loan: _Loan) -> None:
        self.keep(loan.block)  # before another thread can take it, and release it
        self.ended[len(loan.block)].append(loan)

    def end_reclaimable(self, loan: _Loan) -> None:
        with contextlib.suppress(OSError):
            loan.block.madvise(MADV_FREE)
        self.end_large(loan)


_pool = _Pool()


class Lender:
    """Gives arrays of one shape and type.

    Filling a block that the system may take back is a fifth slower. With `holds_on`, it may not
    take one that has been used twice, and so is likely to serve a loop.
    """

    def __init__(
        self, shape: tuple[int, ...], dtype: np.dtype[np.generic], *, holds_on: bool = False
    ) -> None:
        self._holds_on = holds_on
        self._shape, self._dtype, self._size = shape, dtype, math.prod(shape) * dtype.itemsize
        self.is_zero = False
        """Whether the latest array is known to be."""
        if self._size >= SMALLEST:  # eight sizes to a doubling, so that near ones share blocks
            self._size += -self._size % (1 << self._size.bit_length() - 4)
            self._ended = _pool.ended[self._size]

    def lend(self) -> tuple[Array, int]:
        """An uninitialised array, and its address."""
        if self._size < SMALLEST:
            return (array := np.empty(self._shape, self._dtype)), address(array)
        try:
            block, self.is_zero = self._ended.pop().block, False
        except IndexError:
            block, self.is_zero = self._new_block(), True
        array = np.ndarray(self._shape, self._dtype, block)
        # A callback in Python takes longer, and swallows a Ctrl-C that strikes within it.
        on_end: Callable[[_Loan], None] = self._ended.append
        if self._size >= RECLAIMABLE:
            _pool.release(block)
            is_held = self._holds_on and not self.is_zero
            on_end = _pool.end_large if is_held else _pool.end_reclaimable
        if self._size <= MAX_BYTES:
            block.loan = loan = _Loan(array, on_end)
            loan.block = block
        return array, block.address

    def _new_block(self) -> _Block:
        try:
            block = _Block(-1, self._size, flags=mmap.MAP_PRIVATE)
        except (OSError, OverflowError) as error:
            raise NoMemoryError(
                f"there is no memory for {self._dtype} values of shape {self._shape}. Scan them in "
                "batches."
            ) from error
        block.address, block.loan = address(np.frombuffer(block, np.uint8)), None
        if self._size >= HUGE_PAGE:
            ask_for_huge_pages(block)
        if self._size < RECLAIMABLE and self._size <= MAX_BYTES:
            _pool.keep(block)
        return block


def ask_for_huge_pages(mapping: mmap.mmap) -> None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # the kernel may be built without them
            mapping.madvise(mmap.MADV_HUGEPAGE)


def pooled(shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Array:
    """As `np.empty`."""
    if math.prod(shape) * dtype.itemsize < SMALLEST:
        return np.empty(shape, dtype)
    return Lender(shape, dtype).lend()[0]
