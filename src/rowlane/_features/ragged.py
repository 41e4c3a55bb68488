"""Lists of different lengths, as a batch holds them."""

from __future__ import annotations

import sys
from typing import Any, Literal, NamedTuple

import numpy as np

from rowlane._errors import ArgumentError, DataError, whole_number
from rowlane._features.cast import cast
from rowlane._system.memory import Array
from rowlane._torch.tensors import is_tensor, to_device


class Ragged(NamedTuple):
    """Row `i` is `values[offsets[i]:offsets[i + 1]]`. Both are arrays, or both are tensors."""

    values: Any
    offsets: Any

    @property
    def lengths(self) -> Any:
        """The number of items in each row."""
        return self.offsets[1:] - self.offsets[:-1]

    def padded(
        self,
        length: int | None = None,
        *,
        side: Literal["left", "right"] = "right",
        value: float = 0,
    ) -> Any:
        """A `[rows, length]` matrix, with `value` on `side` of each row. Nothing is ever cut."""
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
