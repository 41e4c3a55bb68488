"""The columns of one part that our own kernels decode."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping

import numpy as np

from rowlane._decode.columns import Planned
from rowlane._formats.parquet import assemble, fetch
from rowlane._formats.parquet.calls import Source
from rowlane._formats.parquet.cursors import Cursors
from rowlane._formats.parquet.footer import Footer
from rowlane._formats.parquet.groups import RowGroups
from rowlane._formats.parquet.parts import Part
from rowlane._formats.parquet.shapes import Shape
from rowlane._formats.parquet.sharing import shared
from rowlane._formats.source_file import SourceFile
from rowlane._queue.parallel import idle_threads
from rowlane._system.threads import thread_count

_PAGE_COST = 2000  # of finding one, in bytes of a dictionary
_CODE_BYTES = 2  # as a rule


@contextlib.contextmanager
def opened(
    file: SourceFile, footer: Footer, part: Part, shapes: Mapping[str, Shape], encoded: bool
) -> Iterator[NativeColumns]:
    descriptor = os.open(file.path, os.O_RDONLY) if file.is_local else -1
    try:
        if is_cut := len(part.rows) < part.group_rows:
            make = functools.partial(_row_groups, file, footer, part, shapes, thread_count())
            groups = shared((footer, part.groups, *shapes), make, len(part.rows), part.group_rows)
        else:
            groups = _row_groups(file, footer, part, shapes, 1 + idle_threads())
        source = Source(file, descriptor, footer.has_zstd)
        groups.prepare(source, is_cut=is_cut)
        yield NativeColumns(source, groups, part, shapes, encoded)
    finally:
        if file.is_local:
            os.close(descriptor)


def _row_groups(
    file: SourceFile, footer: Footer, part: Part, shapes: Mapping[str, Shape], threads: int
) -> RowGroups:
    leaves = [leaf for shape in shapes.values() for leaf in shape.leaves]
    where = np.array([leaf.number for leaf in leaves]), slice(part.groups.start, part.groups.stop)
    chunks, costs = np.ascontiguousarray(footer.chunks[where]), [1] * len(leaves)
    if threads > 1:
        pages = np.minimum(footer.page_counts[where], file.size)
        costs = (footer.dictionary_bytes[where] + _PAGE_COST * pages).sum(1).tolist()
    groups = RowGroups(leaves, chunks, costs, threads)
    if not file.is_local:
        groups.kept.append(fetch.download(file, chunks))
    return groups


class NativeColumns:
    """Those of the columns whose page headers hold no surprise."""

    def __init__(
        self,
        source: Source,
        groups: RowGroups,
        part: Part,
        shapes: Mapping[str, Shape],
        encoded: bool,
    ) -> None:
        self._file, self._groups, self._encoded = source.file, groups, encoded
        self.shapes, self._entries, leaves, cursors = (
            shapes,
            groups.entries,
            groups.leaves,
            groups.cursors,
        )
        if not (has_functions := cursors["index"]["functions"] != 0).all():
            foreign = {leaves[at].column for at in np.flatnonzero(~has_functions)}
            kept = [at for at, leaf in enumerate(leaves) if leaf.column not in foreign]
            self.shapes = {name: shape for name, shape in shapes.items() if name not in foreign}
            self._entries = [self._entries[at] for at in kept]
            leaves, cursors = [leaves[at] for at in kept], cursors[kept]
        self._cursors = Cursors(source, leaves, cursors, in_dictionaries=False)

        index, leaf = cursors["index"], cursors["leaf"]
        is_coded = (index["coded_rows"] >= part.rows.stop) & encoded
        slots = index["slots"] / part.group_rows
        values = slots * leaf["size"] + index["text_bytes"] / part.group_rows * ~is_coded
        self.row_bytes = float(values.sum())
        """Of the values. `held_bytes` are what a batch takes, which has codes for some."""
        self.held_bytes = float(np.where(is_coded, slots * _CODE_BYTES, values).sum())

    def decode(self, rows: range) -> dict[str, Planned]:
        """Rows that follow all those that were asked for before."""
        outputs = self._cursors.decode(rows, gives_codes=self._encoded)
        entries, columns, first = self._entries, {}, 0
        for name, shape in self.shapes.items():
            if shape.children:
                own = slice(first, first + len(shape.leaves))
                with self._file.reading(name):
                    columns[name] = assemble.column(shape, outputs[own], entries[own])
            elif self._encoded:
                columns[name] = assemble.flat_column(shape, outputs[first], entries[first])
            else:
                columns[name] = assemble.arrow_column(shape, outputs[first])
            first += len(shape.leaves)
        return columns
