"""Peers that die, stall or are interrupted."""

import concurrent.futures
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest
from support import refused
from transfer.processes import LONG, until

import rowlane as rl
from rowlane._queue.event import RUNNING

GIGABYTES = [(0, 1 << 20, 0, 200_000)]
"""The same megabyte over and over, which takes many seconds."""
ENDLESS = """
    peer, out = agent.connect(ticket, via=via), np.full(1 << 20, value, np.uint8)
    blocks = [(0, 1 << 20, 0, count)]
    event = peer.write("table", blocks, out, at=blocks)
"""
IS_MIDWAY = """in_flight(agent) and all(
    guest.uses % 2 == 0 or guest.stream.unclaimed > 1 << 26
    for guest in [session.guest for session in agent._owner.plane.sessions]
)"""
"""Of a stream, more must be left than the sockets' buffers hold, or it would end by itself."""
WAYS = [("shm", True), ("shm", False), ("tcp", False), ("nixl", False)]


@pytest.fixture(params=WAYS, ids=["mapped", "shm", "tcp", "nixl"])
def way(request, owner):
    """A transport, with the owner's writable `table` of a megabyte of zeros."""
    via, is_mapped = request.param
    if via == "nixl":
        pytest.importorskip("nixl._bindings")
    owner.run(
        "table = agent.empty('table', 1 << 20, 'u1', writable=True)"
        if is_mapped
        else "agent.register('table', table := np.zeros(1 << 20, 'u1'), writable=True)"
    )
    return via


def begin_long_read(peer):
    out = np.ones(1 << 20, np.uint8)
    event = peer.read("table", GIGABYTES, out=out, at=GIGABYTES)
    until(lambda: not out.any())
    assert not event.done()
    return event, out


def stays_untouched(out):
    out.fill(9)
    time.sleep(0.05)
    return (out == 9).all()


def test_a_killed_owner_fails_a_read_and_what_waits_for_it(agent, owner, way):
    peer, gate = agent.connect(owner.ticket, via=way, timeout=None), threading.Event()
    with rl.Queue(in_order=False) as queue:
        read, out = begin_long_read(peer)
        dependant = queue.submit(int, after=[read])
        blocked = peer.notify(b"", after=[queue.submit(gate.wait)])
        owner.kill()
        try:
            for event in read, dependant, blocked, peer.notify(b"later"):
                with refused(ConnectionError, r"127.0.0.1:\d+"):
                    event.wait(10)
        finally:
            gate.set()
    assert stays_untouched(out)


def test_a_silent_owner_fails_a_transfer_after_the_timeout(agent, owner, via, request):
    owner.run("agent.register('table', np.zeros(1 << 20, 'u1'))")
    peer = agent.connect(owner.ticket, via=via)
    read, out = begin_long_read(peer)
    request.addfinalizer(read.cancel)  # or after a failure, closing would wait for all of it
    peer._queue._link.channel.patience = 0.5  # only now, so that a busy machine cannot run into it
    with owner.stopped():
        with refused(TimeoutError, "did not finish"):
            read.wait(0.001)
        with refused(ConnectionError, "silent for 0.5 seconds"):
            read.wait(10)
        with refused(TimeoutError, "did not answer in 0.1 seconds"):
            agent.connect(owner.ticket, via=via, timeout=0.1)
    assert stays_untouched(out)
    with refused(TimeoutError, "silent"):
        peer.notify(b"").wait()


@pytest.mark.parametrize("via", ["tcp", "nixl"], indirect=True)
def test_an_hour_in_which_both_ends_stood_still_is_no_silence(agent, owner, via, monkeypatch):
    owner.run("agent.register('table', np.zeros(1 << 20, 'u1'))")
    read, _ = begin_long_read(agent.connect(owner.ticket, via=via))
    with owner.stopped():
        time.sleep(0.25)  # the last bytes are seen at the next look
        monkeypatch.setattr(time, "monotonic", lambda plain=time.monotonic: plain() + 3600)
        with refused(TimeoutError, "did not finish"):
            read.wait(0.3)
    read.cancel()
    with refused(concurrent.futures.CancelledError, "cancelled"):
        read.wait()


def test_a_peer_that_stood_still_while_connecting_waits_on(owner, spawn):
    reader = spawn()
    reader.run("from rowlane._transfer import silence; silence._LONGEST_LOOK = 0.001")
    with owner.stopped():
        descriptors = len(os.listdir(f"/proc/{reader.pid}/fd"))
        reader.start("agent.connect(ticket, timeout=0.2)", ticket=owner.ticket)
        until(lambda: len(os.listdir(f"/proc/{reader.pid}/fd")) > descriptors)
        with reader.stopped():
            time.sleep(0.25)
        assert not reader.has_finished(0.05)
    reader.finish()


