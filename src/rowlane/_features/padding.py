"""How lists become a matrix, in NumPy or torch."""

from __future__ import annotations

import math
import sys
from typing import NamedTuple

import numpy as np

from rowlane._errors import ArgumentError, ArgumentTypeError
from rowlane._features import cpu_padding
from rowlane._features.cast import cast
from rowlane._system.memory import Array, address
from rowlane._system.recycling import pooled
from rowlane._torch.gpu import runs_triton
from rowlane._torch.tensors import host_view, on_host, to_device
from rowlane._types import ArrayOrTensor, Tensor


class Padding(NamedTuple):
    word: int
    """The value's bits, repeated over an int64."""
    is_left: bool = False
    multiple_of: int = 1

    def widths(self, lengths: Array) -> Array:
        return lengths + -lengths % self.multiple_of


def is_left(side: object) -> bool:
    if side not in ("left", "right"):
        raise ArgumentError(f"side must be 'left' or 'right', not {side!r}")
    return side == "left"


def word_of(value: object, dtype: str, subject: str) -> int:
    number = np.asarray(on_host(value))
    if number.shape or number.dtype.kind not in "biuf":
        raise ArgumentTypeError(f"{subject} must be a number, not {value!r}")
    stored = cast(number.reshape(1), dtype, subject)
    return int(stored.repeat(8 // stored.itemsize).view(np.int64)[0])


def matrix_of(
    values: ArrayOrTensor, offsets: ArrayOrTensor, width: int, padding: Padding
) -> ArrayOrTensor:
    """Of checked lists, none of which is longer than `width`."""
    if isinstance(values, np.ndarray):
        return _by_kernel(values, on_host(offsets), width, padding)
    if values.device.type == "cpu" and not (values.requires_grad or runs_triton(values.device)):
        matrix = _by_kernel(host_view(values), on_host(offsets), width, padding)
        return to_device(matrix, dtype_of(values), values.device)
    torch = sys.modules["torch"]
    lengths = to_device(offsets, "int64", values.device).diff()[:, None]
    slots = torch.arange(width, device=values.device)
    is_item = slots >= width - lengths if padding.is_left else slots < lengths
    matrix = filled_like(values, (len(lengths), width), padding.word)
    assign(matrix, is_item, values[offsets[0] : offsets[-1]])
    return matrix


def _by_kernel(values: Array, offsets: Array, width: int, padding: Padding) -> Array:
    values, count = np.ascontiguousarray(values), len(offsets) - 1
    spans, places = np.empty((count, 2), np.int64), np.empty(count, np.int64)
    spans[:, 0], spans[:, 1] = offsets[:-1], offsets[1:] - offsets[:-1]
    matrix = pooled((count, width, *values.shape[1:]), values.dtype)
    lists = address(values), address(spans), count, address(places)
    size = values.itemsize * math.prod(values.shape[1:])
    cpu_padding.pad_lists(*lists, address(matrix), width, int(padding.is_left), size, padding.word)
    return matrix


def dtype_of(values: ArrayOrTensor) -> str:
    return str(values.dtype).removeprefix("torch.")


def filled_like(items: Tensor, axes: tuple[int, ...], word: int) -> Tensor:
    """Padding, with these `axes` before the shape of the `items`."""
    torch, bits = sys.modules["torch"], 8 * items.itemsize
    kind, shape = getattr(torch, f"int{bits}"), (*axes, *items.shape[1:])
    return torch.full(shape, word >> 64 - bits, dtype=kind, device=items.device).view(items.dtype)


def assign(target: Tensor, where: Tensor, items: Tensor) -> None:
    """torch cannot assign by index to its wider unsigned types."""
    if (dtype := dtype_of(items)).startswith("u"):
        kind = getattr(sys.modules["torch"], dtype.removeprefix("u"))
        target, items = target.view(kind), items.view(kind)
    target[where] = items
