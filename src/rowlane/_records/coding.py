"""Fields, as the kernels that find their codes read them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rowlane._decode.plan import word
from rowlane._records import cpu
from rowlane._records.codecs.field import Field
from rowlane._system.memory import Array, address, frozen

SPARSE_TABLE = 1 << 13
"""A table with fewer entries can afford so many slots that a search seldom takes a second step."""
_NO_SLOTS = np.array([(0, cpu.EMPTY)] * 2, cpu.SLOT)


class Coding(NamedTuple):
    field: Field
    plain_codes: int
    """How many codes stand for points. The table's follow."""
    item_size: int


class Codings:
    """It keeps alive what `described` points to."""

    def __init__(self, codings: Iterable[Coding]) -> None:
        self._kept: list[object] = []
        self.described = np.array([self._describe(*one) for one in codings], cpu.CODING)

    def _describe(self, field: Field, plain_codes: int, item_size: int) -> tuple[int, ...]:
        to_points, slots = field.to_points(item_size), _indexed(field.table)
        self._kept += to_points, slots
        shift = (field.step & -field.step).bit_length() - 1
        return (
            *((to_points.function, to_points.context) if to_points else (0, 0)),
            field.reference,
            word(pow(field.step >> shift, -1, 2**64)),
            shift,
            min(plain_codes, (2**64 - 1) // field.step + 1, 2**63 - 1),
            word(256**item_size - 1),
            field.is_verbatim,
            address(slots),
            len(slots).bit_length() - 1,
            word(plain_codes),
            word(int(field.table[0])) if len(field.table) else 0,
            field.width,
        )


def _indexed(table: Array) -> Array:
    if len(table) == 0:
        return _NO_SLOTS
    table_bits = (len(table) * (8 if len(table) < SPARSE_TABLE else 2)).bit_length()
    slots = np.full(2 << table_bits, cpu.EMPTY).view(cpu.SLOT)
    cpu.index_table(frozen(table.view(np.int64)), address(slots), table_bits)
    return slots
