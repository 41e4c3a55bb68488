"""One end of a connection: sized messages, the data of lists, and descriptors."""

from __future__ import annotations

import array
import functools
import math
import os
import socket
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from rowlane._errors import PeerLostError, PeerTimeoutError, ProtocolError
from rowlane._system.memory import Array, address
from rowlane._system.shared import private_memory
from rowlane._system.syscalls import MAX_PIECES, NO_SIGPIPE
from rowlane._transfer.lists.blocks import Blocks
from rowlane._transfer.moving.cpu import CLOSED, DONE, UNCACHED_FROM
from rowlane._transfer.moving.walk import IN_FILE, PlacedBlocks, Walk
from rowlane._transfer.streaming import cpu, sockets

Result = TypeVar("Result")

RING_BYTES = cpu.RING_SLOTS * cpu.CHUNK_BYTES

# Smaller blocks cost the system more than a copy that prefetches. A sender has less time for one.
_DIRECT_FROM = {True: 1 << 10, False: 16 << 10}
_UNCLAIMED, _TRAFFIC, _ERROR = map(
    list(cpu.STATE.fields or ()).index, ("unclaimed", "traffic", "error")
)
_NO_WALK = Walk(np.zeros((1, 1), np.int64), 0, np.zeros((1, 2), np.int64), np.zeros(4, np.int64))


class Channel:
    """For one thread at a time. The other side may be silent for `patience` seconds."""

    def __init__(self, connection: socket.socket, other: str, patience: float) -> None:
        connection.setblocking(False)
        self.socket, self.other, self.patience = connection, other, patience
        self.ring: Array | None = None
        self._closing = threading.Lock()
        self._buffer, self._signal_byte = private_memory(cpu.CHUNK_BYTES), np.zeros(1, np.uint8)
        self._states, self._pieces = np.zeros(1, cpu.STATE), np.empty((MAX_PIECES, 2), np.int64)
        self._buffer_address, self._signal = address(self._buffer), address(self._signal_byte)

    def send(self, head: bytes, tail: Array | None = None, data: PlacedBlocks | None = None) -> int:
        """Sends a message, and then any data. Returns the errno of a file that failed."""
        size = len(head) + (0 if tail is None else tail.nbytes)
        start = np.frombuffer(size.to_bytes(cpu.SIZE_BYTES, "little") + head, np.uint8)
        self._pieces[0] = address(start), len(start)
        if tail is not None:
            self._pieces[1] = address(tail), tail.nbytes
        return self._pump(data, is_sending=True, pending=1 if tail is None else 2)

    def move(self, data: PlacedBlocks, *, is_sending: bool) -> int:
        """Sends or receives data alone. Returns the errno of a file that failed."""
        return self._pump(data, is_sending=is_sending, pending=0)

    def receive(self, limit: int, *, is_idle: bool = False) -> Array:
        """The next message. If `is_idle`, there is no deadline until it begins."""
        self._pieces[0] = self._buffer_address, cpu.SIZE_BYTES
        self._reset(False, cpu.DIRECT, self._buffer_address, 0, pending=1)
        capacity = min(limit, cpu.CHUNK_BYTES)
        self._run(cpu.receive_message, capacity, is_idle=is_idle)
        size = self._states.item(0)[_UNCLAIMED]
        if size <= capacity:
            return self._buffer[:size].copy()
        if size > limit:
            raise ProtocolError(f"a message of {size:,} bytes is over the limit of {limit:,}")
        message = np.empty(size, np.uint8)  # its pages cost nothing until the bytes really come
        self._pieces[0] = address(message), size
        self._pump(None, is_sending=False, pending=1)
        return message

    def send_descriptor(self, descriptor: int) -> None:
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [descriptor])
        self._call(self.socket.sendmsg, [b"\0"], [rights], NO_SIGPIPE)

    def receive_descriptor(self) -> int:
        signal, descriptors, _, _ = self._call(socket.recv_fds, self.socket, 1, 1)
        if not descriptors:
            cause = "sent no memory, or this process has too many open files"
            raise PeerLostError(f"{self.other} {cause}") if signal else self.closed_error()
        os.set_inheritable(descriptors[0], False)
        return descriptors[0]

    def cut(self) -> None:
        """Ends the connection, from any thread."""
        with self._closing:
            sockets.cut(self.socket)

    def close(self) -> None:
        with self._closing:  # or a cut could strike the next socket of the same number
            sockets.cut(self.socket)
            self.socket.close()
        self.ring = None

    def closed_error(self) -> PeerLostError:
        return PeerLostError(f"{self.other} has died or closed the connection")

    def silent_error(self) -> PeerTimeoutError:
        return PeerTimeoutError(f"{self.other} has been silent for {self.patience:g} seconds")

    def _pump(self, data: PlacedBlocks | None, *, is_sending: bool, pending: int) -> int:
        nbytes = 0 if data is None else data.nbytes
        route, buffer, walk = cpu.STAGED, self._buffer_address, _NO_WALK
        if data is not None and nbytes:
            walk = data.walk()
            if self.ring is not None:
                route, buffer = cpu.RING, address(self.ring)
            elif data.mean_piece >= _DIRECT_FROM[is_sending] and max(data.origins).base < IN_FILE:
                route = cpu.DIRECT
        self._reset(is_sending, route, buffer, nbytes, pending)
        self._run(cpu.pump, walk)
        return -self._states.item(0)[_ERROR]

    def _reset(self, is_sending: bool, route: int, buffer: int, nbytes: int, pending: int) -> None:
        past_cache = not is_sending and nbytes >= UNCACHED_FROM
        setup = self.socket.fileno(), is_sending, route, buffer, self._signal, past_cache
        self._states[0] = *setup, nbytes, 0, 0, 0, pending, is_sending, 0, 0

    def _run(
        self, loop: Callable[..., int], argument: Walk | int, *, is_idle: bool = False
    ) -> None:
        traffic, silent_since = 0, time.monotonic()
        while True:
            status = loop(self._states, self._pieces, argument)
            if status == DONE:
                return
            if status == CLOSED:
                raise self.closed_error()
            before, traffic = traffic, self._states.item(0)[_TRAFFIC]
            if is_idle and not traffic:
                sockets.wait_for_input(self.socket)
            if traffic != before or (is_idle and not traffic):
                silent_since = time.monotonic()
            elif time.monotonic() - silent_since > self.patience:
                raise self.silent_error()

    def _call(self, function: Callable[..., Result], *arguments: object) -> Result:
        try:
            self.socket.settimeout(min(self.patience, sockets.LONGEST_WAIT))
            return function(*arguments)
        except TimeoutError:
            raise self.silent_error() from None
        except OSError:
            raise self.closed_error() from None
        finally:
            self.socket.setblocking(False)


@functools.cache
def load_kernels() -> None:
    """Compiles or loads what serving needs, so that no peer's deadline runs meanwhile."""
    near, far = socket.socketpair()
    with near, far:
        Channel(near, "", math.inf).send(b"\0")
        Channel(far, "", math.inf).receive(1)
    for width in 1, 2:
        Blocks(np.zeros((1, width), np.int64), 0)
