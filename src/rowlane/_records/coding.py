"""Fields, as the kernels that find their codes read them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from rowlane._decode.plan import word
from rowlane._records import cpu_codes
from rowlane._records.codecs.field import Field
from rowlane._records.codecs.sample import from_table
from rowlane._system.memory import Array, address

SPARSE_TABLE = 1 << 13
"""A table with fewer entries can afford so many slots that a search seldom takes a second step."""
_NO_SLOTS = np.array([(0, cpu_codes.EMPTY)] * 2, cpu_codes.SLOT)


class Coding(NamedTuple):
    field: Field
    plain_codes: int
    """How many codes stand for points. The table's follow."""
    dtype: np.dtype[np.generic]


class Codings:
    """It keeps alive what `described` points to."""

    def __init__(self, codings: Iterable[Coding]) -> None:
        each = [_describe(*one) for one in codings]
        self.described = np.array([row for row, _ in each], cpu_codes.Coding.dtype)
        self._kept = [kept for _, kept in each]

    def replacing(self, changes: Mapping[int, Coding]) -> Codings:
        other = Codings(())
        other.described, other._kept = self.described.copy(), self._kept.copy()
        for at, coding in changes.items():
            other.described[at], other._kept[at] = _describe(*coding)
        return other


def _describe(
    field: Field, plain_codes: int, dtype: np.dtype[np.generic]
) -> tuple[tuple[int, ...], object]:
    """A `cpu_codes.Coding`, and what it points to."""
    entries = from_table(field.table, dtype) if len(field.table) else field.table
    to_points, slots = field.to_points(dtype.itemsize), _indexed(entries)
    shift = (field.step & -field.step).bit_length() - 1
    return (
        *((to_points.function, to_points.context) if to_points else (0, 0)),
        field.counts_whole_numbers,
        field.reference,
        word(pow(field.step >> shift, -1, 2**64)),
        shift,
        min(plain_codes, (2**64 - 1) // field.step + 1, 2**63 - 1),
        field.is_verbatim,
        address(slots),
        len(slots).bit_length() - 1,
        word(plain_codes),
        *((True, int(entries[0])) if len(entries) else (False, 0)),
        field.width,
    ), (to_points, slots)


def _indexed(table: Array) -> Array:
    if len(table) == 0:
        return _NO_SLOTS
    table_bits = (len(table) * (8 if len(table) < SPARSE_TABLE else 2)).bit_length()
    slots = np.empty(1 << table_bits, cpu_codes.SLOT)
    cpu_codes.index_table(table, slots, table_bits)
    return slots
