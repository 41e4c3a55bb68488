"""Calls that finalizers make in the midst of an agent's own work."""

import numpy as np
import pytest
from support import refused
from transfer.processes import until

import rowlane as rl
from rowlane._transfer import finalizers
from rowlane._transfer.serving.grants import Grants


@pytest.fixture
def drop_under_a_lock(agent, monkeypatch):
    """Finalizes a generator that has begun, while this thread is registering a region."""

    def drop(generator):
        def publish(*arguments):
            if generators:
                generators.pop().close()
            plain(*arguments)

        generators, plain = [generator], Grants.publish
        next(generator)
        monkeypatch.setattr(Grants, "publish", publish)
        agent.register("other", b"\0")

    monkeypatch.setattr(finalizers, "WAIT_SECONDS", 0.001)
    return drop


def test_regions_are_replaced_in_order(agent, drop_under_a_lock):
    def offering():
        agent.register("table", b"old")
        try:
            yield
        finally:
            agent.unregister("table")
            agent.register("table", b"new")
            agent.empty("zeros", 1, "uint8")

    drop_under_a_lock(offering())
    agent.unregister("zeros")
    read = agent.connect(agent.ticket()).read("table", [(0, 3)], out=bytearray(3))
    assert read.result() == b"new"


def test_a_peer_and_its_agent_are_closed(agent, drop_under_a_lock):
    def reading():
        with agent, peer:
            yield

    peer = agent.connect(agent.ticket())
    drop_under_a_lock(reading())
    until(lambda: not agent._changes.waiting)
    for call in agent.ticket, lambda: peer.notify(b""):
        with refused(rl.Error, "closed"):
            call()


def test_a_peer_is_closed_from_within_its_own_transfer(agent, monkeypatch):
    monkeypatch.setattr(finalizers, "WAIT_SECONDS", 0.001)
    agent.register("table", b"\7")
    peer = agent.connect(agent.ticket())
    monkeypatch.setattr(peer._queue._link, "catch_up", lambda: peer.close())
    assert peer.read("table", [(0, 1)], out=np.zeros(1, np.uint8)).result() == 7
    until(lambda: peer._queue.is_spent)


def test_a_command_of_a_queue_is_not_taken_for_a_finalizer():
    with rl.Queue() as queue:
        event = queue.submit(lambda: finalizers.is_interrupting())
        event.wait(timeout=60)
    assert event.result() is False
