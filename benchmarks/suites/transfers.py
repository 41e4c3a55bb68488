"""Random blocks of another process's table, against the NIXL wheel on the same transport."""

import contextlib
import functools
from typing import NamedTuple

import numpy as np

import rowlane as rl
from benchmarks import owners
from benchmarks.owners import TABLE_BYTES
from benchmarks.results import duration, ratio
from rowlane._bench.timing import take_turns

MAX_ROUNDS, TRIPS = 5, 500
WAYS = {
    "mapped": ("shm", "mapped"),
    "registered": ("shm", "registered"),
    "tcp": ("tcp", "registered"),
}


class Case(NamedTuple):
    size: int
    count: int
    repeats: int = 1


CASES = {
    "256B": Case(256, 262_144),
    "4KiB": Case(4096, 65_536),
    "256MiB": Case(TABLE_BYTES, 1),
    "one_4KiB": Case(4096, 1, TRIPS),
}


def repeated(move, times):
    def run():
        for _ in range(times):
            move()

    return run


def rowlane_mover(peer, region, operation, size, indices, buffer):
    """Both libraries index a list of all blocks that was prepared beforehand."""
    blocks = rl.Descriptors([(0, size, size, TABLE_BYTES // size)])
    if operation == "READ":
        return lambda: peer.read(region, blocks[indices], out=buffer).wait()
    return lambda: peer.write(region, blocks[indices], buffer).wait()


def check(contenders, readers, operation, buffer, expected):
    """Also the warm-up. A write is checked by reading it back, first with other bytes."""
    chosen = buffer[: len(expected)]
    for name, (move, context) in contenders.items():
        with context():
            for content in [expected] if operation == "READ" else [~expected, expected]:
                if operation == "WRITE":
                    chosen[:] = content
                    move()
                chosen.fill(1)
                readers[name][0]()
                assert np.array_equal(chosen, content), name


def run(preset):
    table, buffer = owners.new_table(), np.ones(TABLE_BYTES, np.uint8)
    with contextlib.ExitStack() as stack:
        _, ticket = stack.enter_context(owners.running(owners.serve_rowlane))
        agent = stack.enter_context(rl.Agent())
        peers = {via: agent.connect(ticket, via=via) for via in ("shm", "tcp")}
        wheels = {
            f"nixl_{via}": owners.NixlClient(stack, owners.WHEEL, via, buffer)
            for via in (peers if owners.has_wheel() else ())
        }

        def contenders(operation, case, indices):
            ours = {
                way: rowlane_mover(peers[via], region, operation, case.size, indices, buffer)
                for way, (via, region) in WAYS.items()
            }
            return {
                way: (repeated(move, case.repeats), contextlib.nullcontext)
                for way, move in ours.items()
            } | {
                name: (repeated(one.mover(operation, case.size, indices), case.repeats), one.awake)
                for name, one in wheels.items()
            }

        for label, case in CASES.items():
            rng = np.random.default_rng(0)
            indices = rng.permutation(TABLE_BYTES // case.size)[: case.count].astype(np.int32)
            expected = table.reshape(-1, case.size)[indices].ravel()
            readers = contenders("READ", case, indices)
            for operation in "READ", "WRITE":
                movers = contenders(operation, case, indices)
                check(movers, readers, operation, buffer, expected)
                seconds = owners.take_turns_awake(movers, min(preset.rounds, MAX_ROUNDS))
                yield from results(f"transfer.{operation.lower()}.{label}", seconds, case.repeats)
    yield from against_local_gather(preset, table, buffer)


def results(name, seconds, repeats):
    for contender, times in seconds.items():
        yield duration(f"{name}.{contender}", [time / repeats for time in times], "us")
    for way, (via, _) in WAYS.items():
        if wheel := seconds.get(f"nixl_{via}"):
            yield ratio(f"{name}.{way}.against_nixl", wheel, seconds[way])


def serve_rows(pipe, size):
    with rl.Agent() as agent:
        agent.empty("rows", (TABLE_BYTES // size, size), "uint8").ravel()[:] = owners.new_table()
        pipe.send(agent.ticket())
        pipe.recv()


def against_local_gather(preset, table, buffer, size=4096):
    rows, out = table.reshape(-1, size), buffer.reshape(-1, size)
    indices = np.random.default_rng(0).permutation(len(rows))
    with owners.running(serve_rows, size) as (_, ticket), rl.Agent() as agent:
        peer = agent.connect(ticket)
        gathers = {
            "mapped": lambda: peer.gather("rows", indices, out=out).wait(),
            "local": functools.partial(rl.gather, rows, indices, out=out),
        }
        for gather in gathers.values():
            out.fill(1)
            gather()
            assert np.array_equal(out, rows[indices])
        seconds = take_turns(gathers, preset.rounds)
    for name, times in seconds.items():
        yield duration(f"transfer.gather.4KiB.{name}", times, "us")
    yield ratio("transfer.gather.4KiB.mapped.against_local", seconds["local"], seconds["mapped"])
