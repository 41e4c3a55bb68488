"""Packing on two ranks against one, and reading sharded rows against local ones.

Every rank has one thread. Functions that take no preset run on the ranks.
"""

import collections
import contextlib
import os
import socket
import sys
import time
from pathlib import Path

import numpy as np
import torch.distributed as dist

import rowlane as rl
from benchmarks import data, hosts
from benchmarks.launcher import Launcher, join_group
from benchmarks.results import Result, duration, rate, ratio
from benchmarks.suites.packing import assert_same
from rowlane._bench.clicks import FEATURES
from rowlane._bench.timing import take_turns
from rowlane._dataset.cache import cached_packs, clear_cache
from rowlane._records.layout import RECORDS
from rowlane.distributed._sharded import ROWS_A_REQUEST

BATCH_SIZE = 4096
TAKES = (1, 1000), (16_384, 100)
"""Records in a take, and how often it is repeated."""
WITH_VOCABULARIES = FEATURES | {"ids": rl.stack([rl.vocab(f"c{number}") for number in range(26)])}


def run(preset):
    path = data.clicks_parquet(preset.rows)
    with Launcher(__name__) as launcher:
        yield from compare_packing(launcher, "clicks", path, FEATURES, preset.rounds)
        yield from compare_packing(launcher, "vocabularies", path, WITH_VOCABULARIES, 3)
        yield from compare_reading(launcher, "shm", path, preset, None)
        yield from confirming(launcher, "file", None)
        if not hosts.can_make_hosts():
            print("TCP is left out: network namespaces need Linux and root", file=sys.stderr)
            return
        with hosts.two_hosts() as pair:
            yield from compare_reading(launcher, "tcp", path, preset, pair)
            yield from costs(launcher, path, pair)
            yield from confirming(launcher, "tcp", [pair[0]] * 2)
        with hosts.two_hosts("cubic") as pair:  # Linux's default, which unlike BBR sets no timers
            yield from compare_reading(launcher, "tcp_cubic", path, preset, pair, with_floor=True)


def compare_packing(launcher, name, path, features, rounds):
    seconds, _ = launcher.run("time_packing", 2, path, features, rounds)
    for placement in "local", "sharded":
        yield ratio(f"ranks.pack.{name}.{placement}.speedup", seconds["alone"], seconds[placement])
    yield from (duration(f"ranks.pack.{name}.{who}", times) for who, times in seconds.items())


def compare_reading(launcher, via, path, preset, pair, *, with_floor=False):
    """A floor needs a sender that does not pace, or its waits would count as work."""
    seconds, _ = launcher.run("time_reading", 2, path, preset.rounds, with_floor, hosts=pair)
    yield ratio(f"ranks.read.{via}.sharded_over_local", seconds["local"], seconds["sharded"])
    if with_floor:
        least = np.add(seconds["local"], seconds["bytes_alone"]).tolist()
        yield ratio(f"ranks.read.{via}.ceiling", seconds["local"], least)
    for placement, times in seconds.items():
        yield rate(f"ranks.read.{via}.{placement}", preset.rows, times)


def costs(launcher, path, pair):
    """What a message and a record cost the two hosts together, from a short and a long take."""
    short, long = np.sum(launcher.run("measure_takes", 2, path, hosts=pair), axis=0)
    a_record = (long - short) / (TAKES[1][0] - TAKES[0][0])
    for name, (seconds, size) in (("message", short), ("record", a_record)):
        yield Result(f"ranks.cost.{name}.cpu", seconds * 1e6, "us", higher_is_better=False)
        yield Result(f"ranks.cost.{name}.bytes", size, "bytes", higher_is_better=False)


def confirming(launcher, store, host):
    """What it adds to an epoch that two ranks of one host confirm it, against ranks as given."""
    seconds, _ = launcher.run("time_confirming", 2, hosts=host)
    added = np.median(np.subtract(seconds["found"], seconds["given"]))
    yield Result(f"ranks.confirm.{store}", added * 1e3, "ms", higher_is_better=False)


def prepare():
    """Nothing but the imports."""


def together(work):
    """The time of a turn is then that of the slower rank."""
    return lambda: (work(), dist.barrier())


