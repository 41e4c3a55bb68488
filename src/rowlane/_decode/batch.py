"""A batch whose columns are decoded only when it is known what they should become."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import TypeAlias

import pyarrow as pa

from rowlane._decode.columns import Planned
from rowlane._decode.run import RowNumbers
from rowlane._queue.parallel import map_parts

ErrorWording: TypeAlias = Callable[[str], AbstractContextManager[None]]
"""Takes a column's name, and words what goes wrong with it."""


class PlannedBatch:
    """Stands in for a RecordBatch. An Arrow array among its columns holds just the batch's rows."""

    def __init__(
        self, columns: Mapping[str, Planned | pa.Array], rows: RowNumbers, blame: ErrorWording
    ) -> None:
        self.columns, self.rows, self.blame = dict(columns), rows, blame
        self.num_rows = len(rows)
        self._decoded: dict[str, pa.Array] = {}

    def column(self, name: str) -> pa.Array:
        """Strings may come with a dictionary."""
        if name not in self._decoded:
            self._decoded[name] = self._decode(name, slice(None), encoded=True)
        return self._decoded[name]

    def _decode(self, name: str, cut: slice, *, encoded: bool) -> pa.Array:
        found = self.columns[name]
        if not isinstance(found, Planned):
            return found[cut]
        with self.blame(name):
            return found.to_arrow(self.rows[cut], encoded)

    def cuts(self, name: str) -> list[slice]:
        found = self.columns[name]
        return found.cuts(self.rows) if isinstance(found, Planned) else [slice(0, self.num_rows)]

    def to_arrow(self) -> list[pa.RecordBatch]:
        def decode_chunk(task: tuple[str, slice]) -> pa.Array:
            return self._decode(*task, encoded=False)

        tasks = [(name, cut) for name in self.columns for cut in self.cuts(name)]
        chunks: dict[str, list[pa.Array]] = {name: [] for name in self.columns}
        for (name, _), array in zip(tasks, map_parts(decode_chunk, tasks), strict=True):
            chunks[name].append(array)
        return pa.table({name: pa.chunked_array(own) for name, own in chunks.items()}).to_batches()

    def __getitem__(self, some: slice) -> PlannedBatch:
        columns = {
            name: one if isinstance(one, Planned) else one[some]
            for name, one in self.columns.items()
        }
        return PlannedBatch(columns, self.rows[some], self.blame)


AnyBatch: TypeAlias = pa.RecordBatch | PlannedBatch
