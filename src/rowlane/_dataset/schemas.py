"""One schema for several readers. A column that cannot be in it troubles only those who ask."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

import pyarrow as pa
from pyarrow import types

from rowlane._features import arrow
from rowlane._features.widen import widen
from rowlane._formats import Reader
from rowlane._formats.reader import Request, with_plain_layouts

_FIRST_LOOK_ROWS = 1024


def unite(readers: Sequence[Reader]) -> tuple[pa.Schema, dict[str, str]]:
    """The schema, and the error for each of its columns that is unavailable."""
    fields: dict[str, pa.Field] = {}
    holders: dict[str, dict[pa.DataType, list[Reader]]] = collections.defaultdict(dict)
    required: collections.Counter[str] = collections.Counter()
    unavailable: dict[str, str] = {}
    for _, run in itertools.groupby(readers, lambda one: id(one.schema)):  # shards may share one
        alike = list(run)
        for name, count in collections.Counter(alike[0].schema.names).items():
            if count > 1:
                unavailable[name] = (
                    f"{alike[0].name!r} has {count} columns named {name!r}. Rename them."
                )
        for reader in alike:
            unavailable |= reader.unavailable
        for field in alike[0].schema:
            fields.setdefault(field.name, field)
            holders[field.name].setdefault(with_plain_layouts(field.type), []).extend(alike)
            required[field.name] += 0 if field.nullable else len(alike)
    for name, kinds in holders.items():
        if len(kinds) > 1 and (arrays := _arrays_with_rows(name, kinds)):
            kinds = arrays | {kind: own for kind, own in kinds.items() if not _are_arrays(own)}
            if (unlike := _unlike_shapes(name, arrays)) is not None:
                unavailable.setdefault(name, unlike)
        common = None if name in unavailable and len(kinds) > 1 else _common(kinds)
        if common is None and name not in unavailable:
            # Writers guess the type of a column without values, and pandas makes floats of
            # integers with a null.
            telling = _with_values(name, kinds)
            common = _common(telling or [next(iter(kinds))], checked=True)
            if common is None:
                unavailable[name] = _conflict(name, telling)
        is_nullable = common is None or types.is_null(common) or required[name] < len(readers)
        kind = pa.null() if common is None else common  # a struct without fields is false
        fields[name] = fields[name].with_nullable(is_nullable).with_type(kind)
    return pa.schema(fields.values(), readers[0].schema.metadata), unavailable


def partly_integers(schema: pa.Schema, readers: Sequence[Reader]) -> set[str]:
    """The columns of floats in which some file has integers."""
    floats = {field.name for field in schema if types.is_floating(field.type)}
    return {
        field.name
        for reader in readers
        for field in (reader.schema if floats else ())
        if field.name in floats
        and (field.name in reader.integers or types.is_integer(arrow.plain_type(field.type)))
    }


def _common(kinds: Collection[pa.DataType], *, checked: bool = False) -> pa.DataType | None:
    common = pa.null()
    # Floats first: uint32 and int32 fit a double, but their own common type does not.
    for one in sorted(kinds, key=lambda one: not arrow.is_floating(one)):
        if (common := widen(common, one, checked=checked)) is None:
            break
    return common


def _are_arrays(readers: Sequence[Reader]) -> bool:
    return all(reader.has_shapes for reader in readers)


def _arrays_with_rows(
    name: str, kinds: Mapping[pa.DataType, Sequence[Reader]]
) -> dict[pa.DataType, list[Reader]]:
    """NumPy guesses both the type and the shape of an array without rows."""
    found = {
        kind: [
            one
            for one in readers
            if one.has_shapes and name not in one.unavailable and one.holding([name]).part_rows
        ]
        for kind, readers in kinds.items()
    }
    return {kind: readers for kind, readers in found.items() if readers}


def _unlike_shapes(name: str, kinds: Mapping[pa.DataType, Sequence[Reader]]) -> str | None:
    known: dict[str, tuple[tuple[int, ...], Reader]] = {}
    for kind, (other, *_) in kinds.items():
        for path, other_shape in _shapes(name, kind):
            shape, one = known.setdefault(path, (other_shape, other))
            if shape != other_shape:
                return (
                    f"column {path!r} has rows of shape {shape} in {one.name!r} but {other_shape} "
                    f"in {other.name!r}. Shards may differ only in their first axis: open these "
                    "apart."
                )
    return None


def _shapes(name: str, kind: pa.DataType) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Of a column, and of its fields."""
    element, shape = arrow.element_type(kind)
    yield name, shape
    for field in element if types.is_struct(element) else ():
        yield from _shapes(f"{name}.{field.name}", field.type)


def _with_values(
    name: str, kinds: Mapping[pa.DataType, Sequence[Reader]]
) -> dict[pa.DataType, Reader]:
    """For each type that is more than a guess, a file that shows so."""
    found = {
        kind: next((reader for reader in readers if _has_values(reader, name)), None)
        for kind, readers in kinds.items()
    }
    return {kind: reader for kind, reader in found.items() if reader is not None}


def _has_values(reader: Reader, name: str) -> bool:
    reader, request = reader.holding([name]), Request([name], batch_rows=_FIRST_LOOK_ROWS)
    parts = (part for part, rows in enumerate(reader.part_rows) if rows)
    batches = (batch for part in parts for batch in reader.read(part, request))
    return any(_holds_values(batch.column(name)) for batch in batches)


def _holds_values(array: pa.Array) -> bool:
    if isinstance(array.type, arrow.CompactType):
        return array.null_count < len(array)
    while arrow.is_variable_list((array := arrow.decoded(array)).type):
        array = array.flatten()
    return array.null_count < len(array)


def _conflict(name: str, kinds: Mapping[pa.DataType, Reader]) -> str:
    *earlier, last = kinds
    if _common(earlier, checked=True) is None:
        return _conflict(name, {kind: kinds[kind] for kind in earlier})
    other = next((one for one in earlier if widen(one, last, checked=True) is None), earlier[0])
    return (
        f"column {name!r} is {arrow.type_name(other)} in {kinds[other].name!r} but "
        f"{arrow.type_name(last)} in {kinds[last].name!r}, and no type holds both. Write the files "
        "with one type, or open them apart."
    )
