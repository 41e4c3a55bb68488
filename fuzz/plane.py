"""Fuzzes an owner's native parser by socket and by mailbox: python -m fuzz.plane [seconds]

Each mutated request must get the reply, and leave the memory, that plain Python integers predict.
The tests run a few thousand.
"""

import itertools
import sys
import time

import numpy as np

import rowlane as rl
from fuzz.wire import GRANTED, MAX_COMPARED, listed_blocks, mutants, requests
from rowlane._compile.intrinsics import clock
from rowlane._compile.kernel import gil_kernel
from rowlane._errors import Error, ProtocolError
from rowlane._progress import progress
from rowlane._system.memory import address
from rowlane._transfer import wire
from rowlane._transfer.handshake import Ticket
from rowlane._transfer.lists.blocks import Blocks, ByteRanges
from rowlane._transfer.moving.walk import Origin, PlacedBlocks
from rowlane._transfer.regions import Region
from rowlane._transfer.streaming import mailbox
from rowlane._transfer.streaming.cpu import CHUNK_BYTES, Stream
from rowlane._transfer.transports.dial import dial
from rowlane._transfer.wire import Verb

SIZE, PATIENCE, CASES_A_ROUND = 4096, 120, 2000
WRITES, INLINE = (Verb.WRITE, Verb.PUT), (Verb.GET, Verb.PUT)
WAYS = "tcp", "shm", "mailbox"
STATES = [mailbox.POSTED] * 5 + [mailbox.DIVERTED, mailbox.SHUT, -1]


class Subject:
    """An agent whose three regions lie apart in one array, and a model of that array."""

    def __init__(self, agent, via):
        self.agent, self.via, self.rng = agent, via, np.random.default_rng(0)
        self.memory = self.rng.integers(256, size=7 * SIZE, dtype=np.uint8)
        self.model, regions = self.memory.copy(), agent._owner.regions
        agent.register("open", self.memory[SIZE:][:SIZE], writable=True)
        agent.register("shut", self.memory[3 * SIZE :][:SIZE])
        ranges = Region.of_ranges("ranges", in_files=False)
        ranges.base = address(self.memory[5 * SIZE :])
        ranges.readable, ranges.writable = (
            ByteRanges(*np.array(granted).T) for granted in (GRANTED, GRANTED[:2])
        )
        regions.add(ranges)
        whole = [(0, SIZE)]
        self.regions = {
            regions.named(name).description.number: rights
            for name, rights in [
                ("open", (SIZE, whole, whole)),
                ("shut", (3 * SIZE, whole, [])),
                ("ranges", (5 * SIZE, GRANTED, GRANTED[:2])),
            ]
        }
        self.link = self.connect()

    def connect(self):
        return dial(Ticket.decode(self.agent.ticket()), self.via, PATIENCE)

    def reconnect(self):
        self.link.close()
        self.link = self.connect()

    def check(self, message):
        """Whether the request was served."""
        try:
            request = wire.decode(np.frombuffer(bytearray(message), np.uint8))
        except Error:
            assert isinstance(self.refusal_of(message), ProtocolError)
            self.reconnect()
            return False
        if request.verb is Verb.NOTIFY:
            self.ask(message)
            assert self.agent.notifications() == [request.payload]
            return True
        if request.blocks is None or request.blocks.count > MAX_COMPARED:
            return False
        if (positions := self.positions(request)) is None:
            assert isinstance(self.refusal_of(message), KeyError | IndexError | PermissionError)
            return False
        self.serve(message, request, positions)
        return True

    def positions(self, request):
        """In the array, of each byte that is to move. None if the request must be refused."""
        found = [np.empty(0, int)]
        for number, unit in request.parts:
            base, *rights = self.regions.get(number, (0, [], []))
            for start, stop in listed_blocks(request.blocks):
                granted = rights[request.verb in WRITES]
                if not any(low <= start * unit <= stop * unit <= high for low, high in granted):
                    return None
                found.append(base + np.arange(start * unit, stop * unit))
        return np.concatenate(found)

    def serve(self, message, request, positions):
        is_write = request.verb in WRITES
        reply = self.ask(message, len(positions) if request.verb is Verb.GET else 0)
        if request.verb in INLINE:
            data = np.frombuffer(request.payload if is_write else reply, np.uint8)
        else:
            data = self.rng.integers(256, size=len(positions), dtype=np.uint8)
            placed = PlacedBlocks(Blocks.end_to_end(len(data)), [Origin(address(data), 1)])
            self.link.channel.move(placed, is_sending=is_write)
            if is_write:
                self.link._reply()
        if is_write:
            self.model[positions] = data
        else:
            assert np.array_equal(data, self.model[positions])
        assert np.array_equal(self.memory, self.model)

    def ask(self, message, reply_bytes=0):
        self.link.channel.send(message)
        return self.link._reply()

    def refusal_of(self, message, **options):
        try:
            self.ask(message, **options)
        except Error as error:
            assert np.array_equal(self.memory, self.model)
            return error
        raise AssertionError(f"{message.hex()} was served")


