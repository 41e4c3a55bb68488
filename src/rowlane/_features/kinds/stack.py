"""`rl.stack`: columns side by side, as a matrix."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar, cast

from rowlane._errors import ArgumentError, ArgumentTypeError, DataError
from rowlane._features import fills
from rowlane._features.cast import DTypeLike, check_ids_fit, dtype_name
from rowlane._features.columns import Columns
from rowlane._features.kinds.base import Feature, Leaf
from rowlane._features.kinds.column import Column

Statistic = TypeVar("Statistic")


def stack(
    columns: str | Feature | Iterable[str | Feature],
    *,
    dtype: DTypeLike = None,
    fill: fills.Fill = None,
) -> Stack:
    """A `[rows, columns]` matrix. Once fitted, `sizes` has each column's number of ids.

    Args:
        columns: A glob, which keeps the schema's order, or a list of names, globs and features,
            which may be stacks.
        dtype: Needed if the columns' types differ.
        fill: What a null becomes, in the columns that have no fill of their own. `"mean"` and
            `"median"` are fitted for each column.

    Example:
        >>> table = rl.open({"i1": [1, None], "i2": [0.5, 2.0]})
        >>> table.read({"x": rl.stack("i*", dtype="float32", fill=0)})["x"].tolist()
        [[1.0, 0.5], [0.0, 2.0]]
    """
    if isinstance(columns, set | frozenset):
        raise ArgumentTypeError("a stack needs its columns in an order: pass a list, not a set")
    is_one = isinstance(columns, str) or not isinstance(columns, Iterable)
    leaves: list[Feature] = []
    for given in [columns] if is_one else columns:  # type: ignore[union-attr]
        if not isinstance(given, str | Leaf | Stack):
            raise ArgumentTypeError(f"a stack holds names and one-column features, not {given!r}")
        leaves.append(Column(str(given)) if isinstance(given, str) else given)
    if not leaves:
        raise ArgumentError("a stack needs at least one column")
    return Stack(cast(tuple[Leaf, ...], tuple(leaves)), dtype_name(dtype), fills.plain(fill))


@dataclass(frozen=True)
class Stack(Feature, kind="stack"):
    saved_members = ("leaves", "dtype", "fill")
    is_stacked = True

    leaves: tuple[Leaf, ...] = ()
    """Until it is resolved, stacks may be among them."""
    dtype: str | None = None
    fill: object = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.leaves),)

    def with_leaves(self, leaves: Iterable[Leaf]) -> Stack:
        return replace(self, leaves=tuple(leaves))

    @property
    def mean(self) -> tuple[float | None, ...]:
        """For each column, as `std` and `edges` are; None where it has none."""
        return self._of_each("mean")

    @property
    def std(self) -> tuple[float | None, ...]:
        return self._of_each("std")

    @property
    def edges(self) -> tuple[tuple[float, ...] | None, ...]:
        return self._of_each("edges")

    def _of_each(self, name: str) -> tuple[Statistic | None, ...]:
        return tuple(getattr(leaf, name, None) for leaf in self.leaves)

    def unrounded(self) -> Feature:
        return replace(self, dtype=None).with_children(one.unrounded() for one in self.leaves)

    def resolve_in_stack(self, columns: Columns, dtype: str | None, fill: object) -> Iterator[Leaf]:
        for given in self.leaves:
            own_fill = fill if self.fill is None else self.fill
            yield from given.resolve_in_stack(columns, dtype or self.dtype, own_fill)

    def resolve(self, columns: Columns) -> Stack:
        leaves = tuple(self.resolve_in_stack(columns, None, None))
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
            check_ids_fit(leaf.id_count or 0, dtype, leaf.label)
        return replace(self, leaves=leaves, dtype=dtype, fill=None)
