"""Describes a section's layouts to the GPU's kernel. No layout needs a compile of its own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton

from rowlane._decode.plan import float_bits
from rowlane._features.device_output import allocate
from rowlane._records import gpu
from rowlane._records.layout import Record
from rowlane._torch.gpu import launch
from rowlane._torch.streams import as_bytes, used_here
from rowlane.trace._device import device_span

MOST_COLUMNS = 128  # of a tile


class DeviceUnpacker:
    """For the records of one section, from packs whose layouts may differ."""

    def __init__(self, records: Sequence[Record], device: Any) -> None:
        self.groups, self._device = records[0].groups, device
        self.stride = max(record.size for record in records)
        """The room that each record gets, whichever pack it comes from."""
        self._scaled: set[str] = set()
        self._member_words = len(gpu.FIELD) * sum(len(group.fields) for group in self.groups)
        described, tables, place = [], [], self._member_words * len(records)
        for record in records:
            for group in record.groups:
                for field, bit in zip(group.fields, record.starts[group.feature], strict=True):
                    divisor = 0
                    if field.codec == "scaled":
                        divisor = float_bits(10.0**field.exponent, 8)
                        self._scaled.add(group.feature)
                    grid = bit, field.width, field.reference, field.step, divisor
                    first_code = field.first_table_code if len(field.table) else 0
                    described.append((*grid, first_code, place, len(field.table)))
                    tables.append(field.table)
                    place += len(field.table)
        words = np.concatenate([np.array(described, np.int64).view(np.uint64), *tables], axis=None)
        self._words = torch.from_numpy(words.view(np.int64)).to(device)
        """The fields of each pack, and then all tables."""

    def unpack(self, records: Any, rows: int, indices: Any, members: Any) -> dict[str, Any]:
        """A tensor for each group, on the current stream. `records` are int64 words.

        Without `indices` they are taken in order, and without `members` all are of the first pack.
        """
        tensors, first = {}, 0
        used_here(self._words)
        with device_span("unpack", self._device, {"rows": rows}):
            for group in self.groups:
                out = allocate((rows, *group.shape), group.dtype, self._device)
                columns = math.prod(group.shape)
                tile = min(MOST_COLUMNS, triton.next_power_of_2(max(columns, 1)))
                launch(
                    gpu.unpack,
                    (-(-rows * tile // gpu.TILE.value) * -(-columns // tile),),
                    self._device,
                    *(records, indices, members, self._words[first:], self._words, as_bytes(out)),
                    *(self.stride, self._member_words, rows, columns, group.count, group.item_size),
                    int(group.feature in self._scaled),
                    COLUMNS=tile,
                )
                tensors[group.feature], first = out, first + len(group.fields) * len(gpu.FIELD)
        return tensors
