"""A batch whose columns are decoded only when it is known what they should become."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import TypeAlias

import pyarrow as pa

from rowlane._decode.columns import Planned
from rowlane._decode.run import Rows
from rowlane._queue.mapping import map_parts

Blame: TypeAlias = Callable[[str], AbstractContextManager[None]]
"""Takes a column's name, and words what goes wrong with it."""


class PlannedBatch:
    """Stands in for a RecordBatch. An Arrow array among its columns holds just the batch's rows."""

    def __init__(self, columns: Mapping[str, Planned | pa.Array], rows: Rows, blame: Blame) -> None:
        self.columns, self.rows, self.blame = dict(columns), rows, blame
        self.num_rows = len(rows)
        self._decoded: dict[str, pa.Array] = {}

    def column(self, name: str, encoded: bool = True) -> pa.Array:
        found = self._decoded.get(name, self.columns[name])
        if isinstance(found, Planned):
            with self.blame(name):
                found = self._decoded[name] = found.to_arrow(self.rows, encoded)
        return found

    def to_arrow(self) -> pa.RecordBatch:
        def decode_column(name: str) -> pa.Array:
            return self.column(name, encoded=False)

        return pa.record_batch(map_parts(decode_column, list(self.columns)), list(self.columns))

    def __getitem__(self, some: slice) -> PlannedBatch:
        columns = {
            name: one if isinstance(one, Planned) else one[some]
            for name, one in self.columns.items()
        }
        return PlannedBatch(columns, self.rows[some], self.blame)


AnyBatch: TypeAlias = pa.RecordBatch | PlannedBatch
