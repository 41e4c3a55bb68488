"""One peer's requests, as far as Python serves them."""

from __future__ import annotations

import contextlib
import ctypes
import socket
import threading
import time
from collections.abc import Callable

import numpy as np

from rowlane._compile.vector import CACHE_LINE
from rowlane._errors import Error, PeerLostError, ProtocolError
from rowlane._system.memory import Array, address
from rowlane._system.shared import bytes_at
from rowlane._system.syscalls import NO_SIGPIPE
from rowlane._transfer import limits, wire
from rowlane._transfer.moving.copy import copy_flat
from rowlane._transfer.moving.staging import on_host
from rowlane._transfer.moving.walk import IN_FILE, Origin, PlacedBlocks
from rowlane._transfer.regions import Region, Regions, file_failure
from rowlane._transfer.serving import cpu
from rowlane._transfer.serving.inbox import Inbox
from rowlane._transfer.silence import Silence
from rowlane._transfer.streaming.channel import Channel
from rowlane._transfer.streaming.cpu import NOTHING, SIZE_BYTES
from rowlane._transfer.transports.control_page import ControlPage
from rowlane._transfer.transports.nixl import Exporter
from rowlane._transfer.wire import PeerRequest, Storage, Verb
from rowlane.trace import _recorder
from rowlane.trace._events import now
from rowlane.trace._spans import past_span, stage

_SPANS = {False: "serve read", True: "serve write"}
_POLL_SECONDS = 0.0005

_free = ctypes.PYFUNCTYPE(None, ctypes.c_ssize_t)(("free", ctypes.CDLL(None)))


