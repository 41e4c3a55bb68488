"""A feature's fill, cast and look-up, as further steps of the plan that decodes its column.

`encode.py` states the rules. This gives the same bits where it can, and otherwise nothing.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from pyarrow import types

from rowlane._decode import plan
from rowlane._decode.batch import PlannedBatch
from rowlane._decode.columns import TEXTS, Coded, Numbers, Planned, all_of, validity
from rowlane._decode.nested import FixedLists, Struct
from rowlane._decode.plan import DecodeStep
from rowlane._decode.run import ChunkPlan, OutputColumn, unfused
from rowlane._errors import DataError
from rowlane._features import arrow
from rowlane._features.arrow import Columns
from rowlane._features.cast import cast, is_float
from rowlane._features.specs import Column, Hashed, Leaf, RowIndex, Valid, Vocab
from rowlane._system.memory import Array, bits

Casts: TypeAlias = tuple[DecodeStep, ...]
ToIds: TypeAlias = Callable[[Any, pa.Array], Array]

_FEATURES_A_DICTIONARY = 8


def job(
    leaf: Leaf, dtype: str, batch: PlannedBatch, columns: Columns, to_ids: ToIds
) -> OutputColumn | None:
    """`to_ids(leaf, keys)` is the rule of a vocabulary or hash."""
    if isinstance(leaf, RowIndex):
        return None
    column = _field(batch, columns.path(leaf.column))
    if column is None:
        return None
    if isinstance(leaf, Valid):
        return _presence(column, dtype)
    pieces = _elements(column.pieces(), leaf.shape or ())
    if isinstance(leaf, Column):
        is_plain = pieces and all(type(piece) is Numbers for _, piece in pieces)
        return _numbers(leaf, pieces) if is_plain and leaf.dtype == dtype else None
    if pieces and all(type(piece) is Coded and piece.type in TEXTS for _, piece in pieces):
        with batch.blame(leaf.column):
            return _ids(leaf, dtype, pieces, to_ids)
    return None


def _field(batch: PlannedBatch, path: Sequence[str]) -> Planned | None:
    column = batch.columns[path[0]]
    for name in path[1:]:
        if not isinstance(column, Struct) or not _has_no_nulls(column.valid):
            return None
        column = column.fields[column.type.get_field_index(name)]
    return column if isinstance(column, Planned) else None


def _has_no_nulls(valid: Planned | None) -> bool:
    flags = None if valid is None else all_of(Numbers, valid)
    return valid is None or (
        flags is not None and all(one.values.constant == 1 for _, one in flags)
    )


def _elements(
    pieces: Sequence[tuple[int, Any]], shape: tuple[int, ...]
) -> Sequence[tuple[int, Any]]:
    """What lies inside fixed-size lists, if none of them is null."""
    for size in shape:
        if not all(type(one) is FixedLists and _has_no_nulls(one.valid) for _, one in pieces):
            return []
        pieces = [
            (start * size + inner, items)
            for start, lists in pieces
            for inner, items in lists.items.pieces()
        ]
    return pieces


def _presence(column: Planned, dtype: str) -> OutputColumn | None:
    pieces, casts = all_of(Numbers, column), _casts(np.dtype(bool), dtype)
    if pieces is None or casts is None:
        return None
    return OutputColumn([ChunkPlan(start, validity(piece)) for start, piece in pieces], casts)


def _numbers(leaf: Column, pieces: Sequence[tuple[int, Numbers]]) -> OutputColumn | None:
    kind, source, dtype = pieces[0][1].type, pieces[0][1].dtype, str(leaf.dtype)
    if types.is_decimal(kind):
        casts = _decimal_casts(kind.precision, kind.scale, dtype)
    elif leaf.unit and (leaf.unit != arrow.time_unit(kind) or types.is_date64(kind)):
        casts = None
    else:
        casts = _casts(source, dtype)
    if casts is None:
        return None
    # By its text, since 0.0 and -0.0 are one key.
    fill = _fill_bits(leaf.fill, repr(leaf.fill), dtype)
    return OutputColumn(
        [ChunkPlan(start, one.values, one.valid) for start, one in pieces], casts, fill
    )


@functools.lru_cache(256)
def _fill_bits(fill: float | None, text: str, dtype: str) -> int | None:
    if fill is None and not is_float(dtype):
        return None
    value = cast(np.array([math.nan if fill is None else fill]), dtype, "the fill")
    return plan.word(int(bits(value)[0]))


@functools.cache
def _casts(source: np.dtype[Any], dtype: str) -> Casts | None:
    if source.name == dtype:
        return ()
    if dtype in ("float16", "bfloat16") or source.name == "float16":
        return None
    target = np.dtype(dtype)
    if source.kind == "f":
        return (DecodeStep(plan.RESIZE, target.itemsize),) if target.kind == "f" else None
    is_huge = source.name == "uint64"  # a lane shows its upper half as negative
    if target.kind == "f":
        return (DecodeStep(plan.TO_FLOAT, target.itemsize, a=is_huge),)
    if np.can_cast(source, target):
        return ()
    low, high = (0, 1) if target.kind == "b" else (np.iinfo(target).min, np.iinfo(target).max)
    return (DecodeStep(plan.CHECK, a=0 if is_huge else low, b=min(high, 2**63 - 1)),)


@functools.cache
def _decimal_casts(precision: int, scale: int, dtype: str) -> Casts | None:
    rounding = _casts(np.dtype(np.float64), dtype)
    if rounding is None or precision > 15 or not 0 <= scale <= 22:  # else a side is not exact
        return None
    return (
        DecodeStep(plan.TO_FLOAT, 8),
        DecodeStep(plan.DIVIDE, a=plan.float_bits(10.0**scale, 8)),
        *rounding,
    )


def _ids(
    leaf: Vocab | Hashed, dtype: str, pieces: Sequence[tuple[int, Coded]], to_ids: ToIds
) -> OutputColumn | None:
    """Each distinct string gets its id once. The rows only look that up."""
    casts, looked_up = _casts(np.dtype(np.int64), dtype), []
    for start, piece in pieces:
        if (found := piece.derived.get(leaf)) is None:
            dictionary = piece.dictionary
            with dictionary.lock:
                if (table := dictionary.derived.get(leaf, False)) is False:
                    with unfused(leaf.column):
                        table = _table(leaf, dictionary.array, to_ids)
                    _remember(dictionary.derived, leaf, table)
            if table is None:
                return None
            found = _remember(piece.derived, leaf, plan.looked_up(piece.codes, table))
        looked_up.append(ChunkPlan(start, found, piece.valid))
    takes_nulls = isinstance(leaf, Hashed) or leaf.reserve
    return None if casts is None else OutputColumn(looked_up, casts, 0 if takes_nulls else None)


def _table(leaf: Vocab | Hashed, keys: pa.Array, to_ids: ToIds) -> plan.DecodePlan | None:
    try:
        return plan.from_array(to_ids(dataclasses.replace(leaf, shape=()), keys))
    except DataError:  # a value without an id, which the rows that are read may never use
        return None


def _remember(derived: dict[object, Any], leaf: Leaf, value: Any) -> Any:
    if len(derived) >= _FEATURES_A_DICTIONARY:
        derived.clear()
    derived[leaf] = value
    return value
