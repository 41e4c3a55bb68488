"""The verbs of a connection. Each checks what it can at once, and copies the lists it is given."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from rowlane._errors import ArgumentError, ArgumentTypeError, RowIndexError
from rowlane._queue import Event
from rowlane._system.memory import Array
from rowlane._torch.tensors import row_indices
from rowlane._transfer.buffers import CallerBuffer
from rowlane._transfer.limits import MAX_REGIONS
from rowlane._transfer.lists.blocks import Blocks
from rowlane._transfer.lists.descriptors import blocks_of
from rowlane._transfer.lists.parse import integers
from rowlane._transfer.peer_queue import PeerQueue, checked_notification
from rowlane._transfer.regions import checked_name
from rowlane._transfer.transfer import Buffers, MapRequest, Transfer


class Peer:
    """Another agent, as `Agent.connect` returns it. Transfers to it run in order.

    Each starts after the events in `after`, and delivers `notify` once its data has moved.
    Leave its buffers alone until its event is done.
    """

    def __init__(self, queue: PeerQueue) -> None:
        self._queue = queue

    def gather(
        self,
        name: str | Sequence[str],
        indices: Any,
        *,
        out: Any,
        at: Any = None,
        after: Iterable[Any] = (),
        notify: bytes | None = None,
    ) -> Event:
        """`out[at] = remote[indices]`, for one name and buffer or a list of each."""
        transfer = _of_rows(name, indices, out, at, is_write=False)
        return self._queue.enqueue("gather", transfer, notify, after, out)

    def scatter(
        self,
        name: str | Sequence[str],
        indices: Any,
        values: Any,
        *,
        after: Iterable[Any] = (),
        notify: bytes | None = None,
    ) -> Event:
        """`remote[indices] = values`. Of repeated indices, the last wins."""
        transfer = _of_rows(name, indices, values, None, is_write=True)
        return self._queue.enqueue("scatter", transfer, notify, after)

    def read(
        self,
        name: str,
        descs: Any,
        *,
        out: Any,
        at: Any = None,
        after: Iterable[Any] = (),
        notify: bytes | None = None,
    ) -> Event:
        """Copies byte ranges of a region into `out`: to the descriptors `at`, or end to end."""
        transfer = _of_bytes(name, descs, out, at, is_write=False)
        return self._queue.enqueue("read", transfer, notify, after, out)

    def write(
        self,
        name: str,
        descs: Any,
        source: Any,
        *,
        at: Any = None,
        after: Iterable[Any] = (),
        notify: bytes | None = None,
    ) -> Event:
        """Fills byte ranges of a region from `source`: from the descriptors `at`, or end to end."""
        transfer = _of_bytes(name, descs, source, at, is_write=True)
        return self._queue.enqueue("write", transfer, notify, after)

    def notify(self, message: bytes, *, after: Iterable[Any] = ()) -> Event:
        """Sends a notification, behind the transfers before it."""
        return self._queue.enqueue("notify", None, checked_notification(message), after)

    def _map(self, name: str) -> Array | None:
        """The bytes of a region from `Agent.empty` on this host. They outlive the connection."""
        mapping = MapRequest(checked_name(name))
        self._queue.enqueue("map", mapping).wait()
        return mapping.memory

    def close(self) -> None:
        """Waits for every transfer, and raises the first failure that nobody collected."""
        self._queue.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self._queue.close()
        else:
            self._queue.abandon()

    def __repr__(self) -> str:
        return f"<rowlane peer of {self._queue.ticket.owner}>"


def _of_rows(names: Any, indices: Any, arrays: Any, at: Any, *, is_write: bool) -> Transfer:
    role = "values" if is_write else "out"
    if not isinstance(names, list | tuple):
        names, arrays = [names], [arrays]
    elif not hasattr(arrays, "__len__") or len(arrays) != len(names):
        raise ArgumentTypeError(f"with {len(names)} names, {role} must be as many buffers")
    elif not 0 < len(names) <= MAX_REGIONS:
        raise ArgumentError(f"a transfer takes 1 to {MAX_REGIONS:,} regions, not {len(names):,}")
    buffers = [
        CallerBuffer(one, role, is_written=not is_write, in_place=not is_write) for one in arrays
    ]
    chosen, sizes = integers(indices).astype(np.int64), {one.rows for one in buffers}
    if at is None:
        local = Blocks.end_to_end(len(chosen))
        if wrong := sizes - {len(chosen)}:
            raise ArgumentError(f"{role} has {wrong.pop()} rows for {len(chosen)} indices")
    else:
        at = integers(at, "positions in `at`")
        if len(at) != len(chosen):
            raise ArgumentError(f"there are {len(at)} positions in `at` for {len(chosen)} indices")
        if len(sizes) > 1 and (at < 0).any():
            raise ArgumentError("negative positions need buffers with equal numbers of rows")
        local = Blocks(row_indices(at, min(sizes))[:, None], 1).compressed()
    names = [checked_name(name) for name in names]
    return Transfer(is_write, names, _rows(chosen), Buffers(buffers, local, in_rows=True))


def _rows(indices: Array) -> Blocks | Array:
    try:
        return Blocks(indices[:, None], 1).compressed()
    except ArgumentError:  # some count from the end, or are beyond any region
        return indices


def _of_bytes(name: Any, descs: Any, array: Any, at: Any, *, is_write: bool) -> Transfer:
    role = "source" if is_write else "out"
    buffer, remote = CallerBuffer(array, role, is_written=not is_write), blocks_of(descs)
    local = Blocks.end_to_end(remote.total) if at is None else blocks_of(at)
    if local.total != remote.total:
        raise ArgumentError(f"`at` covers {local.total} bytes, and the descriptors {remote.total}")
    if local.high > buffer.nbytes:
        kind = ArgumentError if at is None else RowIndexError
        raise kind(f"{role} has {buffer.nbytes} bytes, and the transfer needs {local.high}")
    return Transfer(is_write, [checked_name(name)], remote, Buffers([buffer], local, in_rows=False))
