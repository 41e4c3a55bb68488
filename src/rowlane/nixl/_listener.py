"""Sending and fetching metadata by address and port.

This has no secret to check, since metadata is what carries the secret.
"""

from __future__ import annotations

import contextlib
import socket
import struct
import threading
import time
from collections.abc import Callable

from rowlane._errors import Error, whole_number
from rowlane._transfer.silence import Silence
from rowlane._transfer.streaming import sockets
from rowlane.nixl._exceptions import nixlBackendError, nixlInvalidParamError
from rowlane.nixl._remotes import Remotes, decode_metadata

FETCH, SEND, DONE, REFUSED, FORGET = range(5)
MAX_METADATA_BYTES, MAX_CALLERS, PATIENCE_SECONDS = 2**26, 32, 10.0

_HEAD, _MAGIC = struct.Struct("<8sBI"), b"rl.call1"
_RETRY_SECONDS = 0.05


class Listener:
    def __init__(self, port: int, give: Callable[[], bytes], remotes: Remotes) -> None:
        try:
            self._socket = sockets.listen(sockets.chosen_host(None), _checked_port(port))
        except OSError as error:
            raise nixlBackendError(f"port {port}: {error}") from None
        self._give, self._remotes, self._room = give, remotes, threading.Semaphore(MAX_CALLERS)
        self._is_open = True
        self._thread = threading.Thread(target=self._accept, name="metadata", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._is_open = False
        sockets.cut(self._socket)
        self._thread.join()
        self._socket.close()

    def _accept(self) -> None:
        while self._is_open:
            if not self._room.acquire(timeout=1):
                continue
            try:
                sockets.wait_for_input(self._socket, 1)
                caller = sockets.own(self._socket.accept()[0])
                threading.Thread(target=self._answer, args=(caller,), daemon=True).start()
            except (OSError, RuntimeError):
                self._room.release()
                time.sleep(_RETRY_SECONDS * self._is_open)

    def _answer(self, caller: socket.socket) -> None:
        try:
            with caller, contextlib.suppress(OSError):
                caller.settimeout(PATIENCE_SECONDS)
                verb, metadata = _receive(caller)
                try:
                    if verb == SEND:
                        self._remotes.add(decode_metadata(metadata))
                    elif verb == FORGET:
                        self._remotes.forget(metadata)
                    reply = DONE, self._give() if verb == FETCH else b""
                except Error as error:
                    reply = REFUSED, str(error).encode(errors="replace")
                _send(caller, *reply)
        finally:
            self._room.release()


def call(host: str, port: int, verb: int, metadata: bytes = b"", *, waits: bool = True) -> bytes:
    """One exchange with a listener, which has some seconds to come up if this `waits`."""
    if not host:
        raise nixlInvalidParamError("there is no central metadata server: pass ip_addr")
    port, silence = _checked_port(port), Silence()
    while True:
        try:
            with sockets.connect(host, port, PATIENCE_SECONDS) as connection:
                _send(connection, verb, metadata)
                verdict, reply = _receive(connection)
            break
        except (OSError, UnicodeError) as error:
            if verb == FORGET and isinstance(error, ConnectionError):  # it is gone, or going
                return b""
            may_come_up = waits and silence.seconds() < PATIENCE_SECONDS
            if not (isinstance(error, ConnectionRefusedError) and may_come_up):
                raise nixlBackendError(
                    f"cannot exchange metadata with {host}:{port}: {error}. That agent needs "
                    "enable_listen_thread=True, and ROWLANE_HOST if it is on another host."
                ) from None
            time.sleep(_RETRY_SECONDS)
    if verdict != DONE:
        raise nixlBackendError(f"{host}:{port} refuses: {reply[:500].decode(errors='replace')!r}")
    return reply


def _checked_port(port: int) -> int:
    return whole_number("the port", port, 0, 65535)


def _send(connection: socket.socket, verb: int, payload: bytes) -> None:
    sockets.send_all(connection, _HEAD.pack(_MAGIC, verb, len(payload)) + payload)


def _receive(connection: socket.socket) -> tuple[int, bytes]:
    magic, verb, size = _HEAD.unpack(sockets.receive_exactly(connection, _HEAD.size))
    if magic != _MAGIC or size > MAX_METADATA_BYTES:
        raise ConnectionError("its message is not rowlane's, or is too large")
    return verb, sockets.receive_exactly(connection, size)
