"""Where fields lie in a record, and how a pack saves them."""

from __future__ import annotations

import copy
import json
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rowlane._compile.vector import CACHE_LINE
from rowlane._errors import FormatError
from rowlane._features.cast import DTYPES
from rowlane._features.kinds.base import Feature
from rowlane._features.kinds.sparse import has_sparse
from rowlane._features.strings import ARROW_TYPES
from rowlane._records.codecs import CODECS
from rowlane._records.codecs.field import Field, require
from rowlane._system.memory import Array
from rowlane._torch.tensors import storage_dtype

BULK_BYTES = 32
RECORDS = "records"
UNUSED_NUMBERS = {"reference": 0, "step": 1, "exponent": 0}
"""Version 1 saves these for every field, even if its codec has no use for them."""


class FieldGroup(NamedTuple):
    """The fields that make one output array: a stack's columns, or one field of `count` values."""

    feature: str
    dtype: str
    shape: tuple[int, ...]
    count: int  # type: ignore[assignment]
    fields: tuple[Field, ...] = ()
    by_column: bool = False
    """Whether it is a matrix that has a field for each column, as only a stack does otherwise."""

    def with_columns(self, fields: tuple[Field, ...]) -> FieldGroup:
        return self._replace(count=1, fields=fields, by_column=True)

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
        """Whether a row is one long run of its own bytes, which is copied and not unpacked."""
        return self.row_bytes >= BULK_BYTES and all(field.is_verbatim for field in self.fields)


class Record:
    """Places groups one after another, the bulk ones last. Verbatim fields begin on a byte."""

    def __init__(self, groups: list[FieldGroup]) -> None:
        self.groups = groups
        self.starts: dict[str, list[int]] = {}
        """For each group's feature, the first bit of each field."""
        bit = self.packed_size = 0
        for group in sorted(groups, key=lambda group: group.is_bulk):
            self.starts[group.feature] = []
            for field in group.fields:
                if field.is_verbatim:
                    bit = (bit + 7) // 8 * 8
                self.starts[group.feature].append(bit)
                bit += field.width * group.count
            if not group.is_bulk:
                self.packed_size = (bit + 7) // 8
        self.size = (bit + 7) // 8

    def with_groups(self, groups: list[FieldGroup]) -> Record:
        """Some of the groups, or others in their places. No bit moves."""
        record = copy.copy(self)
        record.groups, record.starts, record.packed_size = groups, {}, 0
        for group in groups:
            starts = record.starts[group.feature] = self.starts[group.feature]
            if len(starts) != len(group.fields):  # an array's one field has become many
                width = group.fields[0].width
                starts = [starts[0] + at * width for at in range(len(group.fields))]
                record.starts[group.feature] = starts
            if not group.is_bulk:
                stop = (starts[-1] + group.fields[-1].width * group.count + 7) // 8
                record.packed_size = max(record.packed_size, stop)
        return record

    @property
    def fields(self) -> list[Field]:
        return [field for group in self.groups for field in group.fields]


