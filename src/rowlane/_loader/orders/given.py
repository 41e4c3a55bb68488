"""`order=`: the rows that the caller's function gives for each epoch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence, Set

from rowlane._compile.copying import copy_bytes
from rowlane._compile.native import Native, NativeFunction
from rowlane._errors import ArgumentTypeError
from rowlane._loader.orders.order import Order
from rowlane._stores import digests
from rowlane._torch.tensors import row_indices


class Given(Order):
    def __init__(self, function: Callable[[int], object], count: int, seed: int, epoch: int):
        super().__init__(count, seed, epoch)
        given = function(epoch)
        is_lazy = isinstance(given, Iterable) and not isinstance(given, Sequence | Set | Mapping)
        if is_lazy and not hasattr(given, "__array__"):  # a generator, or a sampler of torch's
            given = list(given)  # type: ignore[call-overload]
        try:
            self._rows = row_indices(given, count)
        except (TypeError, ValueError) as error:
            raise ArgumentTypeError(
                f"order({epoch}) must give one flat sequence of row numbers, which the Loader cuts "
                f"into batches. Join lists with np.concatenate. It gave a {type(given).__name__}: "
                f"{error}"
            ) from error
        self.length, self.digest = len(self._rows), digests.of_bytes(self._rows)
        self._native = Native(_copy, self._rows)

    def native(self, start: int, stop: int) -> Native:
        return self._native


@NativeFunction
def _copy(rows: int, first: int, count: int, out: int) -> int:
    copy_bytes(out, rows + 8 * first, 8 * count)
    return 0
