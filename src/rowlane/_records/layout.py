"""How values lie in a record.

A field stores a code of `width` bits for each value. The last `len(table)` codes stand for the
table's entries, and the others for `reference + code * step`, which `scaled` then divides by a
power of ten. So `dict` is the case where the table takes every code, and `raw` where nothing is
taken from a value.
"""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rowlane._errors import FormatError
from rowlane._features.specs import DTYPES, Feature, Lists, Stack
from rowlane._system.memory import Array
from rowlane._torch.tensors import storage_dtype

CODECS = ("raw", "for", "dict", "scaled")
MAX_WIDTH = 57  # a wider code could span nine bytes
MAX_EXPONENT = 18
BULK_BYTES = 32
NO_TABLE = np.empty(0, np.uint64)

RECORDS = "records"


def width_for(codes: int) -> int:
    return max(codes - 1, 0).bit_length()


@dataclass(frozen=True, eq=False)
class Field:
    codec: str
    width: int
    reference: int = 0
    step: int = 1
    exponent: int = 0
    table: Array = dataclasses.field(default_factory=lambda: NO_TABLE)
    """The bits of values, as uint64. Outside `dict`, all but the first are rare."""

    @property
    def first_table_code(self) -> int:
        return 0 if self.codec == "dict" else 2**self.width - len(self.table)

    def plus(self, amount: int) -> Field:
        """For a list's start: the field whose codes stand for integers greater by `amount`."""
        table = self.table + np.uint64(amount)
        return dataclasses.replace(self, reference=self.reference + amount, table=table)


class FieldGroup(NamedTuple):
    """The fields that make one output array: a stack's columns, or one field of `count` values."""

    feature: str
    dtype: str
    shape: tuple[int, ...]
    count: int  # type: ignore[assignment]
    fields: tuple[Field, ...] = ()

    @property
    def item_size(self) -> int:
        return storage_dtype(self.dtype).itemsize

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.item_size

    @property
    def field_count(self) -> int:
        return math.prod(self.shape) // self.count if self.count != 0 else 1

    @property
    def is_bulk(self) -> bool:
        """Whether a row is one long run of raw bytes, which is copied and not unpacked."""
        return self.row_bytes >= BULK_BYTES and all(field.codec == "raw" for field in self.fields)


class Record:
    """Places groups one after another, the bulk ones last. Raw fields begin on a byte."""

    def __init__(self, groups: list[FieldGroup]) -> None:
        self.groups = groups
        self.starts: dict[str, list[int]] = {}
        """For each group's feature, the first bit of each field."""
        bit = self.packed_size = 0
        for group in sorted(groups, key=lambda group: group.is_bulk):
            self.starts[group.feature] = []
            for field in group.fields:
                bit += -bit % 8 if field.codec == "raw" else 0
                self.starts[group.feature].append(bit)
                bit += field.width * group.count
            if not group.is_bulk:
                self.packed_size = -(-bit // 8)
        self.size = -(-bit // 8)


def groups_of(features: Mapping[str, Feature]) -> dict[str, list[FieldGroup]]:
    """The groups of each section, still without their fields.

    In the records a ragged feature is (start, length). Its items are the records of its own heap.
    """
    sections: dict[str, list[FieldGroup]] = {RECORDS: []}
    for name, feature in features.items():
        shape = feature.shape or ()
        count = 1 if isinstance(feature, Stack) else math.prod(shape)
        group = FieldGroup(name, str(feature.dtype), shape, count)
        if isinstance(feature, Lists):
            sections[f"heap.{len(sections) - 1}"] = [group]
            group = FieldGroup(name, "int64", (2,), 1)
        sections[RECORDS].append(group)
    return sections


def _fields(sections: Mapping[str, Record]) -> Iterator[Field]:
    return (
        field for record in sections.values() for group in record.groups for field in group.fields
    )


def serialize(sections: Mapping[str, Record]) -> tuple[str, bytes]:
    """All fields as JSON, in the order of `groups_of`, and their tables end to end."""
    fields = list(_fields(sections))
    described = [{**vars(field), "table": len(field.table)} for field in fields]
    tables = np.concatenate([NO_TABLE, *(field.table for field in fields)])
    return json.dumps(described, separators=(",", ":")), tables.tobytes()


def parse(
    features: Mapping[str, Feature], text: str, tables: Array, origin: str
) -> dict[str, Record]:
    """The inverse of `serialize`. It raises a builtin error for anything unsafe to unpack."""
    described, rest = json.loads(text)[::-1], tables.copy().view(np.uint64)
    sections = {}
    for section, groups in groups_of(features).items():
        filled = []
        for group in groups:
            if group.dtype not in DTYPES or not all(type(n) is int and n >= 0 for n in group.shape):
                raise ValueError("a feature has no valid type")
            fields = []
            for _ in range(group.field_count):
                members = described.pop()
                if members["codec"] not in CODECS:
                    raise FormatError(
                        f"{origin} uses the codec {members['codec']!r}, which this release does "
                        "not know. Upgrade rowlane, or pack the data again."
                    )
                _check(members, group, len(rest))
                table, rest = rest[: members["table"]], rest[members["table"] :]
                fields.append(Field(**{**members, "table": table}))
            filled.append(group._replace(fields=tuple(fields)))
        sections[section] = Record(filled)
    if described or len(rest):
        raise ValueError("there are more fields than features")
    return sections


def _check(members: dict[str, Any], group: FieldGroup, table_room: int) -> None:
    codec, width, entries = members["codec"], members["width"], members["table"]
    is_safe = (
        all(type(value) is int for name, value in members.items() if name != "codec")
        and (width == 8 * group.item_size if codec == "raw" else 0 <= width <= MAX_WIDTH)
        and (codec == "dict") <= entries <= min(2**width * (codec != "raw"), table_room)
        and (codec != "scaled" or group.dtype in ("float32", "float64"))
        and 0 <= members["exponent"] <= MAX_EXPONENT
        and -(2**63) <= members["reference"] < 2**63
        and 0 < members["step"] < 2**63
    )
    if not is_safe:
        raise ValueError("a field is out of range")