@gil_kernel
def post(address, state, wait):
    """Whether the mailbox was open, and whether the reply lies in it."""
    stream = Stream(address)
    if not mailbox.change(stream, mailbox.OPEN, state):
        return False, False
    return True, state == mailbox.POSTED and mailbox.is_answered(stream, clock() + wait)


class MailSubject(Subject):
    """Every request goes through the mailbox, some with a state or a size that no peer writes."""

    def check(self, message):
        if self.rng.integers(20):
            return super().check(message)
        size = self.rng.choice([-(2**63), -1, 0, CHUNK_BYTES + 1, 2**32 + len(message), 2**63 - 1])
        assert isinstance(self.refusal_of(message, size=size), ProtocolError)
        self.reconnect()
        return False

    def ask(self, message, reply_bytes=0, size=None):
        channel, deadline = self.link.channel, time.monotonic() + PATIENCE
        ring = channel._ring
        ring[:8].view(np.int64)[0] = len(message) if size is None else size
        ring[8 : 8 + len(message)] = np.frombuffer(message, np.uint8)
        state, wait = self.rng.choice(STATES), self.rng.choice([0, 5000, PATIENCE * 10**9])
        if state == mailbox.POSTED and message[0] in (Verb.READ, Verb.WRITE):
            state = mailbox.DIVERTED  # their data needs the ring
        while not (outcome := post(channel.stream.address, state, wait))[0]:
            assert time.monotonic() < deadline, "the mailbox never opens"
            self.open_mailbox()
        return ring[:reply_bytes].tobytes() if outcome[1] else self.link._reply()

    def open_mailbox(self):
        """It stays open for a moment after a request on the socket, if the poller spins."""
        for poller in self.agent._owner.plane._pollers:
            poller.words.spinner.crowded_until = 0
        parts = [(next(iter(self.regions)), 1)]
        self.link.ask(wire.PeerRequest(Verb.GET, parts, Blocks.end_to_end(1)))


def near_misses(numbers, count, rng):
    """Sound requests, whose blocks begin and end about where the rights do."""
    edges = np.add.outer([*np.ravel(GRANTED), SIZE // 4, 9], [-1, 0, 1]).ravel().clip(0)
    for _ in range(count):
        width, rows, unit = int(rng.choice([1, 2, 4])), rng.integers(1, 4), int(rng.choice([1, 4]))
        table = rng.integers([SIZE, 40, 50, 5], size=(rows, 4))
        table[0, 0] = rng.choice(edges) - rng.integers(2) * table[0, 1]
        table[:, 0] = table[:, 0].clip(0) // unit
        blocks = Blocks(table[:, :width].copy(), int(table[0, 1]))
        parts = [(int(number), unit) for number in rng.choice(numbers, rng.integers(1, 3))]
        verb = Verb(rng.choice([Verb.READ, Verb.WRITE, *INLINE]))
        data = rng.bytes(blocks.total * unit * len(parts) * (verb is Verb.PUT))
        head, tail = wire.encode(wire.PeerRequest(verb, parts, blocks, data))
        yield head + (b"" if tail is None else tail.tobytes())


def run(way, count, seed):
    """How many of so many requests were served. Half of them are mutants."""
    with rl.Agent(host="127.0.0.1") as agent:
        subject = MailSubject(agent, "shm") if way == "mailbox" else Subject(agent, way)
        numbers = list(subject.regions)
        sound = list(near_misses(numbers, count // 2, np.random.default_rng(seed)))
        try:
            mutated = mutants([*requests(numbers), *sound[:50]], count // 2, seed=seed)
            return sum(map(subject.check, [*sound, *mutated]))
        finally:
            subject.link.close()


def main():
    seconds = int(sys.argv[1]) if sys.argv[1:] else 600
    deadline, served, cases = time.monotonic() + seconds, 0, 0
    with progress("Fuzzing", seconds) as advance:
        for seed in itertools.count():
            if (began := time.monotonic()) > deadline:
                break
            served += run(WAYS[seed % len(WAYS)], CASES_A_ROUND, seed)
            cases += CASES_A_ROUND
            advance(int(time.monotonic()) - int(began))
    print(f"{cases:,} requests checked, of which {served:,} were served.")


if __name__ == "__main__":
    main()
