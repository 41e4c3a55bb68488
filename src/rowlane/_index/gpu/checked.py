"""`rl.gather` and `rl.scatter_add` for a table on a GPU. Checking its indices synchronises it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from rowlane._index import operands
from rowlane._index.gpu import rows
from rowlane._torch.tensors import dtype_name, row_indices

COPIED_FOR_CHECK = 4096
"""Copying this many indices to the host takes less time than a launch that finds their range."""


def gather(table: Tensor, indices: ArrayLike, out: Tensor | None) -> Tensor:
    operands.check_table(table, table.device)
    listed = _as_indices(indices, table)
    if out is not None:
        operands.check_out(out, table, listed, table.device)
    with _out_of_memory():
        return rows.gather(table, listed, out)


def scatter_add(table: Tensor, indices: ArrayLike, values: ArrayLike) -> None:
    device = table.device
    operands.check_table(table, device)
    operands.check_writable("table", table, device)
    listed = _as_indices(indices, table)
    if isinstance(values, Tensor) and (values.device == device or not values.is_cpu):
        operands.check_on_device("values", values, device)
        operands.check_addable(table.dtype)
        if values.dtype != table.dtype:
            operands.check_cast(values, table)
        batch = values
    else:
        like, shape = table.new_empty(0, device="cpu"), operands.batch_shape(table, listed)
        cast = operands.as_values(values, like, shape)
        batch = torch.from_numpy(np.array(cast)) if isinstance(cast, np.ndarray) else cast
    with _out_of_memory():
        rows.scatter_add(table, listed, batch.to(device, table.dtype))


@contextlib.contextmanager
def _out_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise MemoryError(str(error).partition(". ")[0]) from error


def _as_indices(indices: ArrayLike, table: Tensor) -> Tensor:
    """Checked int32 or int64 indices, on the table's device."""
    count = table.shape[0]
    if isinstance(indices, Tensor) and (indices.device == table.device or not indices.is_cpu):
        operands.check_on_device("indices", indices, table.device)
        if dtype_name(indices.dtype) in operands.INDEX_TYPES:
            is_long = indices.numel() > COPIED_FOR_CHECK
            row_indices(torch.stack(indices.aminmax()) if is_long else indices.reshape(-1), count)
            return indices
        indices = indices.cpu()
    array = operands.memory_of("indices", operands.as_indices(indices, count))
    listed = row_indices(array.reshape(-1), count)
    return torch.from_numpy(listed).view(array.shape).to(table.device)
