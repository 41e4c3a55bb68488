"""The verbs of a connection. Each takes a shortcut if it can, and is otherwise queued."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Self, TypeVar

from rowlane._queue import Event
from rowlane._queue.event import Dependency
from rowlane._system.memory import Array
from rowlane._transfer.finalizers import Changes
from rowlane._transfer.lists.descriptors import DescriptorRows
from rowlane._transfer.moves import GATHER, READ, SCATTER, WRITE, Listed, Move
from rowlane._transfer.peer_queue import PeerQueue, checked_notification
from rowlane._transfer.regions import checked_name
from rowlane._transfer.shortcut.cpu import DECLINED, MOVED
from rowlane._transfer.transfer import AskedTransfer, MapRequest
from rowlane._types import Indices, Memory

Out = TypeVar("Out", bound="Memory | Sequence[Memory]")
Result = TypeVar("Result")


class Peer:
    """Another agent, as `Agent.connect` returns it. Transfers to it run in order.

    Each gives an event at once. Leave its buffers alone until that is done.

    Example:
        >>> agent = rl.Agent()
        >>> agent.register("table", table := np.array([10, 20, 30], "uint8"), writable=True)
        >>> peer = agent.connect(agent.ticket())
    """

    def __init__(self, queue: PeerQueue) -> None:
        self._queue, self._changes = queue, Changes()

    def gather(
        self,
        name: str | Sequence[str],
        indices: Indices,
        *,
        out: Out,
        at: Indices | None = None,
        after: Iterable[Dependency] = (),
        notify: bytes | None = None,
    ) -> Event[Out]:
        """`out[at] = remote[indices]`. The event's result is `out`.

        Args:
            name: A region, or a list of regions.
            indices: Rows of each region. Negative ones count from the end.
            out: A buffer with the region's dtype and shape of row, or a list with one for each.
            at: The rows of `out` to fill. By default all, in order.
            after: Events that must succeed before it starts.
            notify: A notification for the owner, which arrives after the data has moved.

        Example:
            >>> peer.gather("table", [2, 0], out=np.empty(2, "uint8")).result().tolist()
            [30, 10]
        """
        return self._move(GATHER, name, indices, out, at, after, notify, out)

    def scatter(
        self,
        name: str | Sequence[str],
        indices: Indices,
        values: Memory | Sequence[Memory],
        *,
        at: Indices | None = None,
        after: Iterable[Dependency] = (),
        notify: bytes | None = None,
    ) -> Event[None]:
        """`remote[indices] = values[at]`. Of repeated indices, the last wins.

        Args:
            name: A region, or a list of regions.
            indices: Rows of each region. Negative ones count from the end.
            values: A row for each index, or a list of such buffers with one for each region.
            at: The rows of `values` to send. By default all, in order.
            after: Events that must succeed before it starts.
            notify: A notification for the owner, which arrives after the data has moved.

        Example:
            >>> peer.scatter("table", [1], np.array([99], "uint8")).wait()
            >>> table.tolist()
            [10, 99, 30]
        """
        return self._move(SCATTER, name, indices, values, at, after, notify, None)

    def read(
        self,
        name: str,
        descs: DescriptorRows,
        *,
        out: Out,
        at: DescriptorRows | None = None,
        after: Iterable[Dependency] = (),
        notify: bytes | None = None,
    ) -> Event[Out]:
        """Copies byte ranges of a region into `out`, which is the event's result.

        Args:
            name: A region.
            descs: Byte ranges of the region.
            out: A buffer. Offsets count its bytes in C order, whatever its strides.
            at: Ranges of `out`, with as many bytes in all. By default they lie end to end.
            after: Events that must succeed before it starts.
            notify: A notification for the owner, which arrives after the data has moved.

        Example:
            >>> list(peer.read("table", [(1, 2)], out=bytearray(2)).result())
            [20, 30]
        """
        return self._move(READ, name, descs, out, at, after, notify, out)

    def write(
        self,
        name: str,
        descs: DescriptorRows,
        source: Memory,
        *,
        at: DescriptorRows | None = None,
        after: Iterable[Dependency] = (),
        notify: bytes | None = None,
    ) -> Event[None]:
        """Fills byte ranges of a region from `source`.

        Args:
            name: A region.
            descs: Byte ranges of the region.
            source: A buffer. Offsets count its bytes in C order, whatever its strides.
            at: Ranges of `source`, with as many bytes in all. By default they lie end to end.
            after: Events that must succeed before it starts.
            notify: A notification for the owner, which arrives after the data has moved.

        Example:
            >>> peer.write("table", [(0, 1), (2, 1)], bytes([7, 8])).wait()
            >>> table.tolist()
            [7, 20, 8]
        """
        return self._move(WRITE, name, descs, source, at, after, notify, None)

    def notify(self, message: bytes, *, after: Iterable[Dependency] = ()) -> Event[None]:
        """Sends a notification, behind the transfers before it.

        Args:
            message: At most 1 MiB.
            after: Events that must succeed before it is sent.

        Example:
            >>> peer.notify(b"done").wait()
            >>> agent.notifications()
            [b'done']
        """
        return self._queue.enqueue("notify", None, checked_notification(message), after)

    def _move(
        self,
        move: Move[Listed],
        name: object,
        listed: object,
        buffer: object,
        at: object,
        after: Iterable[Dependency],
        notify: bytes | None,
        result: Result,
    ) -> Event[Result]:
        queue, is_write, outcome = self._queue, move.is_write, DECLINED
        remote, local = move.remote_list(listed), None if at is None else move.local_list(at)
        notify = None if notify is None else checked_notification(notify)
        if (shortcut := queue.shortcut(name, after)) is not None:
            outcome = move.take_shortcut(
                shortcut, is_write, remote, buffer, local, queue._unfinished
            )
            if outcome == MOVED:
                return queue.moved(shortcut, notify, result)
        transfer = move.transfer(name, remote, buffer, local, is_write)
        job = transfer if outcome == DECLINED else AskedTransfer(transfer, outcome)
        return queue.enqueue(move.verb, job, notify, after, result)

    def _map(self, name: str) -> Array | None:
        """The bytes of a region from `Agent.empty` on this host. They outlive the connection."""
        mapping = MapRequest(checked_name(name))
        self._queue.enqueue("map", mapping).wait()
        return mapping.memory

    def close(self) -> None:
        """Waits for every transfer, and raises the first failure that nobody collected.

        Example:
            >>> peer.close()
        """
        self._end(self._queue.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._end(self._queue.close if kind is None else self._queue.abandon)

    def _end(self, ending: Callable[[], None]) -> None:
        if not self._changes.is_inherited:  # the fork has closed it
            self._changes.make(ending)

    def __repr__(self) -> str:
        return f"<rowlane peer of {self._queue.ticket.owner}>"
