"""One end of a connection: sized messages, the data of lists, and descriptors."""

from __future__ import annotations

import array
import functools
import os
import socket
import threading
import time
from collections.abc import Callable
from typing import TypeVar, cast

import numpy as np

from rowlane._compile.native import NativeFunction
from rowlane._errors import PeerLostError, PeerTimeoutError, ProtocolError
from rowlane._system.memory import Array, address
from rowlane._system.shared import private_memory
from rowlane._system.syscalls import MAX_PIECES, NO_SIGPIPE
from rowlane._transfer.lists.blocks import Blocks
from rowlane._transfer.moving import native
from rowlane._transfer.moving.cpu import CLOSED, DONE, SLICE_NANOSECONDS
from rowlane._transfer.moving.walk import IN_FILE, PlacedBlocks
from rowlane._transfer.silence import Silence
from rowlane._transfer.streaming import cpu, sockets

Result = TypeVar("Result")

RING_BYTES = cpu.RING_SLOTS * cpu.CHUNK_BYTES


class Channel:
    """For one thread at a time. The other side may be silent for `patience` seconds."""

    def __init__(self, connection: socket.socket, other: str, patience: float) -> None:
        connection.setblocking(False)
        self.socket, self.other, self.patience = connection, other, patience
        self._ring: Array | None = None
        self._closing = threading.Lock()
        self._staging, self._messages = private_memory(2 * cpu.CHUNK_BYTES).reshape(2, -1)
        self._words, self._pieces = np.zeros(1, cpu.Stream.dtype), np.empty((MAX_PIECES, 2), "i8")
        self.stream = stream = cpu.Stream(address(self._words))
        """Native code may take turns with this object's methods."""
        stream.socket, stream.pieces = connection.fileno(), address(self._pieces)
        stream.staging, stream.messages = address(self._staging), address(self._messages)
        stream.pump, self._words["functions"] = _address(cpu.pump), _functions()
        self._pump = cpu.pump.compiled.ctypes

    def use_ring(self, ring: Array | None) -> None:
        self._ring, self.stream.ring = ring, 0 if ring is None else address(ring)

    def send(self, head: bytes, tail: Array | None = None, data: PlacedBlocks | None = None) -> int:
        """Sends a message, and then any data. Returns the errno of a file that failed."""
        size = len(head) + (0 if tail is None else tail.nbytes)
        start = np.frombuffer(size.to_bytes(cpu.SIZE_BYTES, "little") + head, np.uint8)
        self._pieces[0] = address(start), len(start)
        if tail is not None:
            self._pieces[1] = address(tail), tail.nbytes
        return self._move(data, is_sending=True, pending=1 if tail is None else 2)

    def move(self, data: PlacedBlocks, *, is_sending: bool) -> int:
        """Sends or receives data alone. Returns the errno of a file that failed."""
        return self._move(data, is_sending=is_sending, pending=0)

    def receive(self, limit: int, *, is_idle: bool = False) -> Array:
        """The next message, or the one that native code has begun to await.

        If `is_idle`, there is no deadline until it begins.
        """
        stream = self.stream
        if stream.awaited == cpu.NOTHING:
            stream.awaited, stream.capacity = cpu.SIZE, min(limit, cpu.CHUNK_BYTES)
        self._run(is_idle=is_idle)
        size, stream.awaited = stream.size, cpu.NOTHING
        if size <= stream.capacity:
            return self._messages[:size].copy()
        if size > limit:
            raise ProtocolError(f"a message of {size:,} bytes is over the limit of {limit:,}")
        message = np.empty(size, np.uint8)  # its pages cost nothing until the bytes really come
        self._pieces[0] = address(message), size
        self._move(None, is_sending=False, pending=1)
        return message

    @property
    def is_between_messages(self) -> bool:
        """Whether one is awaited, of which no byte has come."""
        awaited = self.stream.awaited
        return awaited == cpu.SIZE or (awaited == cpu.BODY and self._pieces[0, 1] == cpu.SIZE_BYTES)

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
            self.stream.socket = -1
            sockets.cut(self.socket)
            self.socket.close()
        self.use_ring(None)

    def closed_error(self) -> PeerLostError:
        return PeerLostError(f"{self.other} has died or closed the connection")

    def silent_error(self) -> PeerTimeoutError:
        return PeerTimeoutError(f"{self.other} has been silent for {self.patience:g} seconds")

    def _move(self, data: PlacedBlocks | None, *, is_sending: bool, pending: int) -> int:
        stream, nbytes = self.stream, 0 if data is None else data.nbytes
        stream.awaited = cpu.NOTHING
        cpu.expect(stream, pending, is_sending)
        if data is not None and nbytes:
            walk = data.walk()
            native.lay_out(stream.data, walk)
            in_files = max(data.origins).base >= IN_FILE  # which the socket cannot take directly
            cpu.expect_data(stream, nbytes, 0 if in_files else data.mean_piece, is_sending)
        try:
            self._run()
        except BaseException:  # what the stream points to is about to go
            stream.stop_pending = stream.unclaimed = stream.uncopied = 0
            raise
        return -stream.error if nbytes else 0

    def _run(self, *, is_idle: bool = False) -> None:
        stream = self.stream
        traffic, silence = stream.traffic, Silence()
        while True:
            status = self._pump(
                stream.address,
                time.clock_gettime_ns(time.CLOCK_MONOTONIC) + SLICE_NANOSECONDS,
                cpu.SPIN,
            )
            if status == DONE:
                return
            if status == CLOSED:
                raise self.closed_error()
            before, traffic = traffic, stream.traffic
            if is_idle := is_idle and traffic == before:
                sockets.wait_for_input(self.socket)
            if traffic != before or is_idle:
                silence = Silence()
            elif silence.seconds() > self.patience:
                raise self.silent_error()

    def _call(self, function: Callable[..., Result], *arguments: object) -> Result:
        try:
            self.socket.settimeout(min(self.patience, sockets.LONGEST_WAIT))
            return sockets.patiently(self.socket, function, *arguments)
        except TimeoutError:
            raise self.silent_error() from None
        except OSError:
            raise self.closed_error() from None
        finally:
            self.socket.setblocking(False)


def _address(function: NativeFunction) -> int:
    return cast(int, function.compiled.address)


@functools.cache
def _functions() -> tuple[int, ...]:
    return tuple(_address(getattr(native, name)) for name in native.Functions.__annotations__)


@functools.cache
def load_kernels() -> None:
    """Compiles or loads what serving needs, so that no peer's deadline runs meanwhile."""
    _address(cpu.pump), _functions()
    for width in 1, 2:
        Blocks(np.zeros((1, width), np.int64), 0)
