"""What every transport does alike, for every kind of region."""

import threading

import numpy as np
import pytest
import torch
from support import refused
from transfer.processes import LONG, Process

import rowlane as rl

OFFER = """
    for name in offered:
        agent.unregister(name)
    offered.clear()
    agent.notifications()

    def offer(name, values, writable=True):
        if storage == "mapped":
            table = agent.empty(name, values.shape, values.dtype, writable=writable)
        elif storage == "file":
            table = np.memmap(f"{folder}/{name}", values.dtype, "w+", shape=values.shape)
            agent.register(name, table.filename, writable=writable)
        else:
            agent.register(name, table := np.empty_like(values), writable=writable)
        table[:], offered[name] = values, table
"""


class Far:
    def __init__(self, process, peer, storage):
        self.process, self.peer, self.storage = process, peer, storage

    def offer(self, name, values, **options):
        self.process.run(
            "offer(name, values, **options)", name=name, values=values, options=options
        )
        return values

    def __getitem__(self, name):
        return self.process.get("np.array(offered[name])", name=name)


@pytest.fixture(scope="module")
def lasting_owner():
    process = Process()
    process.run("offered = {}")
    yield process
    process.kill()


@pytest.fixture(params=["mapped", "registered", "file"])
def far(request, lasting_owner, agent, via, tmp_path):
    if (via, request.param) == ("nixl", "file"):
        pytest.skip("files go over the TCP connection")
    lasting_owner.run(OFFER, storage=request.param, folder=str(tmp_path))
    return Far(lasting_owner, agent.connect(lasting_owner.ticket, via=via), request.param)


def noise(rng, nbytes):
    return np.frombuffer(bytearray(rng.bytes(nbytes)), np.uint8)


def positions(blocks):
    starts, sizes = np.array(blocks, np.int64).reshape(-1, 2).T
    return np.arange(sizes.sum()) + np.repeat(starts - (sizes.cumsum() - sizes), sizes)