def test_a_cancelled_transfer_stops_and_the_peer_carries_on(agent, owner, way):
    peer = agent.connect(owner.ticket, via=way)
    read, out = begin_long_read(peer)
    skipped, following = peer.notify(b"skipped"), peer.notify(b"following")
    assert skipped.cancel()
    assert read.cancel()
    assert stays_untouched(out)
    with refused(concurrent.futures.CancelledError, "cancelled"):
        read.wait()
    following.wait()
    assert not following.cancel()
    assert owner.get("agent.notifications()") == [b"following"]
    assert not peer.read("table", [(0, 1 << 20)], out=out).result().any()


def test_ctrl_c_stops_a_wait_for_a_silent_owner(owner, spawn):
    reader = spawn()
    reader.run("peer = agent.connect(ticket, timeout=None)", ticket=owner.ticket)
    with owner.stopped():
        code = """
            import signal, threading
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                peer.notify(b"first").wait()
            except KeyboardInterrupt:
                was_interrupted = True
        """
        assert reader.run(code, "was_interrupted")
    reader.run("peer.notify(b'second').wait()")
    assert b"second" in owner.get("agent.notifications()")


def test_an_exception_in_the_block_abandons_the_transfers(owner, way):
    def fail_during_a_read():
        with rl.Agent() as agent:
            events.append(begin_long_read(agent.connect(owner.ticket, via=way))[0])
            raise ZeroDivisionError

    events = []
    with pytest.raises(ZeroDivisionError):
        fail_during_a_read()
    assert events[0].cancel()


@pytest.mark.parametrize("ending", ["agent.unregister('table')", "agent.close()"])
def test_the_owner_waits_for_a_transfer_in_flight(owner, spawn, way, ending):
    writer = spawn()
    count = 1024
    while True:  # until the writer is caught in the middle
        writer.run(ENDLESS, ticket=owner.ticket, via=way, count=count, value=1)
        until(lambda: owner.get("table.any()"))
        writer.stop()
        if owner.get(IS_MIDWAY):
            break
        writer.signal(signal.SIGCONT)
        writer.run("event.wait()")
        owner.run("table.fill(0)")
        count *= 4
    owner.start(f"{ending}; table.fill(0)")
    assert not owner.has_finished(0.1)
    writer.signal(signal.SIGCONT)
    owner.finish()
    writer.run("event.wait()")
    assert not owner.get("table.any()")


def test_an_interrupted_unregister_leaves_no_peer_with_the_old_region(agent, monkeypatch):
    def interrupt(seconds):
        raise KeyboardInterrupt

    agent.empty("table", 1, "u1")
    busy, idle = (agent.connect(agent.ticket(), via="shm") for _ in range(2))
    assert idle.read("table", [(0, 1)], out=bytearray(1)).result() == b"\0"
    (page := busy._queue._link._page).enter()
    with monkeypatch.context() as patch:
        patch.setattr(time, "sleep", interrupt)
        with pytest.raises(KeyboardInterrupt):
            agent.unregister("table")
    page.leave()
    agent.empty("table", 1, "u1").fill(7)
    assert idle.read("table", [(0, 1)], out=bytearray(1)).result() == b"\7"


def test_a_stalled_or_killed_peer_holds_nothing_for_good(agent, owner, spawn, way):
    bystander = agent.connect(owner.ticket, via="tcp")
    stalled, killed = spawn(), spawn()
    for value, writer in enumerate([stalled, killed], 1):
        writer.run(ENDLESS, ticket=owner.ticket, via=way, count=200_000, value=value)
        until(lambda value=value: owner.get("value in table", value=value))
        writer.stop()
    assert owner.get("in_flight(agent)") >= 2
    killed.kill()
    bystander.notify(b"still served").wait()
    owner.run("for session in agent._owner.plane.sessions: session._channel.patience = 0.3")
    owner.run("agent.unregister('table')")
    stalled.signal(signal.SIGCONT)
    with pytest.raises(AssertionError, match="PeerLostError"):
        stalled.run("event.wait()")


def test_a_reader_stays_flat_while_its_owners_die(spawn):
    reader, kept = spawn(), []
    for turn in range(20):
        owner = spawn()
        owner.run(f"agent.empty('table', (1000, 64), 'f4').fill({turn})")
        code = """
            peers = [*globals().get("peers", []), agent.connect(ticket)]
            out = peers[-1].gather("table", [999], out=np.empty((1, 64), "f4")).result()
        """
        assert reader.run(code, "out.mean()", ticket=owner.ticket) == turn
        kept.append(reader.get("resources()"))
        owner.kill()
        until(lambda: reader.get("resources()")[2] == 0)
    assert kept[0][2] == 2
    until(lambda: all(np.less(reader.get("resources()"), kept[0])[1:]))
    until(lambda: reader.get("resources()")[0] <= kept[0][0])
    assert reader.get("len(agent._queues)") == 1


