"""The rows of a stored array, as an Arrow column."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rowlane._formats.arrays import floats
from rowlane._formats.memory.arrays import from_array, shaped
from rowlane._formats.memory.sliced import CONVERSION_ERRORS
from rowlane._system.memory import Array


class Rows(NamedTuple):
    """What the rows of an array are like."""

    dtype: np.dtype[np.generic]
    shape: tuple[int, ...]
    code: str


@functools.lru_cache(256)
def described(columns: Iterable[tuple[str, Rows]]) -> tuple[pa.Schema, dict[str, str]]:
    """The schema, and why some of its columns cannot be read. Shards share one."""
    types, obstacles = {}, {}
    for name, rows in columns:
        types[name] = pa.null()
        if rows.code and rows.code not in floats.BITS:
            obstacles[name] = f"its type {rows.code} is not supported"
            continue
        try:
            _check(rows.dtype)
            types[name] = to_column(np.empty((0, *rows.shape), rows.dtype), rows.code).type
        except CONVERSION_ERRORS as error:
            obstacles[name] = str(error).rstrip(".")
    return pa.schema(types), obstacles


def _check(dtype: np.dtype[np.generic]) -> None:
    if dtype.hasobject:
        raise TypeError("it holds Python objects, which only unpickling could read")
    if dtype.fields:
        for field, *_ in dtype.fields.values():
            _check(field.base)
    elif dtype.kind == "V":
        raise TypeError(
            "its file does not say what type its bytes are, as when NumPy saves bfloat16 or "
            "float8, which safetensors can keep"
        )
    elif dtype.kind == "c" or (dtype.kind == "f" and dtype.itemsize > 8):
        raise TypeError(f"Arrow has no type for {dtype.name}")
    elif dtype.kind in "mM" and np.datetime_data(dtype.str)[0] == "generic":
        raise TypeError("its times have no unit")


def is_plain(dtype: np.dtype[np.generic]) -> bool:
    """Whether a feature's numbers are those of the file, byte order aside."""
    if dtype.kind in "mM":
        unit, multiple = np.datetime_data(dtype.str)
        return unit != "D" and multiple == 1
    return dtype.kind in "biuf"


def to_column(values: Array, code: str = "") -> pa.Array:
    """Of any byte order, strides and alignment."""
    if names := values.dtype.names:
        flat = values.reshape(-1)
        fields = [to_column(flat[name]) for name in names]
        return shaped(pa.StructArray.from_arrays(fields, names), values.shape)
    values = np.require(values, values.dtype.newbyteorder("="), ["C", "A"])
    if code:
        return shaped(floats.from_bits(values.reshape(-1), code), values.shape)
    return from_array(values)
