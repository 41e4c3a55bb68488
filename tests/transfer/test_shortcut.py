"""Small transfers that are made within their call."""

import concurrent.futures
import threading
import types

import numpy as np
import pytest
import torch
from support import refused
from transfer.processes import LONG

import rowlane as rl
from rowlane._transfer.streaming import mailbox

SHAPE = 300, 8
OFFER = """
    if is_mapped:
        table = agent.empty("table", values.shape, values.dtype, writable=writable)
    else:
        agent.register("table", table := np.empty_like(values), writable=writable)
    table[:] = values
"""
NOT_MAPPED = pytest.mark.parametrize("far", ["shm", "tcp"], indirect=True)


class Far:
    def __init__(self, agent, owner, way):
        self.owner, self.is_mapped = owner, way == "mapped"
        self.peer = agent.connect(owner.ticket, via="shm" if self.is_mapped else way)
        self.offer(np.arange(np.prod(SHAPE)).reshape(SHAPE))

    def offer(self, values, writable=True):
        self.model = values
        self.owner.run(OFFER, values=values, is_mapped=self.is_mapped, writable=writable)
        for _ in range(2):
            assert np.array_equal(self.rows([1]), values[[1]])
        assert self.peer._queue.shortcut("table")

    def rows(self, indices):
        return self.peer.gather("table", indices, out=self.model[indices] * 0).result()


@pytest.fixture(params=["mapped", "shm", "tcp"])
def far(request, agent, owner):
    return Far(agent, owner, request.param)


def positions(blocks):
    return np.concatenate([np.arange(start, start + size) for start, size in blocks])


def test_random_small_transfers_do_what_numpy_does(far):
    rng, peer, model = np.random.default_rng(0), far.peer, far.model
    flat, local = model.reshape(-1).view(np.uint8), rng.integers(2**62, size=(40, 8))
    for turn in range(300):
        count, expected = rng.integers(1, 12), local.copy()
        rows = rng.integers(-(turn % 7 == 0), len(model), count).astype(rng.choice(["i4", "i8"]))
        at, sizes = rng.integers(len(local), size=count), rng.integers(100, size=count)
        descs = np.column_stack([rng.integers(len(flat) - 100, size=count), sizes])
        near = np.column_stack([rng.integers(2000, size=count), sizes[::-1]])
        match turn % 4:
            case 0:
                expected[at], event = model[rows], peer.gather("table", rows, out=local, at=at)
            case 1:
                model[rows], event = local[at], peer.scatter("table", rows, local, at=at)
            case 2:
                expected.reshape(-1).view(np.uint8)[positions(near)] = flat[positions(descs)]
                event = peer.read("table", descs, out=local, at=near)
            case _:
                flat[positions(descs)] = local.reshape(-1).view(np.uint8)[: sizes.sum()]
                event = peer.write("table", descs, local)
        event.wait()
        assert np.array_equal(local, expected)
    assert np.array_equal(far.owner.get("table"), model)


@pytest.mark.parametrize("far", ["mapped"], indirect=True)
def test_a_mapped_one_is_done_when_its_call_returns(far):
    blocks, out = rl.Descriptors([(0, 64, 64, 300)]), torch.zeros(2, 8, dtype=torch.int64)
    with far.owner.stopped():
        first = far.peer.read("table", blocks[np.array([7, 3])], out=out)
        second = far.peer.scatter("table", torch.tensor([0, 1]), out, after=[first])
        assert (first.done(), second.done(), first.cancel()) == (True, True, False)
    assert (first.result() is out, out._version) == (True, 1)
    assert np.array_equal(far.rows([0, 1]), far.model[[7, 3]])


