"""Describes a section's layouts to the GPU's kernel. No layout needs a compile of its own."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
import triton

from rowlane._features.device_output import allocate
from rowlane._records import gpu
from rowlane._records.alike import with_equal_counts
from rowlane._records.layout import Record
from rowlane._torch.gpu import launch
from rowlane._torch.streams import as_bytes, used_here
from rowlane.trace._device import device_span

MOST_COLUMNS = 128  # of a tile


class DeviceUnpacker:
    """For the records of one section, from packs whose layouts may differ."""

    def __init__(self, records: Sequence[Record], device: torch.device) -> None:
        records = with_equal_counts(records)
        self.groups, self._device = records[0].groups, device
        self.stride = max(record.size for record in records)
        """The room that each record gets, whichever pack it comes from."""
        self._member_words = len(gpu.FIELD) * len(records[0].fields)
        self._flags = {group.feature: 0 for group in self.groups}
        described, tables, place = [], [], self._member_words * len(records)
        for record in records:
            for group in record.groups:
                for field, bit in zip(group.fields, record.starts[group.feature], strict=True):
                    flag, own_words = gpu.FLAGS[field.codec], field.gpu_words()
                    self._flags[group.feature] |= flag
                    table = place + len(own_words)
                    exceptions = (field.first_exception, table) if field.exceptions else (0, 0)
                    described.append(
                        (bit, field.width, field.reference, field.step, flag, place, *exceptions)
                    )
                    tables += [own_words, field.table[: field.exceptions]]
                    place = table + field.exceptions
        words = np.concatenate([np.array(described, np.int64).view(np.uint64), *tables], axis=None)
        self._words = torch.from_numpy(words.view(np.int64)).to(device)
        """The fields of each pack, and then the codecs' own words and the exceptions of all."""

    def unpack(
        self,
        records: torch.Tensor,
        rows: int,
        indices: torch.Tensor | None,
        members: torch.Tensor | None,
    ) -> dict[str, torch.Tensor]:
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
                tiles = math.ceil(rows * tile / gpu.TILE.value) * math.ceil(columns / tile)
                launch(
                    gpu.unpack,
                    (tiles,),
                    self._device,
                    *(records, indices, members, self._words[first:], self._words, as_bytes(out)),
                    *(self.stride, self._member_words, rows, columns, group.count, group.item_size),
                    self._flags[group.feature],
                    COLUMNS=tile,
                )
                tensors[group.feature], first = out, first + len(group.fields) * len(gpu.FIELD)
        return tensors
