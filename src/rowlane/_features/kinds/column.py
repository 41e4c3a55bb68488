"""`rl.column`: a column's own numbers."""

from __future__ import annotations

import fnmatch
import math
import typing
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

import numpy as np
import pyarrow as pa
from pyarrow import types

from rowlane._decode.batch import PlannedBatch
from rowlane._decode.plan import DecodeStep, word
from rowlane._decode.run import OutputColumn
from rowlane._errors import DataError, UnknownNameError, whole_number
from rowlane._features import arrow, bfloat16, decimals, fills, fuse
from rowlane._features.cast import DTypeLike, cast, cast_steps, dtype_name, exact_integers, is_float
from rowlane._features.columns import Columns
from rowlane._features.kinds.base import Feature, Leaf, Measured, NoStepsError, column_name, larger
from rowlane._features.kinds.elementwise import Elementwise
from rowlane._features.requests import forms
from rowlane._features.steps import EXACT, integer_bounds
from rowlane._lazy import cached_property
from rowlane._system.memory import Array, bits
from rowlane._torch.tensors import BFLOAT16

if TYPE_CHECKING:
    from rowlane._features.requests.program import RequestProgram


def column(
    name: str,
    *,
    dtype: DTypeLike = None,
    fill: fills.Fill = None,
    shape: int | Sequence[int] | None = None,
) -> Leaf:
    """One column's numbers. Times are int64 in the column's unit, and dates int32 days.

    Args:
        name: The column. `"a.b"` is a struct's field, also in lists of structs.
        dtype: A NumPy, torch or Arrow type, or its name; by default the column's own. Floats
            round, and any other value that does not fit is an error.
        fill: What a null becomes. Without one it is NaN in floats, and elsewhere an error.
            `"mean"` and `"median"` are fitted, replace NaN too, and give float32 by default.
        shape: Of each row, for plain lists that all have one length, or nested ones with a length
            for each level. They give `[rows, *shape]`, and a list of another length is an error.

    Example:
        >>> rl.open({"age": [31, None]}).read({"age": rl.column("age", dtype="int8", fill=-1)})
        {'age': array([31, -1], dtype=int8)}
        >>> rl.open({"xy": [[1, 2], [3, 4]]}).read({"xy": rl.column("xy", shape=2)})["xy"].shape
        (2, 2)
    """
    leaf = Column(column_name(name), _shape(shape), dtype=dtype_name(dtype), fill=fills.plain(fill))
    return leaf.with_statistic()


def _shape(shape: int | Sequence[int] | None) -> tuple[int, ...] | None:
    if shape is None:
        return None
    lengths = shape if isinstance(shape, tuple | list) else [shape]
    return tuple(whole_number("a length in shape", length, 0, 2**31 - 1) for length in lengths)


