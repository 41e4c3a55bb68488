"""A sparse matrix as a column of a dict, which gives any range of its rows in bounded memory."""

from __future__ import annotations

import abc
import bisect

import numpy as np
import pyarrow as pa

from rowlane._features import arrow
from rowlane._features.sparse.entries import Entries, stable_order, summed
from rowlane._features.sparse.matrices import Matrix, Run
from rowlane._formats import spill
from rowlane._progress import progress
from rowlane._system.memory import Array, bits

PART_ENTRIES = 1 << 18
MARK_ENTRIES = 256
"""The row of one entry in so many tells how they are spread."""


def sliceable(matrix: Matrix) -> Rows | pa.Array:
    if len(matrix.shape) == 1:
        return matrix.type.values_of(matrix.dense())
    return _Compressed(matrix) if matrix.is_by_rows else _Sorted(matrix)


class Rows(abc.ABC):
    nbytes = 0  # its `cuts` bound the parts
    cuts: list[int]
    """Rows between which lie about PART_ENTRIES."""

    def __init__(self, matrix: Matrix) -> None:
        self._matrix, self._type = matrix, matrix.type

    def __len__(self) -> int:
        return len(self._matrix)

    def __getitem__(self, rows: slice) -> pa.Array:
        return self._type.array_of(self._entries(rows.start, rows.stop))

    @abc.abstractmethod
    def _entries(self, start: int, stop: int) -> Entries:
        """Tidy ones."""


class _Compressed(Rows):
    """CSR is read where it lies."""

    def __init__(self, matrix: Matrix) -> None:
        super().__init__(matrix)
        self._offsets = offsets = matrix.offsets().copy()
        marks = np.arange(0, offsets[-1], PART_ENTRIES).astype(offsets.dtype)
        self.cuts = offsets.searchsorted(marks).tolist()
        for start, stop in zip(self.cuts, [*self.cuts[1:], len(matrix)], strict=False):
            matrix.rows(start, offsets[start : stop + 1])  # so that a wrong index shows at once

    def _entries(self, start: int, stop: int) -> Entries:
        entries = self._matrix.rows(start, self._offsets[start : stop + 1])
        return entries.tidy(self._type.width, self._matrix.subject)


class _Sorted(Rows):
    """Any other format is sorted by row a run at a time, and each range of rows merges the runs."""

    def __init__(self, matrix: Matrix) -> None:
        super().__init__(matrix)
        none = np.empty(0, np.int64)
        self._runs = [Run(none, none, none.astype(arrow.numpy_type(self._type.value_type)))]
        with progress("Sorting entries", None) as advance:
            for number, run in enumerate(matrix.runs()):
                if not (run.rows[1:] >= run.rows[:-1]).all():
                    order = stable_order(run.rows)
                    run = Run(*(one[order] for one in run))
                # No run stays a view, or a change to the matrix would reach just some entries.
                self._runs.append(self._spilled(run) if number else Run(*map(np.array, run)))
                advance(len(run.rows))
        marks = np.sort(np.concatenate([run.rows[::MARK_ENTRIES] for run in self._runs]))
        self.cuts = marks[:: max(1, PART_ENTRIES // MARK_ENTRIES)].tolist()

    def _spilled(self, run: Run) -> Run:
        rows = run.rows.astype(np.min_scalar_type(len(self)))
        positions = run.positions.astype(np.min_scalar_type(self._type.width))
        arrays = [arrow.from_numpy(one) for one in (rows, positions, bits(run.values))]
        batch = spill.append(pa.record_batch(arrays, Run._fields)).read()
        rows, positions, values = map(arrow.numbers, batch.columns)
        return Run(rows, positions, values.view(run.values.dtype))

    def _entries(self, start: int, stop: int) -> Entries:
        cuts = [
            slice(*(bisect.bisect_left(run.rows, row) for row in (start, stop)))
            for run in self._runs
        ]

        def joined(field: int, dtype: type | None = None) -> Array:
            pieces = [run[field][cut] for run, cut in zip(self._runs, cuts, strict=True)]
            return np.concatenate(pieces, dtype=dtype, casting="unsafe")

        cells = (joined(0, np.int64) - start) * self._type.width + joined(1, np.int64)
        return summed(cells, joined(2), stop - start, self._type.width, self._matrix.subject)
