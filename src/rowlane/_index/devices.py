"""Which kernels serve a tensor. Both kinds are imported on first use, to keep importing quick."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Sequence
from typing import Protocol

from rowlane._errors import DeviceError
from rowlane._index.operands import Bags
from rowlane._torch.gpu import runs_triton
from rowlane._types import Tensor

MAY_INTERPRET = "TRITON_INTERPRET" in os.environ or "ROWLANE_KERNELS" in os.environ
"""Otherwise no call on the host need read the environment, which takes a microsecond."""


class Kernels(Protocol):
    """The entry points of the packages `cpu` and `gpu`. Callers check shapes and types."""

    def allocate(self, like: Tensor, shape: Sequence[int], *, is_zeroed: bool) -> Tensor:
        """A contiguous tensor of the same device and type as `like`."""

    def gather(self, table: Tensor, indices: Tensor, *, axis: int, from_end: bool = True) -> Tensor:
        """`np.take(table, indices, axis)`. Unless `from_end`, a negative index is out of range."""

    def scatter_add(self, table: Tensor, indices: Tensor, values: Tensor, *, axis: int) -> None:
        """`np.add.at` along an axis, with values of the table's type."""

    def sum_bags(self, table: Tensor, bags: Bags) -> Tensor:
        """Each bag's weighted sum, or mean, of rows of `table`. An empty bag gives zeros."""

    def dense_gradient(self, gradient: Tensor, bags: Bags, rows: int) -> Tensor:
        """The gradient of a table of `rows` rows, from that of its bags."""

    def sparse_gradient(self, gradient: Tensor, bags: Bags, rows: int) -> tuple[Tensor, Tensor]:
        """The rows of `dense_gradient` that the bags hold, in ascending order, and their values."""

    def bag_dots(self, table: Tensor, gradient: Tensor, bags: Bags) -> Tensor:
        """For each index, its row's dot product with its bag's gradient, or 0 if it has no bag."""


def is_for_gpu(tensor: Tensor) -> bool:
    if tensor.is_cuda and not runs_triton(tensor.device):
        raise DeviceError(
            f"indexing on {tensor.device} needs Triton, which cannot run here. Install triton and "
            "a C compiler, or use rl.nn, which then leaves the work to torch."
        )
    return tensor.is_cuda or (MAY_INTERPRET and runs_triton(tensor.device))


def kernels_for(tensor: Tensor) -> Kernels:
    is_plain = tensor.is_cpu and not MAY_INTERPRET
    return _kernels("cpu" if is_plain or not is_for_gpu(tensor) else "gpu")


@functools.cache
def _kernels(kind: str) -> Kernels:
    return importlib.import_module(f"rowlane._index.{kind}")
