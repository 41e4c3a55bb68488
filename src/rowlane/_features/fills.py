"""What a null becomes: from the user's value to the bits that stand in the output."""

from __future__ import annotations

import datetime
import functools
import math
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from rowlane._errors import ArgumentTypeError, DataError
from rowlane._features import arrow
from rowlane._features.cast import cast, is_float
from rowlane._system.memory import bits

Fill: TypeAlias = (
    float | str | np.generic | datetime.date | datetime.time | datetime.timedelta | None
)


class _Time(NamedTuple):
    ticks: int
    unit: str
    zoned: bool | None


def plain(fill: object) -> object:
    """As a value that can be saved. It is checked once the column's type is known."""
    if isinstance(fill, np.generic) and fill.dtype.kind in "biuf":
        return fill.item()
    if isinstance(fill, int | float | str | None):
        return fill
    try:
        array = arrow.from_python([fill])
    except (pa.ArrowException, TypeError, ValueError):
        array = pa.nulls(1)
    if not (unit := arrow.time_unit(array.type)) or array.null_count:
        raise ArgumentTypeError(f"a fill must be a number of 64 bits or a time, not {fill!r}")
    ticks = arrow.numbers(arrow.in_unit(array, unit, "fill"))[0]
    return _Time(int(ticks), unit, arrow.has_zone(array.type))


def resolved(fill: object, dtype: str, unit: str, kind: pa.DataType, column: str) -> float | None:
    """In one spelling, so that equal features compare equal. NaN is the default."""
    if fill is None:
        return None
    if unit and isinstance(fill, str | tuple):
        fill = _ticks(fill, arrow.time_type(unit, kind), column)
    if not isinstance(fill, int | float) or np.array(fill).dtype == object:
        shown = "a time" if isinstance(fill, tuple) else repr(fill)
        raise ArgumentTypeError(f"the fill of {column!r} must be a number of 64 bits, not {shown}")
    cast(np.array([fill]), dtype, f"the fill of {column!r}")
    if not is_float(dtype):
        return int(fill)
    return None if math.isnan(fill) else float(fill)


def _ticks(fill: str | tuple[int, str, bool | None], target: pa.DataType, column: str) -> int:
    if isinstance(fill, str):
        array = pa.array([fill])
    else:
        ticks, unit, zoned = fill
        array = pa.array([ticks], arrow.time_type(unit, pa.timestamp("s", "UTC")))
        if (zone := getattr(target, "tz", None)) != "UTC" and bool(zone) != bool(zoned):
            raise DataError(
                f"column {column!r} is {target}, so its fill must be a time "
                f"{'with' if zone else 'without'} a zone, or it would shift by hours"
            )
    try:
        return int(arrow.numbers(array.cast(target))[0])
    except pa.ArrowException as error:
        raise DataError(f"the fill of {column!r} is not a {target}: {error}") from error


def bits_of(value: float | None, dtype: str) -> int | None:
    return None if value is None else _bits_of(repr(value), dtype)


@functools.lru_cache(256)
def _bits_of(text: str, dtype: str) -> int:
    """By its text, since 0.0 and -0.0 are one key."""
    value = float(text) if is_float(dtype) else int(text)
    return int(bits(cast(np.array([value]), dtype, "the fill"))[0])
