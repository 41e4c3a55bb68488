"""Runs plans on a GPU: one copy, a launch for each level of tables, and one for the output."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from rowlane._decode import gpu
from rowlane._decode.plan_buffer import PlanBuffer, TileRange
from rowlane._decode.run import OutputColumn, RowNumbers
from rowlane._torch.gpu import launch
from rowlane._torch.streams import as_bytes, sent, staging
from rowlane.trace._device import device_span
from rowlane.trace._spans import stage


class DeviceRun:
    """A buffer on its way to the device, on the current stream."""

    def __init__(
        self, outputs: Sequence[OutputColumn], rows: RowNumbers, span: int, device: torch.device
    ) -> None:
        with stage("stage"):
            self._buffer = buffer = PlanBuffer(outputs, rows, span)
            staged = staging(buffer.words, device)
            buffer.write(staged.numpy())
        self._words = sent(staged, device)
        self._tables = torch.empty(buffer.table_words + 1, dtype=torch.int64, device=device)
        self._columns, self._span = len(outputs), span

    def decode_into(self, out: torch.Tensor) -> None:
        with device_span("decode", out.device, {"values": out.numel(), "columns": self._columns}):
            for tiles in self._buffer.tables:
                self._launch(tiles, self._tables, 1)
            self._launch(self._buffer.output, out, self._columns)

    def _launch(self, tiles: TileRange, out: torch.Tensor, stride: int) -> None:
        memory = self._words, self._tables, as_bytes(out)
        places = self._buffer.steps, self._buffer.chunks, tiles.first
        shape = stride, out.element_size(), self._span
        launch(gpu.decode, (tiles.count,), out.device, *memory, *places, *shape, num_warps=8)

    def has_failed(self) -> bool:
        """Waits for the kernels."""
        with stage("wait"):
            return bool(self._words[0])


def decode(
    outputs: Sequence[OutputColumn], rows: RowNumbers, out: torch.Tensor, span: int = 1
) -> bool:
    """As `run.decode`, into a contiguous tensor. The work is done when it returns."""
    assert math.prod(out.shape) == len(rows) * span * len(outputs)
    if out.numel() == 0:
        return True
    run = DeviceRun(outputs, rows, span, out.device)
    run.decode_into(out)
    return not run.has_failed()
