"""Triton helpers for 64-bit lanes that hold values of any size."""

from typing import TypeAlias

import triton
import triton.language as tl

Lanes: TypeAlias = tl.tensor
"""A tile, a scalar or a pointer."""


@triton.jit
def low_bits(words: Lanes, count: Lanes) -> Lanes:
    """The lowest 0 to 64 bits of unsigned words. A shift by 64 would be undefined."""
    spare = ((64 - count) & 63).to(tl.uint64)
    return tl.where(count > 0, words << spare >> spare, 0)


@triton.jit
def store_sized(out: Lanes, places: Lanes, values: Lanes, size: Lanes, mask: Lanes) -> None:
    """Stores the low `size` bytes of each lane. One compiled kernel then serves every type."""
    if size == 8:
        tl.store(out.to(tl.pointer_type(tl.int64)) + places, values, mask=mask)
    elif size == 4:
        tl.store(out.to(tl.pointer_type(tl.int32)) + places, values.to(tl.int32), mask=mask)
    elif size == 2:
        tl.store(out.to(tl.pointer_type(tl.int16)) + places, values.to(tl.int16), mask=mask)
    else:
        tl.store(out + places, values.to(tl.uint8), mask=mask)
