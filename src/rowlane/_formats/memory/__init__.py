"""Sources that are Python objects. Each kind is a module with `accepts`, and one way to open."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from rowlane._errors import ArgumentError, ArgumentTypeError
from rowlane._features.sparse.matrices import is_matrix
from rowlane._formats.memory import (
    arrays,
    arrow_datasets,
    arrow_streams,
    arrow_tables,
    hugging_face,
    hugging_face_streams,
    lazy_frames,
    pandas_frames,
    polars_frames,
)
from rowlane._formats.memory.spooled import spool
from rowlane._formats.pandas_index import with_index
from rowlane._formats.reader import Reader

_HELD = arrays, arrow_tables, hugging_face, pandas_frames, polars_frames
"""Each has `open_held`, which gives a reader of the object's own memory."""
_PRODUCED = arrow_datasets, hugging_face_streams, lazy_frames, arrow_streams
"""Each has `pieces`, which gives readers one after another, each to be read just once."""
_SOURCES = (
    "rl.open takes paths, an Arrow table, stream or dataset, a DataFrame or LazyFrame, a Hugging "
    "Face Dataset, a dict of arrays, or an iterable of tables"
)


def open_memory(source: object) -> Reader:
    """One table."""
    if (reader := _held(source)) is not None:
        return reader
    if (pieces := _produced(source)) is None:
        raise ArgumentTypeError(f"{_SOURCES}; not {type(source).__name__}")
    first, *others = spool(pieces)
    if others:
        raise ArgumentError("its batches differ in their columns or types")
    return first


def readers_of(source: object) -> list[Reader]:
    """A table, or several whose schemas have yet to be united."""
    if (reader := _held(source)) is not None:
        return [with_index(reader)]
    readers = arrow_datasets.in_place(source) or spool(_produced(source) or _items(source))
    return list(map(with_index, readers))


def _held(source: object) -> Reader | None:
    if is_matrix(source):
        raise ArgumentTypeError("a sparse matrix is one column, so name it, as in {'x': matrix}")
    return next((kind.open_held(source) for kind in _HELD if kind.accepts(source)), None)


def _produced(source: object) -> Iterator[Reader] | None:
    return next((kind.pieces(source) for kind in _PRODUCED if kind.accepts(source)), None)


def _items(source: object) -> Iterator[Reader]:
    if not isinstance(source, Iterable):
        raise ArgumentTypeError(f"{_SOURCES}; not {type(source).__name__}")
    outer = "an iterable" if isinstance(source, Iterator) else type(source).__name__
    for number, item in enumerate(source):
        try:
            reader = _held(item)
        except ArgumentTypeError as error:
            raise ArgumentTypeError(
                f"item {number} of the iterable is no batch of rows: {error}. If the items are "
                "single rows, open pyarrow.Table.from_pylist(rows)."
            ) from error
        if (pieces := _produced(item) if reader is None else [reader]) is None:
            raise ArgumentTypeError(f"{_SOURCES}; not {outer} of {type(item).__name__}")
        yield from pieces