@dataclass(frozen=True)
class Column(Elementwise, Measured, kind="column"):
    saved_members = ("column", "dtype", "fill", "shape", "unit", "fitted", "size")
    later_members = ("zoned", "rounds")

    dtype: str | None = None
    fill: object = None
    unit: str | None = None
    """For times, such as "timestamp[ms]"; for other resolved columns, empty."""
    zoned: bool | None = field(default=None, compare=False)
    """For timestamps, unless they were saved in version 1."""
    rounds: bool | None = field(default=None, compare=False)
    """Whether whole numbers may round, which they may if the user asked for a float."""

    def resolve_in_stack(self, columns: Columns, dtype: str | None, fill: object) -> Iterator[Leaf]:
        leaf = replace(
            self, dtype=self.dtype or dtype, fill=fill if self.fill is None else self.fill
        )
        if (filled := leaf.with_statistic()) is not leaf:
            yield from filled.resolve_in_stack(columns, dtype, None)
            return
        is_glob = self.unit is None and self.column not in columns
        for name in _matches(self.column, columns) if is_glob else [self.column]:
            yield replace(leaf, column=name).for_rows(columns.type(name))

    def with_statistic(self) -> Leaf:
        """Another kind, if its fill is one."""
        if self.fill not in ("mean", "median"):
            return self
        from rowlane._features.kinds.filled import Filled

        values = replace(self, fill=None).unrounded()
        return Filled(str(self.fill), operands=(values,), dtype=self.dtype)

    def unrounded(self) -> Feature:
        return replace(self, dtype="float64", fitted=False, size=None, rounds=None)

    def for_type(self, kind: pa.DataType) -> Self:
        own_dtype = _own_dtype(kind, self.column)
        dtype, (unit, zoned) = (
            self.dtype or own_dtype,
            self.frozen_time(self.unit, self.zoned, kind),
        )
        rounds = self.rounds
        if self.unit is None and is_float(dtype) and (not self.dtype or decimals.may_be_huge(kind)):
            rounds = self.dtype is not None
        fill = fills.resolved(self.fill, dtype, unit, kind, self.column)
        return replace(self, dtype=dtype, unit=unit, zoned=zoned, fill=fill, rounds=rounds)

    def convert(self, flat: pa.Array) -> Array:
        name, dtype, array = self.column, str(self.dtype), arrow.decoded(flat)
        present = self.validity(array)
        if present is not None and self.null_value is None:
            raise DataError(
                f"column {name!r} has nulls, which {dtype} cannot hold. Give it a fill, as in "
                f"rl.column({name!r}, fill=0), or a float dtype."
            )
        if dtype == BFLOAT16 and array.type == bfloat16.TYPE:
            values = arrow.zero_nulls(bfloat16.bits_of(array), present)
        else:
            values = self._cast(array, present)
        if present is None or not (fill := fills.bits_of(self.null_value, dtype)):
            return values
        return (bits(values) | bits(values).dtype.type(fill) * ~present).view(values.dtype)

    def _cast(self, array: pa.Array, present: Array | None) -> Array:
        """With zeros for nulls."""
        name, dtype = self.column, str(self.dtype)
        if types.is_null(array.type):
            source: Array = np.zeros(len(array), np.uint8)
        elif types.is_decimal(array.type):
            source = decimals.numbers(array, dtype, name, rounds=bool(self.rounds))
        else:
            source = arrow.numbers(arrow.in_unit(array, self.unit or "", name))
        source = arrow.zero_nulls(source, present)
        values = cast(source, dtype, f"column {name!r}")
        if self.rounds is False and source.dtype.kind in "iu":
            floats = bfloat16.as_numbers(values, dtype)
            with np.errstate(invalid="ignore"):
                rounded = source[floats.astype(source.dtype) != source]
            if rounded.size:
                raise DataError(
                    f"column {name!r} holds {rounded[0]}, which would round to the {dtype} that it "
                    'was fitted as, so ids could merge. Fit it with dtype="int64", or a float one.'
                )
        return values

    def fused(self, batch: PlannedBatch, columns: Columns, dtype: str) -> OutputColumn | None:
        found = fuse.numbers(batch, columns.path(self.column), self.shape or ())
        if found is None or self.dtype != dtype:
            return None
        stored, plans = found
        if self.nan_is_null and arrow.is_floating(stored.type) and self.fill is not None:
            return None
        steps = self._cast_steps(stored.type, stored.dtype)
        return None if steps is None else OutputColumn(plans, steps, self._null_word)

    @property
    def form(self) -> forms.Form:
        if self.unit:
            return forms.Times(self.unit, self.zoned)
        return forms.Numbers(str(self.dtype)) if self.is_resolved else forms.Form()

    def add_steps(self, program: RequestProgram) -> None:
        dtype = str(self.dtype)
        if not self.is_resolved:
            raise NoStepsError
        if not is_float(dtype):
            program.load_integers(self, typing.cast(int | None, self.fill), integer_bounds(dtype))
        else:  # an integer must not round twice, nor at all unless it may
            most = 2**63 - 1 if dtype == "float64" else EXACT
            most = exact_integers(dtype) if self.rounds is False else most
            program.load_floats(self, typing.cast(float, self.null_value), most)

    @property
    def is_resolved(self) -> bool:
        return self.unit is not None

    def lenient(self) -> Leaf:
        return replace(self, fill=0) if self.null_value is None else self

    @property
    def formula(self) -> str:
        return self.column

    @cached_property
    def _null_word(self) -> int | None:
        null_bits = fills.bits_of(self.null_value, str(self.dtype))
        return None if null_bits is None else word(null_bits)

    def _cast_steps(self, kind: pa.DataType, stored: np.dtype) -> tuple[DecodeStep, ...] | None:
        if kind == bfloat16.TYPE:  # the decoder has its bits as integers
            return () if self.dtype == BFLOAT16 else None
        if self.rounds is False and types.is_integer(kind):
            return None
        if self.unit and (self.unit != arrow.time_unit(kind) or types.is_date64(kind)):
            return None
        dtype = str(self.dtype)
        return decimals.steps(kind, dtype) if types.is_decimal(kind) else cast_steps(stored, dtype)

    @property
    def meaning(self) -> str:
        return repr((self.column, self.shape, self.unit, self.zoned))

    @property
    def null_value(self) -> float | None:
        if isinstance(self.fill, int | float):
            return self.fill
        return math.nan if is_float(str(self.dtype)) else None

    @property
    def needs_range(self) -> bool:
        return super().needs_range and not self.unit

    def without_measures(self) -> Leaf:
        return replace(self, size=None, zoned=None, rounds=None)

    def covering(self, other: Self) -> Leaf | None:
        zones = {self.zoned, other.zoned} - {None}
        size = larger(self.size, other.size)
        return None if len(zones) > 1 else replace(self, size=size, zoned=next(iter(zones), None))


def _own_dtype(kind: pa.DataType, name: str) -> str:
    if kind == bfloat16.TYPE:
        return BFLOAT16
    if types.is_boolean(kind) or types.is_integer(kind) or types.is_floating(kind):
        return arrow.numpy_type(kind).name
    if types.is_decimal(kind) or types.is_null(kind):
        return "float64"
    if unit := arrow.time_unit(kind):
        return "int32" if unit == "date" else "int64"
    if arrow.is_text(kind):
        remedy = (
            f"Use rl.vocab({name!r}) or rl.hashed({name!r}, buckets) for ids, or keep it as it is "
            "with rl.text or rl.binary."
        )
    elif types.is_struct(kind) and kind.num_fields:
        remedy = f"Name one of its fields, such as {name + '.' + kind.field(0).name!r}."
    elif arrow.is_variable_list(kind):
        remedy = (
            "A feature can have one level of lists of any length, through rl.ragged and outside a "
            "stack. For lists of one length, give rl.column their shape."
        )
    else:
        remedy = "Dataset.to_arrow gives it as it is."
    raise DataError(f"column {name!r} holds {kind}, not numbers. {remedy}")


def _matches(pattern: str, columns: Columns) -> list[str]:
    matches = [
        name
        for name in columns.for_globs()
        if fnmatch.fnmatchcase(name, pattern) and len(columns.path(name)) <= pattern.count(".") + 1
    ]
    if not matches and set(pattern) & set("*?["):
        raise UnknownNameError(f"no column matches {pattern!r}. There are {list(columns)[:20]}.")
    return matches or [pattern]
