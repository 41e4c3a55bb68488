"""`rl.row_index`: each row's position."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rowlane._features.arrow import Columns
from rowlane._features.cast import cast, check_ids_fit
from rowlane._features.chunks import Chunk
from rowlane._features.kinds.base import Leaf, larger, size_for
from rowlane._system.memory import Array


def row_index() -> RowIndex:
    """Each row's position in the dataset, as int64.

    Example:
        >>> rl.open({"x": [7, 8, 9]}).take([2, 0], {"row": rl.row_index()})
        {'row': array([2, 0])}
    """
    return RowIndex()


@dataclass(frozen=True)
class RowIndex(Leaf, kind="row_index"):
    saved_members = ("fitted", "size")
    dtype, shape, sources, label = "int64", (), (), "the row index"

    fitted: bool = False
    size: int | None = None

    def compute(self, chunk: Chunk, columns: Columns, dtype: str) -> Array:
        rows = chunk.positions
        values = np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows
        check_ids_fit(int(values.max(initial=0)) + 1, dtype, self.label)
        return cast(values, dtype, self.label)

    @property
    def needs_range(self) -> bool:
        return not self.fitted

    def with_range(self, extremes: tuple[int, int] | None) -> Leaf:
        if self.fitted:
            return replace(self, size=larger(self.size, size_for(extremes))) if extremes else self
        return replace(self, fitted=True, size=size_for(extremes))

    def without_measures(self) -> Leaf:
        return replace(self, size=None)

    def covering(self, other: Self) -> Leaf:
        return replace(self, size=larger(self.size, other.size))
