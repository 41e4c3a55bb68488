"""Gather and scatter-add along any axis, for operands whose shapes and types have been checked."""

from __future__ import annotations

import numpy as np

from rowlane._index.cpu import shortcut
from rowlane._index.cpu.adding import BAD_INDEX, STRATEGIES, Terms, add_rows
from rowlane._index.cpu.copying import copy_rows, work_of
from rowlane._index.cpu.dense import FROM_END
from rowlane._index.cpu.groups import by_row, optional_address, sum_groups
from rowlane._index.cpu.indices import IndexList, check_range, out_of_range
from rowlane._index.cpu.layout import layouts
from rowlane._index.cpu.loops import add_loop, copy_loop, fixed_size
from rowlane._index.cpu.results import allocate
from rowlane._index.operands import batch_shape
from rowlane._system.fork_join import threads_for
from rowlane._system.memory import Array
from rowlane._torch.tensors import BFLOAT16, borrowed_view, dtype_name, mark_written
from rowlane._types import ArrayOrTensor
from rowlane.trace import _recorder
from rowlane.trace._events import now
from rowlane.trace._spans import past_span, span

HALVES = "float16", BFLOAT16
_PARTS = {"complex64": "float32", "complex128": "float64"}


def as_array(operand: ArrayOrTensor) -> Array:
    """An array or a CPU tensor as an array: the same memory, unless its sign is applied lazily."""
    if isinstance(operand, np.ndarray):
        return np.asarray(operand)
    if operand.is_neg() or operand.is_conj():
        operand = operand.resolve_conj().resolve_neg()
    return borrowed_view(operand)


def gather(
    table: ArrayOrTensor,
    indices: ArrayOrTensor,
    out: ArrayOrTensor | None = None,
    axis: int = 0,
    from_end: bool = True,
) -> ArrayOrTensor:
    """A bad index leaves `out` untouched."""
    result = allocate(table, batch_shape(table, indices, axis)) if out is None else out
    options = FROM_END if from_end else 0
    if out is None and axis == 0 and shortcut.gather_into(table, indices, result, options):
        return result
    source, target, listed = as_array(table), as_array(result), as_array(indices).ravel()
    rows = table.shape[axis]
    # The loop checks as it goes, which will do for a new result.
    if out is not None or target.size == 0 or rows == 0:
        check_range(listed, rows, from_end=from_end)
    if target.size == 0:
        return result

    batch = _by_index(target, source, len(listed), axis)
    is_direct = out is None or (
        np.may_share_memory(batch, target)  # or else reshaping has copied it
        and not (np.may_share_memory(target, source) or np.may_share_memory(target, listed))
    )
    batch = batch if is_direct else np.empty_like(batch)
    described = IndexList.of(listed, rows, from_end=from_end)
    with span("gather", indices=len(listed), width=batch.size // len(listed)):
        for layout in layouts(source.swapaxes(0, axis), batch.swapaxes(0, axis)):
            threads = threads_for(work_of(len(listed), layout.size, layout.planes))
            fixed = fixed_size(layout.size)
            if copy_rows(copy_loop(fixed), layout, described, threads):
                raise out_of_range(listed, rows)
    if axis == 0 and source.flags.c_contiguous:
        shortcut.open_for_gather(table, fixed, copy_loop(fixed))
    if not is_direct:
        target[...] = batch.reshape(target.shape)
    if out is not None and not isinstance(out, np.ndarray):
        mark_written(out)
    return result


def scatter_add(
    table: ArrayOrTensor, indices: ArrayOrTensor, values: ArrayOrTensor, axis: int = 0
) -> None:
    """A bad index changes nothing."""
    if axis == 0 and shortcut.scatter_add(table, indices, values):
        return
    target, listed, source = as_array(table), as_array(indices).ravel(), as_array(values)
    if np.may_share_memory(target, listed):
        listed = listed.copy()
    if np.may_share_memory(target, source):
        source = source.copy()
    shape = batch_shape(table, indices, axis)
    source = source if source.shape == shape else np.broadcast_to(source, shape)
    batch = _dense_rows(_by_index(source, target, len(listed), axis), target, axis)
    dtype = dtype_name(table.dtype)
    add(target.swapaxes(0, axis), listed, batch.swapaxes(0, axis), dtype)
    if not isinstance(table, np.ndarray):
        mark_written(table)
    if axis == 0 and dtype not in HALVES and target.size and target.flags.c_contiguous:
        fixed = fixed_size(target.nbytes // len(target))
        shortcut.open_for_add(table, target.dtype, fixed, _loop(dtype, fixed, is_scaled=False))


def add(
    table: Array,
    indices: Array,
    batch: Array,
    dtype: str,
    picks: Array | None = None,
    scales: Array | None = None,
) -> None:
    """`table[indices[at]] += batch[picks[at]] * scales[at]`, for memory that lies apart."""
    if table.size == 0 or len(indices) == 0:
        check_range(indices, len(table))
        return
    start = now()
    if dtype in HALVES:
        check_range(indices, len(table))
        rows, groups = by_row(indices, len(table), picks, scales)
        sum_groups(table, batch, groups, dtype, onto_rows=rows)
        strategy = "sorted"
    else:
        for layout in layouts(table, batch):
            loop = _loop(dtype, fixed_size(layout.size), is_scaled=scales is not None)
            terms = Terms(loop, table.itemsize, optional_address(picks), optional_address(scales))
            threads = threads_for(work_of(len(indices), layout.size, layout.planes))
            outcome = add_rows(terms, layout, IndexList.of(indices, len(table)), threads)
            if outcome == BAD_INDEX:
                raise out_of_range(indices, len(table))
        strategy = STRATEGIES[outcome]
    if (recorder := _recorder.active) is not None:
        details = {"strategy": strategy, "indices": len(indices), "width": table.size // len(table)}
        past_span(recorder, "scatter_add", start, now(), **details)


def _loop(dtype: str, fixed: int, *, is_scaled: bool) -> int:
    """Signed integers add as unsigned ones do, and complex numbers as pairs of floats."""
    return add_loop(_PARTS.get(dtype, dtype).removeprefix("u"), fixed, is_scaled=is_scaled)


def _by_index(batch: Array, table: Array, count: int, axis: int) -> Array:
    """The batch with its axes of indices made one."""
    return batch.reshape(*table.shape[:axis], count, *table.shape[axis + 1 :])


def _dense_rows(batch: Array, table: Array, axis: int) -> Array:
    """Spells out values that broadcast along a row, so that the row is added as one vector."""
    if axis == table.ndim - 1 or batch.strides[-1] != 0 or batch.shape[-1] == 1 or batch.size == 0:
        return batch
    distinct = batch[tuple(slice(None if stride else 1) for stride in batch.strides[:-1])]
    dense = allocate(distinct, distinct.shape)
    dense[...] = distinct
    return np.broadcast_to(dense, batch.shape)
