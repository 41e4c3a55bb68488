"""An owner's own checks, reached with messages that our client would never send."""

import dataclasses
import mmap
import os
import socket
import struct

import numpy as np
import pytest
from support import refused
from transfer.processes import LONG, until

from fuzz import wire as fuzz
from rowlane._errors import Error, PeerLostError
from rowlane._transfer import limits, wire
from rowlane._transfer.handshake import Ticket
from rowlane._transfer.lists.blocks import Blocks
from rowlane._transfer.streaming.sockets import wait_for_input
from rowlane._transfer.transports.dial import dial
from rowlane._transfer.wire import PeerRequest, Verb

TABLES = """
    memory = np.full(3 * 4096, 7, np.uint8)
    agent.register("open", memory[4096:8192], writable=True)
    agent.register("shut", memory[:4096])
    (mapped := agent.empty("mapped", 4096, "u1")).fill(7)
"""


@pytest.fixture(params=["shm", "tcp"])
def connect(request, owner, agent):
    """Makes bare links. Afterwards the memory must be untouched, and another peer served."""
    owner.run(TABLES)
    bystander, links = agent.connect(owner.ticket, via=request.param), []

    def connect():
        links.append(dial(Ticket.decode(owner.ticket), request.param, LONG))
        return links[-1]

    connect.via = request.param
    yield connect
    for link in links:
        link.close()
    assert owner.get("(memory == 7).all() and (mapped == 7).all()")
    assert bystander.read("shut", [(0, 2)], out=bytearray(2)).result() == b"\7\7"


def stranger(owner):
    ticket = Ticket.decode(owner.ticket)
    return socket.create_connection((ticket.host, ticket.port), LONG)


def is_dropped(connection):
    with connection:
        try:
            while connection.recv(4096):
                pass
        except ConnectionResetError:
            pass
    return True


def test_a_wrong_secret_gets_nothing(agent, owner, connect):
    forged = dataclasses.replace(Ticket.decode(owner.ticket), secret=bytes(32))
    with refused(PermissionError, "another secret"):
        agent.connect(forged.encode(), via=connect.via)
    assert owner.get("len(agent._owner.plane)") == 1


def test_ranges_and_rights_are_checked_by_the_owner(connect):
    link = connect()
    opened, shut, mapped = (one.number for one in link.describe(["open", "shut", "mapped"]))
    for verb, parts, rows, builtin in [
        (Verb.WRITE, [(opened, 1)], [(4090, 7)], IndexError),
        (Verb.WRITE, [(opened, 2**40)], [(2**24, 1)], IndexError),  # wraps to 0 in 64 bits
        (Verb.WRITE, [(opened, 1), (opened, 2)], [(0, 4096)], IndexError),
        (Verb.READ, [(opened, 1)], [(0, 1, 2048, 3)], IndexError),
        (Verb.READ, [(10**9, 1)], [(0, 1)], KeyError),
        (Verb.WRITE, [(opened, 1), (shut, 1)], [(0, 1)], PermissionError),
        (Verb.WRITE, [(mapped, 1)], [(0, 1)], PermissionError),
    ]:
        with refused(builtin, "says"):
            link.ask(PeerRequest(verb, parts, Blocks(np.array(rows))))
    with refused(PermissionError, "read-only"):
        link.ask(PeerRequest(Verb.LEASE, [(shut, 1)], payload=b"\1"))


def message(verb, width=0, parts=(), rows=0, length=0, words=()):
    head = struct.pack("<BBHIq", verb, width, len(parts), rows, length)
    return head + np.array([*np.ravel(parts), *words], np.int64).tobytes()


def test_malformed_messages_end_their_own_connection(connect):
    part = [(connect().describe(["open"])[0].number, 1)]
    for bad in [
        b"",
        b"\2",
        message(99),
        message(Verb.RELEASE),
        message(Verb.MAP, parts=part),
        message(Verb.REPORT),
        message(Verb.DESCRIBE) + b"\0" * 5000,
        message(Verb.NOTIFY) + bytes(limits.MAX_NOTIFICATION_BYTES + 1),
        message(Verb.WRITE, 3, part, 1, 0, [0, 1, 1]),
        message(Verb.WRITE, 2, part, 2, 0, [0, 1]),
        message(Verb.WRITE, 2, part, 1, 0, [-8, 16]),
        message(Verb.WRITE, 1, part, 1, -1, [8]),
        message(Verb.WRITE, 2, part, 1, 0, [2**63 - 1, 2]),
        message(Verb.WRITE, 4, part, 1, 0, [0, 1, 2**62, 5]),
        message(Verb.READ, 4, part, 1, 0, [0, 1, 0, 2**61]),
        message(Verb.READ, 2, [(part[0][0], 0)], 1, 0, [0, 1]),
        message(Verb.READ, 2, part * 1025, 1, 0, [0, 1]),
    ]:
        link = connect()
        link.channel.send(bad)
        with refused(ValueError, "says: a message is malformed"):
            link._reply()
        with pytest.raises(PeerLostError):
            link.notify(b"")


