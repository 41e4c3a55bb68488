"""python -m benchmarks.soak: transfers between a hub and 8 peers, which are killed along the way.

The hub and each peer read and write each other's regions, over shared memory and TCP, and check
every byte. The hub's threads, descriptors, mappings and memory must stay flat.
"""

import argparse
import contextlib
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np

import rowlane as rl
from rowlane._progress import progress

PEERS, ROWS, WIDTH = 8, 4096, 32
REGIONS = "mapped", "registered"
MEMORY_SLACK = 32 << 20


def contents(seed, rows):
    return (rows[:, None] * WIDTH + np.arange(WIDTH)) * (2 * seed + 1)


def offer(agent, seed):
    """Each region has rows that never change, and then as many for each writer."""
    shape = (ROWS * (PEERS + 1), WIDTH)
    tables = agent.empty("mapped", shape, "int64", writable=True), np.zeros(shape, np.int64)
    agent.register("registered", tables[1], writable=True)
    for table in tables:
        table[:ROWS] = contents(seed, np.arange(ROWS))


def exchange(peers, seed, slot, rng):
    """Three checked transfers of 1 to 4,096 rows, each over any transport."""
    region, rows = rng.choice(REGIONS), rng.permutation(ROWS)[: int(ROWS ** rng.random()) + 1]
    reader, writer, checker = (peers[index] for index in rng.integers(len(peers), size=3))
    values, out = rng.integers(2**62, size=(len(rows), WIDTH)), np.empty((2, len(rows), WIDTH), int)
    own = rows + ROWS * (slot + 1)
    events = [reader.gather(region, rows, out=out[0]), writer.scatter(region, own, values)]
    events.append(checker.gather(region, own, out=out[1], after=events[1:], notify=b"checked"))
    failures = []
    for event in events:
        try:
            event.wait()
        except ConnectionError as error:
            failures.append(error)
    if failures:
        raise failures[0]
    assert np.array_equal(out, [contents(seed, rows), values])
    return len(events)


def connect(agent, ticket):
    return [agent.connect(ticket, via=via) for via in ("shm", "tcp")]


def be_peer(pipe, hub_ticket, seed, slot, finished):
    with rl.Agent() as agent:
        offer(agent, seed)
        peers, rng = connect(agent, hub_ticket), np.random.default_rng(seed)
        pipe.send(agent.ticket())
        while True:
            finished[slot] += exchange(peers, 0, slot, rng)
            agent.notifications()


class Hub:
    def __init__(self, agent):
        self.agent, self.rng, self.seeds = agent, np.random.default_rng(0), 0
        self.context = multiprocessing.get_context("fork")
        self.finished, self.members = self.context.RawArray("q", PEERS + 1), {}
        offer(agent, 0)
        own = connect(agent, agent.ticket())
        for _ in range(40):  # loads every kernel, for the peers too
            exchange(own, 0, 0, self.rng)
        for peer in own:
            peer.close()

    def start(self, slot):
        self.seeds += 1
        ours, theirs = self.context.Pipe()
        arguments = theirs, self.agent.ticket(), self.seeds, slot, self.finished
        process = self.context.Process(target=be_peer, args=arguments, daemon=True)
        process.start()
        theirs.close()
        with ours:
            self.members[slot] = process, connect(self.agent, ours.recv()), self.seeds

    def turn(self, slot):
        _, peers, seed = self.members[slot]
        self.finished[PEERS] += exchange(peers, seed, 0, self.rng)
        assert set(self.agent.notifications()) <= {b"checked"}

    def kill(self, slot):
        """In the middle of its transfers and the hub's. Its peers are never closed."""
        process = self.members[slot][0]
        with rl.Queue() as killer, contextlib.suppress(ConnectionError):
            killer.submit(time.sleep, self.rng.random() / 200)
            killer.submit(process.kill)
            while True:
                self.turn(slot)
        process.join()
        assert process.exitcode == -signal.SIGKILL, "a peer failed a check"
        process.close()


def usage():
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return {
        "threads": int(status["Threads"]),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "mappings": Path("/proc/self/maps").read_text().count("memfd:rowlane"),
        "memory": resident - 1024 * int(status["RssShmem"].split()[0]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transfers", type=int, default=100_000)
    parser.add_argument("--kills", type=int, default=200)
    options, samples = parser.parse_args(), []
    with rl.Agent() as agent, progress("Soaking", options.kills) as advance:
        hub = Hub(agent)
        for slot in range(PEERS):
            hub.start(slot)
        for kills in range(1, options.kills + 1):
            for slot in range(PEERS):
                hub.turn(slot)
            while sum(hub.finished) < options.transfers * kills / options.kills:
                hub.turn(hub.rng.integers(PEERS))
            samples.append(usage())
            hub.kill(slot := int(hub.rng.integers(PEERS)))
            hub.start(slot)
            advance(1)
        for slot in range(PEERS):
            hub.kill(slot)
    print(f"{sum(hub.finished):,} transfers checked, and {options.kills} peers killed.")
    third, is_flat = max(len(samples) // 3, 1), True
    # What a live peer holds varies a little. A leak would add at least one for each kill.
    slack = {"memory": MEMORY_SLACK} | dict.fromkeys(["threads", "descriptors", "mappings"], 20)
    for name in samples[0]:
        early, late = (
            max(one[name] for one in part) for part in (samples[:third], samples[-third:])
        )
        print(f"{name:12} at most {early:13,} in the first third, and {late:13,} in the last")
        is_flat &= late <= early + slack[name]
    return 0 if is_flat else 1


if __name__ == "__main__":
    sys.exit(main())
