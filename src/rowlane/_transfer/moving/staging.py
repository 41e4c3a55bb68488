"""One side of a transfer as a copy on the host, if it lies on a GPU or overlaps the other."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator

import numpy as np

from rowlane._errors import DeviceError, Error, NoMemoryError
from rowlane._system.memory import Array, address
from rowlane._transfer import limits
from rowlane._transfer.lists.blocks import Blocks
from rowlane._transfer.moving import cpu
from rowlane._transfer.moving.copy import copy_flat
from rowlane._transfer.moving.walk import Origin, PlacedBlocks
from rowlane._transfer.regions import file_failure
from rowlane._types import Tensor, TorchDevice
from rowlane.trace._device import device_span

PIECES_A_LAUNCH = 1 << 18


@contextlib.contextmanager
def on_host(data: PlacedBlocks, *, is_written: bool) -> Iterator[PlacedBlocks]:
    """`data` itself, or a copy. One that `is_written` is copied back, unless the block fails."""
    if not any(data.devices) or not data.nbytes:
        yield data
        return
    if data.nbytes > limits.MAX_STAGED_BYTES:
        raise DeviceError(
            f"a transfer stages at most {limits.MAX_STAGED_BYTES:,} bytes of a GPU's memory. "
            f"This one has {data.nbytes:,}: split it."
        )
    from rowlane._torch.streams import as_bytes, staging

    with _worded():
        flat = as_bytes(staging(-(-data.nbytes // 8), next(filter(None, data.devices))))
        if not is_written:
            _copy(data, flat, is_gather=True)
    yield _end_to_end(data, flat.data_ptr())
    if is_written:
        with _worded():
            _copy(data, flat, is_gather=False)


@contextlib.contextmanager
def through_copy(data: PlacedBlocks, *, is_written: bool) -> Iterator[PlacedBlocks]:
    """As `on_host`, for a side that lies there."""
    try:
        flat = np.empty(data.nbytes, np.uint8)
    except MemoryError:
        raise NoMemoryError(
            f"the two sides of this transfer may overlap, and there is no memory for a copy of its "
            f"{data.nbytes:,} bytes: split it."
        ) from None
    if not is_written:
        _copy_on_host(data, flat, is_gather=True)
    yield _end_to_end(data, address(flat))
    if is_written:
        _copy_on_host(data, flat, is_gather=False)


def _end_to_end(data: PlacedBlocks, start: int) -> PlacedBlocks:
    total, units = data.blocks.total, [origin.unit for origin in data.origins]
    bases = itertools.accumulate((total * unit for unit in units), initial=start)
    return PlacedBlocks(Blocks.end_to_end(total), list(map(Origin, bases, units)))


@contextlib.contextmanager
def _worded() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, Error):
            raise
        reason = str(error).partition("\n")[0]
        raise DeviceError(f"cannot stage a GPU's memory: {reason}") from error


def _copy(data: PlacedBlocks, flat: Tensor, *, is_gather: bool) -> None:
    """Between the blocks and `flat`. When this returns, every stream and the host see the bytes."""
    start = 0
    for device, neighbours in itertools.groupby(range(len(data.origins)), data.devices.__getitem__):
        part = data.only(list(neighbours))
        its_own, start = flat[start : start + part.nbytes], start + part.nbytes
        if device is not None:
            _copy_on_device(part, its_own, device, is_gather)
        else:
            _copy_on_host(part, its_own.numpy(), is_gather)


def _copy_on_host(data: PlacedBlocks, flat: Array, is_gather: bool) -> None:
    if error := copy_flat(data, flat, is_gather=is_gather):
        raise file_failure(error)


def _copy_on_device(data: PlacedBlocks, flat: Tensor, device: TorchDevice, is_gather: bool) -> None:
    from rowlane._torch.streams import SideStream
    from rowlane._transfer.moving import gpu

    walk, done, nbytes = data.walk(), 0, data.nbytes
    pieces = np.empty((min(data.blocks.count * len(data.origins), PIECES_A_LAUNCH), 2), np.int64)
    name = "stage to host" if is_gather else "stage to device"
    with SideStream(device).running(), device_span(name, device, {"bytes": nbytes}):
        while done < nbytes:
            count, size = cpu.next_pieces(walk, pieces, nbytes - done)
            addresses, sizes = pieces[:count].T
            offsets = done + sizes.cumsum() - sizes
            if not is_gather:
                addresses, sizes, offsets = _last_wins(addresses, sizes, offsets)
            gpu.copy_pieces(addresses, sizes, offsets, flat, device, is_gather)
            done += size


def _last_wins(addresses: Array, sizes: Array, offsets: Array) -> tuple[Array, Array, Array]:
    """The pieces without what later ones overwrite, since a launch copies all of them at once."""
    starts, stops = np.sort(addresses), np.sort(addresses + sizes)
    if (stops[:-1] <= starts[1:]).all():
        return addresses, sizes, offsets
    cuts = np.union1d(starts, stops)
    winners = np.full(len(cuts) - 1, -1)
    cpu.paint(cuts.searchsorted(addresses), cuts.searchsorted(addresses + sizes), winners)
    kept = np.flatnonzero(winners >= 0)
    return cuts[kept], np.diff(cuts)[kept], (offsets - addresses)[winners[kept]] + cuts[kept]