def test_a_killed_process_leaves_no_shared_memory(owner):
    owner.run("agent.empty('table', 1 << 20, 'u1').fill(1)")
    with open(f"/proc/{owner.pid}/maps") as maps:
        shared = [line for line in maps if line.split()[1].endswith("s") and "rowlane" in line]
    assert shared
    assert all(line.rstrip().endswith("/memfd:rowlane (deleted)") for line in shared)


def test_a_forked_child_neither_hides_a_death_nor_uses_the_agent(agent, owner):
    peer = agent.connect(owner.ticket, timeout=None)
    code = """
        own = agent.connect(agent.ticket())
        report, told = os.pipe()
        if (child := os.fork()) == 0:
            for use in agent.ticket, agent.notifications, lambda: own.notify(b""):
                try:
                    use()
                except rl.Error as error:
                    os.write(told, f"{error}|".encode())
            agent.close(), own.close(), os.close(told), time.sleep(120), os._exit(0)
        os.close(told)
        words = open(report).read()
        own.notify(b"").wait()
    """
    child, words = owner.run(code, "child, words")
    try:
        assert words.count("belongs to the parent process") == 2
        assert "is closed" in words
        owner.kill()
        with refused(ConnectionError, "has died"):
            peer.notify(b"").wait(10)
    finally:
        os.kill(child, signal.SIGKILL)


@pytest.mark.parametrize("via", ["shm", "tcp"])
def test_a_file_that_shrinks_is_an_error(agent, owner, via, tmp_path):
    (path := tmp_path / "data").write_bytes(b"x" * 900_000)
    owner.run("agent.register('file', path)", path=path)
    peer, out = agent.connect(owner.ticket, via=via), bytearray(900_000)
    os.truncate(path, 300_000)
    with refused(OSError, "ends before the block does"):
        peer.read("file", [(0, 900_000)], out=out).wait()
    assert peer.read("file", [(299_999, 1)], out=bytearray(1)).result() == b"x"


def test_transfers_proceed_while_the_owner_runs_python(agent, owner, way):
    peer = agent.connect(owner.ticket, via=way)
    owner.start("while table[-1] != 7: pass")
    peer.write("table", [(0, 1 << 20)], np.full(1 << 20, 7, np.uint8)).wait(LONG)
    owner.finish()


@pytest.mark.parametrize(("count", "size"), [(15_000, 65_536), (6_500_000, 2)])
def test_long_lists_take_no_python_per_descriptor(agent, owner, count, size):
    table = np.random.default_rng(0).integers(256, size=1 << 20, dtype=np.uint8)
    owner.run("agent.register('table', table)", table=table)
    rows = np.full((count, 2), size)
    rows[:, 0] = np.random.default_rng(1).integers(len(table) - size, size=count)
    at, out = [(0, size, 0 if size > 2 else size, count)], np.empty(2 * 6_500_000, np.uint8)
    peer, steps = agent.connect(owner.ticket), []
    peer.read(
        "table", rl.Descriptors(rows[:9999])[np.arange(999)[::-1]], out=out, at=[(0, size, 0, 999)]
    ).wait()

    def count_step(*details):
        steps.append(None)
        return count_step

    with owner.stopped():  # so the call cannot be waiting for it
        sys.settrace(count_step)
        try:
            event = peer.read("table", rl.Descriptors(rows)[np.arange(count)[::-1]], out=out, at=at)
        finally:
            sys.settrace(None)
        until(lambda: event._state == RUNNING)
    event.wait()
    assert len(steps) < 10_000
    last = rows[::-1, 0] if size == 2 else rows[:1, 0]
    assert np.array_equal(out[: len(last) * size], table[last[:, None] + np.arange(size)].ravel())


def test_closing_leaves_no_thread_descriptor_or_mapping(owner, spawn):
    reader = spawn(bare=True)
    owner.run("agent.empty('table', 9, 'u1')")
    before = reader.get("resources()"), owner.get("resources()")
    code = """
        with rl.Agent() as agent:
            agent.register("file", rl.__file__), agent.empty("own", 9, "u1")
            for via in "shm", "tcp":
                agent.connect(ticket, via=via).gather("table", [1], out=np.empty(1, "u1"))
                agent.connect(agent.ticket(), via=via).read("file", [(0, 1)], out=bytearray(1))
    """
    reader.run(code, ticket=owner.ticket)
    until(lambda: (reader.get("resources()"), owner.get("resources()")) == before)
