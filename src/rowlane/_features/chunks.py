"""Rows on their way from a source to features."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from rowlane._decode.batch import AnyBatch
from rowlane._features.columns import Columns
from rowlane._system.memory import Array


class Chunk(NamedTuple):
    """Some rows of a dataset."""

    batch: AnyBatch
    positions: range | Array
    origin: str
    """Where they come from, for errors."""

    @property
    def position_array(self) -> Array:
        rows = self.positions
        return np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows

    def cut(self, rows: slice) -> Chunk:
        is_whole = rows == slice(0, len(self.positions))
        return self if is_whole else Chunk(self.batch[rows], self.positions[rows], self.origin)

    def pieces(self, cuts: Iterable[int]) -> Iterator[Chunk]:
        bounds = sorted({0, *cuts, len(self.positions)})
        return (self.cut(slice(*ends)) for ends in itertools.pairwise(bounds))


class Scope(NamedTuple):
    """What a feature's leaves read of a chunk: its rows, or else the items of its lists."""

    chunk: Chunk
    columns: Columns
    rows: range | Array
    """The positions of the table's rows."""
    lengths: Array | None = None
    """How many items each has."""


class Part(NamedTuple):
    """Consecutive rows that can be read without any others."""

    start: int
    stop: int
    read: Callable[..., Iterator[Chunk]]
    """Takes the names of columns, and a hint `batch_rows=`.

    Its chunks are small enough to expand their sparse columns, unless `expands=False`.
    """


class Table(Protocol):
    """`rl.Dataset`."""

    @property
    def _names(self) -> Columns: ...
    def _parts(self, columns: Sequence[str]) -> list[Part]: ...


class Encoded(NamedTuple):
    """A feature's values in a chunk."""

    columns: list[Array]
    """A contiguous array for each leaf, whose first axis is rows, or the items of all lists."""
    lengths: Array | None = None
    present: Array | None = None
    """Of strings that have nulls: false for those."""


def row_count(parts: Sequence[Part]) -> int:
    return parts[-1].stop if parts else 0


def row_counts(parts: Sequence[Part]) -> list[int]:
    return [part.stop - part.start for part in parts]
