"""What kernels are given, and the checks and conversions that are the same on every device."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import NamedTuple, TypeGuard

import numpy as np
from numpy.typing import ArrayLike

from rowlane._errors import ArgumentError, ArgumentTypeError, DataError, DeviceError
from rowlane._system.memory import Array
from rowlane._torch import tensors
from rowlane._torch.tensors import BFLOAT16, borrowed_view, dtype_name, is_tensor
from rowlane._types import ArrayOrTensor, Tensor, TorchDevice, TorchType

FLOATS = "float16", BFLOAT16, "float32", "float64"
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
ADDABLE = frozenset((*FLOATS, *INTEGERS, "complex64", "complex128", "bool"))
INDEX_TYPES = "int32", "int64"
NO_PADDING = -1


class Bags(NamedTuple):
    """Bag `b` holds `indices[bounds[b]:bounds[b + 1]]`, less any that equal `padding`.

    Indices after the last bound are in no bag. With no bounds, each index is a bag of its own.
    """

    indices: Tensor
    bounds: Tensor | None
    weights: Tensor | None
    padding: int
    is_mean: bool


class Axis(NamedTuple):
    """An axis within a row: its length, and its strides in a table and in a batch."""

    length: int
    in_table: int
    in_batch: int


def merged(first: Axis, axes: Iterable[Axis]) -> list[Axis]:
    """Joins each axis to the one before it, where it goes on from that one on both sides."""
    kept = [first]
    for axis in axes:
        length, in_table, in_batch = kept[-1]
        if (axis.in_table, axis.in_batch) == (length * in_table, length * in_batch):
            kept[-1] = Axis(length * axis.length, in_table, in_batch)
        elif axis.length != 1:
            kept.append(axis)
    return kept


def batch_shape(table: ArrayOrTensor, indices: ArrayOrTensor, axis: int = 0) -> tuple[int, ...]:
    """The shape of `np.take(table, indices, axis)`."""
    shape = tuple(table.shape)
    return (*shape[:axis], *indices.shape, *shape[axis + 1 :])


def memory_of(name: str, operand: ArrayOrTensor) -> Array:
    """A view of an array or a tensor that kernels can work on."""
    if isinstance(operand, np.ndarray):
        if operand.dtype.hasobject or tensors.has_mask(operand):
            raise ArgumentTypeError(f"{name} must hold plain values, not objects or a mask")
        return np.asarray(operand)
    if not is_tensor(operand):
        raise ArgumentTypeError(
            f"{name} must be an array or a tensor, not {type(operand).__name__}"
        )
    if not operand.is_cpu:
        raise DeviceError(
            f"{name} is on {operand.device}, but only the CPU and CUDA are supported, and "
            "operands on a GPU need the table there"
        )
    _check_plain(name, operand)
    try:
        return borrowed_view(operand, name)
    except RuntimeError as error:
        raise ArgumentTypeError(f"the values of {name} cannot be reached: {error}") from error


def check_on_device(name: str, operand: Tensor, device: TorchDevice) -> None:
    """As `memory_of`, for the GPU's kernels."""
    if not is_tensor(operand) or operand.device != device:
        place = f"on {operand.device}" if is_tensor(operand) else "not a tensor"
        raise DeviceError(f"{name} is {place}, but the table is on {device}")
    _check_plain(name, operand)
    tensors.check_memory(name, operand)


def _check_plain(name: str, operand: Tensor) -> None:
    torch = sys.modules["torch"]
    if operand.requires_grad and torch.is_grad_enabled():
        raise ArgumentError(
            f"{name} requires a gradient, which this call would not record. Use rl.nn.index, "
            "or pass its detach(), or work under torch.no_grad()."
        )
    if operand.layout != torch.strided or operand.is_nested or operand.is_quantized:
        raise ArgumentTypeError(f"{name} must be a dense tensor, not sparse, nested or quantized")
    if torch.autograd.forward_ad.unpack_dual(operand).tangent is not None:
        raise ArgumentError(
            f"{name} carries a tangent, which this call would not pass on. Use rl.nn.index, or "
            "pass its detach()."
        )


def check_unrecorded(*given: object) -> None:
    if any(map(is_tensor, given)) and tensors.is_graph_recorded():
        raise ArgumentError(
            "torch.jit.trace or make_fx is recording a graph, which would miss this call. Use "
            "rl.nn.index, or torch's index_add_, or make the call before the recording."
        )


def check_table(table: ArrayOrTensor, device: TorchDevice | None = None) -> None:
    """Here and below, a `device` is the table's, and means that the GPU's kernels will run."""
    if device is None:
        memory_of("table", table)
    else:
        check_on_device("table", table, device)
    if table.ndim == 0:
        raise ArgumentError("table must have at least one dimension")


def check_out(
    out: ArrayOrTensor,
    table: ArrayOrTensor,
    indices: ArrayOrTensor,
    device: TorchDevice | None = None,
) -> None:
    check_writable("out", out, device)
    dtype, shape = dtype_name(table.dtype), batch_shape(table, indices)
    if dtype_name(out.dtype) != dtype:
        raise ArgumentTypeError(f"out must be {dtype}, not {dtype_name(out.dtype)}")
    if out.shape != shape:
        raise ArgumentError(f"out must have the shape {shape}, not {tuple(out.shape)}")


