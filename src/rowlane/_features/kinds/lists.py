"""`rl.ragged`: a column of lists."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import numpy as np
import pyarrow as pa
from pyarrow import types

from rowlane._errors import ArgumentError, ArgumentTypeError, DataError, whole_number
from rowlane._features import arrow
from rowlane._features.chunks import Chunk, Encoded, Scope
from rowlane._features.columns import Columns
from rowlane._features.kinds.base import Feature, Leaf
from rowlane._features.kinds.column import Column
from rowlane._features.kinds.elementwise import Elementwise
from rowlane._features.sparse.column import is_sparse
from rowlane._system.memory import Array


def ragged(
    feature: str | Feature,
    *,
    max_len: int | None = None,
    keep: Literal["first", "last"] | None = None,
) -> Lists:
    """A column of lists, which a batch holds as an `rl.Ragged`. A null list is empty.

    Args:
        feature: The column's name, or a feature for its items. If that reads several columns,
            their lists need equal lengths, and a single value stands for every item of its row.
        max_len: A longer list is an error, unless `keep` is given.
        keep: Which items of a longer list stay.

    Example:
        >>> last_two = rl.ragged("seen", max_len=2, keep="last")
        >>> rl.open({"seen": [[1, 2, 3], [], [4]]}).read({"seen": last_two})["seen"]
        Ragged(values=array([2, 3, 4]), offsets=array([0, 2, 2, 3]))
    """
    leaf = Column(str(feature)) if isinstance(feature, str) else feature
    if not isinstance(leaf, Leaf) or not (leaf.children or isinstance(leaf, Elementwise)):
        raise ArgumentTypeError(f"ragged takes a name, or a feature of each item, not {feature!r}")
    if keep not in (None, "first", "last"):
        raise ArgumentError(f"keep must be 'first' or 'last', not {keep!r}")
    if keep is not None and max_len is None:
        raise ArgumentError("keep needs a max_len")
    return Lists(leaf, None if max_len is None else whole_number("max_len", max_len, 0), keep)


@dataclass(frozen=True)
class Lists(Feature, kind="ragged"):
    saved_members = ("leaf", "max_len", "keep")
    later_members = ("per_row",)
    is_ragged = True

    leaf: Leaf
    max_len: int | None = None
    keep: str | None = None
    per_row: tuple[str, ...] | None = None
    """Of a leaf that is made of others: the columns with one value for all of a row's items."""

    @property
    def dtype(self) -> str | None:
        return self.leaf.dtype

    @property
    def shape(self) -> tuple[int, ...] | None:
        return self.leaf.shape

    @property
    def size(self) -> int | None:
        return self.leaf.size

    @property
    def values(self) -> pa.Array:
        return self.leaf.values

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name in ("mean", "std", "edges"):
                return getattr(self.leaf, name)
            raise AttributeError(f"a ragged feature has no attribute {name!r}")

    @property
    def leaves(self) -> tuple[Leaf, ...]:
        return (self.leaf,)

    def with_leaves(self, leaves: Iterable[Leaf]) -> Lists:
        (leaf,) = leaves
        return replace(self, leaf=leaf)

    def resolve(self, columns: Columns) -> Lists:
        resolved = self
        if self.leaf.children and self.per_row is None:
            single = [name for name in self.leaf.sources if not _has_lists(columns.type(name))]
            resolved = replace(self, per_row=tuple(single if len(single) < len(self.names) else ()))
        (leaf,) = self.leaf.resolve_in_stack(resolved._item_columns(columns), None, None)
        return replace(resolved, leaf=leaf)

    @property
    def names(self) -> list[str]:
        """The columns of lists."""
        return [name for name in self.leaf.sources if name not in (self.per_row or ())]

    def _item_columns(self, columns: Columns) -> Columns:
        kinds = {name: columns.type(name) for name in self.leaf.sources}
        for name in self.names:
            if is_sparse(kinds[name]):
                raise DataError(
                    f"rl.ragged cannot take {name!r}, which is a sparse matrix. Without rl.ragged "
                    "it is stored sparse, and comes as [rows, width]. For lists of its entries, "
                    "open rl.Ragged(csr.indices, csr.indptr) and rl.Ragged(csr.data, csr.indptr)."
                )
            if _has_lists(kind := arrow.plain_type(kinds[name])):
                kinds[name] = kind.value_type
            elif not types.is_null(kind):
                raise DataError(f"rl.ragged needs a column of lists, but {name!r} is {kind}")
        return Columns(pa.schema(kinds))

    def source_type(self, leaf: Leaf, columns: Columns) -> pa.DataType:
        return self._item_columns(columns).type(leaf.sources[0])

    def source_values(self, leaf: Leaf, chunk: Chunk, columns: Columns) -> pa.Array:
        return self.scope(chunk, columns).chunk.batch.column(leaf.sources[0])

    def encode(self, chunk: Chunk, columns: Columns) -> Encoded:
        items, item_columns, _, lengths = self.scope(chunk, columns)
        return Encoded([self.leaf.compute(items, item_columns, str(self.dtype))], lengths)

    def scope(self, chunk: Chunk, columns: Columns) -> Scope:
        (first, *others), arrays = self.names, {}
        items, lengths = _flattened(columns.select(chunk.batch, first))
        arrays[first], kept = self._kept(items, lengths, chunk)
        for name in others:
            items, own = _flattened(columns.select(chunk.batch, name))
            if (differs := own != lengths).any():
                row = int(differs.argmax())
                raise DataError(
                    f"columns {first!r} and {name!r} have lists of {lengths[row]} and {own[row]} "
                    f"items in row {chunk.positions[row]}, which cannot be combined. Filter it out."
                )
            arrays[name], _ = self._kept(items, lengths, chunk)
        for name in self.per_row or ():
            rows = arrow.from_numpy(np.arange(len(kept)).repeat(kept))
            arrays[name] = arrow.decoded(columns.select(chunk.batch, name)).take(rows)
        positions: range | Array = range(len(arrays[first]))
        if self.leaf.shape or self.leaf.children:  # no other can look at an item's row
            positions = chunk.position_array.repeat(kept)
        batch = pa.RecordBatch.from_arrays([*arrays.values()], [*arrays])
        of_items = Chunk(batch, positions, chunk.origin)
        return Scope(of_items, self._item_columns(columns), chunk.positions, kept)

    def _kept(self, items: pa.Array, lengths: Array, chunk: Chunk) -> tuple[pa.Array, Array]:
        if self.max_len is None or lengths.max(initial=0) <= self.max_len:
            return items, lengths
        if self.keep is None:
            row = int(lengths.argmax())
            raise DataError(
                f"column {self.leaf.label} has a list of {lengths[row]} items in row "
                f"{chunk.positions[row]}, over max_len={self.max_len}. Raise max_len, or pass "
                "keep='first' or keep='last'."
            )
        kept = np.minimum(lengths, self.max_len)
        dropped = lengths - kept
        dropped_before = dropped.cumsum() - (dropped if self.keep == "first" else 0)
        places = np.arange(kept.sum()) + np.repeat(dropped_before, kept)
        return items.take(arrow.from_numpy(places)), kept


def _has_lists(kind: pa.DataType) -> bool:
    kind = arrow.plain_type(kind)
    return arrow.is_variable_list(kind) or types.is_fixed_size_list(kind)


def _flattened(array: pa.Array) -> tuple[pa.Array, Array]:
    """The items of all lists, end to end, and each list's length."""
    import pyarrow.compute as pc

    if types.is_null((lists := arrow.decoded(array)).type):
        return pa.nulls(0), np.zeros(len(lists), np.int64)
    counted = pc.list_value_length(lists)
    lengths = arrow.zero_nulls(arrow.numbers(counted), arrow.validity(counted))
    return lists.flatten(), lengths.astype(np.int64)
