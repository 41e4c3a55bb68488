"""How a pack stores a feature of sparse columns. Users never see these kinds.

Every feature treats the positions of a row apart. So where its columns are zero it gives one and
the same row, the blank, and only its other values need to be computed and stored. The exception is
a row in which a single value changes what zeros give, as a total of 0 does in `x / total`. Such a
row is stored in full.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self, TypeGuard, cast

import numpy as np
import pyarrow as pa

from rowlane._errors import ArgumentError, DataError
from rowlane._features import arrow
from rowlane._features.chunks import Chunk, Encoded, Part, row_count
from rowlane._features.columns import Columns
from rowlane._features.kinds.base import Feature, Leaf
from rowlane._features.kinds.elementwise import Elementwise
from rowlane._features.resolve import source_columns
from rowlane._features.sparse.column import entries_of, is_sparse, lengths_of
from rowlane._features.sparse.entries import Entries
from rowlane._system.memory import Array, bits
from rowlane._torch.tensors import storage_dtype

POSITIONS = " has values at"
"""Ends the name of a feature's positions."""
ENTRY_BYTES = 64
"""About what an entry takes while it is computed."""
SAMPLED_PARTS, SAMPLED_ROWS = 4, 256
MOST_GROWTH, FEW_CELLS = 4, 1 << 26
"""Rows that are stored in full may hold so many times the entries, or else so many values."""


@dataclass(frozen=True)
class SparseValues(Leaf, kind="sparse"):
    """Lists of the values of `base` that the blank does not give."""

    saved_members = ("base", "blank")
    since_version = 3
    is_ragged = True
    shape = ()

    base: Leaf
    blank: tuple[int, ...] = (0,)
    """The bits of each position's value, or of one value for all."""
    usual: tuple[int, ...] = field(default=(), compare=False)
    """While it is packed: the `_outcomes` of the rows that have the blank."""

    @property
    def dtype(self) -> str | None:
        return self.base.dtype

    @property
    def size(self) -> int | None:
        return self.base.size

    @property
    def id_count(self) -> int | None:
        return self.base.id_count

    @property
    def null_value(self) -> float | None:
        return self.base.null_value

    @property
    def needs_range(self) -> bool:
        return self.base.needs_range

    @property
    def sources(self) -> tuple[str, ...]:
        return self.base.sources

    @property
    def children(self) -> tuple[Feature, ...]:
        return (self.base,)

    def with_children(self, children: Iterable[Feature]) -> Self:
        (base,) = children
        return replace(self, base=cast(Leaf, base))

    @property
    def width(self) -> int:
        return math.prod(self.base.shape or ())

    @property
    def blank_values(self) -> Array:
        dtype = storage_dtype(str(self.base.dtype))
        return np.array(self.blank, f"u{dtype.itemsize}").view(dtype)

    def with_range(self, extremes: tuple[int, int] | None) -> Leaf:
        ends = [*(extremes or ()), *self.blank_values.tolist() * bool(self.usual)]
        is_integer = ends and "int" in str(self.dtype)
        own = (min(ends), max(ends)) if is_integer else extremes
        return replace(self, base=self.base.with_range(own))

    def compute(self, chunk: Chunk, columns: Columns, dtype: str) -> Array:
        return self.encode(chunk, columns).columns[0]

    def encode(self, chunk: Chunk, columns: Columns) -> Encoded:
        offsets, _, values = self.stored(chunk, columns)
        return Encoded([values], np.diff(offsets))

    def stored(self, chunk: Chunk, columns: Columns) -> Entries:
        offsets, positions, given = self._entries(chunk, columns)
        values = _computed(self.base, chunk, columns, np.diff(offsets), positions, given)
        return Entries(offsets, positions, values)

    def cuts(self, chunk: Chunk, columns: Columns, size: int) -> list[int]:
        stored = sum(map(lengths_of, _matrices(self.base, chunk, columns).values()))
        counts = np.where(self.are_full(chunk, columns), self.width, stored)
        shares = (counts.cumsum() - counts) * ENTRY_BYTES // size
        return list((np.flatnonzero(np.diff(shares)) + 1).tolist())

    def are_full(self, chunk: Chunk, columns: Columns) -> Array:
        """For each row, whether it is stored in full."""
        outcomes = _outcomes(self.base, chunk, columns) if self.usual else None
        if outcomes is None:
            return np.ones(len(chunk.positions), bool)
        return np.asarray((outcomes != np.array(self.usual, np.uint64)).any(axis=1))

    def _entries(self, chunk: Chunk, columns: Columns) -> tuple[Array, Array, dict[str, Array]]:
        """The offsets and positions of what is stored, and each matrix's values there."""
        each = {n: entries_of(one) for n, one in _matrices(self.base, chunk, columns).items()}
        full, width = np.flatnonzero(self.are_full(chunk, columns)), self.width
        if len(each) == 1 and not len(full):
            ((name, (offsets, positions, values)),) = each.items()
            return offsets, positions, {name: values}
        own = {name: one.cells(width) for name, one in each.items()}
        cells = np.concatenate(
            [*own.values(), np.add.outer(full * width, np.arange(width)).ravel()]
        )
        cells.sort()
        cells = cells[np.diff(cells, prepend=-1) > 0]
        spread = {name: np.zeros(len(cells), one.values.dtype) for name, one in each.items()}
        for name, one in each.items():
            spread[name][cells.searchsorted(own[name])] = one.values
        offsets, positions, _ = Entries.at_cells(cells, cells, len(chunk.positions), width)
        return offsets, positions, spread