def test_an_oversized_message_is_refused_from_its_size_alone(connect):
    link = connect()
    link.channel.socket.send(struct.pack("<I", limits.MAX_MESSAGE_BYTES + 1))
    with refused(ValueError, "over the limit"):
        link._reply()


def test_mutated_requests_never_write_outside_a_region(owner, connect):
    link = connect()
    numbers = [region.number for region in link.describe(["open", "shut", "mapped"])]
    for mutant in fuzz.mutants(fuzz.requests(numbers), 250, seed=connect.via):
        link.channel.patience = 0.01  # it may well wait for more
        try:
            link.channel.send(mutant)
            link._reply()
            link.channel.socket.send(bytes(8192))
        except (Error, OSError):
            pass
        link.close()
        link = connect()
    until(lambda: owner.get("len(agent._owner.plane)") <= 3)
    owner.run("memory[4096:8192] = 7")


def test_the_parsers_give_a_value_or_an_error_of_ours():
    outcomes = [fuzz.check(mutant) for mutant in fuzz.mutants(fuzz.seeds(), 6000, seed=0)]
    assert 500 < sum(outcomes) < 5500


def test_the_system_keeps_a_read_only_mapping_read_only(owner):
    owner.run(TABLES)
    link = dial(Ticket.decode(owner.ticket), "shm", LONG)
    link.ask(PeerRequest(Verb.MAP, [(link.describe(["mapped"])[0].number, 1)]))
    descriptor = link.channel.receive_descriptor()
    try:
        for abuse in (
            lambda: mmap.mmap(descriptor, 4096),
            lambda: os.pwrite(descriptor, b"x", 0),
            lambda: os.ftruncate(descriptor, 0),
        ):
            with pytest.raises(PermissionError):
                abuse()
    finally:
        os.close(descriptor)
        link.close()


def test_strangers_are_dropped_and_cost_no_thread(agent, owner):
    threads = owner.get("resources()[0]")
    garbage = stranger(owner)
    garbage.sendall(b"GET / HTTP/1.1\r\n")
    assert is_dropped(garbage)
    owner.run("from rowlane._transfer import limits; limits.MAX_HANDSHAKES = 4")
    oldest, *others = [stranger(owner) for _ in range(5)]
    owner.run("limits.HANDSHAKE_SECONDS = 600")
    assert is_dropped(oldest)
    assert owner.get("resources()[0]") == threads
    agent.connect(owner.ticket, via="tcp").notify(b"").wait()
    for connection in others:
        connection.close()
    owner.run("limits.HANDSHAKE_SECONDS, limits.MAX_HANDSHAKES = 0.01, 9")
    assert is_dropped(stranger(owner))


def test_an_owner_that_stood_still_drops_no_handshake(owner):
    with stranger(owner) as waiting:
        assert waiting.recv(4096)
        owner.run("time.monotonic = lambda plain=time.monotonic: plain() + 3600")
        for _ in range(2):  # the owner looks at its deadlines after each greeting
            with stranger(owner) as other:
                assert other.recv(4096)
        assert not wait_for_input(waiting, 0)


def test_connections_and_notifications_are_limited(agent, owner):
    owner.run("from rowlane._transfer import limits; limits.MAX_CONNECTIONS = 2")
    owner.run("limits.MAX_WAITING_NOTIFICATIONS, limits.MAX_WAITING_BYTES = 3, 100")
    owner.run("agent.notifications()")  # which looks at the limits again
    peer, other = agent.connect(owner.ticket), agent.connect(owner.ticket)
    with refused(BlockingIOError, "at its limit"):
        agent.connect(owner.ticket)
    other.close()
    until(lambda: owner.get("len(agent._owner.plane)") == 1)
    agent.connect(owner.ticket)
    for fitting in [b""] * 3, [bytes(100)]:
        for one in fitting:
            peer.notify(one)
        with refused(BlockingIOError, "wait to be collected"):
            peer.notify(b"x").wait()
        assert owner.get("agent.notifications()") == fitting


def test_a_peers_words_cannot_steer_a_terminal():
    with refused(KeyError, r"^it says: \\x1b\[2J\\n$"):
        wire.decode_reply(b"\2\x1b[2J\n", "it")
