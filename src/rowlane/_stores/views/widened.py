"""A store as NumPy gets it, with float32 for bfloat16. It only ever stands on top of a stack."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rowlane._compile.native import Native
from rowlane._features.kinds.viewed import Viewed
from rowlane._features.padding import Padding
from rowlane._stores.store import Store
from rowlane._stores.views import cpu_widening
from rowlane._stores.views.view import View
from rowlane._system.memory import Array, address
from rowlane._torch.tensors import BFLOAT16

TILE_BYTES = 16 << 10
STREAMED_BYTES = 2 << 20
"""Of float32. A smaller batch is better left in the cache, for its reader."""
_NEVER = 2**63 - 1
_LOWER_HALVES = 0x0000FFFF0000FFFF


class _AsFloat32(Viewed):
    @property
    def dtype(self) -> str:
        return "float32"

    @property
    def padding(self) -> Padding | None:
        own = self.base.padding
        return own and own._replace(word=own.word & ~_LOWER_HALVES)


class Widened(View):
    def __init__(self, base: Store) -> None:
        features = {
            name: _AsFloat32(one, "NumPy", name, (), one.is_ragged)
            if one.dtype == BFLOAT16
            else one
            for name, one in base.features.items()
        }
        super().__init__(features, base.rows, base.items, [(base, 1)])
        self.origin = base.origin

    def compose(self, *takes: Native) -> Native:
        (base,), (own,) = self.children, takes
        each = [
            (one.row_bytes, one.feature in self.heaps, one.dtype == BFLOAT16) for one in base.values
        ]
        outputs = np.array(each, cpu_widening.OUTPUT)
        size = max(1, sum(one.row_bytes for one in base.values if one.dtype == BFLOAT16))
        can_tile = base.native is not None and not (self.heaps or self.least_take_rows)
        streamed_rows = STREAMED_BYTES // (2 * size) if can_tile else _NEVER
        tile_rows = max(1, TILE_BYTES // size)
        words = own.function, own.context, address(outputs), len(outputs), streamed_rows
        plan = np.array([(*words, tile_rows, tile_rows * size)], cpu_widening.PLAN)
        return Native(cpu_widening.take, plan, own, outputs)

    def child_ranges(self, ranges: Array) -> Sequence[Array]:
        return [ranges]


def for_numpy(store: Store) -> Store:
    return Widened(store) if any(one.dtype == BFLOAT16 for one in store.values) else store
