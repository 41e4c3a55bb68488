"""Rows that stay on the host. Their records cross the bus packed, and the GPU unpacks them."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from rowlane._features.output import deliver
from rowlane._features.ragged import Ragged
from rowlane._records.cpu import MEMBER_SHIFT
from rowlane._records.layout import RECORDS
from rowlane._records.unpack_device import DeviceUnpacker
from rowlane._stores.device import cpu
from rowlane._stores.store import HostStore, RemoteStore, Store
from rowlane._system.memory import Array
from rowlane._torch.streams import sent, staging
from rowlane._torch.tensors import to_device
from rowlane.trace import _recorder
from rowlane.trace._spans import stage

_ONE_EACH = np.ones(1, np.int64)


class _Section:
    def __init__(self, store: HostStore, name: str, device: Any) -> None:
        sections = [member.container.sections[name] for member in store.members]
        self._addresses = np.array([section.address for section in sections])
        self._sizes = np.array([section.shape[1] for section in sections])
        self._unpacker = DeviceUnpacker([member.layout[name] for member in store.members], device)
        self._device = device

    def take(
        self, members: Array | None, starts: Array, counts: Array, rows: int
    ) -> dict[str, Any]:
        """Checked runs of records, which add up to `rows`. `members` names the pack of each."""
        stride, each = self._unpacker.stride, slice(1) if members is None else members
        words = rows * stride // 8 + 1
        with stage("fetch"):
            staged = staging(words + (0 if members is None else (rows + 1) // 2), self._device)
            sizes = self._sizes[each]
            sources = self._addresses[each] + starts * sizes
            cpu.fetch(sources, sizes, counts, stride, staged.data_ptr())
            if members is not None:
                staged.numpy()[words:].view(np.int32)[:rows] = members.repeat(counts)
        if (recorder := _recorder.active) is not None:
            recorder.count("bytes", rows * stride)
        there = sent(staged, self._device)
        owners = None if members is None else there[words:].view(torch.int32)
        return self._unpacker.unpack(there, rows, None, owners)


class StagedRows:
    def __init__(self, store: HostStore, device: Any) -> None:
        self._store, self.device = store, device
        self._sections = {name: _Section(store, name, device) for name in store.members[0].layout}

    def take(self, indices: Array) -> dict[str, Any]:
        """The rows at checked indices, on the current stream."""
        store, members = self._store, None
        store._verify_rows(indices)
        if len(store.members) > 1:
            members = store.firsts.searchsorted(indices, "right") - 1
            indices = indices - store.firsts[members]
        batch = self._sections[RECORDS].take(members, indices, _ONE_EACH, len(indices))
        if (recorder := _recorder.active) is not None:
            recorder.count("rows", len(indices))
        for feature in store.heaps:
            batch[feature] = self._take_lists(feature, batch[feature].cpu().numpy(), members)
        return batch

    def _take_lists(self, feature: str, spans: Array, members: Array | None) -> Ragged:
        starts, lengths = spans.T.copy()
        if members is not None:
            # A start that would spill into the number of another pack is damage too.
            spans[:, 0] = np.where(starts >> MEMBER_SHIFT, -1, starts | members << MEMBER_SHIFT)
        offsets = self._store._list_offsets(feature, spans)
        items = self._sections[self._store.heaps[feature]].take(
            members, starts, lengths, int(offsets[-1])
        )
        return Ragged(items[feature], to_device(offsets, "int64", self.device))


class FetchedRows:
    """As `StagedRows`, for records of other ranks. The host unpacks the items of lists."""

    def __init__(self, store: RemoteStore, device: Any) -> None:
        self._store, self.device = store, device
        self._unpacker = DeviceUnpacker([store.layout[RECORDS]], device)

    def take(self, indices: Array) -> dict[str, Any]:
        store, shape = self._store, (len(indices), self._unpacker.stride)
        staged = staging(shape[0] * shape[1] // 8 + 1, self.device)
        store.fetch(indices, np.ndarray(shape, np.uint8, staged.numpy()))
        batch = self._unpacker.unpack(sent(staged, self.device), len(indices), None, None)
        for feature in store.heaps:
            lists = store.take_lists(feature, batch[feature].cpu().numpy())
            batch[feature] = deliver(lists, str(store.features[feature].dtype), self.device)
        return batch


def source_for(store: Store, device: Any) -> StagedRows | FetchedRows:
    if isinstance(store, HostStore):
        return StagedRows(store, device)
    assert isinstance(store, RemoteStore)
    return FetchedRows(store, device)
