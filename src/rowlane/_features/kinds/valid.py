"""`rl.valid`: where a column is not null."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from pyarrow import types

from rowlane._decode.batch import PlannedBatch
from rowlane._decode.run import OutputColumn
from rowlane._features import arrow, fuse
from rowlane._features.cast import cast, cast_steps
from rowlane._features.chunks import Chunk
from rowlane._features.columns import Columns
from rowlane._features.kinds.base import Leaf, column_name
from rowlane._features.requests import forms
from rowlane._system.memory import Array

if TYPE_CHECKING:
    from rowlane._features.requests.program import RequestProgram


def valid(name: str) -> Valid:
    """True where a column is not null.

    Args:
        name: A column of any type.

    Example:
        >>> rl.open({"age": [31, None]}).read({"has_age": rl.valid("age")})
        {'has_age': array([ True, False])}
    """
    return Valid(column_name(name))


@dataclass(frozen=True)
class Valid(Leaf, kind="valid"):
    saved_members = ("column",)
    dtype, shape, size = "bool", (), None

    column: str

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.column,)

    def compute(self, chunk: Chunk, columns: Columns, dtype: str) -> Array:
        array = arrow.decoded(columns.select(chunk.batch, self.column), keep_dictionary=True)
        if types.is_dictionary(array.type):  # its values may be large, so they are not expanded
            entries = self.validity(values := arrow.decoded(array.dictionary))
            flags = arrow.from_numpy(np.ones(len(values), bool) if entries is None else entries)
            present: Array | None = arrow.are_true(flags.take(array.indices))
        else:
            present = self.validity(array)
        return cast(np.ones(len(array), bool) if present is None else present, dtype, self.label)

    @property
    def form(self) -> forms.Form:
        return forms.Presence()

    def add_steps(self, program: RequestProgram) -> None:
        program.load_presence(self)

    def fused(self, batch: PlannedBatch, columns: Columns, dtype: str) -> OutputColumn | None:
        if self.nan_is_null and arrow.is_floating(arrow.plain_type(columns.type(self.column))):
            return None
        plans = fuse.validities(batch, columns.path(self.column))
        return fuse.output(plans, cast_steps(np.dtype(bool), dtype), None)