def check_writable(name: str, operand: ArrayOrTensor, device: TorchDevice | None = None) -> None:
    if device is not None:
        check_on_device(name, operand, device)
    elif not memory_of(name, operand).flags.writeable:
        raise ArgumentError(f"{name} is read-only")
    if not isinstance(operand, np.ndarray) and (operand.is_neg() or operand.is_conj()):
        raise ArgumentError(f"{name} is a lazily negated or conjugated view. Pass its clone().")
    if repeats_memory(operand):
        raise ArgumentError(f"{name} repeats its memory, as a broadcast does. Pass a copy.")


def repeats_memory(operand: ArrayOrTensor) -> bool:
    """Whether two elements overlap. It reads none, so they may lie on a GPU."""
    if not isinstance(operand, np.ndarray) and operand.is_contiguous():
        return False
    array = np.asarray(operand) if isinstance(operand, np.ndarray) else borrowed_view(operand)
    if array.size == 0 or array.flags.forc:
        return False
    # Two such elements first differ along some axis, and can be moved to its start.
    corners = (array[(0,) * axis] for axis in range(array.ndim))
    return any(np.shares_memory(corner[:1], corner[1:]) for corner in corners)


def as_indices(indices: ArrayLike, rows: int) -> ArrayOrTensor:
    """int32 or int64 indices as they are, and any other integers as int64."""
    if not _is_operand(indices):
        array = _as_array("indices", indices)
    else:
        array = memory_of("indices", indices)
        if (dtype := dtype_name(indices.dtype)) in INDEX_TYPES:
            return indices
        if is_tensor(indices):
            if array.dtype.name != dtype:  # its bits only look like integers
                raise ArgumentTypeError(f"indices must be integers, not {dtype}")
            array = tensors.index_array(indices)  # which applies a lazy sign
    return tensors.row_indices(array.reshape(-1), rows).reshape(array.shape)


def _is_operand(value: object) -> TypeGuard[ArrayOrTensor]:
    return isinstance(value, np.ndarray) or is_tensor(value)


def as_values(values: ArrayLike, table: ArrayOrTensor, shape: tuple[int, ...]) -> ArrayOrTensor:
    """Values of the table's type that broadcast to `shape`."""
    dtype = check_addable(table.dtype)
    operand = values if _is_operand(values) else _from_python(values, dtype)
    if (given := memory_of("values", operand).shape) != shape:
        check_broadcast(given, shape)
    return operand if dtype_name(operand.dtype) == dtype else _cast(operand, table)


def check_addable(dtype: np.dtype[np.generic] | TorchType) -> str:
    if (name := dtype_name(dtype)) not in ADDABLE:
        raise ArgumentTypeError(
            f"cannot add to a table of {name}. It must hold floats of up to 64 bits, complex "
            "numbers, integers or booleans, in this machine's byte order."
        )
    return name


def check_broadcast(given: tuple[int, ...], shape: tuple[int, ...]) -> None:
    if len(given) > len(shape) or any(
        have not in (1, want) for have, want in zip(given[::-1], shape[::-1], strict=False)
    ):
        raise ArgumentError(
            f"values of shape {given} do not broadcast to {shape}, the shape of table[indices]"
        )


def check_cast(values: ArrayOrTensor, table: ArrayOrTensor) -> None:
    have, want = dtype_name(values.dtype), dtype_name(table.dtype)
    if is_tensor(values) and have not in ADDABLE:
        raise ArgumentTypeError(f"cannot add values of {have}")
    source = values.dtype if isinstance(values, np.ndarray) else have.replace(BFLOAT16, "float32")
    if not np.can_cast(source, want.replace(BFLOAT16, "float32"), "same_kind"):
        raise ArgumentTypeError(
            f"values of {have} cannot be added to a table of {want}. Cast one of them first."
        )


def check_bag_count(bounds: int, gradients: int | None = None) -> None:
    if bounds == 0:
        raise ArgumentError("offsets must start at 0, not with []")
    if gradients not in (None, bounds - 1):
        raise ArgumentError(f"there are {bounds - 1} bags, but gradients for {gradients}")


def _as_array(name: str, value: ArrayLike) -> Array:
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentTypeError(f"{name} cannot be made an array: {error}") from error


def _from_python(values: ArrayLike, dtype: str) -> Array:
    """Python's integers have no width, so they take the table's if they fit it."""
    array = _as_array("values", values)
    if dtype not in INTEGERS or isinstance(values, np.generic):
        return array
    if array.dtype.kind in "iu" and array.size:
        items = [int(array.min()), int(array.max())]
    else:  # NumPy makes floats or objects of integers that none of its types holds
        array = np.asarray(values, object)
        items = array.ravel().tolist()
        if not all(isinstance(item, int) for item in items):
            return np.asarray(values)
    limits = np.iinfo(dtype)
    for item in items:
        if not limits.min <= item <= limits.max:
            raise DataError(f"the value {item} does not fit a table of {dtype}")
    return array.astype(dtype)


def _cast(values: ArrayOrTensor, table: ArrayOrTensor) -> ArrayOrTensor:
    check_cast(values, table)
    if not isinstance(values, np.ndarray):
        is_bfloat = dtype_name(values.dtype) == BFLOAT16
        values = borrowed_view(values.float() if is_bfloat else values.resolve_conj().resolve_neg())
    if dtype_name(table.dtype) == BFLOAT16:
        return sys.modules["torch"].from_numpy(values.astype(np.float32)).to(table.dtype)
    return values.astype(dtype_name(table.dtype))
