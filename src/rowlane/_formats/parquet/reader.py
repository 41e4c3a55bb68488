"""Parquet files as batches, whose columns come from our page loop or else from pyarrow."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from rowlane._decode.batch import AnyBatch, PlannedBatch
from rowlane._formats.parquet import native, parts
from rowlane._formats.parquet.footer import Footer
from rowlane._formats.parquet.foreign import ForeignColumns
from rowlane._formats.parquet.shapes import Shape, agrees_with_footer, leaf_count, shape_of
from rowlane._formats.reader import BATCH_ROWS, FileReader, Request, batch_rows
from rowlane._formats.source_file import SourceFile
from rowlane._lazy import cached_property
from rowlane._system.memory import Array

MOST_HELD_BYTES = 48 << 20
FEWEST_BYTES = 1 << 16
"""Uncompressed. A smaller file is not worth loading the kernels, let alone compiling them."""
FOREIGN_COST = 2  # pyarrow's time for a byte, against ours


class ParquetReader(FileReader):
    format = "Parquet"

    def __init__(self, file: SourceFile) -> None:
        super().__init__(file)
        self._footer = Footer(file)
        self.schema, self.unavailable = self._footer.schema, self._footer.unavailable
        self._known: dict[str, tuple[Shape, list[bool]] | None] = {}
        """Each column's shape, and in which row groups the page loop may try it."""
        if (
            self._footer.claims["size"].sum() < FEWEST_BYTES
            and sum(self._footer.group_rows) < FEWEST_BYTES
        ):
            self._known = dict.fromkeys(self.schema.names)
        # Each part of a remote row group would download all of it.
        self._parts = parts.cut(self._footer, (lambda: self._waste) if file.is_local else None)
        self.part_rows = [len(part.rows) for part in self._parts]

    def expect_microseconds(self) -> None:
        if any(leaf.physical_type == "INT96" for leaf in self._footer.leaves):
            self._footer.read_int96_as("us")
            self.schema = self._footer.schema

    @cached_property
    def _leaves(self) -> dict[str, range]:
        """The physical columns of each column. By name, "a.b" could mean a column or a field."""
        leaves, first = {}, 0
        for field in self.schema:
            leaves[field.name] = range(first, first := first + leaf_count(field.type))
        return leaves

    def _learn(self, columns: Sequence[str]) -> None:
        unknown = [name for name in columns if name not in self._known]
        if not unknown:
            return
        fields = {field.name: field for field in self.schema}
        shapes = {
            name: shape_of(fields[name], self._leaves[name], self._footer) for name in unknown
        }
        leaves = [leaf for shape in shapes.values() if shape for leaf in shape.leaves]
        agreements = iter(agrees_with_footer(leaves, self._footer).tolist())
        for name, shape in shapes.items():
            own = [next(agreements) for _ in shape.leaves] if shape else []
            self._known[name] = (shape, list(map(all, zip(*own, strict=True)))) if shape else None

    def _shapes(self, columns: Sequence[str], groups: range, encoded: bool) -> dict[str, Shape]:
        """Of those columns that the footer lets the page loop decode."""
        self._learn(columns)
        return {
            name: known[0]
            for name in columns
            if (known := self._known[name])
            and all(known[1][groups.start : groups.stop])
            and (encoded or not known[0].has_categories)
        }

    @cached_property
    def _waste(self) -> Array:
        """For each row group, about what share of it a part decodes before its first row."""
        footer = self._footer
        sizes = np.maximum(footer.claims["size"], 1).astype(float)
        wasted = sizes * FOREIGN_COST / 2  # half of a chunk, on average
        # Finding where lists begin takes a pass of its own, which only a lone row group is worth.
        is_lone = 2 * np.array(footer.group_rows) > sum(footer.group_rows)
        self._learn(list(self._leaves))
        known = [one for one in self._known.values() if one and not one[0].has_categories]
        for shape, agrees in known:
            for leaf in shape.leaves:
                pages = footer.page_counts[leaf.number]
                if leaf.item_level and not leaf.list_size:
                    pages = np.where(is_lone, pages, 1)
                np.divide(sizes[leaf.number], pages, wasted[leaf.number], where=agrees)
        return (wasted.sum(0) + 1) / (sizes.sum(0) + 1)

    def _decode(self, part: int, request: Request) -> Iterator[AnyBatch]:
        own, footer = self._parts[part], self._footer
        with contextlib.ExitStack() as stack:
            ours, theirs = None, None
            shapes: Mapping[str, Shape] = self._shapes(request.columns, own.groups, request.encoded)
            if shapes:
                opening = native.opened(self.file, footer, own, shapes, request.encoded)
                ours = stack.enter_context(opening)
                shapes = ours.shapes
            if rest := {name: self._leaves[name] for name in request.columns if name not in shapes}:
                theirs = ForeignColumns(self.file, footer, own, rest, request)
            step = _batch_rows(len(own.rows), ours, theirs, request)
            if theirs and not shapes:
                yield from theirs.batches(step)
                return
            assert ours is not None
            start = own.rows.start
            for count, arrays in _foreign_batches(theirs, len(own.rows), step):
                rows, columns = range(count), ours.decode(range(start, start := start + count))
                if request.encoded:
                    yield PlannedBatch(columns | arrays, rows, self.file.reading)
                else:
                    decoded = {name: one.to_arrow(rows) for name, one in columns.items()} | arrays
                    yield pa.RecordBatch.from_arrays([*decoded.values()], [*decoded])


def _batch_rows(
    rows: int, ours: native.NativeColumns | None, theirs: ForeignColumns | None, request: Request
) -> int:
    """Codes take little memory, so a caller with some to spare gets twice the rows."""
    foreign, wanted = theirs.row_bytes if theirs else 0, request.batch_rows
    if ours is None or not request.encoded or wanted <= BATCH_ROWS:
        return batch_rows(1, round(foreign + (ours.row_bytes if ours else 0)), wanted)
    most = batch_rows(1, round(foreign + ours.row_bytes), 2 * wanted)
    most = min(most, max(1, int(MOST_HELD_BYTES / (foreign + ours.held_bytes + 1))))
    return math.ceil(rows / math.ceil(rows / most))


def _foreign_batches(
    columns: ForeignColumns | None, rows: int, step: int
) -> Iterator[tuple[int, dict[str, pa.Array]]]:
    """They set the size of each batch, if there are any."""
    if columns is None:
        yield from ((min(step, rows - start), {}) for start in range(0, rows, step))
        return
    for batch in columns.batches(step):
        yield batch.num_rows, dict(zip(batch.schema.names, batch.columns, strict=True))
