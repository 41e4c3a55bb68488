"""A dataset's columns and their fields, by name."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np
import pyarrow as pa
from pyarrow import types

from rowlane._decode.batch import AnyBatch
from rowlane._errors import DataError, unknown_name
from rowlane._features.arrow import (
    decoded,
    from_numpy,
    is_variable_list,
    numbers,
    plain_type,
    validity_without_nan,
    zero_nulls,
)
from rowlane._features.declared import declared_type, lists_like
from rowlane._features.sparse.column import checked_items, is_sparse

PANDAS_INDEX = "__index_level_"  # a frame gains such a column merely by being shuffled


class Columns:
    """Finds columns by name. "a.b" is a struct's field, unless a column has that very name.

    Of lists of structs it is the lists of that field, which no glob matches.
    """

    def __init__(
        self,
        schema: pa.Schema,
        unmatched: Collection[str] = (),
        unavailable: Mapping[str, str] | None = None,
        others: Callable[[], Columns] | None = None,
        partly_integers: Collection[str] = (),
    ) -> None:
        """No glob matches the `unmatched` columns, and each `unavailable` one raises its error.

        The `others` are asked for names that the schema lacks. The `partly_integers` are floats
        that some files store as integers.
        """
        self._unmatched, self._unavailable, self._others = unmatched, unavailable or {}, others
        self._partly_integers = partly_integers
        self._float_keys: dict[str, bool] = {}
        """Floats that are read as keys: as integers, or else as nothing but nulls."""
        self.remarks: dict[str, str] = {}
        """What errors about a column's type should add."""
        self.nan_is_null = False
        """For features that are first resolved against them."""
        self._found: dict[str, tuple[tuple[str, ...], pa.DataType]] = {}
        self._ambiguous: set[tuple[str, ...]] = set()
        self._in_lists: set[tuple[str, ...]] = set()
        for field in schema:
            seen: set[tuple[str, ...]] = set()
            for path, kind, is_in_lists in _nested((field.name,), declared_type(field)):
                name = ".".join(path)
                if is_in_lists:
                    self._in_lists.add(path)
                self._ambiguous |= {path} & seen
                seen.add(path)
                if len(path) == 1 or name not in self._found:
                    self._found[name] = path, kind

    def __contains__(self, name: str) -> bool:
        return name in self._found

    def __iter__(self) -> Iterator[str]:
        return (name for name, (path, _) in self._found.items() if path not in self._in_lists)

    def for_globs(self) -> Iterator[str]:
        for name in self:
            if name not in self._unmatched and not name.startswith(PANDAS_INDEX):
                yield name

    def path(self, name: str) -> tuple[str, ...]:
        if name not in self._found:
            self._find_elsewhere(name)
        path = self._found[name][0]
        if path[0] in self._unavailable:
            raise DataError(self._unavailable[path[0]])
        if self._ambiguous and any(path[:stop] in self._ambiguous for stop in range(len(path) + 1)):
            raise DataError(
                f"{name!r} is ambiguous, since fields of a struct share a name. Rename one."
            )
        return path

    def _find_elsewhere(self, name: str) -> None:
        for own in name, name.partition(".")[0]:
            if own in self._unavailable:
                raise DataError(self._unavailable[own])
        if self._others is None:
            raise unknown_name("column", name, self._found)
        others = self._others()
        self._unmatched = {*self._unmatched, name}
        self._found = {**self._found, name: (others.path(name), others.type(name))}

    def as_keys(self) -> Columns:
        """With the floats that pandas made of integers with a null turned back."""
        return self._with_float_keys(dict.fromkeys(self._partly_integers, True))

    def with_nan_keys(self, name: str, *, are_integers: bool) -> Columns:
        """For a column of keys that is floats only because NaN stands for its nulls."""
        is_float = types.is_floating(self.type(name))
        return self._with_float_keys({name: are_integers} if is_float else {})

    def _with_float_keys(self, more: dict[str, bool]) -> Columns:
        if not more:
            return self
        keys = copy.copy(self)
        keys._float_keys = self._float_keys | more
        return keys

    def type(self, name: str) -> pa.DataType:
        self.path(name)
        if name in self._float_keys:
            return pa.int64() if self._float_keys[name] else pa.null()
        return self._found[name][1]

    def select(self, batch: AnyBatch, name: str) -> pa.Array:
        top, *inner = self.path(name)
        array = batch.column(top)
        for field in inner:
            array = _field_of(array, field)
        if is_sparse(array.type):
            checked_items(array, f"column {name!r}")
        if name in self._float_keys:
            return _keys_in_floats(array, name, are_integers=self._float_keys[name])
        return array


def _keys_in_floats(array: pa.Array, name: str, *, are_integers: bool) -> pa.Array:
    present = validity_without_nan(array)
    floats = zero_nulls(numbers(array), present)
    exact = 2.0 ** (np.finfo(floats.dtype).nmant + 1)  # a greater one may have been rounded
    is_key = (np.abs(floats) < exact) & (floats.round() == floats)
    if (is_other := (~is_key | (not are_integers)) & (True if present is None else present)).any():
        raise DataError(
            f"column {name!r} holds {floats[is_other][0]}, and such floats cannot be its keys. "
            "Cast it to the type of its other keys."
        )
    return from_numpy(floats.astype(np.int64), present) if are_integers else pa.nulls(len(array))


def _nested(
    path: tuple[str, ...], kind: pa.DataType
) -> Iterator[tuple[tuple[str, ...], pa.DataType, bool]]:
    """A column and the fields within it, each with its type and whether it lies in lists."""
    yield path, kind, False
    plain = plain_type(kind)
    if types.is_struct(plain):
        for field in plain:
            yield from _nested((*path, field.name), declared_type(field))
    elif is_variable_list(plain) or types.is_fixed_size_list(plain):
        _, *fields = _nested(path, plain.value_type)
        yield from ((inner, lists_like(plain, items), True) for inner, items, _ in fields)


def _field_of(array: pa.Array, name: str) -> pa.Array:
    kind = (array := decoded(array)).type
    if types.is_struct(kind):
        return array.flatten()[kind.get_field_index(name)]  # adds the parent's nulls
    items, buffers = _field_of(array.values, name), array.buffers()[: kind.num_buffers]
    return pa.Array.from_buffers(
        lists_like(kind, items.type), len(array), buffers, offset=array.offset, children=[items]
    )