@dataclass(frozen=True)
class SparsePositions(SparseValues, kind="sparse_positions"):
    """Lists of where those values lie in their rows."""

    saved_members = ("base",)  # type: ignore[assignment]
    dtype, null_value = "int64", None

    @property
    def size(self) -> int:
        return self.width

    @property
    def id_count(self) -> int:
        return self.width

    def encode(self, chunk: Chunk, columns: Columns) -> Encoded:
        offsets, positions, _ = self._entries(chunk, columns)
        return Encoded([positions.astype(np.int64)], np.diff(offsets))


def can_be_sparse(feature: Feature, columns: Columns) -> TypeGuard[Leaf]:
    """Whether all that gives it its shape is sparse."""
    shaped = [
        node.column for node in feature.nodes() if isinstance(node, Elementwise) and node.shape
    ]
    are_sparse = (columns.path(one) == (one,) and is_sparse(columns.type(one)) for one in shaped)
    has_values = isinstance(feature, Leaf) and math.prod(feature.shape or ()) > 0
    return has_values and bool(shaped) and all(are_sparse)


def as_sparse(feature: Feature, parts: Sequence[Part], columns: Columns) -> Feature:
    """The `SparseValues` of a fitted feature, if it can have them."""
    if not can_be_sparse(feature, columns):
        return feature
    return with_usual_blank(feature, _sample(feature, parts, columns), columns)


def with_usual_blank(feature: Leaf, chunks: Sequence[Chunk], columns: Columns) -> SparseValues:
    """That which the most rows of these chunks have."""
    found = [one for chunk in chunks if (one := _outcomes(feature, chunk, columns)) is not None]
    if len(found) < max(len(chunks), 1):
        return SparseValues(feature)
    kinds, firsts, counts = np.unique(np.vstack(found), True, False, True, axis=0)
    row, usual = int(firsts[counts.argmax()]), tuple(kinds[counts.argmax()].tolist())
    for chunk in chunks:
        if row < len(chunk.positions):
            break
        row -= len(chunk.positions)
    width = 1 if _uniform(feature) == [feature] else math.prod(feature.shape or ())
    own = chunk.cut(slice(row, row + 1))
    try:
        blank = _computed(feature, own, columns, np.array([width]), np.arange(width), {})
    except DataError:
        return SparseValues(feature)
    return SparseValues(feature, tuple(bits(blank).tolist()), usual)


def as_dense(feature: Feature) -> Feature:
    return feature.base if isinstance(feature, SparseValues) else feature


def as_packed(
    features: Mapping[str, Feature], parts: Sequence[Part], columns: Columns
) -> dict[str, Feature]:
    """With `SparseValues` where those serve, and the positions of each after all the others."""
    packed = dict(features)
    for name, one in features.items():
        if not can_be_sparse(one, columns):
            continue
        if name + POSITIONS in packed:
            raise ArgumentError(
                f"the name {name + POSITIONS!r} is reserved for sparse {name!r}. Rename it."
            )
        sample = _sample(one, parts, columns)
        packed[name] = own = with_usual_blank(one, sample, columns)
        _refuse_dense(name, own, sample, row_count(parts), columns)
        packed[name + POSITIONS] = SparsePositions(one, usual=own.usual)
    return packed


