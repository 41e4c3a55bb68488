"""`rl.gather` and `rl.scatter_add` for a table on a GPU. Checking its indices synchronises it."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from rowlane._index import operands
from rowlane._index.gpu import rows
from rowlane._torch.tensors import dtype_name, is_tensor, row_indices

COPIED_FOR_CHECK = 4096
"""Copying this many indices to the host takes less time than a launch that finds their range."""


def gather(table: Any, indices: Any, out: Any) -> Any:
    operands.check_table(table, table.device)
    indices = _as_indices(indices, table)
    if out is not None:
        operands.check_out(out, table, indices, table.device)
    return rows.gather(table, indices, out)


def scatter_add(table: Any, indices: Any, values: Any) -> None:
    device = table.device
    operands.check_table(table, device)
    operands.check_writable("table", table, device)
    indices = _as_indices(indices, table)
    if is_tensor(values) and (values.device == device or not values.is_cpu):
        operands.check_on_device("values", values, device)
        operands.check_addable(table.dtype)
        if values.dtype != table.dtype:
            operands.check_cast(values, table)
            values = values.to(table.dtype)
    else:
        like, shape = table.new_empty(0, device="cpu"), operands.batch_shape(table, indices)
        values = operands.as_values(values, like, shape)
        values = (values if is_tensor(values) else torch.from_numpy(np.array(values))).to(device)
    rows.scatter_add(table, indices, values)


def _as_indices(indices: Any, table: Any) -> Any:
    """Checked int32 or int64 indices, on the table's device."""
    count = table.shape[0]
    if is_tensor(indices) and (indices.device == table.device or not indices.is_cpu):
        operands.check_on_device("indices", indices, table.device)
        if dtype_name(indices.dtype) in operands.INDEX_TYPES:
            is_long = indices.numel() > COPIED_FOR_CHECK
            row_indices(torch.stack(indices.aminmax()) if is_long else indices.reshape(-1), count)
            return indices
        indices = indices.cpu()
    array = operands.memory_of("indices", operands.as_indices(indices, count))
    listed = row_indices(array.reshape(-1), count)
    return torch.from_numpy(listed).view(array.shape).to(table.device)
