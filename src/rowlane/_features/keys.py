"""Keys: the strings, integers and times that are hashed or given ids."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pyarrow as pa
from pyarrow import types

from rowlane._errors import DataError
from rowlane._features import arrow, cpu
from rowlane._system.memory import Array, frozen
from rowlane._system.recycling import pooled

NULL_ID, UNKNOWN_ID, RESERVED_IDS = range(3)
NULL_KEY, INTEGER_KEY, HUGE_KEY = -1, -2, -3
"""To a step, a key is two words: a text's address and length, or an integer's bits and one of
these. A huge one is beyond int64."""


def key_family(kind: pa.DataType, column: str) -> str:
    """Keys of one family can be compared. Empty for a column that holds only nulls."""
    if arrow.is_text(kind):
        return "text"
    if types.is_integer(kind) or types.is_boolean(kind):
        return "integer"
    if unit := arrow.time_unit(kind):
        return unit.partition("[")[0]
    if types.is_null(kind):
        return ""
    if arrow.is_floating(kind) or types.is_decimal(kind):
        raise DataError(
            f"column {column!r} is {kind}, and floats and decimals cannot be keys. "
            "Cast it to an integer or a string first, as map_batches can."
        )
    raise DataError(f"column {column!r} is {kind}, but keys are strings, integers or times")


def map_keys(keys: pa.Array, function: Callable[[pa.Array], Array], null: int) -> Array:
    """`function(keys)` as int64, with `null` for nulls. It sees a dictionary's values only once."""
    if keys.null_count == len(keys):
        return np.full(len(keys), null, np.int64)
    present = arrow.validity(keys)
    if not types.is_dictionary(keys.type):
        result = function(keys).view(np.int64)
    elif len(keys.dictionary) > len(keys):
        return map_keys(arrow.decoded(keys), function, null)
    else:
        distinct = map_keys(arrow.decoded(keys.dictionary), function, null)
        result = distinct.take(arrow.numbers(keys.indices).astype(np.intp), mode="clip")
    if present is None:
        return result
    # Arithmetic, since scattered nulls would make a branch for each key mispredict.
    return (result - null) * present + null if null else result * present


def hash_keys(keys: pa.Array, seed: int = 0, buckets: int = 0) -> Array:
    """XXH64 of each string's bytes, or of each integer's eight little-endian bytes.

    With `buckets`, it is taken modulo that.
    """
    if not arrow.is_text(keys.type):
        return hash_words(arrow.numbers(keys), seed, buckets)
    out = pooled((len(keys),), np.dtype(np.uint64))
    cpu.hash_texts(*readable_texts(keys), np.uint64(seed), np.uint64(buckets), out)
    return out


def hash_words(integers: Array, seed: int, buckets: int = 0) -> Array:
    out = pooled((len(integers),), np.dtype(np.uint64))
    cpu.hash_integers(as_words(integers), np.uint64(seed), np.uint64(buckets), out)
    return out


def as_words(integers: Array) -> Array:
    """Sign- or zero-extended to 64 bits."""
    return frozen(
        integers.view(np.uint64) if integers.itemsize == 8 else integers.astype(np.uint64)
    )


def readable_texts(keys: pa.Array) -> tuple[Array, Array]:
    """Offsets and bytes, of which there are enough for a kernel to load a word."""
    offsets, data = arrow.text_buffers(keys)
    if len(data) < 8:
        data = np.concatenate([data, np.zeros(8, np.uint8)])
    return frozen(offsets), frozen(data)
