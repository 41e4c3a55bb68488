"""A pass whose batches a GPU unpacks, on a side stream."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import torch

from rowlane._features.ragged import Ragged
from rowlane._loader import cpu, gpu
from rowlane._loader.order import Order, Permutation, in_sequence
from rowlane._loader.runs import Pass, Shares
from rowlane._loader.schedule import Schedule
from rowlane._stores.device.resident import ResidentRows, expanded
from rowlane._stores.store import Store
from rowlane._torch.gpu import launch
from rowlane._torch.streams import SideStream
from rowlane._torch.tensors import to_device
from rowlane.trace._device import device_span

# A run costs several launches, whatever its size. These count unpacked bytes.
STAGED_RUN_BYTES, RESIDENT_RUN_BYTES = 16 << 20, 256 << 20
RUNS_IN_MEMORY = 256  # a run takes no more than this share of the GPU
FETCHING_WORKERS = 8


class DevicePass(Pass):
    def __init__(self, store: Store, order: Order, schedule: Schedule, source: Any) -> None:
        """`source` is what `rows` unpack with on the device."""
        device, self._is_resident = source.device, isinstance(source, ResidentRows)
        most_workers = 1 if self._is_resident else FETCHING_WORKERS
        super().__init__(store, order, schedule, device, {}, most_workers)
        self._source, self._side = source, SideStream(device)
        self.run_bytes = RESIDENT_RUN_BYTES if self._is_resident else STAGED_RUN_BYTES
        if device.type == "cuda":
            memory = torch.cuda.get_device_properties(device).total_memory
            self.run_bytes = min(self.run_bytes, memory // RUNS_IN_MEMORY)

    def make(self, shares: Shares) -> list[dict[str, Any]]:
        rows = [stop - first for first, stop in shares]
        with self._side.running():
            tensors = self._source.take(self._indices(shares))
            columns = [_split(values, rows) for values in tensors.values()]
        self._side.hand_over(*(column[0] for column in columns))
        return [dict(zip(tensors, batch, strict=True)) for batch in zip(*columns, strict=True)]

    def _indices(self, shares: Shares) -> Any:
        rule = self.order.rows
        if not (self._is_resident and (rule is in_sequence or isinstance(rule, Permutation))):
            return self.indices(shares)
        with device_span("order", self.device):
            if self.schedule.world_size == 1:
                positions = torch.arange(shares[0][0], shares[-1][1], device=self.device)
            else:
                firsts, stops = to_device(np.array(shares), "int64", self.device).unbind(1)
                total = sum(stop - first for first, stop in shares)
                positions = expanded(firsts, stops - firsts, total)
            if isinstance(rule, Permutation):
                permute(rule, positions)
        return positions


def permute(permutation: Permutation, positions: Any) -> None:
    count, low_bits, device = permutation.count, permutation.low_bits, positions.device
    highs = max(((count - 1) >> low_bits) + 1, 1 << cpu.MIN_HALF_BITS)
    words = to_device(
        np.array([count, low_bits, highs, *permutation.keys.tolist()]), "int64", device
    )
    grid = (-(-len(positions) // gpu.TILE.value),)
    launch(gpu.permute, grid, device, positions, len(positions), words, ROUNDS=cpu.ROUNDS)


def _split(values: Any, rows: list[int]) -> list[Any]:
    """Views for batches of these sizes. All of a feature's share their allocations."""
    if not isinstance(values, Ragged):
        return list(values.split(rows))
    bounds = np.cumsum([0, *rows])
    firsts, lengths = to_device(
        np.array([bounds[:-1], np.add(rows, 1)]), "int64", values.offsets.device
    )
    total = int(bounds[-1]) + len(rows)
    bases = values.offsets[firsts]
    offsets = values.offsets[expanded(firsts, lengths, total)]
    offsets -= bases.repeat_interleave(lengths, output_size=total)
    items = [b - a for a, b in itertools.pairwise([*bases.tolist(), len(values.values)])]
    return list(
        map(Ragged, torch.split(values.values, items), offsets.split([n + 1 for n in rows]))
    )
