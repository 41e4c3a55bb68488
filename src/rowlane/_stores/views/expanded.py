"""A pack's sparse features as users get them. To all stores under this, each is two of lists."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

from rowlane._compile.native import Native
from rowlane._features.kinds.sparse import POSITIONS, SparsePositions, SparseValues, has_sparse
from rowlane._features.output import Batch
from rowlane._records.container import damaged
from rowlane._stores.store import Store
from rowlane._stores.views import cpu_sparse
from rowlane._stores.views.view import View, in_tiles
from rowlane._system.memory import Array, address, bits
from rowlane._types import ArrayOrTensor

if TYPE_CHECKING:
    from rowlane._stores.views.device import DeviceView

LEAST_TILE_ROWS = 64


class Expanded(View):
    def __init__(self, base: Store) -> None:
        self.base, self.origin = base, base.origin
        stored = {n: one for n, one in base.features.items() if type(one) is not SparsePositions}
        self._sparse = {n: one for n, one in stored.items() if isinstance(one, SparseValues)}
        super().__init__(
            stored | {name: one.base for name, one in self._sparse.items()},
            base.rows,
            {name: base.items[name] for name in base.heaps if name in stored.keys() - self._sparse},
            [(base, 1)],
        )
        self.nbytes = base.nbytes
        self.record_bytes += base.list_bytes - self.list_bytes
        try:
            self._blanks = {name: _blank_row(one) for name, one in self._sparse.items()}
            if list(base.features) != self._stored_names(list(self.features)):
                raise ValueError("a sparse feature lacks its positions")
        except (TypeError, ValueError, OverflowError) as error:
            raise damaged(self.origin, "its layout is malformed") from error

    def _stored_names(self, names: Sequence[str]) -> list[str]:
        return [*names, *(name + POSITIONS for name in names if name in self._sparse)]

    @property
    def arguments(self) -> tuple[object, ...]:
        return (self.base,)

    def _select(self, names: Sequence[str]) -> Store:
        return expanded(self.base.select(self._stored_names(names)))

    @property
    def bounds(self) -> list[int]:
        return self.base.bounds

    def close(self) -> None:
        self.base.close()

    def child_ranges(self, ranges: Array) -> Sequence[Array]:
        return [ranges]

    def compose(self, *takes: Native) -> Native:
        outputs = {name: number for number, name in enumerate(self.base.features)}
        each = [
            (
                *(outputs[name], outputs[name + POSITIONS], one.width, one.blank_values.itemsize),
                0 if (blank := self._blanks[name]) is None else address(blank),
                self.base.items[name] // (self.rows or 1) + 1,
            )
            for name, one in self._sparse.items()
        ]
        matrices = np.array(each, cpu_sparse.MATRIX)
        row_bytes = (matrices["width"] * matrices["size"]).tolist()
        own = len(self.features), address(matrices), len(each), max(row_bytes)
        plan = np.array([(takes[0].function, takes[0].context, *own)], cpu_sparse.EXPANDED)
        take = Native(cpu_sparse.take_expanded, plan, takes, matrices, self._blanks)
        if self.heaps or self.least_take_rows or self.base.native is None:
            return take
        streamed = cpu_sparse.STREAMED_BYTES // max(row_bytes) + 1
        return in_tiles(take, self, max(LEAST_TILE_ROWS, streamed))

    def take_on_device(self, there: DeviceView, indices: ArrayOrTensor) -> Batch:
        from rowlane._stores.views.device import as_signed

        torch, batch, rows = sys.modules["torch"], there.children[0].take(indices), len(indices)
        for name, one in self._sparse.items():
            (values, offsets), positions = batch[name], batch.pop(name + POSITIONS)
            is_outside = (positions.values < 0) | (positions.values >= one.width)
            if is_outside.any() | (offsets != positions.offsets).any():
                raise damaged(self.origin, f"an entry of {name!r} lies outside its row")
            if (blank := self._blanks[name]) is None:
                dense = as_signed(values).new_zeros(rows, one.width)
            else:
                dense = as_signed(torch.from_numpy(blank)).to(there.device).repeat(rows, 1)
            owners = torch.repeat_interleave(positions.lengths, output_size=len(values))
            dense[owners, positions.values] = as_signed(values)
            batch[name] = dense.view(values.dtype).view(rows, *one.base.shape or ())
        return batch


def _blank_row(feature: SparseValues) -> Array | None:
    """None for zeros."""
    if not all(type(one) is int and one > 0 for one in feature.base.shape or [0]):
        raise ValueError("a sparse feature has no valid shape")
    blank = bits(feature.blank_values)
    return np.broadcast_to(blank, feature.width).copy() if blank.any() else None


def expanded(store: Store) -> Store:
    """The rows of a pack, or of its shards, as they were before they were stored."""
    return Expanded(store) if has_sparse(store.features) else store


def as_stored(stores: Sequence[Store]) -> Sequence[Store]:
    """What lies under stores of equal features, if one `Expanded` can serve them all."""
    if not all(isinstance(one, Expanded) for one in stores):
        return stores
    views = cast(Sequence[Expanded], stores)
    blanks = [{name: own.blank for name, own in one._sparse.items()} for one in views]
    return [one.base for one in views] if blanks.count(blanks[0]) == len(blanks) else stores
