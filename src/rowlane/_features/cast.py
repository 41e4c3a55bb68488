"""Changing the type of numbers. Floats round; anything else that would change is an error."""

from __future__ import annotations

from typing import NoReturn

import numpy as np

from rowlane._errors import DataError
from rowlane._system.memory import Array
from rowlane._torch.tensors import BFLOAT16

_BFLOAT16_INFINITY = 0x7F80


def is_float(dtype: str) -> bool:
    return "float" in dtype


def cast(values: Array, dtype: str, subject: str) -> Array:
    """`values` as `dtype`; the same array if it has that type. `subject` names them in errors."""
    if dtype == BFLOAT16:
        rounded = _to_bfloat16(values)
        _refuse(
            values, (rounded & 0x7FFF == _BFLOAT16_INFINITY) & np.isfinite(values), dtype, subject
        )
        return rounded
    target = np.dtype(dtype)
    if target.kind == "f":
        with np.errstate(all="ignore"):
            rounded = values.astype(target, copy=False)
        can_overflow = (
            target.itemsize < values.itemsize if values.dtype.kind == "f" else target == "f2"
        )
        if can_overflow and (infinite := np.isinf(rounded)).any():
            _refuse(values, infinite & np.isfinite(values), dtype, subject)
        return rounded
    if np.can_cast(values.dtype, target) or values.size == 0:
        return values.astype(target, copy=False)
    low, high = (0, 1) if target.kind == "b" else (np.iinfo(target).min, np.iinfo(target).max)
    for extreme in (values.min().item(), values.max().item()):
        if not low <= extreme <= high:  # Python compares ints with floats exactly
            _does_not_fit(extreme, dtype, subject)
    converted = values.astype(target)
    if values.dtype.kind == "f":
        _refuse(values, converted != values, dtype, subject)
    return converted


def _refuse(values: Array, misfits: Array, dtype: str, subject: str) -> None:
    if misfits.any():
        _does_not_fit(values[misfits][0].item(), dtype, subject)


def _does_not_fit(value: float, dtype: str, subject: str) -> NoReturn:
    raise DataError(
        f"{subject} holds {value!r}, which does not fit {dtype}. "
        "Ask for a dtype that holds it, or filter such rows out."
    )


def _to_bfloat16(values: Array) -> Array:
    """The bits of the nearest bfloat16, ties to even.

    Every step before the last rounds to odd, which keeps two roundings from going the same way.
    """
    if values.dtype.kind in "iu" and values.itemsize == 8:
        beyond_float64 = (values >= 2**53) | (values <= -(2**53))
        sticky = ((values & 0x7FF) != 0).astype(values.dtype) << 11
        values = np.where(beyond_float64, (values >> 11 << 11) | sticky, values)
    with np.errstate(all="ignore"):
        single = values.astype(np.float32)
        words = single.view(np.uint32)
        if values.dtype != np.float32:
            double = values.astype(np.float64)
            inexact, too_large = single != double, np.abs(single) > np.abs(double)
            words = (words - too_large) | inexact
    rounded = (words + 0x7FFF + (words >> 16 & 1)) >> 16
    return np.where(np.isnan(single), words >> 16 | 0x40, rounded).astype(np.uint16)
