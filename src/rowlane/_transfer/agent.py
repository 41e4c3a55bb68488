"""`rl.Agent`."""

from __future__ import annotations

import atexit
import logging
import math
import numbers
import os
import sys
import threading
from collections.abc import Sequence
from typing import Self, cast, overload

import numpy as np
from numpy.typing import DTypeLike

from rowlane._errors import ArgumentError, ArgumentTypeError, file_error, whole_number
from rowlane._system.memory import Array
from rowlane._system.shared import CAN_SHARE, create_shared
from rowlane._transfer.buffers import CallerBuffer
from rowlane._transfer.finalizers import Changes
from rowlane._transfer.handshake import Ticket
from rowlane._transfer.peer import Peer
from rowlane._transfer.peer_queue import PeerQueue
from rowlane._transfer.regions import Region, checked_name
from rowlane._transfer.serving.owner import Owner
from rowlane._transfer.streaming.channel import load_kernels
from rowlane._transfer.streaming.sockets import chosen_host
from rowlane._transfer.transports.dial import TRANSPORTS
from rowlane._types import ArrayOrTensor, Memory, PathName, Tensor, TorchType

Shape = int | Sequence[int]

_open: set[Agent] = set()


class Agent:
    """Offers named regions to whoever has its ticket, and connects to other agents.

    Args:
        host: Where it listens until it is closed. By default `ROWLANE_HOST`, or else loopback.

    Example:
        >>> agent = rl.Agent()
        >>> agent.register("ids", np.arange(5))
    """

    def __init__(self, *, host: str | None = None) -> None:
        host = chosen_host(host)
        load_kernels()
        self._owner = Owner(host)
        self._queues: list[PeerQueue] = []
        self._lock, self._changes = threading.Lock(), Changes()
        _open.add(self)

    @overload
    def empty(
        self, name: str, shape: Shape, dtype: DTypeLike, *, writable: bool = ...
    ) -> Array: ...
    @overload
    def empty(
        self, name: str, shape: Shape, dtype: TorchType, *, writable: bool = ...
    ) -> Tensor: ...
    def empty(
        self, name: str, shape: Shape, dtype: DTypeLike | TorchType, *, writable: bool = False
    ) -> ArrayOrTensor:
        """Registers and returns new, zeroed memory, which peers on this host map directly.

        Args:
            name: What peers call the region.
            shape: Its first axis is its rows.
            dtype: One of torch's gives a tensor, and any other an array.
            writable: Whether peers may write to it.

        Example:
            >>> agent.empty("table", (2, 3), "int8").tolist()
            [[0, 0, 0], [0, 0, 0]]
        """
        self._check_open()
        is_torch = isinstance(dtype, getattr(sys.modules.get("torch"), "dtype", ()))
        sizes = shape if isinstance(shape, Sequence) else [shape]
        sizes = [whole_number("each size in `shape`", size, 0) for size in sizes]
        item = (
            np.dtype((np.void, cast(TorchType, dtype).itemsize))
            if is_torch
            else _plain_dtype(dtype)
        )
        checked_name(name)
        nbytes, descriptor = math.prod(sizes) * item.itemsize, -1
        if nbytes > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            raise ArgumentError(f"the region {name!r} of {nbytes:,} bytes is larger than memory")
        if CAN_SHARE and nbytes:
            try:
                memory, descriptor = create_shared(nbytes, others_may_write=writable)
            except OSError as error:
                raise file_error("make shared memory for", name, error) from error
        else:
            memory = np.zeros(nbytes, np.uint8)
        if is_torch:
            torch = sys.modules["torch"]
            flat = torch.from_numpy(memory).view(dtype) if nbytes else torch.empty(0, dtype=dtype)
            table = flat.view(sizes)
        else:
            table = np.ndarray(sizes, item, memory)
        buffer = CallerBuffer(table, "the region", is_written=True)
        region = Region.in_memory(name, buffer, writable=bool(writable), descriptor=descriptor)
        region.keeps = memory  # which a tensor lets go of if it moves
        self._changes.make(self._owner.regions.add, region)
        return table

    def register(self, name: str, source: Memory | PathName, *, writable: bool = False) -> None:
        """Offers memory or a file, without copying it.

        Args:
            name: What peers call the region.
            source: A contiguous array, tensor or buffer, or the path of a file.
            writable: Whether peers may write to it.

        Example:
            >>> agent.register("scratch", bytearray(64), writable=True)
        """
        self._check_open()
        checked_name(name)
        if isinstance(source, str | os.PathLike):
            region = Region.in_file(name, source, writable=bool(writable))
        else:
            buffer = CallerBuffer(source, f"the region {name!r}", is_written=writable)
            region = Region.in_memory(name, buffer, writable=bool(writable))
        self._changes.make(self._owner.regions.add, region)

    def unregister(self, name: str) -> None:
        """Withdraws a region, and waits for the transfers that are using it.

        Args:
            name: The name that it was given.

        Example:
            >>> agent.unregister("ids")
        """
        self._check_open()
        self._changes.make(self._owner.withdraw, checked_name(name))

    def ticket(self) -> bytes:
        """How to reach this agent, and its secret. Whoever has it may use every region.

        Example:
            >>> type(agent.ticket())
            <class 'bytes'>
        """
        self._check_open()
        return self._owner.ticket.encode()

    def notifications(self, *, timeout: float | None = 0) -> list[bytes]:
        """All that have come since the last call.

        Args:
            timeout: The seconds to wait for the first. None is for ever.

        Example:
            >>> sent = agent.connect(agent.ticket()).notify(b"ready")
            >>> agent.notifications(timeout=10)
            [b'ready']
        """
        self._changes.check_process()
        return self._owner.inbox.collect(_seconds(timeout))

    def connect(self, ticket: bytes, *, via: str | None = None, timeout: float | None = 30) -> Peer:
        """Connects to an agent, which is usually in another process.

        Args:
            ticket: What that agent's `ticket()` gave.
            via: "shm", "tcp" or "nixl". By default the fastest that both have.
            timeout: The seconds for which it may be silent, before transfers to it fail.

        Example:
            >>> peer = agent.connect(agent.ticket(), via="tcp")
        """
        if via is not None and via not in TRANSPORTS:
            raise ArgumentError(f"via must be None or one of {TRANSPORTS}, not {via!r}")
        if (seconds := _seconds(timeout)) == 0:
            raise ArgumentError("timeout must be above 0")
        queue = self._new_queue(Ticket.decode(ticket), via, seconds)
        try:
            queue.connect()
        except BaseException:
            queue.abandon()
            raise
        return Peer(queue)

    def close(self) -> None:
        """Closes every peer, lets others' transfers in flight finish, and stops listening.

        Example:
            >>> agent.close()
        """
        self._close(at_once=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._close(at_once=kind is not None)

    def __repr__(self) -> str:
        ticket, state = self._owner.ticket, "" if self in _open else ", closed"
        return f"<rowlane.Agent at {ticket.host}:{ticket.port}{state}>"

    def _new_queue(self, ticket: Ticket, via: str | None, timeout: float) -> PeerQueue:
        """It dials when it is first used."""
        self._changes.check_process()
        with self._lock:
            self._check_open()
            queue = PeerQueue(ticket, via, timeout, self._owner.acceptor)
            self._queues = [*(other for other in self._queues if not other.is_spent), queue]
        return queue

    def _close(self, *, at_once: bool) -> None:
        if self in _open:
            self._changes.make(self._close_all, at_once)

    def _close_all(self, at_once: bool) -> None:
        with self._lock:
            if self not in _open:
                return
            _open.remove(self)
            queues, self._queues = self._queues, []
        failures = []
        try:
            for queue in () if at_once else queues:
                try:
                    queue.close()
                except Exception as error:
                    failures.append(error)
        except BaseException:
            at_once = True
            raise
        finally:
            for queue in queues:
                queue.abandon()
            self._owner.close(at_once=at_once)
        if len(failures) > 1:
            failures[0].add_note(f"Transfers to {len(failures) - 1} more peers failed as well.")
        if failures:
            raise failures[0]

    def _check_open(self) -> None:
        if self not in _open:
            self._changes.check_process()
            raise ArgumentError("the agent is closed")


def _plain_dtype(dtype: DTypeLike) -> np.dtype[np.generic]:
    try:
        plain = np.dtype(dtype)
    except (TypeError, ValueError):
        raise ArgumentTypeError(f"{dtype!r} is neither a NumPy nor a torch dtype") from None
    if plain.hasobject or plain.shape:
        raise ArgumentTypeError(f"a region cannot hold Python objects or subarrays, as {plain} has")
    return plain


def _seconds(timeout: object) -> float:
    if timeout is None:
        return math.inf
    if not (isinstance(timeout, numbers.Real) and float(timeout) >= 0):
        raise ArgumentTypeError(f"timeout must be None or a number of seconds, not {timeout!r}")
    return float(timeout)


@atexit.register
def _close_at_exit() -> None:
    """An agent's threads are daemons, which must not be inside a kernel when memory goes away."""
    for agent in list(_open):
        try:
            agent.close()
        except Exception as error:
            logging.getLogger("rowlane").warning("rowlane: a transfer failed unnoticed: %s", error)


def _disown_in_child() -> None:
    """A forked child has none of the threads or sockets, and keeps what it must not tear down."""
    for agent in _open:
        for queue in agent._queues:
            queue.disown()
    _inherited.extend(_open)
    _open.clear()


_inherited: list[Agent] = []
os.register_at_fork(after_in_child=_disown_in_child)
