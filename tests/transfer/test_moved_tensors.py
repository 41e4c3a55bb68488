"""`share_memory_` frees a tensor's memory, even under a NumPy view of it."""

import threading

import pytest
import torch
from support import refused
from transfer.processes import LONG

import rowlane as rl


@pytest.mark.parametrize(("via", "is_ours"), [("shm", False), ("tcp", False), ("tcp", True)])
def test_a_region_whose_tensor_has_moved_is_refused(agent, via, is_ours):
    if is_ours:
        table = agent.empty("table", 64, torch.float32, writable=True).fill_(1)
    else:
        agent.register("table", table := torch.ones(64), writable=True)
    peer, rows = agent.connect(agent.ticket(), via=via), torch.zeros(1)
    for _ in range(3):
        assert peer.gather("table", [9], out=rows).result() == 1
    table.share_memory_().fill_(2)
    for event in peer.gather("table", [9], out=rows), peer.scatter("table", [9], rows):
        with refused(RuntimeError, "'table' has been .* moved as by share_memory_"):
            event.wait()
    agent.unregister("table")
    agent.register("table", table)
    assert peer.gather("table", [9], out=rows).result() == 2


@pytest.mark.parametrize("step", [1, 2])
def test_a_waiting_transfer_follows_its_buffer(agent, step):
    agent.register("table", torch.ones(64))
    peer, out, gate = agent.connect(agent.ticket()), torch.zeros(8)[::step], threading.Event()
    with rl.Queue() as queue:
        read = peer.gather("table", range(len(out)), out=out, after=[queue.submit(gate.wait, LONG)])
        out.share_memory_()
        gate.set()
    assert read.result().all()
