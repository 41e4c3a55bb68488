"""The base of the kinds that map each value of one column to a number."""

from __future__ import annotations

import abc
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import pyarrow as pa
from pyarrow import types

from rowlane._errors import DataError
from rowlane._features import arrow, bfloat16
from rowlane._features.cast import cast
from rowlane._features.chunks import Chunk
from rowlane._features.columns import Columns
from rowlane._features.kinds.base import Feature, Leaf
from rowlane._system.memory import Array

if TYPE_CHECKING:
    from rowlane._features.requests.program import RequestProgram

REFIT = "Cast the column, or fit the features again."


@dataclass(frozen=True)
class Elementwise(Leaf):
    """It keeps the shape of fixed-size lists, and can be the items of `rl.ragged`."""

    column: str
    shape: tuple[int, ...] | None = None

    @abc.abstractmethod
    def for_type(self, kind: pa.DataType) -> Self:
        """Resolved for single values of this type."""

    @abc.abstractmethod
    def convert(self, flat: pa.Array) -> Array:
        """A number of its own dtype for each value, which may be dictionary-encoded."""

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.column,)

    @property
    def is_resolved(self) -> bool:
        return self.shape is not None

    def keys_in(self, columns: Columns, family: str) -> Columns:
        """The view of a leaf whose values are keys. `family` is theirs, if that is frozen."""
        if self.nan_is_null and family and self.column in (keys := columns.as_keys()):
            return keys.with_nan_keys(self.column, are_integers=family == "integer")
        return columns.as_keys()

    def push_keys(self, program: RequestProgram) -> None:
        program.load_keys(self)

    def resolve(self, columns: Columns) -> Feature:
        from rowlane._features.kinds.lists import Lists

        kind = self.source_type(self, columns)
        if self.shape is None and arrow.is_variable_list(arrow.plain_type(kind)):
            return Lists(self).resolve(columns)
        return self.for_rows(kind)

    def resolve_in_stack(self, columns: Columns, dtype: str | None, fill: object) -> Iterator[Leaf]:
        yield self.for_rows(self.source_type(self, columns))

    def for_rows(self, row_type: pa.DataType) -> Self:
        name, (kind, shape) = self.column, arrow.element_type(row_type, self.shape or ())
        if self.shape is not None and self.shape != shape:
            found = row_type if arrow.is_variable_list(arrow.plain_type(row_type)) else shape
            raise DataError(
                f"column {name!r} was fitted or asked for with rows of {self.shape}, not {found}"
            )
        axes = list(getattr(arrow.plain_type(row_type), "permutation", None) or ())
        if axes != sorted(axes):
            raise DataError(
                f"column {name!r} holds permuted tensors. Store them in row-major order."
            )
        return replace(self, shape=shape).for_type(kind)

    def compute(self, chunk: Chunk, columns: Columns, dtype: str) -> Array:
        try:
            values = self.convert_rows(self.source_values(self, chunk, columns))
        except arrow.LengthError as error:
            raise self.other_length(error, chunk.positions[error.row]) from None
        if self.dtype == dtype:
            return values
        return cast(bfloat16.as_numbers(values, self.dtype), dtype, f"column {self.column!r}")

    def convert_rows(self, array: pa.Array) -> Array:
        shape = self.shape or ()
        return self.convert(arrow.elements(array, shape)).reshape(len(array), *shape)

    def other_length(self, error: arrow.LengthError, row: int) -> DataError:
        return DataError(
            f"column {self.column!r} has, in row {row}, {error}. Filter such rows out, or take "
            "lists of any length with rl.ragged and no shape."
        )

    def frozen_time(
        self, unit: str | None, zoned: bool | None, kind: pa.DataType
    ) -> tuple[str, bool | None]:
        """The unit and whether there is a zone: as frozen before, or else those of `kind`."""
        if unit is None:
            return arrow.time_unit(kind), arrow.has_zone(kind)
        is_other = arrow.time_unit(kind).partition("[")[0] != unit.partition("[")[0]
        if is_other and not types.is_null(kind):
            raise DataError(
                f"column {self.column!r} was fitted as {unit or 'something other than a time'}, "
                f"but is {kind} here. {REFIT}"
            )
        self.check_zone(zoned, kind)
        return unit, zoned

    def check_zone(self, zoned: bool | None, kind: pa.DataType) -> None:
        if {zoned, arrow.has_zone(kind)} == {True, False}:
            raise DataError(
                f"column {self.column!r} was fitted on times {'with' if zoned else 'without'} a "
                f"zone, but is {kind} here, so they would shift by hours. Convert them with "
                "pyarrow.compute's assume_timezone or local_timestamp, or fit the features again."
            )
