"""`rl.Agent`."""

from __future__ import annotations

import atexit
import contextlib
import math
import numbers
import os
import sys
import threading
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from rowlane._errors import ArgumentError, ArgumentTypeError, file_error, whole_number
from rowlane._system.shared import CAN_SHARE, create_shared
from rowlane._transfer.buffers import CallerBuffer
from rowlane._transfer.handshake import Ticket
from rowlane._transfer.peer import Peer
from rowlane._transfer.peer_queue import PeerQueue
from rowlane._transfer.regions import Region, checked_name
from rowlane._transfer.serving.owner import Owner
from rowlane._transfer.streaming.channel import load_kernels
from rowlane._transfer.streaming.sockets import chosen_host
from rowlane._transfer.transports.dial import TRANSPORTS

_open: set[Agent] = set()


class Agent:
    """Offers named regions to whoever has its ticket, and connects to other agents.

    It listens on `host`, else on `ROWLANE_HOST`, else on loopback, until it is closed.
    """

    def __init__(self, *, host: str | None = None) -> None:
        host = chosen_host(host)
        load_kernels()
        self._owner, self._process = Owner(host), os.getpid()
        self._queues: list[PeerQueue] = []
        self._lock = threading.Lock()
        _open.add(self)

    def empty(
        self, name: str, shape: int | Sequence[int], dtype: Any, *, writable: bool = False
    ) -> Any:
        """Registers and returns new, zeroed memory, which peers on this host map directly.

        `writable` is about peers. A torch dtype gives a tensor, and any other an array.
        """
        self._check_open()
        is_torch = isinstance(dtype, getattr(sys.modules.get("torch"), "dtype", ()))
        sizes = shape if isinstance(shape, Sequence) else [shape]
        sizes = [whole_number("each size in `shape`", size, 0) for size in sizes]
        item = np.dtype((np.void, dtype.itemsize)) if is_torch else _plain_dtype(dtype)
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
        self._owner.regions.add(region)
        return table

    def register(self, name: str, source: Any, *, writable: bool = False) -> None:
        """Offers an array, a tensor or the file at a path, without copying it."""
        self._check_open()
        checked_name(name)
        if isinstance(source, str | os.PathLike):
            region = Region.in_file(name, source, writable=bool(writable))
        else:
            buffer = CallerBuffer(source, f"the region {name!r}", is_written=writable)
            region = Region.in_memory(name, buffer, writable=bool(writable))
        self._owner.regions.add(region)

    def unregister(self, name: str) -> None:
        """Withdraws a region, and waits for the transfers that are using it."""
        self._check_open()
        self._owner.withdraw(checked_name(name))

    def ticket(self) -> bytes:
        """How to reach this agent, and its secret. Whoever has it may use every region."""
        self._check_open()
        return self._owner.ticket.encode()

    def notifications(self, *, timeout: float | None = 0) -> list[bytes]:
        """All that have come since the last call. Waits up to `timeout` seconds for the first."""
        self._check_process()
        return self._owner.inbox.collect(_seconds(timeout))

    def connect(self, ticket: bytes, *, via: str | None = None, timeout: float | None = 30) -> Peer:
        """Connects over "shm", "tcp", "nixl" or the fastest. `timeout` bounds its silence."""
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
        """Closes every peer, lets others' transfers in flight finish, and stops listening."""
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
        self._check_process()
        with self._lock:
            self._check_open()
            queue = PeerQueue(ticket, via, timeout, self._owner.acceptor)
            self._queues = [*(other for other in self._queues if not other.is_spent), queue]
        return queue

    def _close(self, *, at_once: bool) -> None:
        if self not in _open:
            return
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

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise ArgumentError("the agent belongs to the parent process. Make a new one here.")

    def _check_open(self) -> None:
        if self not in _open:
            self._check_process()
            raise ArgumentError("the agent is closed")


def _plain_dtype(dtype: Any) -> np.dtype[Any]:
    try:
        plain = np.dtype(dtype)
    except (TypeError, ValueError):
        raise ArgumentTypeError(f"{dtype!r} is neither a NumPy nor a torch dtype") from None
    if plain.hasobject or plain.shape:
        raise ArgumentTypeError(f"a region cannot hold Python objects or subarrays, as {plain} has")
    return plain


def _seconds(timeout: Any) -> float:
    if timeout is None:
        return math.inf
    if not (isinstance(timeout, numbers.Real) and float(timeout) >= 0):
        raise ArgumentTypeError(f"timeout must be None or a number of seconds, not {timeout!r}")
    return float(timeout)


@atexit.register
def _close_at_exit() -> None:
    """An agent's threads are daemons, which must not be inside a kernel when memory goes away."""
    for agent in list(_open):
        with contextlib.suppress(Exception):
            agent.close()


def _disown_in_child() -> None:
    """A forked child has none of the threads or sockets, and keeps what it must not tear down."""
    for agent in _open:
        for queue in agent._queues:
            queue.disown()
    _inherited.extend(_open)
    _open.clear()


_inherited: list[Agent] = []
os.register_at_fork(after_in_child=_disown_in_child)
