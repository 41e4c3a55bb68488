"""Connecting to an owner, over the transport that was asked for or the fastest."""

from __future__ import annotations

import socket

from rowlane._errors import (
    Error,
    MissingPackageError,
    NetworkError,
    PeerLostError,
    PeerTimeoutError,
)
from rowlane._system.shared import CAN_SHARE
from rowlane._transfer.handshake import Ticket, introduce
from rowlane._transfer.overlap import offered_here
from rowlane._transfer.streaming import sockets
from rowlane._transfer.streaming.channel import Channel
from rowlane._transfer.transports.nixl import NixlLink, can_use_rdma
from rowlane._transfer.transports.shm import SharedLink
from rowlane._transfer.transports.stream import Link

TRANSPORTS = "shm", "tcp", "nixl"


def dial(ticket: Ticket, via: str | None, timeout: float) -> Link:
    try:
        connection = _reach(ticket, via, timeout)
        try:
            introduce(connection, ticket)
            link = _link(Channel(connection, ticket.owner, timeout), ticket, via)
            link.owner_here = offered_here.get(ticket.local_name)
            return link
        except BaseException:
            connection.close()
            raise
    except Error:
        raise
    except TimeoutError:
        raise PeerTimeoutError(f"{ticket.owner} did not answer in {timeout:g} seconds") from None
    except (OSError, UnicodeError) as error:
        hint = " If it is on another host, set ROWLANE_HOST there."
        raise PeerLostError(
            f"cannot reach {ticket.owner}: {error}.{hint * sockets.is_loopback(ticket.host)}"
        ) from None


def _reach(ticket: Ticket, via: str | None, timeout: float) -> socket.socket:
    if via in (None, "shm") and CAN_SHARE:
        try:
            return sockets.connect_locally(ticket.local_name, timeout)
        except ConnectionRefusedError:
            pass
    if via == "shm":
        raise PeerLostError(
            f"cannot share memory with {ticket.owner}: it has ended, or is not on this Linux host"
        )
    return sockets.connect(ticket.host, ticket.port, timeout)


def _link(channel: Channel, ticket: Ticket, via: str | None) -> Link:
    if channel.socket.family == socket.AF_UNIX:
        return SharedLink(channel)
    if via == "nixl" or (via is None and ticket.has_rdma and can_use_rdma()):
        try:
            return NixlLink(channel, ticket.host, was_asked_for=via == "nixl")
        except (MissingPackageError, NetworkError) as error:
            if via == "nixl" or isinstance(error, PeerLostError):
                raise
    return Link(channel)
