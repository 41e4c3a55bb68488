"""`gather` and `scatter_add`."""

from __future__ import annotations

from typing import Any

from rowlane._errors import ArgumentError, ArgumentTypeError
from rowlane._index.operands import as_indices, as_values, batch_shape, check_table, check_writable
from rowlane._native.tensors import dtype_name

_shortcut: Any = None


def _kernels() -> Any:
    """Imported on first use, which keeps `import rowlane` quick."""
    global _shortcut
    from rowlane._index import cpu

    _shortcut = cpu.shortcut
    return cpu


def gather(table: Any, indices: Any, *, out: Any = None) -> Any:
    """`table[indices]`, for an array or a CPU tensor and integer indices of any shape.

    Negative indices count from the end. The result is of the table's kind, or is `out`, which must
    have its shape and type. After an error, `out` is untouched.
    """
    if _shortcut is not None:
        if out is None and (result := _shortcut.gather(table, indices)) is not None:
            return result
        if out is not None and _shortcut.gather_into(table, indices, out):
            return out
    check_table(table)
    indices = as_indices(indices, len(table))
    if out is not None:
        check_writable("out", out)
        dtype, shape = dtype_name(table.dtype), batch_shape(table, indices)
        if dtype_name(out.dtype) != dtype:
            raise ArgumentTypeError(f"out must be {dtype}, not {dtype_name(out.dtype)}")
        if out.shape != shape:
            raise ArgumentError(f"out must have the shape {shape}, not {tuple(out.shape)}")
    return _kernels().gather(table, indices, out)


def scatter_add(table: Any, indices: Any, values: Any) -> None:
    """`table[indices] += values` in place, where repeated indices add up.

    `values` are cast to the table's type and broadcast. The result equals `np.add.at`'s bit for
    bit, on any number of threads, except that float16 and bfloat16 add up in float32 and round
    once. After an error, the table is untouched.
    """
    if _shortcut is not None and _shortcut.scatter_add(table, indices, values):
        return
    check_table(table)
    check_writable("table", table)
    indices = as_indices(indices, len(table))
    _kernels().scatter_add(table, indices, as_values(values, table, batch_shape(table, indices)))
