"""The thread that admits connections, and notices peers that die while idle."""

from __future__ import annotations

import collections
import contextlib
import functools
import select
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from rowlane._system.syscalls import NO_SIGPIPE
from rowlane._transfer import handshake, limits
from rowlane._transfer.silence import LOOK_SECONDS, Silence
from rowlane._transfer.streaming import sockets

_RETRY_SECONDS = 0.05


@dataclass
class _Handshake:
    greeting: bytes
    deadline: float
    answer: bytes = b""


class Acceptor:
    """`admit(connection, welcome)` takes over a connection, or returns False if there is no room.

    Until it has shown the secret, one costs no thread, and only an answer of a fixed size is read.
    `tick()` is called about once a second.
    """

    def __init__(
        self,
        listeners: list[socket.socket],
        secret: bytes,
        admit: Callable[[socket.socket, bytes], bool],
        tick: Callable[[], None],
    ) -> None:
        self._secret, self._admit, self._tick = secret, admit, tick
        self._poller, self._awake = select.poll(), Silence()
        self._handlers: dict[int, tuple[socket.socket, Callable[[], None]]] = {}
        self._handshakes: dict[socket.socket, _Handshake] = {}
        self._to_watch: collections.deque[tuple[socket.socket, Callable[[], None]]]
        self._to_watch, self._is_open = collections.deque(), True
        self._waker, woken = map(sockets.own, socket.socketpair())
        self._on(woken, functools.partial(self._on_wake, woken))
        for listener in listeners:
            self._on(listener, functools.partial(self._accept, listener))
        self._thread = threading.Thread(target=self._run, name="agent", daemon=True)
        self._thread.start()

    def watch(self, connection: socket.socket, on_end: Callable[[], None]) -> None:
        """Calls `on_end` once either side has ended a connection."""
        # A duplicate, since its user may close the original while it is being polled.
        self._to_watch.append((sockets.own(connection.dup()), on_end))
        self._waker.send(b"\0", NO_SIGPIPE)

    def close(self) -> None:
        sockets.cut(self._waker)
        self._thread.join()
        self._waker.close()

    def _run(self) -> None:
        tick_at = 0.0
        try:
            while self._is_open:
                ready = self._poller.poll(1000 * LOOK_SECONDS)
                # A handler may close a socket, and the next one accept another of the same number.
                for connection, handler in [self._handlers[number] for number, _ in ready]:
                    if connection.fileno() >= 0:
                        handler()
                self._drop_late_handshakes()
                if time.monotonic() > tick_at:
                    tick_at = time.monotonic() + 0.5
                    self._tick()
        finally:
            for connection, _ in [*self._handlers.values(), *self._to_watch]:
                connection.close()
            self._handlers.clear()

    def _on(
        self, connection: socket.socket, handler: Callable[[], None], events: int = select.POLLIN
    ) -> None:
        self._handlers[connection.fileno()] = connection, handler
        self._poller.register(connection, events)

    def _forget(self, connection: socket.socket) -> socket.socket:
        self._poller.unregister(connection)
        del self._handlers[connection.fileno()]
        self._handshakes.pop(connection, None)
        return connection

    def _on_wake(self, woken: socket.socket) -> None:
        self._is_open = bool(woken.recv(4096))
        while self._to_watch:
            connection, on_end = self._to_watch.popleft()
            self._on(connection, functools.partial(self._end, connection, on_end), sockets.HUNG_UP)

    def _end(self, connection: socket.socket, on_end: Callable[[], None]) -> None:
        self._forget(connection).close()
        on_end()

    def _accept(self, listener: socket.socket) -> None:
        try:
            connection = sockets.own(listener.accept()[0])
        except OSError:  # probably out of descriptors, and poll would report it again at once
            time.sleep(_RETRY_SECONDS)
            return
        connection.setblocking(False)
        deadline = self._awake.seconds() + limits.HANDSHAKE_SECONDS
        self._handshakes[connection] = pending = _Handshake(handshake.new_greeting(), deadline)
        self._on(connection, functools.partial(self._read_answer, connection, pending))
        _tell(connection, pending.greeting)

    def _read_answer(self, connection: socket.socket, pending: _Handshake) -> None:
        try:
            more = connection.recv(handshake.ANSWER_BYTES - len(pending.answer))
        except BlockingIOError:
            return
        except OSError:
            more = b""
        pending.answer += more
        if not (more and handshake.could_be_answer(pending.answer)):
            self._forget(connection).close()
        elif len(pending.answer) == handshake.ANSWER_BYTES:
            self._forget(connection)
            proof = handshake.judge(self._secret, pending.greeting, pending.answer)
            if proof is None or not self._admit(connection, handshake.ACCEPTED + proof):
                _tell(connection, handshake.WRONG_SECRET if proof is None else handshake.FULL)
                connection.close()

    def _drop_late_handshakes(self) -> None:
        now = self._awake.seconds()
        while self._handshakes:
            oldest, pending = next(iter(self._handshakes.items()))
            has_room = len(self._handshakes) <= limits.MAX_HANDSHAKES
            if has_room and pending.deadline > now:
                return
            self._forget(oldest).close()


def _tell(connection: socket.socket, message: bytes) -> None:
    """A new socket has room for a few bytes. If it has ended, reading it will say so."""
    with contextlib.suppress(OSError):
        connection.send(message, NO_SIGPIPE)
