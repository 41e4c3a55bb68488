"""`rl.stack`: columns side by side, as a matrix."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from rowlane._errors import ArgumentError, ArgumentTypeError, DataError
from rowlane._features import fills
from rowlane._features.arrow import Columns
from rowlane._features.cast import DTypeLike, check_ids_fit, dtype_name
from rowlane._features.kinds.base import Feature, Leaf
from rowlane._features.kinds.column import Column
from rowlane._torch.tensors import BFLOAT16


def stack(
    columns: str | Leaf | Iterable[str | Leaf], *, dtype: DTypeLike = None, fill: fills.Fill = None
) -> Stack:
    """A `[rows, columns]` matrix. Once fitted, `sizes` has each column's number of ids.

    Args:
        columns: A glob, which keeps the schema's order, or a list of names, globs and features.
        dtype: Needed if the columns' types differ.
        fill: What a null becomes, in the columns that have no fill of their own.

    Example:
        >>> table = rl.open({"i1": [1, None], "i2": [0.5, 2.0]})
        >>> table.read({"x": rl.stack("i*", dtype="float32", fill=0)})["x"].tolist()
        [[1.0, 0.5], [0.0, 2.0]]
    """
    if isinstance(columns, set | frozenset):
        raise ArgumentTypeError("a stack needs its columns in an order: pass a list, not a set")
    is_one = isinstance(columns, str) or not isinstance(columns, Iterable)
    leaves: list[Leaf] = []
    for given in [columns] if is_one else columns:  # type: ignore[union-attr]
        if not isinstance(given, str | Leaf):
            raise ArgumentTypeError(f"a stack holds names and one-column features, not {given!r}")
        leaves.append(Column(str(given)) if isinstance(given, str) else given)
    if not leaves:
        raise ArgumentError("a stack needs at least one column")
    return Stack(tuple(leaves), dtype_name(dtype), fills.plain(fill))


@dataclass(frozen=True)
class Stack(Feature, kind="stack"):
    saved_members = ("leaves", "dtype", "fill")
    is_stacked = True

    leaves: tuple[Leaf, ...] = ()
    dtype: str | None = None
    fill: object = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.leaves),)

    def with_leaves(self, leaves: Iterable[Leaf]) -> Stack:
        return replace(self, leaves=tuple(leaves))

    def resolve(self, columns: Columns) -> Stack:
        leaves = tuple(
            leaf
            for given in self.leaves
            for leaf in given.resolve_in_stack(columns, self.dtype, self.fill)
        )
        dtype = self.dtype or str(leaves[0].dtype)
        for leaf in leaves:
            if leaf.shape:
                raise DataError(
                    f"a stack holds one value from each column, but {leaf.label} has rows of "
                    f"{leaf.shape}. Make it a feature of its own."
                )
            if leaf.dtype != dtype and self.dtype is None:
                raise DataError(
                    f"a stack mixes {dtype} ({leaves[0].label}) with {leaf.dtype} ({leaf.label}). "
                    "Give it a dtype."
                )
            if leaf.dtype != dtype and leaf.dtype == BFLOAT16:
                raise DataError(f"{leaf.label} is bfloat16, so its stack must be too")
            check_ids_fit(leaf.id_count or 0, dtype, leaf.label)
        return replace(self, leaves=leaves, dtype=dtype, fill=None)
