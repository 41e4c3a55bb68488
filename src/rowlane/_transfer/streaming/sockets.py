"""Making, tuning and ending sockets."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import select
import socket
import weakref
from collections.abc import Callable
from typing import TypeVar

from rowlane._errors import ArgumentTypeError, NetworkError
from rowlane._system.syscalls import NO_SIGPIPE
from rowlane._transfer.silence import LOOK_SECONDS, Silence

Result = TypeVar("Result")

LOOPBACK = "127.0.0.1"
LONGEST_WAIT = 2**20  # seconds, which every system call accepts
HUNG_UP = getattr(select, "POLLRDHUP", select.POLLHUP)

_BACKLOG = 1024
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}

_ours: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def own(connection: socket.socket) -> socket.socket:
    """Keeps a socket from forked children, which would hide this process's death from its peers."""
    _ours.add(connection)
    return connection


def _close_in_child() -> None:
    for connection in list(_ours):
        connection.close()


os.register_at_fork(after_in_child=_close_in_child)


def chosen_host(host: str | None) -> str:
    if host is not None and not (isinstance(host, str) and host):
        raise ArgumentTypeError(f"host must be a name or an address, not {host!r}")
    return host or os.environ.get("ROWLANE_HOST") or LOOPBACK


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def listen(host: str, port: int = 0) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        raise NetworkError(
            f"cannot listen on {host!r}: {error}. Name an address of this machine, "
            "in `host` or ROWLANE_HOST."
        ) from error
    _prepare(listener, host=listener.getsockname()[0])
    listener.setblocking(False)
    return own(listener)


def connect(host: str, port: int, timeout: float) -> socket.socket:
    """Tries each address of the host in turn."""
    failure = OSError("it has no address")
    for family, kind, _, _, address in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM):
        connection = own(socket.socket(family, kind))
        try:
            _prepare(connection, host=str(address[0]))
            return _connected(connection, address, timeout)
        except OSError as error:
            failure = error
    raise failure


def listen_locally(name: bytes) -> socket.socket:
    """In Linux's abstract namespace, where a killed process leaves nothing behind."""
    listener = own(socket.socket(socket.AF_UNIX))
    listener.bind(_abstract(name))
    listener.listen(_BACKLOG)
    listener.setblocking(False)
    return listener


def connect_locally(name: bytes, timeout: float) -> socket.socket:
    return _connected(own(socket.socket(socket.AF_UNIX)), _abstract(name), timeout)


def patiently(
    connection: socket.socket, function: Callable[..., Result], *arguments: object
) -> Result:
    """One call on a socket, whose timeout is then counted as `Silence` counts."""
    left = patience = connection.gettimeout() or LONGEST_WAIT
    silence = Silence()
    try:
        while True:
            connection.settimeout(min(left, LOOK_SECONDS))
            try:
                return function(*arguments)
            except TimeoutError as error:
                # With an errno, the system itself has given up the connection.
                if error.errno or (left := patience - silence.seconds()) <= 0:
                    raise
    finally:
        connection.settimeout(patience)


def send_all(connection: socket.socket, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[patiently(connection, connection.send, rest, NO_SIGPIPE) :]


def receive_exactly(connection: socket.socket, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        if not (more := patiently(connection, connection.recv, min(size - len(data), 1 << 20))):
            raise ConnectionError("it closed the connection")
        data += more
    return bytes(data)


def wait_for_input(connection: socket.socket, timeout: float | None = None) -> bool:
    """Whether there is something to read, or the connection has ended."""
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(None if timeout is None else 1000 * timeout))


def cut(connection: socket.socket) -> None:
    """Wakes whoever uses the socket, at both ends. Closing it stays their job."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _abstract(name: bytes) -> str:
    return f"\0rowlane-{name.hex()}"


def _connected(connection: socket.socket, address: object, timeout: float) -> socket.socket:
    try:
        connection.settimeout(min(timeout, LONGEST_WAIT))
        connection.connect(address)  # type: ignore[arg-type]
    except BaseException:
        connection.close()
        raise
    return connection


def _prepare(connection: socket.socket, *, host: str) -> None:
    """Sets TCP's options, which accepted connections inherit."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # a host may vanish while idle
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    if is_loopback(host) and hasattr(socket, "TCP_CONGESTION"):
        with contextlib.suppress(OSError):  # BBR would pace a link that cannot be congested
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
