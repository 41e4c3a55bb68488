"""Everything that an agent runs for the sake of its peers."""

from __future__ import annotations

import os
import socket

from rowlane._system.shared import CAN_SHARE
from rowlane._transfer import limits
from rowlane._transfer.handshake import SECRET_BYTES, Ticket
from rowlane._transfer.overlap import offered_here
from rowlane._transfer.regions import Regions
from rowlane._transfer.serving.acceptor import Acceptor
from rowlane._transfer.serving.inbox import Inbox
from rowlane._transfer.serving.plane import Plane
from rowlane._transfer.serving.session import Session
from rowlane._transfer.streaming import sockets
from rowlane._transfer.transports.nixl import Exporter, can_use_rdma
from rowlane._transfer.wire import Storage
from rowlane.trace import _recorder

_EVERY_ADDRESS = "0.0.0.0", "::"


class Owner:
    def __init__(self, host: str) -> None:
        listeners = [sockets.listen(host)]
        bound, port = listeners[0].getsockname()[:2]
        reached_at = socket.gethostname() if bound in _EVERY_ADDRESS else bound
        names = os.urandom(16), os.urandom(SECRET_BYTES)
        self.ticket = Ticket(reached_at, port, can_use_rdma(), *names)
        if CAN_SHARE:
            listeners.append(sockets.listen_locally(self.ticket.local_name))
        self.regions, self.inbox, self._exporter = Regions(), Inbox(), Exporter(bound)
        offered_here[self.ticket.local_name] = self.regions
        self.plane = Plane(self.regions.grants, self.inbox.notice_pipe)
        self.acceptor = Acceptor(listeners, self.ticket.secret, self._admit, self._drop_stalled)
        _recorder.on_switch.add(self._show_tracing)
        self._show_tracing()

    def withdraw(self, name: str) -> None:
        """Once this returns, no transfer touches the region."""
        region = self.regions.remove(name)
        if region.description.storage is Storage.SHARED:
            # All hear of it before any wait, which Ctrl-C may end, and in which the name is free.
            uses = {session: session.revoke_mappings() for session in self.plane.sessions}
            for session, count in uses.items():
                session.wait_for_mappings(count)
        self.regions.wait_for_users(region)
        self._exporter.withdraw(region)

    def close(self, *, at_once: bool) -> None:
        """Unless `at_once`, transfers in flight finish first."""
        _recorder.on_switch.discard(self._show_tracing)
        self.acceptor.close()
        sessions = self.plane.sessions
        try:
            self.regions.clear()
            for session in () if at_once else sessions:
                session.end(at_once=False)
        finally:
            for session in sessions:
                session.end(at_once=True)
            self.plane.close()
            self.inbox.close()
        self._exporter.close()

    def _admit(self, connection: socket.socket, welcome: bytes) -> bool:
        if len(self.plane) >= limits.MAX_CONNECTIONS:
            return False
        try:
            session = Session(connection, self.regions, self.inbox, self._exporter)
        except (OSError, MemoryError):
            return False
        self.plane.add(session, welcome)
        return True

    def _drop_stalled(self) -> None:
        for session in self.plane.sessions:
            session.drop_if_stalled()

    def _show_tracing(self) -> None:
        self.plane.show_tracing(_recorder.active is not None)
        for session in self.plane.sessions:
            session.show_tracing()
