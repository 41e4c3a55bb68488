"""The ranks of a group, which talk through agents.

torch's collectives would serve less well. They time out while one rank has more to pack, NCCL's do
not notice a death, and none work once the program has destroyed its group, as it has at exit.
"""

from __future__ import annotations

import contextlib
import struct
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from rowlane._errors import Error, PeerLostError
from rowlane._queue import Event
from rowlane._queue.ranks import Ranks, Value
from rowlane._transfer import Agent
from rowlane._transfer.peer import Peer
from rowlane.distributed import _messages
from rowlane.trace._spans import stage

SILENCE_SECONDS = 120.0
"""Long, because a rank cannot answer a message while a call of its own holds the GIL."""
PULSE_SECONDS = 5.0
LAST_WORDS_SECONDS = 2.0
MAX_INLINE_BYTES = 16 << 10

_POLL_SECONDS = 0.05
_PULSE = "pulse"
_FAILED = -1  # in place of a round
_HEADER = struct.Struct("<4q")


class Note(NamedTuple):
    """A notification. A message that is too long for `body` lies in its round's region."""

    round: int
    rank: int
    offset: int
    size: int
    body: bytes

    def encode(self) -> bytes:
        return _HEADER.pack(*self[:-1]) + self.body

    @staticmethod
    def decode(data: bytes) -> Note:
        return Note._make([*_HEADER.unpack_from(data), data[_HEADER.size :]])


class Member(NamedTuple):
    name: str
    """As errors call it."""
    host: str
    """Equal for ranks that can share memory and loopback."""


