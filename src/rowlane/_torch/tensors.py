"""NumPy and torch interop. torch is imported only when a caller names a device."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import TypeVar, cast, overload

import numpy as np

from rowlane._errors import ArgumentTypeError, DeviceError, MissingPackageError, RowIndexError
from rowlane._system.memory import Array
from rowlane._types import ArrayOrTensor, Device, Tensor, TorchDevice, TorchType

Value = TypeVar("Value")

BFLOAT16, TEXT, BINARY = "bfloat16", "large_string", "large_binary"
_STAND_INS = {BFLOAT16: "uint16", TEXT: "uint8", BINARY: "uint8"}


def storage_dtype(name: str) -> np.dtype[np.generic]:
    """The NumPy type that holds values of a type. Where NumPy lacks it, its bits stand in."""
    return np.dtype(_STAND_INS.get(name, name))


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def require_torch(subject: str) -> None:
    try:
        importlib.import_module("torch")
    except ImportError as error:
        raise MissingPackageError(f"{subject} needs PyTorch. Install rowlane[torch].") from error


@overload
def resolve_device(device: Device) -> TorchDevice: ...
@overload
def resolve_device(device: object) -> TorchDevice | None: ...
def resolve_device(device: object) -> TorchDevice | None:
    """None, or a `torch.device` that exists. "cuda" becomes this thread's current GPU."""
    if device is None:
        return None
    try:
        import torch
    except ImportError as error:
        raise MissingPackageError(
            f"device={device!r} needs PyTorch. Install it, or leave device=None for NumPy."
        ) from error
    try:
        # Each backend has its own way to say that it is absent.
        return torch.empty(0, device=device).device
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise DeviceError(f"device {device!r} is not available: {reason}") from error


@overload
def to_device(array: Value, dtype: str, device: None) -> Value: ...
@overload
def to_device(array: ArrayOrTensor, dtype: str, device: TorchDevice) -> Tensor: ...
def to_device(array: Value | Tensor, dtype: str, device: TorchDevice | None) -> Value | Tensor:
    """The array itself for no device, and otherwise a tensor of type `dtype` there."""
    if device is None:
        return array
    torch = sys.modules["torch"]
    if is_tensor(array):
        return cast(Tensor, array).to(device)
    tensor = torch.from_numpy(array)
    if dtype == BFLOAT16:
        tensor = tensor.view(torch.bfloat16)
    if device.type == "cpu":
        return tensor
    if device.type == "cuda":
        # torch's pinned allocator holds the block until the copy has run.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def host_view(tensor: Tensor) -> Array:
    """A CPU tensor's memory as an array."""
    torch = sys.modules["torch"]
    tensor = tensor.detach()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


class _ArrayInterface:
    """Keeps a tensor alive for as long as an array looks at its memory."""

    __slots__ = ("__array_interface__", "tensor")

    def __init__(self, tensor: Tensor, start: int, dtype: np.dtype[np.generic]) -> None:
        self.tensor = tensor
        self.__array_interface__: dict[str, object] = {
            "version": 3,
            "data": (start, False),
            "typestr": dtype.str,
            "shape": tensor.shape,
        }
        if not tensor.is_contiguous():
            self.__array_interface__["strides"] = tuple(dtype.itemsize * n for n in tensor.stride())


def check_memory(name: str, tensor: Tensor) -> None:
    if not _has_memory(tensor):
        raise ArgumentTypeError(
            f"{name} has no memory: its storage is released or shrunk, or lies elsewhere"
        )


def _has_memory(tensor: Tensor) -> bool:
    """Sharding releases a storage, and a tensor that only wraps others has none."""
    try:
        if not (count := tensor.numel()):
            return True
        if not tensor.is_contiguous():
            count = 1 + sum((n - 1) * tensor.stride(axis) for axis, n in enumerate(tensor.shape))
        start, room = tensor.storage_offset() * tensor.itemsize, tensor.untyped_storage().nbytes()
        return tensor.data_ptr() > start and start + count * tensor.itemsize <= room
    except RuntimeError:
        return False


def borrowed_view(tensor: Tensor, name: str = "a tensor") -> Array:
    """As `host_view`, for any type. Unlike `.numpy()`, it leaves the storage resizable."""
    start, dtype = tensor.data_ptr(), array_dtype(tensor.dtype)
    check_memory(name, tensor)
    if tensor.numel():
        return np.asarray(_ArrayInterface(tensor, start, dtype))
    return np.empty(tensor.shape, dtype)


@functools.cache
def dtype_name(dtype: np.dtype[np.generic] | TorchType) -> str:
    """One name for a type of NumPy's and for the same type of torch's."""
    return str(dtype).removeprefix("torch.")


@functools.cache
def array_dtype(dtype: TorchType) -> np.dtype[np.generic]:
    """NumPy's type for a torch type. Where it has none, the bits stand in."""
    name = dtype_name(dtype)
    return np.dtype(name if name != BFLOAT16 and hasattr(np, name) else f"u{dtype.itemsize}")


def is_graph_recorded() -> bool:
    """Whether `torch.jit.trace` or `make_fx` is at work. Neither sees what goes around torch."""
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    is_proxied = proxies is not None and proxies.get_proxy_mode() is not None
    return is_proxied or bool(sys.modules["torch"].jit.is_tracing())


def mark_written(tensor: Tensor) -> None:
    """Tells autograd about a write that went around torch."""
    sys.modules["torch"].autograd.graph.increment_version(tensor)


def on_host(values: Value) -> Value | Array:
    """A tensor as an array, with float32 for bfloat16, and anything else as it is."""
    if not is_tensor(values):
        return values
    tensor = cast(Tensor, values)
    try:
        tensor = tensor.detach().cpu()
        return (tensor.float() if dtype_name(tensor.dtype) == BFLOAT16 else tensor).numpy(
            force=True
        )
    except (TypeError, NotImplementedError) as error:
        raise ArgumentTypeError(f"a tensor cannot be made an array: {error}") from None


def has_mask(value: object) -> bool:
    """Whether it is a masked array. Asking `np.ma` would import that."""
    return isinstance(value, np.ndarray) and hasattr(type(value), "mask")


def index_array(indices: object) -> Array:
    try:
        return np.asarray(on_host(indices))
    except ValueError:
        raise ArgumentTypeError(
            "indices must have a shape, but their lists differ in length"
        ) from None


def row_indices(indices: object, row_count: int) -> Array:
    """A private, checked int64 copy of `indices`, with negatives counted from the end."""
    array = index_array(indices)
    if array.ndim != 1:
        raise ArgumentTypeError(f"indices must have one dimension, not the shape {array.shape}")
    if array.size == 0:
        return np.empty(0, np.int64)
    huge = array.dtype == object and all(isinstance(index, int) for index in array)
    if array.dtype.kind not in "iu" and not huge:
        raise ArgumentTypeError(
            f"indices must be integers, not {array.dtype}. For a mask, pass np.flatnonzero(mask)."
        )
    array = array.copy()  # another thread could change the caller's after the check
    low, high = int(array.min()), int(array.max())
    if low < -row_count or high >= row_count:
        bad = high if high >= row_count else low
        raise RowIndexError(f"index {bad} is out of range for {row_count} rows")
    array = array.astype(np.int64, copy=False)
    if low < 0:
        array[array < 0] += row_count
    return array
