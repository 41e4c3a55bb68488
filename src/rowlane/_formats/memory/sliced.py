"""What the kinds share: a reader of slices, and the wording of a column that Arrow cannot hold."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping

import pyarrow as pa

from rowlane._formats.reader import Reader, Request, batch_rows, batches_of

CONVERSION_ERRORS = pa.ArrowException, ValueError, TypeError, OverflowError


class SlicedReader(Reader):
    name = "the data in memory"

    def __init__(
        self,
        rows: int,
        size: int,
        slicer: Callable[[list[str] | None, int, int], pa.Table],
        unconvertible: Mapping[str, object] | None = None,
        cuts: Iterable[int] = (),
    ) -> None:
        """The `slicer` gives nulls for the `unconvertible` columns, each of which has a reason.

        Further parts begin at the `cuts`.
        """
        self._slicer, self.schema = slicer, slicer(None, 0, 0).schema
        bounds = sorted({*range(0, rows, batch_rows(rows, size)), *cuts, rows})
        self.part_rows = [stop - start for start, stop in itertools.pairwise(bounds)]
        self.unavailable = {
            name: f"column {name!r} cannot become an Arrow array: {str(reason).rstrip('.')}. "
            "Convert it, or leave it out."
            for name, reason in (unconvertible or {}).items()
        }

    def read(self, part: int, request: Request) -> Iterator[pa.RecordBatch]:
        return batches_of(self._slicer(request.columns, *self.part_starts[part : part + 2]))


def is_a(source: object, module: str, *names: str) -> bool:
    """Imports nothing: without its library, no such object exists."""
    return any(isinstance(source, getattr(sys.modules.get(module), name, ())) for name in names)
