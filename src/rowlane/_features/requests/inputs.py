"""Finds a leaf's values in a request, in Python. This is where a wrong one is named."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias, cast

import numpy as np
import pyarrow as pa

from rowlane._errors import ArgumentTypeError, DataError
from rowlane._features import arrow
from rowlane._features.kinds.base import Feature, Leaf
from rowlane._features.kinds.lists import Lists
from rowlane._features.requests.forms import Form, is_null
from rowlane._features.sparse.matrices import Matrix, is_matrix
from rowlane._system.memory import Array
from rowlane._torch.tensors import is_tensor

Row: TypeAlias = Mapping[str, object]
Request: TypeAlias = Row | Sequence[Row]

_NEVER_NULL, _NUMPY = (str, int, list), (np.ndarray, np.generic)
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 80


def rows_of(request: Request) -> Sequence[Row]:
    if type(request) is dict:
        return [request]
    rows = [request] if isinstance(request, Mapping) else request
    for row in rows if isinstance(rows, list | tuple) else [None]:
        if type(row) is not dict and not isinstance(row, Mapping):
            raise ArgumentTypeError(
                f"a request is a dict or a list of dicts, not {_SHORT.repr(request)}. "
                "For a table, use rl.open(table).read(features)."
            )
    return rows


class Input(NamedTuple):
    name: str
    form: Form
    depth: int
    """Of lists around each value."""
    nan_is_null: bool

    @classmethod
    def of(cls, feature: Feature, leaf: Leaf, name: str) -> Input:
        is_listed = isinstance(feature, Lists) and name in feature.names
        return cls(name, leaf.form, is_listed + len(leaf.shape or ()), bool(leaf.nan_is_null))

    @property
    def needs_python(self) -> bool:
        return self.form.needs_python or "." in self.name

    def plain(self, row: Row, number: int) -> object:
        """`number` is the row's."""
        return self._plain(self._found(row, self.name, number), self.depth, number)

    def _found(self, within: object, path: str, number: int) -> object:
        if type(within) is not dict and not isinstance(within, Mapping):
            if isinstance(within, list | tuple | np.ndarray):
                return [self._found(item, path, number) for item in within]
            if is_null(within, self.nan_is_null):
                return None
            raise self._error(within, number, TypeError(f"is not a dict with the key {path!r}"))
        if path in within or "." not in path:
            return within.get(path)
        outer = path
        while outer and outer not in within:
            outer = outer.rpartition(".")[0]
        return self._found(within[outer], path[len(outer) + 1 :], number) if outer else None

    def _plain(self, value: object, depth: int, number: int) -> object:
        if type(value) not in _NEVER_NULL:
            value = _unwrapped(self._dense(value, depth, number) if is_matrix(value) else value)
            if is_null(value, self.nan_is_null):
                return None
        if not depth:
            try:
                return self.form.plain(value, self.nan_is_null)
            except (TypeError, ValueError) as error:
                raise self._error(value, number, error) from None
        if not isinstance(value, list | tuple):
            raise self._error(value, number, TypeError("is not a list"))
        return [self._plain(item, depth - 1, number) for item in value]

    def _dense(self, row: object, depth: int, number: int) -> Array:
        """A row of one of SciPy's matrix classes is still a matrix."""
        try:
            matrix = Matrix(row, f"in row {number} of the request, {self.name!r}")
            if len(matrix.shape) > depth and len(matrix) != 1:
                raise TypeError("is not one row")
            return matrix.dense()[0] if len(matrix.shape) > depth else matrix.dense()
        except TypeError as error:
            raise self._error(row, number, error) from None

    def _error(self, value: object, number: int, reason: Exception) -> Exception:
        is_vast = isinstance(value, int) and value.bit_length() > 4096  # too long even to print
        shown = "an enormous integer" if is_vast else _SHORT.repr(value)
        kind = ArgumentTypeError if isinstance(reason, TypeError) else DataError
        return kind(f"in row {number} of the request, {self.name!r} holds {shown}, which {reason}")

    def column(self, values: list[object]) -> pa.Array:
        """Of plain values."""
        if not self.depth and all(one is None for one in values):  # for leaves of any form
            return pa.nulls(len(values))
        flat = values
        for _ in range(self.depth):
            flat = [item for one in flat if isinstance(one, list) for item in one]
        try:
            if (kind := self.form.arrow_type(flat)) is None:
                return arrow.from_python(values)
            if pa.types.is_floating(kind):
                values = list(map(_as_floats, values))
            for _ in range(self.depth):
                kind = pa.list_(kind)
            return pa.array(values, kind)
        except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
            raise DataError(
                f"in the request, {self.name!r} holds {_SHORT.repr(values)}, which are not of one "
                f"type: {error}"
            ) from None


def _unwrapped(value: object) -> object:
    """Python's objects for those of array libraries, but for times, which could become ints."""
    if isinstance(value, _NUMPY):
        is_time = value.dtype.kind in "mM"
        return (list(value) if value.ndim else value[()]) if is_time else value.tolist()  # type: ignore[arg-type,index]
    return cast(Array, value).tolist() if isinstance(value, pa.Array) or is_tensor(value) else value


def _as_floats(value: object) -> object:
    """pyarrow would refuse an integer that rounds."""
    if isinstance(value, list):
        return list(map(_as_floats, value))
    return float(value) if isinstance(value, int) else value


def inputs_of(feature: Feature) -> list[Input]:
    leaves = (one for one in feature.nodes() if isinstance(one, Leaf) and not one.children)
    return [Input.of(feature, leaf, name) for leaf in leaves for name in leaf.sources]
