"""What serving asks of transfers: lone small ones, and an owner that is busy with its own work."""

import contextlib
import functools

import numpy as np

import rowlane as rl
from benchmarks import owners
from benchmarks.owners import OURS, WHEEL
from benchmarks.results import duration, ratio
from benchmarks.suites.transfers import check, repeated, rowlane_mover

SMALL, LARGE, SMALL_TRIPS, LARGE_TRIPS, ROUNDS = 4096, 1 << 20, 2000, 200, 7
INDICES = np.array([77], np.int32)
OPERATIONS, PREPARED_ROUNDS = ("READ", "WRITE"), 21
FORMS = {
    "reposted": (owners.NixlClient.reposter, b""),
    "made": (owners.NixlClient.mover, b""),
    "reposted_notified": (owners.NixlClient.reposter, b"request-4711:1"),
    "made_notified": (owners.NixlClient.mover, b"request-4711:1"),
}


def run(preset):
    table = owners.new_table()
    yield from prepared(table, FORMS, has_telemetry=False)
    yield from prepared(table, {"as_vllm": FORMS["made_notified"]}, has_telemetry=True)
    yield from busy_owner(table)


def prepared(table, forms, *, has_telemetry):
    """Through NIXL's API on one host: a handle that is posted again, and a new one each time."""
    buffer, expected = np.ones(owners.TABLE_BYTES, np.uint8), table.reshape(-1, SMALL)[INDICES[0]]
    sent = []
    with contextlib.ExitStack() as stack:
        clients = {
            name: owners.NixlClient(stack, package, "shm", buffer, has_telemetry=has_telemetry)
            for name, package in [("rowlane", OURS), ("nixl", WHEEL)][: 1 + owners.has_wheel()]
        }

        def turn(client, move, message):
            def run():
                for _ in range(SMALL_TRIPS):
                    move()
                sent.extend(messages)

            messages = [message] * SMALL_TRIPS if message else []
            return run, functools.partial(client.awake_to_hear, sent)

        def contenders(form, operation, message):
            return {
                name: turn(one, form(one, operation, SMALL, INDICES, message=message), message)
                for name, one in clients.items()
            }

        for label, (form, message) in forms.items():
            for operation in OPERATIONS:
                movers = contenders(form, operation, message)
                check(movers, contenders(form, "READ", message), operation, buffer, expected)
                seconds = owners.take_turns_awake(movers, PREPARED_ROUNDS)
                name = f"small.{operation.lower()}.{label}"
                yield from durations(name, seconds, SMALL_TRIPS)
                if "nixl" in seconds:
                    yield ratio(f"{name}.against_nixl", seconds["nixl"], seconds["rowlane"])


def busy_owner(table):
    """1 MiB over TCP. The owner that runs Python is stopped between its turns."""
    buffer, expected = np.ones(LARGE, np.uint8), table.reshape(-1, LARGE)[INDICES[0]]
    with contextlib.ExitStack() as stack:
        agent, peers = stack.enter_context(rl.Agent()), {}
        for name in "idle", "busy":
            process, ticket = stack.enter_context(
                owners.running(owners.serve_rowlane, name == "busy")
            )
            peers[name] = agent.connect(ticket, via="tcp"), functools.partial(owners.awake, process)
            owners.stop(process)

        def contenders(operation):
            how = "registered", operation, LARGE, INDICES, buffer
            return {
                name: (repeated(rowlane_mover(peer, *how), LARGE_TRIPS), awake)
                for name, (peer, awake) in peers.items()
            }

        for operation in OPERATIONS:
            movers, name = contenders(operation), f"small.{operation.lower()}.1MiB"
            check(movers, contenders("READ"), operation, buffer, expected)
            seconds = owners.take_turns_awake(movers, ROUNDS)
            yield from durations(name, seconds, LARGE_TRIPS)
            yield ratio(f"{name}.busy_against_idle", seconds["idle"], seconds["busy"])


def durations(name, seconds, trips):
    for contender, times in seconds.items():
        yield duration(f"{name}.{contender}", [time / trips for time in times], "us")
