"""A program whose threads are interrupted, as by a garbage collection, with every kind of call."""

import itertools
import linecache
import logging
import sys
import tempfile
import threading
import time
import traceback

import numpy as np

from rowlane import nixl
from rowlane._transfer import finalizers

CELLS = 4096


def is_in_a_block(frame):
    """Every lock is taken by `with`."""
    before = linecache.getline(frame.f_code.co_filename, frame.f_lineno - 1)
    return before.lstrip().startswith("with ")


class Interrupter:
    """Calls `finalize` once at each chosen line of rowlane, on whichever thread gets there."""

    def __init__(self, is_chosen):
        self.finalize, self.places, self.faults = None, {}, []
        self._is_chosen = is_chosen

    def __call__(self, frame, event, _):
        module = frame.f_globals.get("__name__", "")
        if not module.startswith(("rowlane.nixl", "rowlane._transfer", "rowlane._queue")):
            return None
        place, finalize = (module, frame.f_lineno), self.finalize
        if finalize and event == "line" and place not in self.places and self._is_chosen(frame):
            self.places[place] = False
            try:
                finalize()
            except Exception:
                self.faults.append(traceback.format_exc())
            self.places[place] = True
        return self


def cells(agent, array, *numbers):
    return agent.get_reg_descs([(array.ctypes.data + one, 1, 0, "") for one in numbers], "DRAM")


def finish(agent, handle):
    while agent.check_xfer_state(handle) == "PROC":
        pass


def run(is_chosen=is_in_a_block):
    """Returns the modules in which it was interrupted."""
    finalizers.WAIT_SECONDS, interrupter = 0.002, Interrupter(is_chosen)
    logging.getLogger("rowlane").addFilter(interrupter.faults.append)
    threading.settrace(interrupter)
    agent = nixl.nixl_agent("agent", instantiate_all=True)
    owner, passer, other = map(nixl.nixl_agent, ["owner", "passer", "other"])
    (old, new, near), far = np.zeros((3, CELLS), np.uint8), np.ones(CELLS, np.uint8)
    ours = agent.register_memory([(near.ctypes.data, CELLS, 0, "")], "DRAM")
    theirs = owner.register_memory([(far.ctypes.data, CELLS, 0, "")], "DRAM")
    agent.register_memory(cells(agent, old, *range(CELLS)))
    agent.add_remote_agent(owner.get_agent_metadata())
    lists = [
        agent.prep_xfer_dlist(name, np.array([[descs[0][0], 1, 0, 1, CELLS]]), "DRAM")
        for name, descs in (("", ours), ("owner", theirs))
    ]
    numbers, handles, file = itertools.count(1), {}, tempfile.TemporaryFile()  # noqa: SIM115

    def read(number, message):
        handle = agent.make_prepped_xfer("READ", lists[0], [number], lists[1], [number], message)
        agent.transfer(handle)
        return handle

    def use(stranger):
        agent.deregister_memory(agent.register_memory([(0, 8, file.fileno(), "")], "FILE"))
        agent.add_remote_agent(stranger.get_agent_metadata())
        agent.remove_remote_agent(stranger.name)
        agent.make_connection("owner")
        assert agent.check_remote_metadata("owner", theirs.trim())
        assert not owner.check_remote_xfer_done("agent", b"never")

    def finalize():
        number = next(numbers)
        agent.deregister_memory(cells(agent, old, number))
        agent.register_memory(cells(agent, new, number))
        agent.send_notif("owner", f"sent {number}")
        agent.send_notif("agent", f"own {number}")
        agent.update_notifs()
        use(passer)
        handles[number] = read(number, f"read {number}")

    for _ in range(4):  # so that nothing is compiled line by line
        finish(agent, read(0, b"other"))
    interrupter.finalize = finalize
    sys.settrace(interrupter)
    owner.deregister_memory(owner.register_memory(cells(owner, far, 0)))
    use(other)
    agent.release_xfer_handle(read(0, b""))
    agent.send_notif("owner", b"other" * 1000)
    finish(agent, read(0, b"other"))
    finish(agent, read(0, b"other" * 1000))
    agent.update_notifs()
    sys.settrace(None)
    interrupter.finalize = None
    while not all(interrupter.places.copy().values()):
        time.sleep(0.001)

    assert not interrupter.faults, interrupter.faults[0]
    done = sorted(handles)
    registered = set(agent.get_agent_metadata() and agent._memory.rows[:, 0].tolist())
    assert [one for one in range(CELLS) if old.ctypes.data + one not in registered] == done
    assert [one for one in range(CELLS) if new.ctypes.data + one in registered] == done
    for handle in [*handles.values(), read(0, b"")]:
        finish(agent, handle)
    assert np.flatnonzero(near).tolist() == [0, *done]
    heard = agent.update_notifs()["agent"] + owner.update_notifs()["agent"]
    said = [f"{word} {number}".encode() for word in ("sent", "own", "read") for number in done]
    assert sorted(one for one in heard if not one.startswith(b"other")) == sorted(said)
    assert not agent.check_remote_metadata("passer")
    assert not interrupter.faults, interrupter.faults[0]
    return {module.removeprefix("rowlane.") for module, _ in interrupter.places}
