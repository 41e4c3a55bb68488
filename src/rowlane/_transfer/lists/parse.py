"""Callers' arrays, tensors and lists as int64, with no Python loop and no value wrapped."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from rowlane._compile import cpython
from rowlane._errors import ArgumentError, ArgumentTypeError, RowIndexError
from rowlane._queue import Steps, run_parts
from rowlane._system import recycling
from rowlane._system.memory import Array, frozen
from rowlane._torch.tensors import on_host
from rowlane._transfer.lists import cpu

_KERNEL_TYPES = np.dtype(np.int32), np.dtype(np.int64)
_ROWS_A_PART = 1 << 17


def integers(values: object, what: str = "indices") -> Array:
    """A 1-D array of int32 or int64. It may be the caller's own."""
    if type(values) is np.ndarray and values.ndim == 1 and values.dtype in _KERNEL_TYPES:
        return values
    if cpython.CAN_BORROW and type(values) is list:
        array = new_table(len(values), 1).ravel()
        if cpu.read_integers(id(values), id(int), array):
            return array
    try:
        array = np.asarray(on_host(values))
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentTypeError(f"{what} must be a flat list of integers: {error}") from None
    if array.ndim != 1:
        raise ArgumentTypeError(f"{what} must have one dimension, not the shape {array.shape}")
    if array.dtype in _KERNEL_TYPES:
        return array
    if array.dtype.kind not in "iuO" and array.size:
        raise ArgumentTypeError(
            f"{what} must be integers, not {array.dtype}. For a mask, pass np.flatnonzero(mask)."
        )
    try:
        return _as_int64(array)
    except OverflowError:
        raise RowIndexError(f"one of the {what} is out of range, beyond 64 bits") from None
    except TypeError as error:
        raise ArgumentTypeError(f"{what} must be integers: {error}") from None


def integer_rows(rows: object, widths: tuple[int, ...]) -> Array:
    """A contiguous int64 table with one of these numbers of columns. It may be the caller's own."""
    expected = f"descriptors must be rows of {' or '.join(map(str, widths))} integers"
    try:
        if not isinstance(rows, list | tuple):
            table = np.asarray(on_host(rows))
        elif len(rows) and len(rows[0]) in widths:
            table = tuple_rows(rows, len(rows[0]), len(rows[0]))[0]
        else:
            table = np.empty((len(rows), len(rows[0]) if rows else widths[0]), np.int64)
        if table.ndim != 2 or table.shape[1] not in widths:
            raise ValueError(f"their shape is {table.shape}")
        if table.dtype.kind not in "iuO" and table.size:
            raise TypeError(f"their type is {table.dtype}")
        return _as_int64(table)
    except OverflowError:
        raise ArgumentError(f"{expected}, and one is beyond 64 bits") from None
    except (TypeError, ValueError, KeyError) as error:
        raise ArgumentTypeError(f"{expected}, but {error}") from None


def tuple_rows(rows: Sequence[Sequence[object]], width: int, columns: int) -> tuple[Array, bool]:
    """The first `columns` of tuples of `width`, and whether all are known to end in one object.

    Raises the builtin TypeError, ValueError or OverflowError, also for a negative number.
    """
    if cpython.CAN_BORROW and type(rows) is list:
        table = new_table(len(rows), columns)
        is_plain, end_alike = cpu.read_tuples(id(rows), width, id(tuple), id(int), table)
        if is_plain:
            return table, end_alike
    if others := set(map(len, rows)) - {width}:
        raise ValueError(f"one row has {width} items and another {others.pop()}")
    values = itertools.chain.from_iterable(map(operator.itemgetter(*range(columns)), rows))
    table = np.fromiter(map(operator.index, values), np.int64).reshape(-1, columns)
    if (negative := (table < 0).any(axis=1)).any():
        raise ValueError(f"row {negative.argmax()} has a negative number")
    return table, False


def starts_alone(table: Array) -> tuple[Array, int, int] | None:
    """A copy of the first of two or three columns, if the others have one value each; and those."""
    if not len(table) or (table[0, 1:] != table[-1, 1:]).any():
        return None
    starts, second, last = new_table(len(table), 1).ravel(), table.item(0, 1), table.item(0, -1)

    def take_starts(rows: slice) -> bool:
        return cpu.take_starts(frozen(table[rows]).ravel(), second, last, starts[rows])

    return (starts, second, last) if all_parts(take_starts, len(table)) else None


def all_parts(succeeds: Callable[[slice], bool], count: int) -> bool:
    """A long list is bound by how fast one core reads memory, so threads share it."""
    if count < 2 * _ROWS_A_PART:
        return succeeds(slice(None))
    outcomes = set()

    def descriptors(start: int) -> Steps:
        outcomes.add(succeeds(slice(start, start + _ROWS_A_PART)))
        yield 1

    run_parts(descriptors, range(0, count, _ROWS_A_PART), label=None)
    return all(outcomes)


def new_table(rows: int, width: int) -> Array:
    """Faulting in the pages of a long list takes longer than filling it, so they are reused."""
    return recycling.pooled((rows, width), np.dtype(np.int64))


def _as_int64(array: Array) -> Array:
    if array.dtype == object:
        return np.fromiter(map(operator.index, array.flat), np.int64).reshape(array.shape)
    if array.dtype.kind == "u" and array.size and int(array.max()) >= 2**63:
        raise OverflowError
    return np.ascontiguousarray(array, np.int64)
