"""Other processes that run what a test sends them. Forking one template makes each take 10 ms."""

import atexit
import contextlib
import functools
import importlib
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
import traceback
from multiprocessing.connection import Connection

import numpy as np

import rowlane as rl
from rowlane._transfer.transports.control_page import USES

LONG = 60


class Process:
    """Has `np`, `rl` and, unless it is bare, an `agent`."""

    def __init__(self, *, bare=False):
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(_template(), [b"\0"], [theirs.fileno()])
        self._pipe = Connection(ours.detach())
        self.pid = self._pipe.recv()
        if not bare:
            self.ticket = self.run("agent = rl.Agent()", "agent.ticket()")

    def start(self, statements="", expression="None", **values):
        self._pipe.send((textwrap.dedent(statements), expression, values))

    def has_finished(self, timeout=0):
        return self._pipe.poll(timeout)

    def finish(self):
        assert self.has_finished(3 * LONG)
        failure, value = self._pipe.recv()
        assert failure is None, failure
        return value

    def run(self, statements="", expression="None", **values):
        self.start(statements, expression, **values)
        return self.finish()

    def get(self, expression, **values):
        return self.run("", expression, **values)

    @contextlib.contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.signal(signal.SIGCONT)

    def stop(self):
        self.signal(signal.SIGSTOP)
        until(lambda: self._states() == {"T"})

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, number)

    def kill(self):
        if not self._pipe.closed:
            self.signal(signal.SIGKILL)
            self._pipe.close()
            until(lambda: not self._states())

    def _states(self):
        states = set()
        with contextlib.suppress(OSError):
            for thread in os.listdir(f"/proc/{self.pid}/task"):
                with (
                    contextlib.suppress(OSError),
                    open(f"/proc/{self.pid}/task/{thread}/stat") as f,
                ):
                    states.add(f.read().rpartition(") ")[2][:1])
        return states


def until(condition):
    deadline = time.monotonic() + LONG
    while not (outcome := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return outcome


def resources():
    """This process's threads, descriptors and shared mappings."""
    with open("/proc/self/maps") as maps:
        mappings = maps.read().count("memfd:rowlane")
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), mappings


def in_flight(agent):
    """How many transfers of other agents are using an agent's regions."""
    sessions = agent._owner.plane.sessions
    pages = [session._page for session in sessions]
    mapped = sum(int(page.words[USES]) % 2 for page in pages if page)
    in_pollers = sum(session.guest.uses % 2 for session in sessions)
    return mapped + in_pollers + sum(map(bool, agent._owner.regions._in_flight.copy().values()))


@functools.cache
def _template():
    _use_every_kernel()  # here first, so that the template finds them in the cache
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, __file__, str(theirs.fileno())], pass_fds=[theirs.fileno()]
        )
    atexit.register(process.wait)
    atexit.register(ours.close)
    return ours


def _use_every_kernel():
    with rl.Agent() as agent:
        table = agent.empty("table", (16, 1), "uint8")
        peer = agent.connect(agent.ticket())
        for _ in range(2):
            peer.gather("table", list(range(16)), out=table.copy()).wait()


def _obey(pipe):
    names = {"np": np, "rl": rl, "os": os, "time": time, "resources": resources}
    names["in_flight"] = in_flight
    pipe.send(os.getpid())
    while True:
        statements, expression, values = pipe.recv()
        names.update(values)
        try:
            exec(statements, names)
            pipe.send((None, eval(expression, names)))
        except Exception:
            pipe.send((traceback.format_exc(), None))


def _fork_on_demand(requests):
    _use_every_kernel()
    importlib.import_module("rowlane.nixl")
    with contextlib.suppress(ImportError):
        importlib.import_module("nixl._bindings")  # which takes seconds
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(requests, 1, 1)[1]:
        if os.fork() == 0:
            try:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                signal.signal(signal.SIGINT, signal.default_int_handler)
                _obey(Connection(descriptors[0]))
            finally:
                os._exit(0)
        os.close(descriptors[0])


if __name__ == "__main__":
    _fork_on_demand(socket.socket(fileno=int(sys.argv[1])))