class Team(Ranks):
    def __init__(self, agent: Agent, rank: int, members: list[Member]) -> None:
        self.agent, self.members, self.rank, self.size = agent, members, rank, len(members)
        self.peers: dict[int, Peer] = {}
        self.tickets: Sequence[bytes] = ()
        self.on_close: list[Callable[[], None]] = []
        self._round, self._offered = 0, list[str]()
        self._notes: dict[tuple[int, int], Note] = {}
        self._cause: str | None = None
        """Why the first rank to fail did so."""
        self._loss: str | None = None
        """The same, once it has stopped this rank. That is final."""
        self._collecting = threading.Lock()
        agent.register(_PULSE, b"\0")

    def connect(self, tickets: Sequence[bytes]) -> None:
        self.tickets = tickets
        for step in range(1, self.size):  # each begins elsewhere, so that none is asked by all
            rank = (self.rank + step) % self.size
            self.peers[rank] = self.agent.connect(tickets[rank], timeout=SILENCE_SECONDS)

    def exchange(self, values: Sequence[Value]) -> list[Value]:
        with stage("exchange"):
            received: dict[int, Value] = self.receive(self.send(values))
        return [values[rank] if rank == self.rank else received[rank] for rank in range(self.size)]

    def send(self, values: Sequence[Value]) -> list[Event]:
        """The first half of an exchange, which does not wait."""
        self._round += 1
        notes: dict[int, Note] = {}  # by a value's identity, since a gather sends one to all
        long_ones = bytearray()
        for value in {id(values[rank]): values[rank] for rank in self.peers}.values():
            message = _messages.encode(value)
            is_inline = len(message) <= MAX_INLINE_BYTES
            place = self._round, self.rank, len(long_ones), len(message)
            notes[id(value)] = Note(*place, message if is_inline else b"")
            long_ones += b"" if is_inline else message
        if long_ones:
            self.agent.register(_region(self._round), long_ones)
            self._offered.append(_region(self._round))
        return [self._notify(rank, notes[id(values[rank])]) for rank in self.peers]

    def receive(self, sent: list[Event]) -> dict[int, Value]:
        """The second half."""
        self._await_notes()
        _settle(sent)  # whether they arrived shows in the next round, and after the last is moot
        messages, reads = {}, {}
        for rank, peer in self.peers.items():
            note = self._notes.pop((self._round, rank))
            messages[rank] = note.body or np.empty(note.size, np.uint8)
            if not note.body:
                place = [(note.offset, note.size)]
                reads[rank] = peer.read(_region(self._round), place, out=messages[rank])
        self.wait(reads.items())
        # Whoever has begun this round has read all of the last.
        if _region(self._round - 1) in self._offered:
            self.agent.unregister(self._offered.pop(0))
        return {rank: _messages.decode(message) for rank, message in messages.items()}

    def wait(self, transfers: Iterable[tuple[int, Event]]) -> None:
        """Waits for transfers from these ranks. No buffer is in use by the time that it raises."""
        transfers = list(transfers)
        try:
            for rank, event in transfers:
                with self.blaming(rank):
                    event.wait()
        except BaseException:
            for _, event in transfers:
                event.cancel()
            raise

    @contextlib.contextmanager
    def blaming(self, rank: int) -> Iterator[None]:
        """Words a transfer's failure as that of a rank."""
        try:
            yield
        except Error as error:
            raise self._failure(rank, error) from None

    def check(self) -> None:
        if self._loss is not None:
            raise PeerLostError(self._loss)
        for rank, peer in self.peers.items():
            if (loss := peer._queue.loss) is not None:
                raise self._failure(rank, loss)

    def close(self) -> None:
        """Only once all have made the last exchange, and nothing is left to fetch."""
        while self.on_close:
            self.on_close.pop()()
        self.agent._close(at_once=True)

    def abandon(self, error: BaseException) -> None:
        """Tells the others why, and leaves."""
        cause = self._cause or failure_of(self.members[self.rank].name, error)
        note = Note(_FAILED, self.rank, 0, 0, cause.encode(errors="replace")[:MAX_INLINE_BYTES])
        try:
            with contextlib.suppress(Error):
                sent = [self._notify(rank, note) for rank in self.peers]
                _settle(sent, time.monotonic() + LAST_WORDS_SECONDS)
        finally:
            self.close()

    def _notify(self, rank: int, note: Note) -> Event:
        return _started(self.peers[rank].notify(note.encode()))

    def _await_notes(self) -> None:
        pulses: dict[int, Event] = {}
        pulse_at = time.monotonic() + PULSE_SECONDS
        while late := [rank for rank in self.peers if (self._round, rank) not in self._notes]:
            # In this order, since a rank may leave as soon as its last note has come.
            losses = {rank: self.peers[rank]._queue.loss for rank in late}
            self._collect(_POLL_SECONDS)
            for rank, loss in losses.items():
                if loss is not None and (self._round, rank) not in self._notes:
                    raise self._failure(rank, loss)
            if time.monotonic() > pulse_at:  # a frozen rank shows only when it is asked something
                pulse_at = time.monotonic() + PULSE_SECONDS
                for rank in late:
                    if rank not in pulses or pulses[rank].done():
                        pulse = self.peers[rank].read(_PULSE, [(0, 1)], out=bytearray(1))
                        pulses[rank] = _started(pulse)

    def _collect(self, timeout: float) -> None:
        with self._collecting:
            for note in map(Note.decode, self.agent.notifications(timeout=timeout)):
                if note.round == _FAILED:
                    self._cause = self._cause or note.body.decode(errors="replace")
                else:
                    self._notes[note.round, note.rank] = note

    def _failure(self, rank: int, error: Error) -> PeerLostError:
        self._collect(0)
        self._cause = self._cause or f"{self.members[rank].name} is lost: {error}"
        self._loss = self._cause
        return PeerLostError(self._cause)


class Subteam(Ranks):
    """The ranks that give an equal `name`. All subteams make their exchanges together."""

    def __init__(self, team: Team, name: object) -> None:
        names, self._team = team.gather(name), team
        self.ranks = [rank for rank, one in enumerate(names) if one == names[team.rank]]
        self.rank, self.size = self.ranks.index(team.rank), len(self.ranks)

    def exchange(self, values: Sequence[Value]) -> list[Value]:
        by_rank = dict(zip(self.ranks, values, strict=True))
        received = self._team.exchange([by_rank.get(rank) for rank in range(self._team.size)])
        return [cast(Value, received[rank]) for rank in self.ranks]

    def check(self) -> None:
        self._team.check()


def failure_of(name: str, error: BaseException) -> str:
    return f"{name} failed with {type(error).__name__}: {error}".removesuffix(": ")


def _region(round_number: int) -> str:
    return f"round {round_number}"


def _started(transfer: Event) -> Event:
    """Python 3.12 starts no thread at exit, and then a transfer that nobody awaits never runs."""
    if not transfer._queue._workers.count:
        transfer._run_if_ready()
    return transfer


def _settle(events: Sequence[Event], deadline: float | None = None) -> None:
    for event in events:
        with contextlib.suppress(Error):
            event.wait(None if deadline is None else max(0, deadline - time.monotonic()))
