"""Lists of different lengths, as a batch holds them."""

from __future__ import annotations

import sys
from typing import Literal, NamedTuple

import numpy as np

from rowlane._errors import ArgumentError, DataError, whole_number
from rowlane._features.cast import cast
from rowlane._system.memory import Array
from rowlane._torch.tensors import is_tensor, to_device
from rowlane._types import Tensor


class Ragged(NamedTuple):
    """Lists of different lengths: row `i` is `values[offsets[i]:offsets[i + 1]]`.

    Args:
        values: The items of all rows, as an array or a tensor.
        offsets: Of the same kind, int64. From 0 on, with one more entry than there are rows.

    Example:
        >>> lists = rl.Ragged(np.array([5, 6, 7]), np.array([0, 2, 2, 3]))
    """

    values: Array | Tensor
    offsets: Array | Tensor

    @property
    def lengths(self) -> Array | Tensor:
        """The number of items in each row.

        Example:
            >>> lists.lengths
            array([2, 0, 1])
        """
        return self.offsets[1:] - self.offsets[:-1]

    def padded(
        self,
        length: int | None = None,
        *,
        side: Literal["left", "right"] = "right",
        value: float = 0,
    ) -> Array | Tensor:
        """A `[rows, length]` matrix. Nothing is ever cut.

        Args:
            length: By default that of the longest row.
            side: Where the padding goes.
            value: The padding.

        Example:
            >>> lists.padded(side="left").tolist()
            [[5, 6], [0, 0], [0, 7]]
        """
        if side not in ("left", "right"):
            raise ArgumentError(f"side must be 'left' or 'right', not {side!r}")
        lengths = self.lengths
        longest = int(lengths.max()) if len(lengths) else 0
        length = longest if length is None else whole_number("length", length, 0)
        if longest > length:
            raise DataError(
                f"a row has {longest} items, which do not fit a length of {length}. Pad to more, "
                f"or cut the lists with rl.ragged(..., max_len={length}, keep='last')."
            )
        dtype = str(self.values.dtype).removeprefix("torch.")
        padding = cast(np.array([value]), dtype, "the padding")
        shape = (len(lengths), length, *self.values.shape[1:])
        if is_tensor(self.values):
            torch = sys.modules["torch"]
            out = to_device(padding, dtype, self.values.device).reshape(()).expand(shape).clone()
            slots = torch.arange(length, device=lengths.device)
            # torch cannot assign through a mask to its wider unsigned types.
            kind = getattr(torch, dtype.removeprefix("u"))
            target, items = (
                (out.view(kind), self.values.view(kind)) if dtype[0] == "u" else (out, self.values)
            )
        else:
            out = target = np.full(shape, padding[0])
            slots, items = np.arange(length), self.values
        column = lengths[:, None]
        target[slots < column if side == "right" else slots >= length - column] = items
        return out


def offsets_of(lengths: Array) -> Array:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets
