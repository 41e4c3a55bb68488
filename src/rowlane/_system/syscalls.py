"""Socket and file calls for kernels. A failure is returned as minus its `errno`."""

from __future__ import annotations

import errno
import select
import socket
import sys

from numba import types

from rowlane._compile.addresses import on_stack
from rowlane._compile.intrinsics import item_at
from rowlane._compile.kernel import inline
from rowlane._system.memory import Array

MAX_PIECES = 1024
"""How many (address, size) pieces one call takes: the system's IOV_MAX."""
WOULD_BLOCK, INTERRUPTED, END_OF_FILE = -errno.EAGAIN, -errno.EINTR, -errno.ENODATA
NO_SIGPIPE = int(getattr(socket, "MSG_NOSIGNAL", 0))

_MORE_FOLLOWS = int(getattr(socket, "MSG_MORE", 0))
_READABLE, _WRITABLE = select.POLLIN, select.POLLOUT
_int, _word = types.int32, types.int64

_errno_location = types.ExternalFunction(
    "__errno_location" if sys.platform == "linux" else "__error", _word()
)
_sendmsg = types.ExternalFunction("sendmsg", _word(_int, _word, _int))
_recvmsg = types.ExternalFunction("recvmsg", _word(_int, _word, _int))
_poll = types.ExternalFunction("poll", _int(_word, _word, _int))
_pread = types.ExternalFunction("pread", _word(_int, _word, _word, _word))
_pwrite = types.ExternalFunction("pwrite", _word(_int, _word, _word, _word))


@inline
def _or_errno(result: int) -> int:
    return result if result >= 0 else -item_at(_errno_location(), 0, _int(0))


@inline
def socket_io(
    descriptor: int, pieces: Array, first: int, stop: int, is_sending: bool, more_follows: bool
) -> int:
    """Sends or receives what it can of `pieces[first:stop]`, and returns how many bytes.

    If `more_follows`, TCP keeps the last packet back for that to fill.
    """
    vector = _word(pieces.ctypes.data) + first * pieces.strides[0]
    message = on_stack((0, 0, vector, stop - first, 0, 0, 0))  # a struct msghdr
    if is_sending:
        return _or_errno(_sendmsg(descriptor, message, NO_SIGPIPE | _MORE_FOLLOWS * more_follows))
    return _or_errno(_recvmsg(descriptor, message, 0))


@inline
def is_ready(descriptor: int, is_sending: bool, milliseconds: int) -> bool:
    """Waits until a socket can be used or has ended. A signal cuts the wait short."""
    events = _WRITABLE if is_sending else _READABLE
    return _poll(on_stack((descriptor | events << 32,)), 1, milliseconds) > 0  # a struct pollfd


@inline
def file_io(descriptor: int, offset: int, address: int, size: int, is_writing: bool) -> int:
    """Reads or writes all of a range, and returns 0."""
    while size > 0:
        if is_writing:
            moved = _or_errno(_pwrite(descriptor, address, size, offset))
        else:
            moved = _or_errno(_pread(descriptor, address, size, offset))
        if moved > 0:
            offset, address, size = offset + moved, address + moved, size - moved
        elif moved != INTERRUPTED:
            return moved if moved else END_OF_FILE
    return 0
