"""`gather` and `scatter_add`."""

from __future__ import annotations

from typing import Any

from rowlane._index.devices import is_for_gpu, kernels
from rowlane._index.operands import (
    as_indices,
    as_values,
    batch_shape,
    check_out,
    check_table,
    check_writable,
)
from rowlane._torch.tensors import is_tensor
from rowlane.trace import _recorder

_shortcut: Any = None


def _on_cpu() -> Any:
    global _shortcut
    _shortcut = (cpu := kernels("cpu")).shortcut
    return cpu


def gather(table: Any, indices: Any, *, out: Any = None) -> Any:
    """`table[indices]`, for an array or a tensor and integer indices of any shape.

    Negative indices count from the end. The result is of the table's kind, or is `out`, which must
    have its shape and type. After an error, `out` is untouched.
    """
    if _shortcut is not None and _recorder.active is None:
        if out is None:
            result = _shortcut.copy(_shortcut.GATHER_ALONE, table, indices, None)
            if type(result) is int:
                result = _shortcut.gather_large(table, indices, result)
            if result is not None:
                return result
        elif _shortcut.gather_into(table, indices, out):
            return out
    if is_tensor(table) and is_for_gpu(table):
        return kernels("gpu").checked.gather(table, indices, out)
    check_table(table)
    indices = as_indices(indices, len(table))
    if out is not None:
        check_out(out, table, indices)
    return _on_cpu().gather(table, indices, out)


def scatter_add(table: Any, indices: Any, values: Any) -> None:
    """`table[indices] += values` in place, where repeated indices add up.

    `values` are cast to the table's type and broadcast. On the CPU the result equals `np.add.at`'s
    bit for bit, on any number of threads, and on a GPU it is the same on every run. float16 and
    bfloat16 add up in float32 and round once. After an error, the table is untouched.
    """
    if _shortcut is not None and _shortcut.scatter_add(table, indices, values):
        return
    if is_tensor(table) and is_for_gpu(table):
        kernels("gpu").checked.scatter_add(table, indices, values)
        return
    check_table(table)
    check_writable("table", table)
    indices = as_indices(indices, len(table))
    _on_cpu().scatter_add(table, indices, as_values(values, table, batch_shape(table, indices)))
