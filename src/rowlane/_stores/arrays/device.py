"""Rows in place for a GPU. They have nothing to unpack, so no kernel of ours runs there."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from rowlane._progress import progress
from rowlane._stores.device.resident import COPY_BYTES, moving_to
from rowlane._stores.store import Store
from rowlane._stores.views.device import as_signed
from rowlane._system.memory import Array
from rowlane._torch.streams import sent, used_here
from rowlane._torch.tensors import host_view, to_device

if TYPE_CHECKING:
    from rowlane._stores.arrays.store import ArrayStore

_copies = weakref.WeakValueDictionary[tuple[object, ...], Tensor]()
"""By device, files and feature, so that all views share one."""


def _staged(store: Store, indices: Array, device: torch.device) -> dict[str, Tensor]:
    """Straight from the files into memory that the device can copy from."""
    tensors = {
        one.feature: torch.empty(
            (len(indices), *one.shape),
            dtype=getattr(torch, one.dtype),
            device="cpu",
            pin_memory=device.type == "cuda",
        )
        for one in store.values
    }
    store.take(indices, {name: host_view(one) for name, one in tensors.items()})
    return tensors


class StagedArrays:
    is_resident = False

    def __init__(self, store: ArrayStore, device: torch.device) -> None:
        self._store, self._device = store, device

    def take(self, indices: Array) -> dict[str, Tensor]:
        staged = _staged(self._store, indices, self._device)
        return {name: sent(one, self._device) for name, one in staged.items()}


class ResidentArrays:
    is_resident = True

    def __init__(self, store: ArrayStore, device: torch.device) -> None:
        self._device = device
        with moving_to(device, store.rows * store.row_bytes):
            self._tensors = {name: _copy_of(store, name, device) for name in store.features}

    def take(self, indices: Array | Tensor) -> dict[str, Tensor]:
        indices = to_device(indices, "int64", self._device)
        used_here(self._tensors)
        return {
            name: as_signed(one).index_select(0, indices).view(one.dtype)
            for name, one in self._tensors.items()
        }


def _copy_of(store: ArrayStore, name: str, device: torch.device) -> Tensor:
    if (whole := _copies.get(key := (device, store.files, name))) is not None:
        return whole
    own = store._select([name])
    (kind,), step = own.values, max(1, COPY_BYTES // own.row_bytes)
    whole = torch.empty((own.rows, *kind.shape), dtype=getattr(torch, kind.dtype), device=device)
    with progress("Copying rows", own.rows) as advance:
        for start in range(0, own.rows, step):
            rows = np.arange(start, min(start + step, own.rows))
            whole[start : start + step].copy_(_staged(own, rows, device)[name])
            advance(len(rows))
    return _copies.setdefault(key, whole)
