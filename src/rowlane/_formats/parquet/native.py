"""The columns of one part that our own kernels decode."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

import numpy as np

from rowlane._decode.columns import Planned
from rowlane._formats.parquet import assemble, fetch, groups
from rowlane._formats.parquet.calls import Source
from rowlane._formats.parquet.cpu import records
from rowlane._formats.parquet.cursors import Cursors, Output
from rowlane._formats.parquet.footer import Footer
from rowlane._formats.parquet.groups import RowGroups
from rowlane._formats.parquet.parts import Part
from rowlane._formats.parquet.shapes import Leaf, Shape
from rowlane._formats.reader import SourceFile
from rowlane._queue.parallel import idle_threads
from rowlane._system.threads import thread_count

SPARE_ROOM = 1.125  # beyond the average, for what differs from batch to batch
LARGEST_GUESS = 256 << 20  # more room has to be earned by values that fill it
_PAGE_COST = 2000  # of finding one, in bytes of a dictionary


@contextlib.contextmanager
def opened(
    file: SourceFile, footer: Footer, part: Part, shapes: Mapping[str, Shape], encoded: bool
) -> Iterator[NativeColumns]:
    leaves = [leaf for shape in shapes.values() for leaf in shape.leaves]
    where = [leaf.number for leaf in leaves], slice(part.groups.start, part.groups.stop)
    chunks = np.ascontiguousarray(footer.chunks[where])

    def make(threads: int) -> RowGroups:
        costs = footer.dictionary_bytes[where] + _PAGE_COST * footer.page_counts[where]
        return RowGroups(leaves, chunks, np.minimum(costs, file.size).sum(1).tolist(), threads)

    with contextlib.ExitStack() as stack:
        if file.is_local:
            descriptor = stack.enter_context(open(file.path, "rb", buffering=0)).fileno()
        else:
            descriptor, _downloaded = -1, fetch.download(file, chunks)
        if len(part.rows) == part.group_rows:
            found = make(1 + idle_threads())
        else:
            key, is_last = (footer, part.groups, *shapes), part.rows.stop == part.group_rows
            found = groups.shared(key, lambda: make(thread_count()), is_last=is_last)
        source = Source(file, descriptor, records.ZSTD in chunks["codec"])
        found.prepare(source)
        sizes = np.maximum(footer.claims["size"][where], 0).sum(1, float)
        yield NativeColumns(source, found, shapes, chunks["slots"].sum(1, float), sizes, encoded)


class _LeafReader:
    """Decides what form a leaf's rows take, and guesses how much room they need."""

    def __init__(
        self, leaf: Leaf, index: tuple[int, ...], slots: float, size: float, encoded: bool
    ):
        rows, coded_rows, entries, entry_bytes = index
        self._leaf, self._items_a_row = leaf, slots / rows
        self._code_size = 1 if entries <= 1 << 8 else 2 if entries <= 1 << 16 else 4
        is_text = leaf.form == records.TEXT
        self._coded_rows = coded_rows if entries and (encoded or not is_text) else 0
        self._text_a_row = 0.0
        if is_text:
            looked_up = entry_bytes / entries * self._items_a_row if entries else 0
            self._text_a_row = max(size / rows, looked_up)
        self.row_bytes = self._items_a_row * leaf.size + self._text_a_row * (
            self._coded_rows < rows
        )

    def output(self, rows: range) -> Output:
        leaf, room = self._leaf, len(rows)
        if leaf.item_level:
            spare = 1 if leaf.list_size else SPARE_ROOM
            room = min(int(room * self._items_a_row * spare), LARGEST_GUESS // leaf.size)
        if rows.stop <= self._coded_rows:
            return Output(leaf, rows, True, self._code_size, room, 0)
        text_room = min(int(len(rows) * self._text_a_row * SPARE_ROOM), LARGEST_GUESS)
        return Output(leaf, rows, False, leaf.size, room, text_room)


class NativeColumns:
    """Those of the columns whose page headers hold no surprise."""

    def __init__(
        self,
        source: Source,
        found: RowGroups,
        shapes: Mapping[str, Shape],
        slots: np.ndarray,
        sizes: np.ndarray,
        encoded: bool,
    ) -> None:
        self._file, self.shapes, kept, first = source.file, dict[str, Shape](), list[int](), 0
        is_decodable = found.indexes["functions"].tolist()
        for name, shape in shapes.items():
            own = range(first, first := first + len(shape.leaves))
            if all(is_decodable[own.start : own.stop]):
                self.shapes[name] = shape
                kept += own
        leaves, indexes = [found.leaves[at] for at in kept], found.indexes[kept]
        names = "rows", "coded_rows", "entries", "entry_bytes"
        facts = zip(*(indexes[name].tolist() for name in names), strict=True)
        self._readers = [
            _LeafReader(*own, encoded)
            for own in zip(leaves, facts, slots[kept].tolist(), sizes[kept].tolist(), strict=True)
        ]
        self.row_bytes = sum(reader.row_bytes for reader in self._readers)
        self._dictionaries = [found.dictionaries[at] for at in kept]
        self._cursors = Cursors(source, leaves, indexes, in_dictionaries=False)

    def decode(self, rows: range) -> dict[str, Planned]:
        """Rows that follow all those that were asked for before."""
        if not self.shapes:
            return {}
        outputs = [reader.output(rows) for reader in self._readers]
        self._cursors.decode(outputs)
        leaves, columns, first = list(zip(outputs, self._dictionaries, strict=True)), {}, 0
        for name, shape in self.shapes.items():
            own = leaves[first : (first := first + len(shape.leaves))]
            if shape.children:
                with self._file.reading(name):
                    columns[name] = assemble.column(shape, own)
            else:
                columns[name] = assemble.column(shape, own)
        return columns
