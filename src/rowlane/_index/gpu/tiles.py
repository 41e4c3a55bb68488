"""What the kernels share: a program's tile, the rows that indices name, and sums of each type.

Positions and offsets are int64 throughout. Triton makes a constant of an integer argument that is
1, and compiles anew for one that 16 divides. That suits widths and strides, so kernels exempt
their other integers.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

NO_ROW = tl.constexpr(-1)

ASSERTING = {"debug": True, "sanitize_overflow": False}
"""The options of a launch without which `tl.device_assert` does nothing."""


def tile_columns(width: int, most: int) -> int:
    return min(1 << (width - 1).bit_length(), most)


def tile_count(length: int, tile: int) -> int:
    return -(-length // tile)


def tile_grid(count: int, width: int, items: int, columns: int) -> tuple[int]:
    """For `own_tile`. It has one axis, because the others end at 65,535."""
    return (tile_count(count, items) * tile_count(width, columns),)


def sum_type(dtype: torch.dtype) -> torch.dtype:
    """The type that `load_wide` gives."""
    if dtype.is_floating_point:
        return torch.float64 if dtype is torch.float64 else torch.float32
    return torch.int64


@triton.jit
def own_tile(width: tl.tensor, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The number of this program's tile of items, and its columns as a row vector."""
    program, across = tl.program_id(0).to(tl.int64), (width - 1) // COLUMNS + 1
    return program // across, (program % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]


@triton.jit
def offsets_of(
    columns: tl.tensor, step: tl.tensor, plane_step: tl.tensor, plane: tl.tensor
) -> tl.tensor:
    """Where columns lie within a row, as `layout.Matrices` describes it."""
    if plane is None:
        offsets = columns * step
    else:
        offsets = columns // plane * plane_step + columns % plane * step
    return offsets


@triton.jit
def rows_at(
    indices: tl.tensor, at: tl.tensor, exists: tl.tensor, rows: tl.tensor, wrap: tl.tensor
) -> tl.tensor:
    """The rows that `indices[at]` name, or NO_ROW. Negative ones count from `wrap`."""
    index = tl.load(indices + at, exists, other=0).to(tl.int64)
    row = tl.where(index < 0, index + wrap, index)
    return tl.where(exists & (row >= 0) & (row < rows), row, NO_ROW)


@triton.jit
def assert_in_range(is_in_range: tl.tensor) -> None:
    tl.device_assert(is_in_range, "rowlane: an index is out of range")


@triton.jit
def load_wide(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Numbers in the type that they add up in, and 0 outside the mask."""
    kind: tl.constexpr = pointers.dtype.element_ty
    if kind == tl.bfloat16:  # by its bits, because Triton's interpreter casts it wrongly
        bits = tl.load(pointers.to(tl.pointer_type(tl.int16)), mask, other=0)
        wide = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif kind == tl.float16:
        wide = tl.load(pointers, mask, other=0).to(tl.float32)
    elif kind.is_floating():
        wide = tl.load(pointers, mask, other=0)
    else:
        wide = tl.load(pointers, mask, other=0).to(tl.int64)
    return wide


@triton.jit
def store_rounded(pointers: tl.tensor, wide: tl.tensor, mask: tl.tensor) -> None:
    """Floats round to the nearest, with ties to even. Integers wrap."""
    kind: tl.constexpr = pointers.dtype.element_ty
    if kind == tl.bfloat16:
        bits = wide.to(tl.int32, bitcast=True)
        nearest = tl.where(wide == wide, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        tl.store(pointers.to(tl.pointer_type(tl.int16)), nearest.to(tl.int16), mask)
    else:
        tl.store(pointers, wide.to(kind), mask)