def has_sparse(packed: Mapping[str, Feature]) -> bool:
    return any(isinstance(one, SparseValues) for one in packed.values())


def _refuse_dense(
    name: str, own: SparseValues, sample: Sequence[Chunk], all_rows: int, columns: Columns
) -> None:
    rows = full = entries = 0
    for chunk in sample if own.usual else ():
        rows, full = rows + len(chunk.positions), full + int(own.are_full(chunk, columns).sum())
        entries += sum(
            lengths_of(one).sum() for one in _matrices(own.base, chunk, columns).values()
        )
    cells = all_rows * full // max(rows, 1) * own.width
    if full * own.width > MOST_GROWTH * entries and cells > FEW_CELLS:
        raise DataError(
            f"feature {name!r} would store about {cells:,} values for a sparse matrix, since what "
            f"zeros give in {own.base.formula} differs in {full / rows:.0%} of the rows. Pack the "
            "matrix and the other columns apart, and combine them in the Loader's transform. If "
            "such rows are null, or divide by 0, filter them out."
        )


def _sample(feature: Feature, parts: Sequence[Part], columns: Columns) -> list[Chunk]:
    """The same on all ranks."""
    wanted, count = source_columns([feature], columns), min(SAMPLED_PARTS, len(parts))
    reads = (
        parts[number * len(parts) // count].read(wanted, batch_rows=SAMPLED_ROWS, expands=False)
        for number in range(count)
    )
    return [next(read).cut(slice(SAMPLED_ROWS)) for read in reads]


def _matrices(leaf: Leaf, chunk: Chunk, columns: Columns) -> dict[str, pa.Array]:
    names = (name for name in leaf.sources if is_sparse(columns.type(name)))
    return {name: columns.select(chunk.batch, name) for name in names}


def _uniform(feature: Feature) -> list[Leaf]:
    """The largest features within it that treat all positions alike."""
    if not any(isinstance(one, Leaf) and one.positional for one in feature.nodes()):
        return [cast(Leaf, feature)]
    return [one for child in feature.children for one in _uniform(child)]


def _outcomes(leaf: Leaf, chunk: Chunk, columns: Columns) -> Array | None:
    """For each row, the bits that those make of a zero, which decide what the leaf does.

    None if a zero is an error, which it need not be in a matrix without any.
    """
    ones = np.ones(len(chunk.positions), np.int64)
    try:
        each = [_computed(one, chunk, columns, ones, ones - 1, {}) for one in _uniform(leaf)]
    except DataError:
        return None
    return np.stack([bits(one) for one in each], axis=1, dtype=np.uint64)


def _computed(
    leaf: Leaf,
    chunk: Chunk,
    columns: Columns,
    lengths: Array,
    positions: Array,
    values: Mapping[str, Array],
) -> Array:
    """Its values at so many positions of each row, where matrices hold `values`, or else zeros."""

    def for_single_values(node: Feature) -> Feature:
        if isinstance(node, Elementwise):
            return replace(node, shape=())
        own = cast(Leaf, node).positional
        return replace(node, **{name: np.take(one, positions) for name, one in own.items()})  # type: ignore[arg-type]

    def arrays() -> Iterator[pa.Array]:
        for name in names:
            if not is_sparse(kind := (array := chunk.batch.column(name)).type):
                yield array.take(arrow.from_numpy(np.arange(len(lengths)).repeat(lengths)))
                continue
            present = arrow.validity(array)
            zeros = np.zeros(len(positions), arrow.numpy_type(kind.value_type))
            yield kind.values_of(
                values.get(name, zeros), None if present is None else present.repeat(lengths)
            )

    if not len(positions):
        return np.empty(0, storage_dtype(str(leaf.dtype)))
    names = source_columns([leaf], columns)
    batch = pa.record_batch(list(arrays()), names) if names else chunk.batch
    rows = (
        chunk.position_array.repeat(lengths)
        if leaf.children or not names
        else range(len(positions))
    )
    single = cast(Leaf, leaf.mapped(for_single_values))
    return single.compute(Chunk(batch, rows, chunk.origin), columns, str(leaf.dtype))
