"""Other agents: their metadata, and the connections to them."""

from __future__ import annotations

import collections
import contextlib
import logging
import struct
import threading
from typing import NamedTuple

import numpy as np

from rowlane._errors import ArgumentTypeError, Error, WaitTimeoutError
from rowlane._queue import Event
from rowlane._system.memory import Array
from rowlane._transfer import Agent
from rowlane._transfer.handshake import Ticket
from rowlane._transfer.limits import MAX_OFFSET
from rowlane._transfer.peer_queue import PeerQueue
from rowlane.nixl._constants import DRAM_SEG, VRAM_SEG, nixl_mem_t
from rowlane.nixl._coverage import Coverage
from rowlane.nixl._exceptions import (
    nixlInvalidParamError,
    nixlMismatchError,
    nixlNotAllowedError,
    nixlNotFoundError,
    translated,
)

SILENCE_SECONDS = 30.0

Address = tuple[str, int]

_REDIAL_SECONDS = 1.0
_HEAD, _MAGIC, _PARTIAL_MAGIC = struct.Struct("<8sHHQ"), b"rl.meta1", b"rl.part1"


class Metadata(NamedTuple):
    name: str
    ticket: Ticket
    coverage: dict[nixl_mem_t, Coverage]
    is_partial: bool


def text_of(name: object) -> str:
    """`add_remote_agent` returns a name as bytes, and clients pass that back."""
    if not isinstance(name, str | bytes):
        raise ArgumentTypeError(f"an agent's name is a string or bytes, not {name!r:.80}")
    return name if isinstance(name, str) else name.decode(errors="replace")


def encode_metadata(
    name: str, ticket: bytes, on_host: Array, on_gpus: Array, *, is_partial: bool = False
) -> bytes:
    magic = _PARTIAL_MAGIC if is_partial else _MAGIC
    head = _HEAD.pack(magic, len(name.encode()), len(ticket), len(on_host))
    return head + name.encode() + ticket + on_host.tobytes() + on_gpus.tobytes()


def decode_metadata(metadata: bytes) -> Metadata:
    try:
        magic, name_size, ticket_size, on_host = _HEAD.unpack_from(metadata)
        if magic not in (_MAGIC, _PARTIAL_MAGIC):
            raise ValueError("both ends must use rowlane.nixl")
        start, end = _HEAD.size + name_size, _HEAD.size + name_size + ticket_size
        registered = np.frombuffer(metadata, np.int64, offset=end).reshape(-1, 3).copy()
        if on_host > len(registered) or (registered[:, :2].view(np.uint64) >= MAX_OFFSET).any():
            raise ValueError("it has an impossible range")
        name = bytes(metadata[_HEAD.size : start]).decode()
        rows = {DRAM_SEG: registered[:on_host], VRAM_SEG: registered[on_host:]}
        coverage = {kind: Coverage(its_own, name) for kind, its_own in rows.items()}
        return Metadata(name, Ticket.decode(metadata[start:end]), coverage, magic == _PARTIAL_MAGIC)
    except (struct.error, TypeError, ValueError) as error:
        raise nixlMismatchError(f"this is not an agent's metadata: {error}") from None


class Remote:
    """It is dialled when it is first used, and again by the first use after it was lost."""

    def __init__(
        self,
        engine: Agent,
        name: str,
        ticket: Ticket,
        coverage: dict[nixl_mem_t, Coverage],
        listener: Address | None = None,
    ) -> None:
        self.name, self.coverage, self.is_removed = name, coverage, False
        self.ticket, self._engine = ticket, engine
        self.listener = listener
        """Where its metadata was fetched from."""
        self.last_queue = engine._new_queue(ticket, None, SILENCE_SECONDS)
        """It may be lost, but reading it takes no lock."""
        self._notifying: collections.deque[Event] = collections.deque()
        self._lock = threading.RLock()

    @property
    def is_lost(self) -> bool:
        return self.last_queue.loss is not None

    @property
    def queue(self) -> PeerQueue:
        if self.last_queue.loss is not None:
            with self._lock:
                if self.is_lost and not self.is_removed:
                    self._collect_notified()
                    with contextlib.suppress(Error):  # each handle still raises its own
                        self.last_queue.close()
                    self.last_queue = self._engine._new_queue(self.ticket, None, SILENCE_SECONDS)
        return self.last_queue

    def check(self) -> None:
        if self.is_removed:
            raise nixlNotFoundError(f"the agent {self.name!r} has been removed")

    def collect(self, event: Event) -> None:
        """Waits for an event, and raises its error by NIXL's name."""
        try:
            event.wait()
        except Error as error:
            raise translated(error) from None

    def notify(self, message: bytes) -> None:
        """Does not wait, but for a moment after a loss, so that a dead agent shows as one."""
        with self._lock:
            was_lost = self.is_lost
            event: Event = self.queue.enqueue("notify", None, message)
            if was_lost:
                with contextlib.suppress(WaitTimeoutError):
                    event._sleep(_REDIAL_SECONDS)
            self._collect_notified()
            if event.done():
                self.collect(event)
            else:
                self._notifying.append(event)

    def close(self) -> None:
        with self._lock:
            self.is_removed = True
        try:
            self.last_queue.close()
        except Error as error:
            self._log(error)

    def _collect_notified(self) -> None:
        while self._notifying and self._notifying[0].done():
            try:
                self._notifying.popleft().wait()
            except Error as error:
                self._log(error)

    def _log(self, error: Error) -> None:
        logging.getLogger("rowlane").warning("rowlane: to %r, unnoticed: %s", self.name, error)


class Remotes:
    def __init__(self, engine: Agent, own_name: str) -> None:
        self._engine, self._own_name = engine, own_name
        self._lock = threading.Lock()
        self._by_name: dict[str, Remote] = {}
        self.own = Remote(engine, own_name, engine._owner.ticket, {})

    def add(
        self, metadata: Metadata, expected: str | None = None, listener: Address | None = None
    ) -> None:
        """Newer metadata of a known agent replaces its ranges, or if partial adds to them."""
        name, ticket, coverage, is_partial = metadata
        if name == self._own_name or expected not in (None, name):
            whose = "this agent's own" if name == self._own_name else f"not that of {expected!r}"
            raise nixlInvalidParamError(f"the metadata of {name!r} is {whose}")
        with self._lock:
            known = self._by_name.get(name)
            if known is not None and known.ticket == ticket:
                if is_partial:
                    coverage = {
                        kind: known.coverage[kind].joined(coverage[kind]) for kind in coverage
                    }
                known.coverage, known.listener = coverage, listener or known.listener
                return
            if known is not None and not known.is_lost:
                raise nixlNotAllowedError(f"another agent is known as {name!r}. Remove it.")
            self._by_name[name] = Remote(self._engine, name, ticket, coverage, listener)
        if known is not None:
            known.close()

    def remove(self, name: object) -> None:
        with self._lock:
            remote = self._by_name.pop(text_of(name), None)
        if remote is not None:
            remote.close()

    def forget(self, metadata: bytes) -> None:
        """Removes an agent at its own wish, which its secret proves."""
        name, ticket, *_ = decode_metadata(metadata)
        if (known := self._by_name.get(name)) is not None and known.ticket == ticket:
            self.remove(name)

    def get(self, name: object) -> Remote:
        if (name := text_of(name)) == self._own_name:
            return self.own
        if (remote := self._by_name.get(name)) is None:
            raise nixlNotFoundError(f"there is no agent {name!r}. Add its metadata first.")
        return remote