def scattered(rng, total, count, room):
    """Shuffled blocks of all sizes, some empty and some adjacent, that do not overlap."""
    sizes = np.diff(np.sort([0, *rng.integers(total + 1, size=count - 1), total]))
    gaps = rng.integers(2, size=count) * ((room - total) // count)
    return rng.permutation(np.column_stack([(sizes + gaps).cumsum() - sizes, sizes]))


@pytest.fixture(
    scope="module",
    params=[
        (1, 1, 1),
        (5000, 3000, 40),
        (300_001, 3, 9000),
        (2 << 20, 9, 1),
        (9437187, 1500, 2100),
    ],
    ids=lambda case: str(case[0]),
)
def ranges(request):
    """Bytes in so many remote and local blocks, and what NumPy makes of moving them."""
    total, *counts = request.param
    rng, room = np.random.default_rng(total), total * 5 // 4
    remote, local, source = (noise(rng, room) for _ in range(3))
    descs, at = (scattered(rng, total, count, room) for count in counts)
    theirs, ours, read, written = positions(descs), positions(at), local.copy(), remote.copy()
    read[ours], written[theirs] = remote[theirs], source[ours]
    return (remote, local, source), (descs, at), (remote[theirs], read, written)


def test_byte_ranges_move_both_ways(far, ranges):
    (remote, local, source), (descs, at), (end_to_end, read, written) = ranges
    far.offer("bytes", remote)
    out = np.zeros_like(end_to_end)
    assert far.peer.read("bytes", rl.Descriptors(descs), out=out).result() is out
    assert np.array_equal(out, end_to_end)
    assert np.array_equal(far.peer.read("bytes", descs, out=local.copy(), at=at).result(), read)
    far.peer.write("bytes", descs, source, at=at).wait()
    assert np.array_equal(far["bytes"], written)


def test_strided_rows_may_overlap_repeat_and_be_empty(far):
    table = far.offer("bytes", noise(np.random.default_rng(0), 70_000))
    runs = [
        (5, 3, 7, 9000),
        (9, 0, 1, 5),
        (0, 4, 0, 3),
        (7, 1, 1, 0),
        (2, 10, 10, 50),
        (1, 8, 3, 9),
    ]
    blocks = [(start + n * step, size) for start, size, step, count in runs for n in range(count)]
    out = np.empty(len(positions(blocks)), np.uint8)
    assert np.array_equal(far.peer.read("bytes", runs, out=out).result(), table[positions(blocks)])


@pytest.mark.parametrize("shape", [(1000,), (3000, 3, 5), (2500, 1028)])
def test_rows_move_as_numpy_indexes_them(far, shape):
    rng, rows = np.random.default_rng(1), shape[0]
    table = far.offer("table", rng.random(shape, np.float32))
    indices, at = rng.integers(-rows, rows, rows), rng.integers(-rows, rows, rows)
    out, expected = np.zeros_like(table), np.zeros_like(table)
    expected[at] = table[indices]
    assert np.array_equal(far.peer.gather("table", indices, out=out, at=at).result(), expected)
    far.peer.gather("table", range(rows), out=out).wait()
    assert np.array_equal(out, table)

    values = np.asfortranarray(rng.random(shape, np.float32))
    far.peer.scatter("table", indices.tolist(), values).wait()
    table[indices] = values
    assert np.array_equal(far["table"], table)


def test_the_same_rows_of_many_regions_are_one_transfer(far):
    rng, shapes = np.random.default_rng(2), {"a": (900, 700), "b": (800, 1), "c": (850, 333)}
    tables = [far.offer(name, rng.random(shape)) for name, shape in shapes.items()]
    indices, at = rng.permutation(800)[:700], rng.permutation(700)
    outs = [np.zeros((700, width)) for _, width in shapes.values()]
    far.peer.gather(list(shapes), indices, out=outs, at=at, notify=b"taken").wait()
    assert far.process.get("agent.notifications()") == [b"taken"]
    far.peer.scatter(list(shapes), np.arange(700), outs).wait()
    for name, table, out in zip(shapes, tables, outs, strict=True):
        assert np.array_equal(out[at], table[indices])
        assert np.array_equal(far[name], np.vstack([out, table[700:]]))
    with refused(ValueError, "negative indices need regions with equal numbers of rows"):
        far.peer.gather(list(shapes), [-1], out=outs, at=[0]).wait()


def test_short_rows_move_whole_across_lines_chunks_and_regions(far):
    rng, widths = np.random.default_rng(3), [1, 63, 64, 65, 75, 128, 129, 511, 512, 513]
    names, indices = list(map(str, widths)), rng.integers(900, size=800)
    tables = [far.offer(str(width), noise(rng, 900 * width).reshape(900, -1)) for width in widths]
    outs = [np.zeros((800, width), np.uint8) for width in widths]
    far.peer.gather(names, indices, out=outs).wait()
    far.peer.scatter(names, indices[::-1], outs).wait()
    for name, table, out in zip(names, tables, outs, strict=True):
        assert np.array_equal(out, table[indices])
        table[indices[::-1]] = out
        assert np.array_equal(far[name], table)


def test_a_notification_arrives_after_all_of_its_data(far):
    rng = np.random.default_rng(3)
    far.offer("bytes", np.zeros(6 << 20, np.uint8))
    sizes = rng.permutation([1 << 20] * 4 + [70_000] * 8 + [1, 7, 64, 256] * 200)
    blocks = rng.permutation(np.column_stack([sizes.cumsum() - sizes, sizes]))
    for turn in range(1, 5):
        far.process.start(
            f"[message] = agent.notifications(timeout={LONG})",
            "message, int((offered['bytes'] == message[0]).sum())",
        )
        source = np.full(sizes.sum(), turn, np.uint8)
        event = far.peer.write("bytes", blocks, source, notify=bytes([turn]))
        assert far.process.finish() == (bytes([turn]), sizes.sum())
        event.wait()


def test_refusals_name_their_cause_and_change_nothing(far):
    table = far.offer("open", np.arange(40).reshape(10, 4))
    far.offer("shut", table, writable=False)
    peer, out = far.peer, np.full((2, 4), -1)
    cases = [
        (peer.gather("opne", [0, 1], out=out), KeyError, "no region 'opne'. Did you mean 'open'"),
        (peer.gather("open", [0, 10], out=out), IndexError, "index 10 .* the 10 rows of 'open'"),
        (peer.gather("open", [0, -11], out=out), IndexError, "index -11 is out of range"),
        (peer.scatter("open", [0, 2**63 - 1], out), IndexError, "out of range"),
        (peer.read("open", [(0, 8), (313, 8)], out=out), IndexError, "byte 321, beyond the 320"),
        (peer.write("open", [(0, 8, 2**59, 2)], out), IndexError, "beyond the 320 bytes"),
        (peer.scatter("shut", [0, 1], out, notify=b"no"), PermissionError, "'shut' is read-only"),
    ]
    if far.storage != "file":
        mismatch = r"'open' is int64\[4\], but one of the local buffer is float64\[4\]"
        cases.append((peer.scatter("open", [0, 1], out * 1.0), ValueError, mismatch))
    for event, builtin, words in cases:
        with refused(builtin, words):
            event.wait()
    assert (out == -1).all()
    assert np.array_equal(far["open"], table)
    assert np.array_equal(peer.gather("shut", [9, 0], out=out).result(), table[[9, 0]])
    assert far.process.get("agent.notifications()") == []


def test_a_name_means_the_region_that_has_it_now(far):
    out, rng = np.empty(1, np.int64), np.random.default_rng(4)
    for rows in 5, 5, 9, 2:
        table = far.offer("table", rng.integers(2**62, size=rows))
        assert far.peer.gather("table", [rows - 1], out=out).result() == table[-1]
        far.process.run("agent.unregister('table'); del offered['table']")
    with refused(KeyError, "no region 'table'"):
        far.peer.gather("table", [0], out=out).wait()


def test_empty_transfers_still_notify(far):
    far.offer("table", np.ones((3, 2)))
    far.peer.gather("table", [], out=np.empty((0, 2)), notify=b"a")
    far.peer.write("table", [(48, 0)], b"", notify=b"")
    far.peer.notify(bytearray(b"c" * 2**20)).wait()
    assert far.process.get("agent.notifications()") == [b"a", b"", b"c" * 2**20]


def test_transfers_wait_for_events_and_keep_their_lists(far):
    table = far.offer("table", np.arange(10))
    indices, values, out = np.array([1, 2]), np.zeros(4, np.int64)[::2], np.empty(2, np.int64)
    with rl.Queue() as queue:
        gate = threading.Event()
        filled = queue.submit(lambda: gate.wait(LONG) and values.fill(7))
        written = far.peer.scatter("table", indices, values, after=[filled])
        read = far.peer.gather("table", indices + 1, out=out)
        total = queue.submit(out.sum, after=[read])
        indices.fill(0)
        assert not written.done()
        gate.set()
        assert total.result() == 7 + 3
    table[[1, 2]] = 7
    assert np.array_equal(far["table"], table)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.cdouble])
def test_tensors_move_and_autograd_hears_of_it(agent, via, dtype):
    values = torch.arange(12).reshape(6, 2).to(dtype)
    mapped, plain = agent.empty("mapped", (6, 2), dtype), torch.zeros(6, 2, dtype=dtype)
    mapped.copy_(values)
    agent.register("plain", plain, writable=True)
    peer, out = agent.connect(agent.ticket(), via=via), torch.zeros(6, 2, dtype=dtype)
    peer.gather("mapped", torch.arange(6), out=out)
    peer.scatter("plain", torch.arange(6), out).wait()
    assert torch.equal(plain.view(torch.uint8), values.view(torch.uint8))
    assert (out._version, plain._version) == (1, 1)
