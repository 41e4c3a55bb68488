"""The rows of any stores, one after another. Packs alone have the faster `ConcatStore`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from rowlane._compile.native import Native
from rowlane._features.fitted import Features
from rowlane._features.output import Batch
from rowlane._stores.heap import Heap
from rowlane._stores.store import Store
from rowlane._stores.views import cpu
from rowlane._stores.views.view import View, common_sides, in_tiles
from rowlane._system.memory import Array, address
from rowlane._torch.tensors import on_host
from rowlane._types import ArrayOrTensor

if TYPE_CHECKING:
    from rowlane._stores.views.device import DeviceView

TILE_BYTES, LEAST_MEMBER_ROWS = 256 << 10, 256


class Chained(View):
    def __init__(self, members: Sequence[Store], features: Features) -> None:
        """Each member has the `features`, in this order and with these types and shapes."""
        self.firsts = np.cumsum([0, *(one.rows for one in members)])
        rows = int(self.firsts[-1])
        items = {name: sum(one.items[name] for one in members) for name in members[0].heaps}
        super().__init__(features, rows, items, [(one, one.rows / (rows or 1)) for one in members])
        self.sides = common_sides(members)

    @property
    def arguments(self) -> tuple[object, ...]:
        return self.children, self.features

    def _select(self, names: Sequence[str]) -> Store:
        features = Features({name: self.features[name] for name in names})
        return Chained([one.select(names) for one in self.children], features)

    @property
    def bounds(self) -> list[int]:
        pairs = zip(self.firsts.tolist(), self.children, strict=False)
        return [0, *(first + bound for first, one in pairs for bound in one.bounds[1:])]

    def compose(self, *takes: Native) -> Native:
        members = np.array([(one.function, one.context) for one in takes], cpu.CHAIN_MEMBER)
        each = [(one.row_bytes, one.feature in self.heaps) for one in self.values]
        outputs = np.array(each, cpu.OUTPUT)
        words = address(members), len(members), address(self.firsts), address(outputs), len(outputs)
        plan = np.array([words], cpu.CHAIN)
        take = Native(cpu.take_chained, plan, takes, members, outputs, self.firsts)
        if self.heaps or any(one.native is None for one in self.children):
            return take
        rows = max(TILE_BYTES // self.row_bytes, LEAST_MEMBER_ROWS * len(members))
        return in_tiles(take, self, rows)

    def heap(self) -> Heap:
        spans = [one.heap().spans for one in self.children]
        return Heap(Chained(spans, spans[0].features))

    def child_ranges(self, ranges: Array) -> Sequence[Array]:
        pairs = zip(self.firsts, self.children, strict=False)
        each = ((ranges - first).clip(0, one.rows) for first, one in pairs)
        return [own[own[:, 0] < own[:, 1]] for own in each]

    def take_on_device(self, there: DeviceView, indices: ArrayOrTensor) -> Batch:
        from rowlane._stores.views.device import merged

        rows = on_host(indices)
        members = self.firsts.searchsorted(rows, "right").clip(1, len(self.children)) - 1
        order = np.argsort(members, kind="stable")
        used, starts = np.unique(members[order], return_index=True)
        shares = np.split((rows - self.firsts[members])[order], starts[1:])
        batches = [
            there.children[at].take(own)
            for at, own in zip(used.tolist() or [0], shares, strict=True)
        ]
        places = there.send(np.argsort(order))
        return {name: merged([one[name] for one in batches], places) for name in self.features}