def time_packing(path, features, rounds):
    rank, contents = join_group(), set()

    def alone():
        if rank == 0:
            rl.open(path).pack(features)

    def on_both(placement):
        rl.distributed.pack(rl.open(path), features, placement=placement).close()

    turns = {
        "alone": alone,
        "local": lambda: on_both("local"),
        "sharded": lambda: on_both("sharded"),
    }

    def clear():
        if rank == 0:
            contents.update(hash(pack.read_bytes()) for pack in cached_packs())
            clear_cache()

    contenders = {}
    for name, turn in turns.items():
        contenders |= {f"before {name}": together(clear), name: together(turn)}
    seconds = take_turns(contenders, rounds)
    together(clear)()
    assert len(contents) == (rank == 0), "the packs differ"
    return {name: seconds[name] for name in turns}


def time_reading(path, rounds, with_floor):
    join_group()
    local = rl.distributed.pack(rl.open(path), FEATURES)
    with rl.distributed.pack(rl.open(path), FEATURES, placement="sharded") as sharded:
        loaders = {"local": rl.Loader(local, BATCH_SIZE), "sharded": rl.Loader(sharded, BATCH_SIZE)}
        for ours, theirs in zip(*loaders.values(), strict=True):
            assert_same(ours, theirs)
        epochs = {
            name: together(lambda loader=loader: collections.deque(loader, maxlen=1))
            for name, loader in loaders.items()
        }
        with contextlib.ExitStack() as stack:
            if with_floor:
                link, size = stack.enter_context(plain_link()), sharded._store.record_bytes
                epochs["bytes_alone"] = together(lambda: trade_an_epoch(link, len(local), size))
            return take_turns(epochs, rounds, warm_each_turn=True)


def plain_link():
    """A socket between the two ranks, which never blocks."""
    address, ports = os.environ["MASTER_ADDR"], [None]
    if dist.get_rank() == 0:
        with socket.create_server((address, 0)) as listener:
            dist.broadcast_object_list([listener.getsockname()[1]])
            link = listener.accept()[0]
    else:
        dist.broadcast_object_list(ports)
        link = socket.create_connection((address, *ports))
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    link.setblocking(False)
    return link


def trade_an_epoch(link, rows, record_bytes):
    """As many bytes as an epoch's requests and replies, with no other work and no thread woken."""
    outgoing, incoming = (memoryview(bytearray(ROWS_A_REQUEST * record_bytes)) for _ in range(2))
    for _ in range(rows // 2 // ROWS_A_REQUEST):
        for size in ROWS_A_REQUEST // 2 * 8, ROWS_A_REQUEST // 2 * record_bytes:
            sent = received = 0
            while min(sent, received) < size:
                with contextlib.suppress(BlockingIOError):
                    sent += link.send(outgoing[sent:size]) if sent < size else 0
                with contextlib.suppress(BlockingIOError):
                    received += link.recv_into(incoming[received:size]) if received < size else 0


def time_confirming():
    rank, rows = join_group(), rl.open({"i": np.arange(200_000)}).pack(["i"])
    given = rl.Loader(rows, BATCH_SIZE, rank=rank, world_size=2)
    loaders = {"found": rl.Loader(rows, BATCH_SIZE), "given": given}
    for ours, theirs in zip(*loaders.values(), strict=True):
        assert_same(ours, theirs)
    return take_turns(
        {name: together(lambda one=one: list(one)) for name, one in loaders.items()}, 99
    )


def measure_takes(path):
    """This rank's CPU seconds and sent bytes for a take, in which rank 0 reads from rank 1."""
    rank, results = join_group(), []
    with rl.distributed.pack(rl.open(path), FEATURES, placement="sharded") as rows:
        rng, remote = np.random.default_rng(0), (len(rows) * 3 // 5, len(rows))
        rows.take([0, -1])
        for records, count in TAKES:
            takes = rng.integers(*remote, (count, records)) if rank == 0 else ()
            out = np.empty((records, rows._store.layout[RECORDS].size), np.uint8)
            dist.barrier()
            before = spent()
            for indices in takes:
                rows._store.fetch(indices, out)
            dist.barrier()
            results.append((spent() - before) / count)
    return results


def spent():
    lines = map(str.split, Path("/proc/self/net/dev").read_text().splitlines())
    (link,) = (line for line in lines if line[0] == f"{os.environ['GLOO_SOCKET_IFNAME']}:")
    return np.array([time.process_time(), int(link[9])])
