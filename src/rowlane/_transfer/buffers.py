"""Callers' arrays and tensors, as memory that a transfer can address."""

from __future__ import annotations

import functools
import math
import sys
import zlib
from typing import Any

import numpy as np

from rowlane._errors import ArgumentError, ArgumentTypeError, DeviceError
from rowlane._native.memory import Array
from rowlane._native.tensors import is_tensor, mark_written

_MAX_LAYOUT = 200


def refuse_device(device: object) -> DeviceError:
    return DeviceError(
        f"transfers take memory on the CPU only, not on {device}. Copy it to the CPU first."
    )


class Buffer:
    """`role` names it in errors. Only what is merely copied from may be non-contiguous."""

    __slots__ = ("_tensor", "array", "layout", "row_bytes")

    def __init__(self, value: Any, role: str, *, is_written: bool, in_place: bool = True) -> None:
        self._tensor = value if is_tensor(value) else None
        dtype: object
        if self._tensor is not None:
            array, dtype = _view_of(value, role), str(value.dtype).removeprefix("torch.")
        else:
            array = value if isinstance(value, np.ndarray) else _as_array(value, role)
            dtype = array.dtype
            if array.dtype.hasobject:
                raise ArgumentTypeError(f"{role} holds Python objects, which cannot be transferred")
        if in_place and not array.flags.c_contiguous:
            raise ArgumentError(f"{role} must be contiguous, in C order")
        if is_written and not array.flags.writeable:
            raise ArgumentError(f"{role} is read-only, and would be written to")
        self.array = array if array.ndim else array.reshape(1)
        self.layout = layout_of(dtype, array.shape[1:])
        self.row_bytes = array.itemsize * math.prod(array.shape[1:])

    def mark_written(self) -> None:
        if self._tensor is not None:
            mark_written(self._tensor)


@functools.lru_cache(maxsize=256)
def layout_of(dtype: object, row_shape: tuple[int, ...]) -> str:
    """What a row holds, as in `float32[8, 64]`. Rows move only between equal layouts."""
    layout = f"{dtype}{list(row_shape)}"
    if len(layout) > _MAX_LAYOUT:
        return f"{layout[:_MAX_LAYOUT]}... #{zlib.crc32(layout.encode()):08x}"
    return layout


def _as_array(value: Any, role: str) -> Array:
    try:
        return np.asarray(memoryview(value))
    except (TypeError, ValueError):
        raise ArgumentTypeError(
            f"{role} must be an array, a tensor or a buffer of bytes, not {type(value).__name__}"
        ) from None


def _view_of(tensor: Any, role: str) -> Array:
    """The same memory, as whatever NumPy type has the same size."""
    if not tensor.is_cpu:
        raise refuse_device(tensor.device)
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
        raise ArgumentTypeError(f"{role} must be a dense tensor whose memory holds its values")
    stand_ins = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.cdouble}
    return tensor.detach().view(stand_ins[tensor.element_size()]).numpy()
