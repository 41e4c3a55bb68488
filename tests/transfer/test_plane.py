"""An owner's native threads."""

import contextlib
import signal
import struct
from socket import SO_SNDBUF, SOL_SOCKET

import numpy as np
import pytest
from support import refused
from transfer.processes import LONG, until

from fuzz import plane as fuzz
from rowlane._errors import PeerLostError
from rowlane._system.epoll import WRITABLE
from rowlane._transfer import wire
from rowlane._transfer.handshake import Ticket
from rowlane._transfer.serving.cpu import SLOTS
from rowlane._transfer.transports.dial import dial

VIAS = pytest.mark.parametrize("via", ["shm", "tcp"])


@contextlib.contextmanager
def holding_its_gil(process):
    process.run("import ctypes, signal; signal.signal(signal.SIGUSR1, lambda *_: None)")
    process.start("gate[0] = 1; ctypes.PyDLL(None).pause()")
    try:
        yield
    finally:
        until(lambda: process.signal(signal.SIGUSR1) or process.has_finished(0.01))
        process.finish()


@VIAS
def test_an_owner_serves_without_its_gil(agent, owner, via):
    owner.run("agent.register('gate', gate := np.zeros(1, 'u1'))")
    owner.run("agent.register('table', table := np.zeros((70_000, 5), int), writable=True)")
    peer, rng = agent.connect(owner.ticket, via=via), np.random.default_rng(0)
    for name in "gate", "table":  # names are looked up in Python, once
        peer.read(name, [(0, 1)], out=bytearray(1)).wait()
    with holding_its_gil(owner):
        until(lambda: peer.read("gate", [(0, 1)], out=bytearray(1)).result() == b"\1")
        for count in 1, 1, 3000, 70_000:  # the last list does not fit a connection's buffer
            rows, values = rng.permutation(70_000)[:count], rng.integers(99, size=(count, 5))
            peer.scatter("table", rows, values, notify=b"%d" % count).wait(LONG)
            peer.gather("table", rows, out=(out := np.empty_like(values))).wait(LONG)
            assert np.array_equal(out, values)
    assert owner.get("agent.notifications()") == [b"1", b"1", b"3000", b"70000"]


def test_many_peers_cost_no_threads(agent, owner):
    owner.run("agent.register('table', np.arange(100))")
    threads = owner.get("resources()[0]")
    peers = [agent.connect(owner.ticket, via=via) for via in ["shm", "tcp"] * 20]
    for number, peer in enumerate(peers):
        assert peer.gather("table", [number], out=np.empty(1, int)).result() == number
    until(lambda: owner.get("resources()[0]") <= threads)


def test_a_peer_that_stalls_in_a_message_delays_nobody_and_is_dropped(agent, owner):
    with contextlib.ExitStack() as stack:
        links = [dial(Ticket.decode(owner.ticket), via, LONG) for via in ["shm", "tcp"] * 2]
        for link in links:
            stack.callback(link.close)
        for stalled in links[:2]:
            stalled.channel.socket.send(struct.pack("<I", 100) + b"\2")
            agent.connect(owner.ticket, via=stalled.via).notify(b"").wait()
        owner.run("for session in agent._owner.plane.sessions: session._channel.patience = 0.1")
        for stalled, idle in zip(links[:2], links[2:], strict=True):
            with pytest.raises(PeerLostError, match="closed the connection"):
                stalled._reply()
            idle.notify(b"")


def test_notifications_keep_their_order_whichever_thread_takes_them(agent, owner):
    peers = [agent.connect(owner.ticket, via=via) for via in ("shm", "tcp")]
    sizes = np.random.default_rng(0).choice([0, 9, 4000, 4081, 70_000], 200)
    messages = [bytes([number]) * size for number, size in enumerate(sizes)]
    messages += [b"x" * 4000] * 40  # more than the pollers can hand on by themselves
    for number, message in enumerate(messages):
        peers[number % 2].notify(message).wait()
    assert owner.get("agent.notifications()") == messages


def test_an_owner_who_closes_first_replies_to_a_notification_that_it_has(owner):
    request = wire.encode(wire.PeerRequest(wire.Verb.NOTIFY))[0]
    with contextlib.closing(dial(Ticket.decode(owner.ticket), "shm", LONG)) as link:
        owner.run("(session,) = agent._owner.plane.sessions")
        owner.run("session._channel.socket.setsockopt(*option)", option=(SOL_SOCKET, SO_SNDBUF, 1))
        # Replies that nobody reads fill the socket, and so hold one back.
        link.channel.socket.sendall((struct.pack("<I", len(request)) + request) * 500)
        until(lambda: owner.get("session.guest.awaits") == WRITABLE)
        count = owner.get("len(agent.notifications())")
        owner.start("agent.close()")
        assert not owner.has_finished(0.1)
        assert [link._reply() for _ in range(count)] == [b""] * count
    owner.finish()


def test_regions_whose_numbers_share_a_slot_stay_apart(agent, owner):
    code = """
        from rowlane._transfer import regions
        agent.register("first", b"1")
        for _ in range(slots - 1):
            next(regions._numbers)
        agent.register("second", b"2")
    """
    owner.run(code, slots=SLOTS)
    peer = agent.connect(owner.ticket, via="tcp")

    def read(name):
        return peer.read(name, [(0, 1)], out=bytearray(1)).result()

    assert [read("first"), read("second")] == [b"1", b"2"]
    owner.run("agent.unregister('second')")
    assert read("first") == b"1"
    with refused(KeyError, "no region 'second'"):
        read("second")


def test_without_epoll_each_peer_has_a_thread(agent, spawn):
    owner = spawn(bare=True)
    owner.run("from rowlane._system import epoll; epoll.HAS_EPOLL = False; agent = rl.Agent()")
    ticket = owner.run("agent.register('table', np.arange(9))", "agent.ticket()")
    for peer in [agent.connect(ticket, via="tcp") for _ in range(3)] * 3:
        assert peer.gather("table", [7], out=np.empty(1, int), notify=b"").result() == 7
    owner.run("agent.close()")


@pytest.mark.parametrize("way", fuzz.WAYS)
def test_mutated_requests_do_just_what_a_model_predicts(way):
    assert 50 < fuzz.run(way, 500, seed=ord(way[0])) < 450
