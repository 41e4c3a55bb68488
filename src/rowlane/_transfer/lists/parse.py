"""Callers' arrays, tensors and lists as int64, with no Python loop and no value wrapped."""

from __future__ import annotations

import itertools
import operator
from typing import Any

import numpy as np

from rowlane._errors import ArgumentError, ArgumentTypeError, RowIndexError
from rowlane._native.memory import Array
from rowlane._native.objects import CAN_BORROW
from rowlane._native.tensors import on_host
from rowlane._transfer.lists import cpu

_KERNEL_TYPES = np.dtype(np.int32), np.dtype(np.int64)


def integers(values: Any, what: str = "indices") -> Array:
    """A 1-D array of int32 or int64. It may be the caller's own."""
    if CAN_BORROW and type(values) is list:
        array = np.empty(len(values), np.int64)
        if cpu.read_integers(id(values), id(int), array):
            return array
    try:
        array = np.asarray(on_host(values))
    except ValueError as error:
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


def integer_rows(rows: Any, widths: tuple[int, ...]) -> Array:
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
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(f"{expected}, but {error}") from None


def tuple_rows(rows: Any, width: int, columns: int) -> tuple[Array, bool]:
    """The first `columns` of tuples of `width`, and whether the rest is known to be one object.

    Raises the builtin TypeError, ValueError or OverflowError.
    """
    if CAN_BORROW and type(rows) is list:
        table = np.empty((len(rows), columns), np.int64)
        is_plain, end_alike = cpu.read_tuples(id(rows), width, id(tuple), id(int), table)
        if is_plain:
            return table, end_alike
    if others := set(map(len, rows)) - {width}:
        raise ValueError(f"one row has {width} items and another {others.pop()}")
    values = itertools.chain.from_iterable(map(operator.itemgetter(*range(columns)), rows))
    return np.fromiter(map(operator.index, values), np.int64).reshape(-1, columns), False


def _as_int64(array: Array) -> Array:
    if array.dtype == object:
        return np.fromiter(map(operator.index, array.flat), np.int64).reshape(array.shape)
    if array.dtype.kind == "u" and array.size and int(array.max()) >= 2**63:
        raise OverflowError
    return np.ascontiguousarray(array, np.int64)
