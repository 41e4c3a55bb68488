"""Callers' arrays and tensors, as memory that a transfer can address."""

from __future__ import annotations

import functools
import math
import sys
import zlib
from typing import cast

import numpy as np

from rowlane._errors import ArgumentError, ArgumentTypeError, DeviceError
from rowlane._index.operands import repeats_memory
from rowlane._system.memory import Array, address
from rowlane._torch.gpu import runs_triton
from rowlane._torch.tensors import check_memory, dtype_name, has_mask, is_tensor, mark_written
from rowlane._types import ArrayOrTensor, Tensor, TorchDevice

_MAX_LAYOUT = 200


def staging_device(device: TorchDevice) -> TorchDevice | None:
    """The device, if its memory is reached by the GPU's kernels, and None for the host's."""
    if runs_triton(device):
        return device
    if device.type == "cuda":
        raise DeviceError(f"transfers on {device} need Triton. Copy the tensor to the CPU first.")
    if device.type != "cpu":
        raise DeviceError(f"transfers take memory on the CPU or on CUDA, not on {device}")
    return None


class CallerBuffer:
    """`role` names it in errors. Unless it must lie `in_place`, it may have any strides."""

    __slots__ = (
        "_memory",
        "_ready",
        "device",
        "is_contiguous",
        "layout",
        "nbytes",
        "row_bytes",
        "rows",
        "tensor",
    )

    def __init__(
        self, value: object, role: str, *, is_written: bool, in_place: bool = True
    ) -> None:
        self.tensor: Tensor = None
        self.device = self._ready = None
        dtype: object
        if is_tensor(value):
            self.device = staging_device(cast(Tensor, value).device)
            self.tensor = tensor = _plain(value, role)
            memory, dtype = (
                tensor if self.device else _as_bits(tensor).numpy(),
                dtype_name(tensor.dtype),
            )
        else:
            memory = value if isinstance(value, np.ndarray) else _as_array(value, role)
            dtype = memory.dtype
            if memory.dtype.hasobject:
                raise ArgumentTypeError(f"{role} holds Python objects, which cannot be transferred")
            if has_mask(memory):
                raise ArgumentTypeError(
                    f"{role} has a mask, which would not move. Pass its `data`."
                )
        self.is_contiguous = tensor.is_contiguous() if self.device else memory.flags.c_contiguous
        if not self.is_contiguous:
            if in_place:
                raise ArgumentError(
                    f"{role} must be contiguous, in C order. Register the array that it is a view "
                    "of, and name its parts by descriptors."
                )
            if is_written and repeats_memory(memory):
                raise ArgumentError(f"{role} repeats its memory, as a broadcast does. Pass a copy.")
        if self.device:
            api = sys.modules["torch"].get_device_module(self.device)
            self._ready = api.Event()
            self._ready.record(api.current_stream(self.device))
        elif is_written and not memory.flags.writeable:
            raise ArgumentError(f"{role} is read-only, and would be written to")
        self._memory, row_shape = memory, tuple(memory.shape[1:])
        self.rows, self.nbytes = len(memory) if memory.ndim else 1, memory.nbytes
        self.layout = layout_of(dtype, row_shape)
        self.row_bytes = memory.itemsize * math.prod(row_shape)

    def contiguous(self) -> tuple[int, object]:
        """Its address, and what keeps that alive.

        On a GPU, this waits for the work that was on the current stream when it was given.
        """
        if self._ready is None:
            return address(memory := self._on_host()), memory
        self._ready.synchronize()
        return self.tensor.data_ptr(), self.tensor

    def when_ready(self) -> ArrayOrTensor:
        """An array, or on a GPU a tensor of integers, once the work before its call is done."""
        if self._ready is None:
            return self._on_host()
        self._ready.synchronize()
        return _as_bits(self.tensor)

    def has_left(self, start: int) -> bool:
        """Whether torch has since moved or freed it. On the host, `share_memory_` does both."""
        if self.tensor is None or not self.nbytes:
            return False
        storage = self.tensor.untyped_storage()
        room = storage.data_ptr() + storage.nbytes() - start
        return self.tensor.data_ptr() != start or room < self.nbytes

    def mark_written(self) -> None:
        if self.tensor is not None:
            mark_written(self.tensor)

    def _on_host(self) -> Array:
        """Where it is now. NumPy's view keeps a tensor from being resized, but not from moving."""
        if self.tensor is not None and self.tensor.data_ptr() != address(self._memory):
            self._memory = _as_bits(self.tensor).numpy()
        return self._memory


@functools.lru_cache(maxsize=256)
def layout_of(dtype: object, row_shape: tuple[int, ...]) -> str:
    """What a row holds, as in `float32[8, 64]`. Rows move only between equal layouts."""
    layout = f"{dtype}{list(row_shape)}"
    if len(layout) > _MAX_LAYOUT:
        return f"{layout[:_MAX_LAYOUT]}... #{zlib.crc32(layout.encode()):08x}"
    return layout


def _as_array(value: object, role: str) -> Array:
    try:
        return np.asarray(memoryview(value))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise ArgumentTypeError(
            f"{role} must be an array, a tensor or a buffer of bytes, not {type(value).__name__}"
        ) from None


def _plain(tensor: Tensor, role: str) -> Tensor:
    torch = sys.modules["torch"]
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    if not is_dense or tensor.is_conj() or tensor.is_neg():
        raise ArgumentTypeError(f"{role} must be a dense tensor whose memory holds its values")
    check_memory(role, tensor)
    return tensor.detach()


def _as_bits(tensor: Tensor) -> Tensor:
    """The same memory, as whatever NumPy type has the same size."""
    torch = sys.modules["torch"]
    stand_ins = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.cdouble}
    return tensor.view(stand_ins[tensor.element_size()])
