"""Sharded rows for a GPU: their records cross the bus packed, and the host unpacks their lists."""

from __future__ import annotations

import numpy as np
import torch

from rowlane._features.output import deliver
from rowlane._features.ragged import Ragged
from rowlane._records.layout import RECORDS
from rowlane._records.unpack_device import DeviceUnpacker
from rowlane._system.memory import Array
from rowlane._torch.streams import sent, staging
from rowlane.distributed._sharded import ShardedStore


class FetchedStore:
    is_resident = False

    def __init__(self, store: ShardedStore, device: torch.device) -> None:
        self._store, self._device = store, device
        self._unpacker = DeviceUnpacker([store.layout[RECORDS]], device)

    def take(self, indices: Array) -> dict[str, torch.Tensor | Ragged]:
        store, shape = self._store, (len(indices), self._unpacker.stride)
        staged = staging(shape[0] * shape[1] // 8 + 1, self._device)
        store.fetch(indices, np.ndarray(shape, np.uint8, staged.numpy()))
        batch = self._unpacker.unpack(sent(staged, self._device), len(indices), None, None)
        for feature in store.heaps:
            lists = Ragged(*store.take_lists(feature, batch[feature].cpu().numpy()))
            batch[feature] = deliver(lists, str(store.features[feature].dtype), self._device)
        return batch
