"""Reads features as the numbered columns of a pack's sections, in narrow tiles."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rowlane._decode import narrow, run
from rowlane._decode.batch import PlannedBatch
from rowlane._decode.cpu_narrow import Tile
from rowlane._decode.narrow import Narrow, NarrowColumns
from rowlane._features.chunks import Chunk, Part
from rowlane._features.columns import Columns
from rowlane._features.encode import encode, of_bounded_size
from rowlane._features.kinds.base import Feature
from rowlane._features.kinds.strings import Strings
from rowlane._features.resolve import LeafKey, source_columns
from rowlane._records.layout import BULK_BYTES, RECORDS, groups_of
from rowlane._system.memory import Array, frozen
from rowlane._torch.tensors import storage_dtype
from rowlane.trace._spans import stage

CHUNK_ROWS, NARROW_ROW_BYTES = 1 << 18, 512
"""Wider rows, and lists, come in chunks of half as many."""
_INT64, _NO_TILES = np.dtype(np.int64), np.empty(0, Tile.dtype)


class PackedLeaf(NamedTuple):
    key: LeafKey
    feature: Feature
    """Of just this leaf."""
    dtype: np.dtype[np.generic]
    section: str
    columns: range
    list_columns: range | None = None
    """If its section is a heap: the columns in the records of its lists' starts and lengths."""

    @property
    def row_bytes(self) -> int:
        return len(self.columns) * self.dtype.itemsize

    @property
    def is_strings(self) -> bool:
        """Then its heap is its bytes, and a piece of it has just those as data, and no tiles."""
        return isinstance(self.feature, Strings)

    @property
    def may_be_copied(self) -> bool:
        return self.section == RECORDS and self.row_bytes >= BULK_BYTES


def packed_leaves(features: Mapping[str, Feature]) -> list[PackedLeaf]:
    heaps = {groups[0].feature: name for name, groups in groups_of(features).items() if groups}
    leaves, first = [], 0
    for name, feature in features.items():
        dtype = storage_dtype(str(feature.dtype))
        for number, leaf in enumerate(feature.leaves):
            key, own, width = (
                (name, number),
                feature.with_leaves([leaf]),
                math.prod(leaf.shape or ()),
            )
            columns = range(first, first := first + (2 if feature.is_ragged else width))
            if feature.is_ragged:
                leaves.append(PackedLeaf(key, own, dtype, heaps[name], range(width), columns))
            else:
                leaves.append(PackedLeaf(key, own, dtype, RECORDS, columns))
    return leaves


class NarrowChunk(NamedTuple):
    """Some rows of a part. Records, and the starts of lists, count from the part's first."""

    records: dict[str, range]
    pieces: dict[str, list[Narrow]]
    """Both are by section."""
    longest: dict[str, int]
    """For each heap, its longest list."""
    copied: dict[str, Array]
    """The features that need no tiles."""

    @property
    def nbytes(self) -> int:
        return sum(one.nbytes for own in self.pieces.values() for one in own)


class ColumnReader:
    def __init__(
        self, leaves: Sequence[PackedLeaf], names: Columns, copied: Sequence[PackedLeaf] = ()
    ) -> None:
        self._names, self._copied = names, copied
        self._lists = [one for one in leaves if one.section != RECORDS]
        self._fixed = [one for one in leaves if one.section == RECORDS and one.columns]
        self._wanted = source_columns((one.feature for one in (*leaves, *copied)), names)
        row_bytes = sum(one.row_bytes for one in (*leaves, *copied))
        self._rows = CHUNK_ROWS // (2 if self._lists or row_bytes > NARROW_ROW_BYTES else 1)
        self._described: dict[tuple[tuple[int, ...], bool], NarrowColumns] = {}

    def read(self, part: Part, *, is_kept: bool = False) -> Iterator[NarrowChunk]:
        """Chunks that are not kept share memory with later ones, once they are dropped."""
        records = dict.fromkeys([RECORDS, *(one.section for one in self._lists)], range(0))
        for chunk in part.read(self._wanted, batch_rows=self._rows, expands=False):
            # A plan may cover more rows than were asked for, which is cheaper but takes memory.
            is_cut = not is_kept and len(chunk.positions) > self._rows
            for first in range(0, len(chunk.positions), self._rows) if is_cut else [0]:
                own = chunk.cut(slice(first, first + self._rows)) if is_cut else chunk
                for bounded in of_bounded_size(
                    own, (one.feature for one in self._lists), self._names
                ):
                    narrowed = self._narrow(bounded, records, is_kept)
                    records = narrowed.records
                    yield narrowed

    def _narrow(self, chunk: Chunk, before: Mapping[str, range], is_kept: bool) -> NarrowChunk:
        counts, longest = {RECORDS: len(chunk.positions)}, {}
        pieces = {RECORDS: self._fixed_pieces(chunk, is_kept)}
        for leaf in self._lists:
            (items,), lengths, _ = encode(leaf.feature, chunk, self._names)
            assert lengths is not None
            assert leaf.list_columns is not None
            starts = before[leaf.section].stop + lengths.cumsum() - lengths
            own = NarrowColumns([leaf.list_columns], [_INT64], is_kept=is_kept)
            pieces[RECORDS].append(narrow.from_matrices([starts, frozen(lengths)], own))
            if leaf.is_strings:
                pieces[leaf.section] = [Narrow(_NO_TILES, items, range(len(items)))]
            else:
                own = NarrowColumns([leaf.columns], [leaf.dtype], is_kept=is_kept)
                pieces[leaf.section] = [narrow.from_matrices([frozen(items)], own)]
            counts[leaf.section], longest[leaf.section] = len(items), int(lengths.max())
        records = {name: range(one.stop, one.stop + counts[name]) for name, one in before.items()}
        pieces = {
            name: [one.moved(records[name].start) for one in own] for name, own in pieces.items()
        }
        copied = {leaf.key[0]: self._values(leaf, chunk) for leaf in self._copied}
        return NarrowChunk(records, pieces, longest, copied)

    def _fixed_pieces(self, chunk: Chunk, is_kept: bool) -> list[Narrow]:
        """In one call of the decoder for all that it can give, and then in one for the others."""
        fused, pieces = {}, None
        if isinstance(batch := chunk.batch, PlannedBatch):
            with stage("convert"):
                for number, leaf in enumerate(self._fixed):
                    (own,), dtype = leaf.feature.leaves, str(leaf.feature.dtype)
                    if not own.shape and (output := own.fused(batch, self._names, dtype)):
                        fused[number] = output
                if fused:
                    columns = self._describe(tuple(fused), is_kept)
                    pieces = run.decode_narrow([*fused.values()], batch.rows, columns)
        if pieces is None:  # if a value is wrong, the long way names it
            fused, pieces = {}, []
        if others := tuple(at for at in range(len(self._fixed)) if at not in fused):
            matrices = [self._values(self._fixed[at], chunk) for at in others]
            pieces.append(narrow.from_matrices(matrices, self._describe(others, is_kept)))
        return pieces

    def _values(self, leaf: PackedLeaf, chunk: Chunk) -> Array:
        return np.ascontiguousarray(encode(leaf.feature, chunk, self._names).columns[0])

    def _describe(self, numbers: tuple[int, ...], is_kept: bool) -> NarrowColumns:
        if (numbers, is_kept) not in self._described:
            leaves = [self._fixed[at] for at in numbers]
            columns, dtypes = [one.columns for one in leaves], [one.dtype for one in leaves]
            self._described[numbers, is_kept] = NarrowColumns(columns, dtypes, is_kept=is_kept)
        return self._described[numbers, is_kept]