def test_mistakes_are_refused_as_on_the_long_way(far):
    peer, out = far.peer, np.full((2, 8), -1)
    frozen = np.frombuffer(bytes(128), int).reshape(2, 8)
    for call, builtin, words in [
        (lambda: peer.gather("table", [0, 300], out=out), IndexError, "index 300"),
        (lambda: peer.gather("table", [0], out=out), ValueError, "2 rows for 1"),
        (lambda: peer.gather("table", [0], out=out, at=[2]), IndexError, "index 2"),
        (lambda: peer.gather("table", [0, 1], out=out * 1.0), ValueError, "is int64"),
        (lambda: peer.gather("table", [0, 1], out=frozen), ValueError, "read-only"),
        (lambda: peer.gather("table", np.eye(2, dtype=int), out=out), TypeError, "one dimension"),
        (lambda: peer.gather("table", [0, 1], out=out, notify="text"), TypeError, "must be bytes"),
        (lambda: peer.read("table", [(19_193, 8)], out=out), IndexError, "beyond the 19200"),
        (lambda: peer.read("table", [(0, 129)], out=out), ValueError, "needs 129"),
        (lambda: peer.read("table", [(0, 8)], out=out, at=[(0, 7)]), ValueError, "covers 7"),
        (lambda: peer.read("table", [(0, 8)], out=np.array([None])), TypeError, "Python objects"),
    ]:
        far.rows([0]), far.rows([0])
        with refused(builtin, words):
            call().wait()
    assert (out == -1).all()


def test_it_follows_a_region_that_is_withdrawn_or_replaced(far):
    far.owner.run("agent.unregister('table')")
    with refused(KeyError, "no region 'table'"):
        far.rows([0])
    far.offer(far.model + 1)
    far.owner.run("agent.unregister('table')")
    far.offer(far.model + 1, writable=False)
    with refused(PermissionError, "read-only"):
        far.peer.write("table", [(0, 1)], b"x").wait()


def test_it_overtakes_nothing(far):
    with rl.Queue() as queue:
        gate, ones = threading.Event(), np.ones((1, 8), int)
        far.peer.scatter("table", [5], ones, after=[queue.submit(gate.wait, LONG)])
        read = far.peer.gather("table", [5], out=np.zeros_like(ones))
        assert not read.done()
        gate.set()
    assert np.array_equal(read.result(), ones)


@NOT_MAPPED
@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_call_does_not_wait_for_a_late_reply(far, is_cancelled):
    out = np.full((1, 8), -1)
    with far.owner.stopped():
        late = far.peer.gather("table", [9], out=out)
        assert not late.done()
        if is_cancelled:
            assert late.cancel()
    assert np.array_equal(far.rows([4]), far.model[[4]])
    if is_cancelled:
        with refused(concurrent.futures.CancelledError, "cancelled"):
            late.wait()
    assert np.array_equal(out, np.full((1, 8), -1) if is_cancelled else far.model[[9]])


def test_a_reply_that_the_peer_diverts_is_on_the_socket_however_soon_it_is_sent(monkeypatch):
    """Real threads meet like this only if the peer is interrupted just after it has diverted."""
    stream = types.SimpleNamespace(state=mailbox.POSTED, spinner=None)

    def divert_and_be_overtaken(stream, old, new):
        stream.state = mailbox.OPEN
        return True

    monkeypatch.setattr(mailbox, "spins", lambda *_: False)
    monkeypatch.setattr(mailbox, "state_after", lambda stream, _: stream.state)
    monkeypatch.setattr(mailbox, "change", divert_and_be_overtaken)
    assert not mailbox.is_answered(stream, 0)


def test_each_notification_arrives_once_and_in_order(far):
    """The owner's pipe fills, so some are answered at once, some late, and some declined."""
    sent = [bytes([size % 251]) * size for size in [0, 1, 9, 4079, 4080, 4081] * 20]
    for message in sent:
        far.peer.scatter("table", [0], far.model[[len(message) % 7]], notify=message).wait()
    with far.owner.stopped():
        late = far.peer.scatter("table", [0], far.model[[9]], notify=b"late")
        assert not late.done()
    late.wait()
    assert far.owner.get("agent.notifications()") == [*sent, b"late"]
    far.owner.run("from rowlane._transfer import limits; limits.MAX_WAITING_NOTIFICATIONS = 0")
    far.owner.run("agent.notifications()")  # which looks at the limits again
    with refused(BlockingIOError, "the notification is refused"):
        far.peer.scatter("table", [0], far.model[[9]], notify=b"").wait()


@NOT_MAPPED
def test_python_serves_what_the_lanes_pass_on(far, tmp_path):
    far.owner.run("(tracing := rl.trace.record(path)).__enter__()", path=tmp_path / "trace")
    far.peer.scatter("table", [2, 3], far.model[[8, 9]]).wait()
    assert np.array_equal(far.rows([3, 2]), far.model[[9, 8]])
    far.owner.run("tracing.__exit__(None, None, None)")


def test_a_dead_owner_is_noticed(far):
    far.owner.kill()
    with refused(ConnectionError, "has died"):
        far.rows([0])