def needed_bytes(records: Sequence[Record]) -> list[range]:
    """Those that hold a field of any of these layouts. Gaps within a cache line are bridged."""
    each = {
        (starts[0] // 8, (starts[-1] + group.fields[-1].width * group.count + 7) // 8)
        for record in records
        for group in record.groups
        if (starts := record.starts[group.feature])
    }
    merged: list[range] = []
    for start, stop in sorted(each):
        if merged and start < merged[-1].stop + CACHE_LINE:
            merged[-1] = range(merged[-1].start, max(stop, merged[-1].stop))
        elif start < stop:
            merged.append(range(start, stop))
    return merged or [range(1)]


def groups_of(features: Mapping[str, Feature]) -> dict[str, list[FieldGroup]]:
    """The groups of each section, still without their fields.

    In the records a ragged feature is (start, length). Its items are the records of its own heap.
    """
    sections: dict[str, list[FieldGroup]] = {RECORDS: []}
    for name, feature in features.items():
        shape = feature.shape or ()
        count = 1 if feature.is_stacked else math.prod(shape)
        group = FieldGroup(name, str(feature.dtype), shape, count)
        if feature.is_ragged:
            sections[f"heap.{len(sections) - 1}"] = [group]
            group = FieldGroup(name, "int64", (2,), 1)
        sections[RECORDS].append(group)
    return sections


def selected(
    sections: Mapping[str, Record], features: Mapping[str, Feature]
) -> tuple[dict[str, Record], dict[str, str]]:
    """The layout of just these features, and which of the `sections` each of its own is."""
    groups = {group.feature: group for group in sections[RECORDS].groups}
    heaps = {one.groups[0].feature: name for name, one in sections.items() if name != RECORDS}
    names = {
        name: RECORDS if name == RECORDS else heaps[own[0].feature]
        for name, own in groups_of(features).items()
    }
    records = sections[RECORDS].with_groups([groups[name] for name in features])
    return {name: sections[old] for name, old in names.items()} | {RECORDS: records}, names


def most_string_bytes(sections: Mapping[str, Record]) -> int:
    """What the lengths of a record's strings could add up to, which is under twice the longest."""
    groups = {group.feature: group for group in sections[RECORDS].groups}
    heaps = (one for name, record in sections.items() if name != RECORDS for one in record.groups)
    return sum(
        1 << groups[one.feature].fields[1].width for one in heaps if one.dtype in ARROW_TYPES
    )


def tables_of(sections: Mapping[str, Record]) -> bytes:
    """Of all fields, end to end."""
    return b"".join([one.table.tobytes() for record in sections.values() for one in record.fields])


def fields_text(sections: Mapping[str, Record]) -> str:
    """All fields as JSON, in the order of `groups_of`."""
    saved: list[object] = []
    for record in sections.values():
        for group in record.groups:
            own = list(map(_saved, group.fields))
            saved += [own] if group.by_column else own
    return json.dumps(saved, separators=(",", ":"))


def version_for(sections: Mapping[str, Record], features: Mapping[str, Feature]) -> int:
    """The earliest version of the format that can say this."""
    if has_sparse(features):
        return 3
    groups = (group for record in sections.values() for group in record.groups)
    return 2 if any(one.by_column or one.dtype in ARROW_TYPES for one in groups) else 1


def _saved(field: Field) -> dict[str, str | int]:
    own = {name: getattr(field, name) for name in field.saved_numbers}
    numbers = {"width": field.width, **UNUSED_NUMBERS, **own, "table": len(field.table)}
    return {"codec": field.codec, **numbers}


def parse(
    features: Mapping[str, Feature], text: str, tables: Array, origin: str
) -> dict[str, Record]:
    """From `fields_text` and `tables_of`. What is unsafe to unpack raises a builtin error."""
    unread, unread_tables = json.loads(text)[::-1], tables.copy().view(np.uint64)
    sections = {}
    for section, groups in groups_of(features).items():
        filled = []
        for group in groups:
            is_known = group.dtype in DTYPES or (group.dtype in ARROW_TYPES and section != RECORDS)
            if not is_known or not all(type(n) is int and n >= 0 for n in group.shape):
                raise ValueError("a feature has no valid type")
            by_column = section == RECORDS and group.count > 1 and isinstance(unread[-1], list)
            saved = unread.pop() if by_column else [unread.pop() for _ in range(group.field_count)]
            if by_column and (len(saved),) != group.shape:
                raise ValueError("a matrix has more or fewer fields than columns")
            fields = []
            for one in saved:
                fields.append(_restored(one, unread_tables, origin))
                fields[-1].check(storage_dtype(group.dtype))
                unread_tables = unread_tables[len(fields[-1].table) :]
            own = tuple(fields)
            filled.append(group.with_columns(own) if by_column else group._replace(fields=own))
        sections[section] = Record(filled)
    if unread or len(unread_tables):
        raise ValueError("there are more fields than features")
    return sections


def _restored(saved: Mapping[str, object], tables: Array, origin: str) -> Field:
    """A field, whose table is at the start of `tables`."""
    if (kind := CODECS.get(str(saved["codec"]))) is None:
        raise FormatError(
            f"{origin} uses the codec {saved['codec']!r}, which this release does not know. "
            "Upgrade rowlane, or pack the data again."
        )
    numbers = {name: value for name, value in saved.items() if type(value) is int}
    own = {name: numbers[name] for name in ("width", *kind.saved_numbers)}
    field = kind(**own, table=tables[: numbers["table"]])
    require(numbers.keys() == saved.keys() - {"codec"} and _saved(field) == saved, "saved form")
    return field
