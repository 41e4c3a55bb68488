"""The other process of the transfer suites, and a client of NIXL's API that reads from it."""

import contextlib
import importlib.util
import multiprocessing
import os
import signal
import sys
import time

import numpy as np

import rowlane as rl
from rowlane._progress import progress

TABLE_BYTES = 256 << 20
WHEEL, OURS = "nixl", "rowlane.nixl"
# The wheel's fastest settings that we found. Without error handling it cannot notice a dead peer.
WHEEL_SETTINGS = {
    "shm": "NET_DEVICES=lo",
    "tcp": "NET_DEVICES=lo,TLS=tcp,TCP_TX_SEG_SIZE=256k,TCP_RX_SEG_SIZE=256k",
}


def has_wheel() -> bool:
    os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
    if importlib.util.find_spec(WHEEL) is None:
        print("NIXL is left out: it is not installed", file=sys.stderr)
        return False
    return True


def new_table() -> np.ndarray:
    """Every word differs, so that a misplaced block shows."""
    return np.arange(TABLE_BYTES // 8).view(np.uint8)


@contextlib.contextmanager
def running(serve, *arguments):
    """Yields a process that runs `serve(pipe, *arguments)`, and the first thing that it sends."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=(theirs, *arguments), daemon=True)
    process.start()
    theirs.close()
    process.pipe = ours
    try:
        yield process, ours.recv()
    finally:
        process.kill()
        process.join()


def serve_rowlane(pipe, runs_python=False):
    with rl.Agent() as agent:
        mapped, registered = agent.empty("mapped", TABLE_BYTES, "uint8", writable=True), new_table()
        mapped[:] = registered
        agent.register("registered", registered, writable=True)
        pipe.send(agent.ticket())
        while runs_python:
            sum(range(100))
        pipe.recv()


def nixl_agent(package, name, via, *, progresses, has_telemetry=False):
    nixl = importlib.import_module(package)
    config = nixl.nixl_agent_config(progresses, capture_telemetry=has_telemetry, backends=[])
    agent = nixl.nixl_agent(name, config)
    agent.create_backend(
        "UCX", {"engine_config": WHEEL_SETTINGS[via], "ucx_error_handling_mode": "none"}
    )
    return agent


def serve_nixl(pipe, package, via):
    agent, table = nixl_agent(package, "owner", via, progresses=True), new_table()
    agent.register_memory([(table.ctypes.data, table.nbytes, 0, "")], "DRAM")
    pipe.send((agent.get_agent_metadata(), table.ctypes.data))
    while pipe.recv():
        pipe.send(agent.get_new_notifs().get("reader", []))


class NixlClient:
    """The owner is stopped between turns, since the wheel's progress thread spins a core."""

    def __init__(self, stack, package, via, buffer, *, has_telemetry=False):
        self._process, (metadata, self.remote) = stack.enter_context(
            running(serve_nixl, package, via)
        )
        self.agent = nixl_agent(
            package, "reader", via, progresses=False, has_telemetry=has_telemetry
        )
        self._has_telemetry = has_telemetry
        self._buffer, self.local = buffer, buffer.ctypes.data
        self.agent.register_memory([(self.local, buffer.nbytes, 0, "")], "DRAM")
        self.agent.add_remote_agent(metadata)
        self.agent.make_connection("owner")
        self.mover("READ", 8, np.zeros(1, np.int32))()
        stop(self._process)

    def prepare(self, size):
        """Both tables as blocks of `size`, in the strided form."""
        return [
            self.agent.prep_xfer_dlist(
                name, np.array([[base, size, 0, size, TABLE_BYTES // size]]), "DRAM"
            )
            for name, base in (("", self.local), ("owner", self.remote))
        ]

    def mover(self, operation, size, indices, at=None, message=b""):
        """A function that takes a transfer from index arrays to its end."""
        agent, (near, far) = self.agent, self.prepare(size)
        at = np.arange(len(indices), dtype=np.int32) if at is None else at

        def move():
            handle = agent.make_prepped_xfer(operation, near, at, far, indices, message)
            state = agent.transfer(handle)
            while state == "PROC":
                state = agent.check_xfer_state(handle)
            assert state == "DONE"
            if self._has_telemetry:
                assert agent.get_xfer_telemetry(handle).totalBytes == size * len(at)
            agent.release_xfer_handle(handle)

        return move

    def reposter(self, operation, size, indices, message=b""):
        """As `mover`, for a transfer that is made once and posted again and again."""
        agent, (near, far) = self.agent, self.prepare(size)
        at = np.arange(len(indices), dtype=np.int32)
        handle = agent.make_prepped_xfer(operation, near, at, far, indices, message)

        def move():
            state = agent.transfer(handle)
            while state == "PROC":
                state = agent.check_xfer_state(handle)
            assert state == "DONE"

        return move

    def awake(self):
        return awake(self._process)

    @contextlib.contextmanager
    def awake_to_hear(self, messages):
        """Afterwards, the owner must collect just the notifications in that list."""
        with self.awake():
            yield
            heard, deadline = [], time.monotonic() + 10
            while len(heard) < len(messages) and time.monotonic() < deadline:
                self._process.pipe.send(True)
                heard += self._process.pipe.recv()
            assert heard == messages
            messages.clear()


def stop(process):
    time.sleep(0.002)  # an owner that is stopped as it spins takes that for a crowded core
    os.kill(process.pid, signal.SIGSTOP)
    time.sleep(0.002)


@contextlib.contextmanager
def awake(process):
    os.kill(process.pid, signal.SIGCONT)
    time.sleep(0.002)
    try:
        yield
    finally:
        stop(process)


def take_turns_awake(contenders, rounds):
    """As `take_turns`, for (function, context) pairs. Entering the context is not timed."""
    seconds = {name: [] for name in contenders}
    with progress("Timing", rounds) as advance:
        for _ in range(rounds):
            for name, (run, context) in contenders.items():
                with context():
                    start = time.perf_counter()
                    run()
                    seconds[name].append(time.perf_counter() - start)
            advance(1)
    return seconds
