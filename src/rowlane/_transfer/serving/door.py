"""An agent's one standing thread: it admits connections, and notices peers that die while idle."""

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
from rowlane._transfer.streaming import sockets

_RETRY_SECONDS = 0.05


@dataclass
class _Stranger:
    greeting: bytes
    deadline: float
    answer: bytes = b""


class Door:
    """`admit(connection, welcome)` takes over a connection, or returns False if there is no room.

    A stranger costs no thread, and nothing is read from it but an answer of a fixed size.
    """

    def __init__(
        self,
        listeners: list[socket.socket],
        secret: bytes,
        admit: Callable[[socket.socket, bytes], bool],
    ) -> None:
        self._secret, self._admit = secret, admit
        self._poller = select.poll()
        self._handlers: dict[int, tuple[socket.socket, Callable[[], None]]] = {}
        self._strangers: dict[socket.socket, _Stranger] = {}
        self._to_watch: collections.deque[tuple[socket.socket, Callable[[], None]]]
        self._to_watch, self._is_open = collections.deque(), True
        self._bell, ear = map(sockets.own, socket.socketpair())
        self._on(ear, functools.partial(self._answer_bell, ear))
        for listener in listeners:
            self._on(listener, functools.partial(self._accept, listener))
        self._thread = threading.Thread(target=self._run, name="agent", daemon=True)
        self._thread.start()

    def watch(self, connection: socket.socket, on_end: Callable[[], None]) -> None:
        """Calls `on_end` once either side has ended a connection."""
        # A duplicate, since its user may close the original while it is being polled.
        self._to_watch.append((sockets.own(connection.dup()), on_end))
        self._bell.send(b"\0", NO_SIGPIPE)

    def close(self) -> None:
        sockets.cut(self._bell)
        self._thread.join()
        self._bell.close()

    def _run(self) -> None:
        try:
            while self._is_open:
                ready = self._poller.poll(1000 if self._strangers else None)
                # A handler may close a socket, and the next one accept another of the same number.
                for connection, handler in [self._handlers[number] for number, _ in ready]:
                    if connection.fileno() >= 0:
                        handler()
                self._drop_late_strangers()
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
        self._strangers.pop(connection, None)
        return connection

    def _answer_bell(self, ear: socket.socket) -> None:
        self._is_open = bool(ear.recv(4096))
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
        deadline = time.monotonic() + limits.HANDSHAKE_SECONDS
        self._strangers[connection] = stranger = _Stranger(handshake.new_greeting(), deadline)
        self._on(connection, functools.partial(self._hear, connection, stranger))
        _tell(connection, stranger.greeting)

    def _hear(self, connection: socket.socket, stranger: _Stranger) -> None:
        try:
            more = connection.recv(handshake.ANSWER_BYTES - len(stranger.answer))
        except BlockingIOError:
            return
        except OSError:
            more = b""
        stranger.answer += more
        if not (more and handshake.could_be_answer(stranger.answer)):
            self._forget(connection).close()
        elif len(stranger.answer) == handshake.ANSWER_BYTES:
            self._forget(connection)
            proof = handshake.judge(self._secret, stranger.greeting, stranger.answer)
            if proof is None or not self._admit(connection, handshake.ACCEPTED + proof):
                _tell(connection, handshake.WRONG_SECRET if proof is None else handshake.FULL)
                connection.close()

    def _drop_late_strangers(self) -> None:
        while self._strangers:
            oldest, stranger = next(iter(self._strangers.items()))
            has_room = len(self._strangers) <= limits.MAX_STRANGERS
            if has_room and stranger.deadline > time.monotonic():
                return
            self._forget(oldest).close()


def _tell(connection: socket.socket, message: bytes) -> None:
    """A new socket has room for a few bytes. If it has ended, reading it will say so."""
    with contextlib.suppress(OSError):
        connection.send(message, NO_SIGPIPE)
