"""`gather` and `scatter_add`."""

from __future__ import annotations

from types import ModuleType
from typing import TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rowlane._index import operands
from rowlane._index.devices import is_for_gpu
from rowlane._system.no_memory import if_no_memory
from rowlane._torch.compiler import outside_compiler
from rowlane._torch.tensors import is_tensor
from rowlane._types import ArrayOrTensor, Tensor
from rowlane.trace import _recorder

Scalar = TypeVar("Scalar", bound=np.generic)
Out = TypeVar("Out", bound=ArrayOrTensor)

_shortcut: ModuleType | None = None
"""`cpu.shortcut`, once a call has needed the CPU's kernels. They are slow to import."""


@overload
def gather(table: NDArray[Scalar], indices: ArrayLike, *, out: None = None) -> NDArray[Scalar]: ...
@overload
def gather(table: Tensor, indices: ArrayLike, *, out: None = None) -> Tensor: ...
@overload
def gather(table: ArrayOrTensor, indices: ArrayLike, *, out: Out) -> Out: ...
def gather(
    table: ArrayOrTensor, indices: ArrayLike, out: ArrayOrTensor | None = None
) -> ArrayOrTensor:
    """Gives `table[indices]`, as an array or a tensor like the table.

    Args:
        table: An array or a tensor, of any rank and strides.
        indices: Integers of any shape. Negative ones count from the end.
        out: Filled and returned, if it is given. After an error it is untouched.

    Example:
        >>> rl.gather(np.array([10, 20, 30]), [2, 0, -1])
        array([30, 10, 30])
    """
    work = 0
    if _shortcut is not None and _recorder.active is None:
        result = _shortcut.copy(table, indices, out)
        if type(result) is not int:
            return result
        work = result
    return _gather(table, indices, out, work)


def scatter_add(table: ArrayOrTensor, indices: ArrayLike, values: ArrayLike) -> None:
    """Does `table[indices] += values` in place, where repeated indices add up.

    On the CPU the result equals `np.add.at`'s bit for bit, on any number of threads, and on a GPU
    it is the same on every run. float16 and bfloat16 add up in float32 and round once.

    Args:
        table: An array or a tensor, of any rank and strides. After an error it is untouched.
        indices: Integers of any shape. Negative ones count from the end.
        values: Cast to the table's type, and broadcast to the shape of `table[indices]`.

    Example:
        >>> rl.scatter_add(table := np.zeros(3), [2, 0, 2], 1.5)
        >>> table
        array([1.5, 0. , 3. ])
    """
    work = 0
    if _shortcut is not None and _recorder.active is None:
        work = _shortcut.add(table, indices, values)
        if not work:
            return
    _scatter_add(table, indices, values, work)


@outside_compiler
@if_no_memory("Pass fewer indices at a time, or an np.memmap as `out`.")
def _gather(
    table: ArrayOrTensor, indices: ArrayLike, out: ArrayOrTensor | None, work: int
) -> ArrayOrTensor:
    """`work` is positive if the shortcut would do that much, once it has threads and memory."""
    global _shortcut
    if _shortcut is not None and work > 0:
        result: ArrayOrTensor | None = _shortcut.gather_large(table, indices, out, work)
        if result is not None:
            return result
    operands.check_unrecorded(table, indices, out)
    if is_tensor(table) and is_for_gpu(table):
        from rowlane._index.gpu import checked

        return checked.gather(table, indices, out)
    from rowlane._index.cpu import rows, shortcut

    _shortcut = shortcut
    operands.check_table(table)
    listed = operands.as_indices(indices, len(table))
    if out is not None:
        operands.check_out(out, table, listed)
    return rows.gather(table, listed, out)


@outside_compiler
@if_no_memory("Pass fewer indices and values at a time.")
def _scatter_add(table: ArrayOrTensor, indices: ArrayLike, values: ArrayLike, work: int) -> None:
    global _shortcut
    if _shortcut is not None and work > 0 and _shortcut.add_large(table, indices, values, work):
        return None
    operands.check_unrecorded(table, indices, values)
    if is_tensor(table) and is_for_gpu(table):
        from rowlane._index.gpu import checked

        return checked.scatter_add(table, indices, values)
    from rowlane._index.cpu import rows, shortcut

    _shortcut = shortcut
    operands.check_table(table)
    operands.check_writable("table", table)
    listed = operands.as_indices(indices, len(table))
    shape = operands.batch_shape(table, listed)
    return rows.scatter_add(table, listed, operands.as_values(values, table, shape))
