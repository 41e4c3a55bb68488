"""The stage of a pass whose batches a GPU unpacks, on a side stream."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from rowlane._features.output import Batch, show_matrices
from rowlane._features.padding import Padding
from rowlane._features.ragged import Ragged
from rowlane._loader.orders.order import Order
from rowlane._stores.device.resident import expanded
from rowlane._stores.store import DeviceStore
from rowlane._system.memory import Array
from rowlane._torch.streams import SideStream
from rowlane._torch.tensors import to_device
from rowlane.trace._device import device_span

# A run costs several launches, whatever its size. These count unpacked bytes.
STAGED_RUN_BYTES, RESIDENT_RUN_BYTES = 16 << 20, 256 << 20
RUNS_IN_MEMORY = 256  # a run takes no more than this share of the GPU


class GpuStage:
    def __init__(self, store: DeviceStore, device: torch.device, order: Order) -> None:
        self.store, self._device, self._side = store, device, SideStream(device)
        self.to_rows = order.on_device if store.is_resident else None
        self.run_bytes = RESIDENT_RUN_BYTES if store.is_resident else STAGED_RUN_BYTES
        if device.type == "cuda":
            memory = torch.cuda.get_device_properties(device).total_memory
            self.run_bytes = min(self.run_bytes, memory // RUNS_IN_MEMORY)

    def batches(
        self, rows: Array, shares: Array, sizes: list[int], paddings: Mapping[str, Padding]
    ) -> list[Batch]:
        """The host's `rows` count only if the device does not compute them from `shares`."""
        with self._side.running():
            if self.to_rows is not None:
                with device_span("order", self._device):
                    self.to_rows(rows := self._positions(shares, sum(sizes)))
            # A run with paddings is one batch. Finding its width waits for the current stream.
            tensors = show_matrices(self.store.take(rows), paddings)
            columns = [_split(values, sizes) for values in tensors.values()]
        self._side.hand_over(*(column[0] for column in columns))
        return [dict(zip(tensors, batch, strict=True)) for batch in zip(*columns, strict=True)]

    def _positions(self, shares: Array, total: int) -> Tensor:
        first, stop = int(shares[0, 0]), int(shares[-1, 1])
        if stop - first == total:
            return torch.arange(first, stop, device=self._device)
        firsts, stops = to_device(shares, "int64", self._device).unbind(1)
        return expanded(firsts, stops - firsts, total)


def current_stream(device: torch.device) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Makes a context in which another thread works on this thread's GPU and stream."""
    if device.type != "cuda":
        return contextlib.nullcontext
    stream = torch.cuda.current_stream(device)

    @contextlib.contextmanager
    def context() -> Iterator[None]:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            yield

    return context


def _split(values: Tensor | Ragged | pa.Array, rows: list[int]) -> list[Tensor | Ragged | pa.Array]:
    """Views for batches of these sizes. All of a feature's share their allocations."""
    if isinstance(values, pa.Array):
        return list(map(values.slice, itertools.accumulate(rows, initial=0), rows))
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
