"""Rows whose records lie in a GPU's memory, still packed."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from rowlane._errors import NoMemoryError
from rowlane._features.ragged import Ragged
from rowlane._progress import progress
from rowlane._records.container import Section, damaged, verify
from rowlane._records.layout import RECORDS
from rowlane._records.unpack_device import DeviceUnpacker
from rowlane._stores.pack import FileStore
from rowlane._system.memory import Array
from rowlane._torch.streams import as_bytes, used_here
from rowlane._torch.tensors import to_device

COPY_BYTES = 64 << 20

_copies = weakref.WeakValueDictionary[tuple[object, ...], Tensor]()
"""By device and sections, so that all views of a pack share one."""


def expanded(starts: Tensor, lengths: Tensor, total: int) -> Tensor:
    """The integers of several ranges, end to end, without a wait for the device."""
    shifts = starts - (lengths.cumsum(0) - lengths)
    places = torch.arange(total, device=starts.device)
    return places + shifts.repeat_interleave(lengths, output_size=total)


def _copied(sections: list[Section], firsts: Array, stride: int, device: torch.device) -> Tensor:
    verify(sections)
    size, step = int(firsts[-1]) * stride, max(1, COPY_BYTES // max(stride, 1))
    words = torch.empty(size // 8 + 1, dtype=torch.int64, device=device)
    records = as_bytes(words)[:size].view(int(firsts[-1]), stride)
    with progress("Copying rows", len(records)) as advance:
        for section, first in zip(sections, firsts.tolist(), strict=False):
            source = section.read().reshape(section.shape)
            for start in range(0, len(source), step):
                some = torch.from_numpy(source[start : start + step].copy())  # it is read-only
                records[first + start :][: len(some), : some.shape[1]].copy_(some)
                advance(len(some))
    return words


class _Section:
    """The records of all packs, end to end."""

    def __init__(self, store: FileStore, name: str, device: torch.device) -> None:
        sections = [member.stored[name] for member in store.members]
        self._unpacker = DeviceUnpacker([member.layout[name] for member in store.members], device)
        firsts, stride = np.cumsum([0, *(one.shape[0] for one in sections)]), self._unpacker.stride
        self.firsts, key = torch.from_numpy(firsts).to(device), (device, *sections)
        if (words := _copies.get(key)) is None:
            words = _copies[key] = _copied(sections, firsts, stride, device)
        self._words = words

    def members(self, indices: Tensor) -> Tensor | None:
        """Which pack each record comes from, or None if there is only one."""
        if len(self.firsts) == 2:
            return None
        return torch.bucketize(indices, self.firsts[1:], out_int32=True, right=True)

    def take(self, indices: Tensor, members: Tensor | None) -> dict[str, Tensor]:
        used_here(self._words, self.firsts)
        return self._unpacker.unpack(self._words, len(indices), indices, members)


@contextlib.contextmanager
def moving_to(device: torch.device, nbytes: int) -> Iterator[None]:
    """Around the copying of rows, after which any stream may read them."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise NoMemoryError(
            f"{device} has no room for {nbytes:,} bytes of rows. Leave them on the host, and give "
            "the Loader the device."
        ) from error
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


class ResidentStore:
    is_resident = True

    def __init__(self, store: FileStore, device: torch.device) -> None:
        self._device, self._heaps = device, store.heaps
        with moving_to(device, store.nbytes):
            self._sections = {
                name: _Section(store, name, device) for name in store.members[0].layout
            }

    def take(self, indices: Array | Tensor) -> dict[str, Tensor | Ragged]:
        indices, records = to_device(indices, "int64", self._device), self._sections[RECORDS]
        members = records.members(indices)
        batch = records.take(indices, members)
        for feature in self._heaps:
            batch[feature] = self._take_lists(feature, batch[feature], members)
        return batch

    def _take_lists(self, feature: str, spans: Tensor, members: Tensor | None) -> Ragged:
        heap, (starts, lengths) = self._sections[self._heaps[feature]], spans.unbind(1)
        each = slice(1) if members is None else members
        first, rows = heap.firsts[each], heap.firsts.diff()[each]
        offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
        is_outside = (starts < 0) | (lengths < 0) | (lengths > rows - starts) | (offsets[1:] < 0)
        # The only wait: the host must know how many items there are.
        total, is_damaged = torch.stack([offsets[-1], is_outside.sum()]).tolist()
        if is_damaged:
            raise damaged("the pack", f"a list of {feature!r} lies outside its heap")
        items = expanded(first + starts, lengths, total)
        return Ragged(heap.take(items, heap.members(items))[feature], offsets)