class Session:
    def __init__(
        self, connection: socket.socket, regions: Regions, inbox: Inbox, exporter: Exporter
    ) -> None:
        self._channel = Channel(connection, "a peer", limits.PATIENCE_SECONDS)
        self._regions, self._inbox, self._exporter = regions, inbox, exporter
        self._page: ControlPage | None = None
        self._serving, self._is_ending, self._is_over = threading.Lock(), False, False
        self._numbers, self._origins = (np.empty(n * limits.MAX_REGIONS, np.int64) for n in (1, 2))
        self.guest = cpu.Guest.new(
            stream=self._channel.stream.address,
            numbers=address(self._numbers),
            origins=address(self._origins),
        )
        self._traffic, self._silence = 0, Silence()

    def greet(self, welcome: bytes) -> bool:
        """A new socket has room for this. False if the connection has ended."""
        try:
            self._channel.socket.send(welcome, NO_SIGPIPE)
            if self._channel.socket.family == socket.AF_UNIX:
                self._page = ControlPage.offer(self._channel)
                self.show_tracing()
        except (OSError, MemoryError):
            return False
        return True

    def serve(self) -> bool:
        """One request. False if the connection is to end, however that came about."""
        try:
            if self.guest.phase != cpu.LOST:
                self._serve(self._receive())
                return not self._is_ending
        except ProtocolError as error:
            with contextlib.suppress(Error):
                self._channel.send(wire.encode_refusal(error))
        except (OSError, MemoryError):
            pass  # the peer learns of it by the end of the connection
        return False

    def close(self) -> None:
        """While no poller has it."""
        self._is_over, self._page = True, None
        self._channel.close()
        self._free_long_message()

    def wait_for_plane(self, number: int | None, *, only_for_check: bool = False) -> None:
        """Waits for a poller's current request, if it uses that region or with None any."""
        guest = self.guest
        uses = guest.uses
        if uses % 2 == 0:
            return
        in_use = self._numbers[: guest.stream.data.origin_count].view(np.uint64)
        if number is None or number in in_use:
            while guest.uses == uses and not self._is_over:
                if only_for_check and guest.phase != cpu.CHECKING:
                    return
                self.drop_if_stalled()
                time.sleep(_POLL_SECONDS)

    def drop_if_stalled(self) -> None:
        """Pollers keep no deadlines."""
        channel, before = self._channel, self._traffic
        self._traffic = channel.stream.traffic
        if self._traffic != before or self._serving.locked() or channel.is_between_messages:
            self._silence = Silence()
        elif self._silence.seconds() > channel.patience:
            channel.cut()

    def show_tracing(self) -> None:
        if (page := self._page) is not None:
            page.show_tracing(_recorder.active is not None)

    def revoke_mappings(self) -> int:
        """Before its next mapped transfer, the peer asks what is left. Gives its count of uses."""
        return 0 if (page := self._page) is None else page.revoke()

    def wait_for_mappings(self, uses: int) -> None:
        page, patience = self._page, self._channel.patience
        if page is not None and not page.wait_for_use(uses, patience, lambda: self._is_over):
            self._channel.cut()

    def end(self, *, at_once: bool) -> None:
        if at_once:
            self._channel.cut()
            return
        self.wait_for_mappings(self.revoke_mappings())
        self.wait_for_plane(None)
        self._is_ending = True
        with self._serving:
            self._channel.cut()

    def _receive(self) -> Array:
        guest = self.guest
        if not guest.long_message:
            return self._channel.receive(limits.MAX_MESSAGE_BYTES, is_idle=True)
        message = bytes_at(guest.long_message, guest.stream.size).copy()
        guest.stream.awaited = NOTHING
        self._free_long_message()
        return message

    def _free_long_message(self) -> None:
        _free(self.guest.long_message)
        self.guest.long_message = 0

    def _serve(self, message: Array) -> None:
        with self._serving:
            request = wire.decode(message)
            try:
                payload = _HANDLERS[request.verb](self, request)
            except PeerLostError:
                raise
            except Error as error:
                self._channel.send(wire.encode_refusal(error))
            else:
                if payload is not None:
                    self._channel.send(wire.OK + payload)

    # Each handler returns the payload of its last reply, or None if it has no more to say.

    def _describe(self, request: PeerRequest) -> bytes:
        names = wire.decode_names(request.payload)
        return wire.encode_descriptions([self._regions.named(name).description for name in names])

    def _move(self, request: PeerRequest) -> bytes | None:
        verb, parts, blocks, payload = request
        assert blocks is not None
        is_write, answer = verb in (Verb.WRITE, Verb.PUT), b""
        with self._regions.hold(parts, blocks, is_write) as regions:
            origins = [
                Origin(one.base, unit) for one, (_, unit) in zip(regions, parts, strict=True)
            ]
            held = PlacedBlocks(blocks, origins, [one.device for one in regions])
            with (
                stage(_SPANS[is_write], lambda: _details(regions, held.nbytes)),
                on_host(held, is_written=is_write) as data,
            ):
                if verb is Verb.PUT:
                    error = copy_flat(data, np.frombuffer(payload, np.uint8), is_gather=False)
                elif verb is Verb.GET:
                    error = copy_flat(data, flat := np.empty(data.nbytes, np.uint8), is_gather=True)
                    answer = flat.tobytes()
                elif is_write:
                    self._channel.send(wire.OK)
                    error = self._channel.move(data, is_sending=False)
                else:
                    error = self._channel.send(wire.OK + _padding(data), data=data)
        if error:
            raise file_failure(error)
        # Only a file can fail in the middle of a read, so only then does one need a second reply.
        return answer if verb is not Verb.READ or max(origins).base >= IN_FILE else None

    def _notify(self, request: PeerRequest) -> bytes:
        with stage("notification", lambda: {"bytes": len(request.payload)}):
            self._inbox.post(request.payload)
        return b""

    def _map(self, request: PeerRequest) -> None:
        with self._regions.hold(request.parts, None, is_write=False) as regions:
            if self._page is None or [one.description.storage for one in regions] != [
                Storage.SHARED
            ]:
                raise wire.malformed("the region cannot be mapped")
            self._channel.send(wire.OK)
            self._channel.send_descriptor(regions[0].descriptor)

    def _confirm(self, request: PeerRequest) -> bytes:
        return bytes([self._regions.has(number) for number, _ in request.parts])

    def _report(self, request: PeerRequest) -> bytes:
        if len(request.payload) != wire.REPORT.size:
            raise wire.malformed("a report of the wrong size")
        is_write, nbytes, start, stop = wire.REPORT.unpack(request.payload)
        if (recorder := _recorder.active) is not None and 0 <= start <= stop <= now():
            with contextlib.suppress(Error), self._regions.hold(request.parts, None, False) as held:
                past_span(recorder, _SPANS[is_write], start, stop, **_details(held, nbytes))
        return b""

    def _lease(self, request: PeerRequest) -> bytes:
        """Holds regions while NIXL moves their bytes."""
        is_write = request.payload == b"\1"
        with self._regions.hold(request.parts, None, is_write) as regions:
            if any(one.buffer is None for one in regions):
                raise wire.malformed("the region cannot go over NIXL")
            self._channel.send(wire.OK + wire.encode_exports(*self._exporter.export(regions)))
            with stage(_SPANS[is_write], lambda: _details(regions, None)):
                verb = Verb.RENEW
                while verb is Verb.RENEW:
                    verb = wire.decode(self._channel.receive(64)).verb
        if verb is not Verb.RELEASE:
            raise wire.malformed("a lease was not released")
        return b""

    def _out_of_turn(self, request: PeerRequest) -> None:
        raise wire.malformed("there is no lease")


_HANDLERS: dict[Verb, Callable[[Session, PeerRequest], bytes | None]] = {
    Verb.DESCRIBE: Session._describe,
    Verb.READ: Session._move,
    Verb.WRITE: Session._move,
    Verb.GET: Session._move,
    Verb.PUT: Session._move,
    Verb.NOTIFY: Session._notify,
    Verb.MAP: Session._map,
    Verb.CONFIRM: Session._confirm,
    Verb.REPORT: Session._report,
    Verb.LEASE: Session._lease,
    Verb.RENEW: Session._out_of_turn,
    Verb.RELEASE: Session._out_of_turn,
}


def _padding(data: PlacedBlocks) -> bytes:
    """Lines the data up in the socket's buffers as it lies in memory, or copies run far slower."""
    base, unit = data.origins[0]
    return bytes((base + data.blocks.low * unit - SIZE_BYTES - len(wire.OK)) % CACHE_LINE)


def _details(regions: list[Region], nbytes: int | None) -> dict[str, object]:
    names = {"regions": ", ".join(region.name for region in regions[:32])}
    return {**names} if nbytes is None else {**names, "bytes": nbytes}
