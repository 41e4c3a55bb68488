"""Calls that finalizers make in the midst of others."""

import gc
import threading
import weakref

import numpy as np
import pytest
import torch
from support import ROOT, refused
from transfer.processes import until

from rowlane import nixl
from rowlane.nixl import _memory, _polling


class Finalized:
    def __init__(self, finalize):
        self.finalize, self.cycle, self.memory = finalize, self, np.zeros(8, np.uint8)

    def __del__(self):
        self.finalize(self)


@pytest.fixture
def agent():
    return nixl.nixl_agent("agent")


def collect_within(monkeypatch, owner, name):
    """The next call of a function begins with a garbage collection."""

    def collecting(*arguments, **options):
        setattr(owner, name, function)
        gc.collect(0)
        return function(*arguments, **options)

    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, collecting)


@pytest.fixture(autouse=True)
def no_other_collection():
    gc.disable()
    yield
    gc.enable()


def test_every_call_works_under_every_lock_and_on_every_thread(spawn):
    start = "import sys; sys.path.append(folder); from nixl_api import interrupted"
    modules = spawn(bare=True).run(start, "interrupted.run()", folder=str(ROOT / "tests"))
    assert modules >= {
        *(f"nixl._{name}" for name in ("agent", "files", "memory", "remotes")),
        *(f"_transfer.{name}" for name in ("agent", "finalizers", "peer_queue", "regions")),
        *(f"_transfer.serving.{name}" for name in ("grants", "inbox", "plane", "session")),
        *(f"_queue.{name}" for name in ("event", "queue", "workers")),
    }


def test_a_late_deregistration_keeps_its_memory_and_logs_a_failure(agent, monkeypatch, caplog):
    def deregister_twice(finalized):
        alive.append(weakref.ref(finalized.memory))  # an earlier one would have been cleared
        agent.deregister_memory(descs)
        agent.deregister_memory(descs)

    def without(*rows):
        assert alive[0]() is not None
        return plain(*rows)

    alive, plain = [], _memory._without
    start = Finalized(deregister_twice).memory.ctypes.data
    descs = agent.register_memory([(start, 8, 0, "")], "DRAM")
    monkeypatch.setattr(_memory, "_without", without)
    collect_within(monkeypatch, _memory, "ranges_of")
    agent.register_memory(torch.ones(1))
    assert not agent.check_remote_metadata("agent", descs.trim())
    assert ["is not registered" in one.getMessage() for one in caplog.records] == [True]
    until(lambda: (gc.collect(1), alive[0]())[1] is None)


def test_a_finalizer_cannot_poll_for_ever_for_the_transfer_that_it_interrupts(agent, monkeypatch):
    def poll(_):
        with refused(nixl.nixlNotAllowedError, "a finalizer has polled"):
            while True:
                agent.check_xfer_state(handle)
        gave_up.set()

    near, far = (agent.register_memory(one) for one in (torch.zeros(4), torch.ones(4)))
    handle = agent.initialize_xfer("READ", near.trim(), far.trim(), "agent")
    gave_up, is_posted = threading.Event(), threading.Event()
    monkeypatch.setattr(_polling, "FINALIZER_SECONDS", 0.02)
    Finalized(lambda self: is_posted.wait() and poll(self))
    collect_within(monkeypatch, _memory.Registrations, "hold")
    agent.transfer(handle)
    is_posted.set()
    until(lambda: agent.check_xfer_state(handle) == "DONE")
    assert (gave_up.is_set(), near._tensors[0].sum()) == (True, 4)
