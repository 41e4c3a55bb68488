"""What runs on the ranks in the tests of `rowlane.distributed`."""

import contextlib
import gc
import importlib.util
import os
import pickle
import shutil
import signal
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import loader_jobs  # noqa: F401
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import sparse_cases
import torch
import torch.distributed as dist
import view_stacks
from gpu_checks import assert_same_on
from mixing import assert_mixes
from store_kinds import assert_loads, assert_takes
from support import assert_same, fresh, refused, write_parquet

import rowlane as rl
from benchmarks.launcher import join_group
from rowlane._dataset.union import Union
from rowlane._formats import memory
from rowlane._queue import workers
from rowlane._records.layout import RECORDS
from rowlane._transfer.handshake import Ticket
from rowlane.distributed import _cpu, _gateways, _local, _sharded, _shards, _team

PLACEMENTS = "local", "sharded"
FEATURES = {
    "numbers": rl.stack(["price", "spiky", "count"], dtype="float64"),
    "plain": "plain",
    "sparse": "sparse",
    "vector": "vector",
    "city": rl.vocab("city", min_count=3),
    "rare": rl.vocab("rare", min_count=2, max_size=2500),
    "when": rl.vocab("when"),
    "flag": rl.vocab("flag"),
    "nothing": rl.vocab("nothing"),
    "item": rl.vocab("item", shared="items"),
    "history": rl.ragged(rl.vocab("seen", shared="items"), max_len=6, keep="last"),
    "amounts": rl.ragged(rl.column("seen", dtype="float32")),
    "name": rl.text("city"),
    "blank": rl.binary("nothing"),
    "scaled": rl.standardize(rl.stack(["price", "spiky"], fill="median")),
    "cross": rl.vocab(["flag", rl.bucket("price", quantiles=7)]),
    "row": rl.row_index(),
}


def table(rows, day):
    """Later days bring values, outliers and nulls that a sample of the first rows misses."""
    rng = np.random.default_rng(day)
    late = np.arange(rows) > 0.9 * rows
    offsets = np.append(0, rng.poisson(2 + day, rows).cumsum()).astype(np.int32)
    outliers = np.where(late & (rng.random(rows) < 0.01), rng.integers(2**40, size=rows), 0)
    columns = {
        "price": pa.array(rng.normal(0, 100 + day, rows).round(2), mask=late * (day == 2)),
        "spiky": rng.integers(1000, size=rows) + outliers,
        "stock": pa.array(rng.integers(9, size=rows), mask=late * (day == 2)),
        "count": rng.integers(10 + day, size=rows),
        "plain": rng.integers(900 + day, size=rows),
        "sparse": (rng.integers(20, size=rows) + late * 20 * day) ** 7 * 1009 % 2**50,
        "vector": pa.FixedSizeListArray.from_arrays(rng.random(rows * 9, np.float32), 9),
        "city": pa.array([f"city {n}" for n in rng.zipf(1.3, rows)], pa.string()),
        "rare": rng.integers(-9000, 9000, rows),
        "when": pa.array(rng.integers(50, size=rows), pa.timestamp("ms")),
        "flag": rng.random(rows) < 0.3,
        "nothing": pa.nulls(rows, pa.string()),
        "item": rng.integers(500, size=rows).astype(np.int32),
        "seen": pa.ListArray.from_arrays(offsets, rng.integers(100 * (day + 3), size=offsets[-1])),
    }
    return pa.table(columns | {"day": np.full(rows, day)})


def datasets(folder):
    whole = rl.open(folder)
    yield "files", whole, fresh(FEATURES)
    few = {name: FEATURES[name] for name in ("sparse", "history", "item", "row")}
    yield "narrowed", whole.filter(pc.field("day") != 1).split([0.7, 0.3])[0], fresh(few)
    yield "one row group", rl.open(Path(folder, "0.parquet")), ["plain", "vector"]
    yield "no rows", whole.filter(pc.field("day") < 0), fresh(few)
    yield "no bytes", rl.open({"same": np.full(70_000, 7)}), ["same"]
    yield "memory", rl.open({"i": np.arange(190_000)}), ["i"]


def prepare():
    """Loads the kernels once for all ranks."""
    rl.Agent().close()
    _cpu.fetch.compiled, _cpu.take.compiled  # noqa: B018
    assert list(rl.Loader(rl.open(table(5000, 2)).pack(fresh(FEATURES)), 100))
    gc.freeze()  # or each rank that exits would walk all of torch's objects


@contextlib.contextmanager
def cache_in(name):
    before = os.environ["ROWLANE_CACHE"]
    os.environ["ROWLANE_CACHE"] = str(Path(before, name))
    try:
        yield
    finally:
        os.environ["ROWLANE_CACHE"] = before


def assert_same_rows(rows, expected, **ranks):
    assert len(rows) == len(expected)
    assert rows.features == expected.features
    if not hasattr(store := rows._store, "fetch"):
        assert store.container.bytes.tobytes() == expected._store.container.bytes.tobytes()
        return
    assert_takes(rows, expected.take)
    assert_loads(rows, expected.take, 4999, **ranks)
    indices = np.random.default_rng(0).integers(-len(rows), len(rows), min(len(rows), 900))
    records = expected._store.container.sections[RECORDS]
    out = np.empty((len(indices), store.layout[RECORDS].size), np.uint8)
    store.fetch(indices % max(len(rows), 1), out)
    assert_same(out, records.read().reshape(records.shape)[indices])


def pack_copies_that_differ_in_the_middle(folder):
    """Each rank has a copy of its own, and a cache that must stay clean."""
    rank, values = join_group(), np.random.default_rng(0).integers(2**62, size=100_000)
    path = Path(folder, f"{rank}.parquet")
    for is_apart in True, False:
        middle = rank * is_apart
        values[50_000] = 2**61 + middle
        words = ["a"] * 5000 + [f"b{middle}"] + ["c"] * 5000
        write_parquet(path, {"i": values}, use_dictionary=False, compression="none")
        for source in path, {"i": values}, {"i": words}, {"i": [[word] for word in words]}:
            for placement in PLACEMENTS:
                features = {"i": rl.hashed("i", 99)}
                differ = refused(ValueError, "differ in their data, in (file 1|column 'i')")
                with cache_in(str(rank)), differ if is_apart else contextlib.nullcontext():
                    rl.distributed.pack(rl.open(source), features, placement=placement).close()
        if is_apart:
            assert not list(Path(os.environ["ROWLANE_CACHE"]).glob("*/*.rowlane"))


def assert_a_device_unpacks(sharded, expected):
    indices = [0, len(expected) // 2, -1]
    with mock.patch.dict(os.environ, ROWLANE_KERNELS="triton"):
        assert_same_on("cpu", sharded.take(indices, device="cpu"), expected.take(indices))
        with refused(ValueError, "only packs in this host's files can move"):
            sharded.to("cpu")
    assert sharded._device_stores


def pack_as_one_process_does(folder, caches):
    """Returns the address that this rank listened on, and how many shards it could not map."""
    rank = join_group()
    _local.COPY_BYTES, _shards.MAX_ROWS = 50_000, 3000
    for name, dataset, features in datasets(folder):
        print(name)
        if rank == 1:
            len(dataset)  # one rank has evaluated the filter already
        with cache_in(caches[rank]):
            local = rl.distributed.pack(dataset, features)
        with rl.distributed.pack(dataset, features, placement="sharded") as sharded:
            with cache_in("alone"):
                expected = {name: one for name, one, _ in datasets(folder)}[name].pack(features)
            for rows in local, sharded:
                assert_same_rows(rows, expected)
            if name == "narrowed" and importlib.util.find_spec("triton"):
                assert_a_device_unpacks(sharded, expected)
            store = sharded._store
            address = Ticket.decode(store.service._team.agent.ticket()).host
            remote_count = store._sections[RECORDS].remote_count
            assert len(store._gateways.ranks) == len(set(caches)) - 1  # one for each other host
    return address, remote_count


def take_views_of_shards():
    """Returns whether the views run on the ring."""
    join_group()
    with contextlib.ExitStack() as opened:

        def pack(dataset, names):
            return opened.enter_context(rl.distributed.pack(dataset, names, placement="sharded"))

        base, alone = view_stacks.foundation(pack), {"rank": 0, "world_size": 1}
        base.rows.select(list(base.model)).close()  # which leaves the shards open
        for seed in range(len(view_stacks.STEPS)):
            stack = view_stacks.random_stack(base, seed, depth=2)
            assert_takes(stack.rows, stack.take, 300)
            assert_loads(stack.rows, stack.take, 20, **(alone if seed % 2 else {}))
        for name in "sequences", "padded_to_a_length", "padded_to_the_longest":
            stack = view_stacks.STEPS[name](np.random.default_rng(1), base)
            assert_loads(stack.rows, stack.take, 20)
        take_sparse_rows(opened)
        singles = np.arange(-90, 90, dtype=np.float32).reshape(-1, 3)
        halves = pack(rl.open({"x": torch.from_numpy(singles).bfloat16()}), ["x"])
        assert_loads(halves, lambda indices: {"x": singles[indices]}, 20)
        assert halves.take([0], device="cpu")["x"].dtype == torch.bfloat16
        view = base.rows.select(["id"]).windows(2)
        is_native = view._store.native is not None
    with refused(ValueError, "closed"):
        view.take([0])
    return is_native


def take_sparse_rows(opened):
    memory.sparse.PART_ENTRIES = 50
    ours, dense = sparse_cases.both(sparse_cases.counts(dtype="int16"), i=np.arange(60))
    expected = dense.pack(sparse_cases.stored_features())
    for placement in PLACEMENTS:
        rows = rl.distributed.pack(ours, sparse_cases.stored_features(), placement=placement)
        assert opened.enter_context(rows).features == expected.features
        assert_takes(rows, expected.take, 300)
        assert_loads(rows, expected.take, 7)


def mix_shards():
    join_group()
    lists = [list(range(number % 5)) for number in range(90)]
    dataset, names = rl.open({"i": np.arange(90), "seen": lists}), ["i", "seen"]
    local = dataset.pack(names)
    with rl.distributed.pack(dataset, names, placement="sharded") as sharded:
        sources, like = (
            {"whole": rows, "view": rows.subset(slice(80, 90)), "local": local}
            for rows in (sharded, local)
        )
        assert_mixes(sources, like)
        assert_mixes({"whole": sharded}, like)
        return [row for batch in rl.Loader(rl.mix(sources), 7) for row in batch["i"].tolist()]


def count_reads(folder):
    """Returns the files that this rank read in each of two calls."""
    join_group()
    read, calls = Union.read, []

    def counted(self, piece, request, *rows):
        if request.batch_rows >= 2**16:  # not a sample
            calls[-1].add(Path(piece.reader.name).stem)
        return read(self, piece, request, *rows)

    Union.read = counted
    for _ in range(2):
        calls.append(set())
        rl.distributed.pack(rl.open(folder).filter(pc.field("day") >= 0), FEATURES)
    return calls


def pack_with_an_outlier(folder):
    join_group()
    for placement in PLACEMENTS:
        dataset = rl.open(folder)
        with rl.distributed.pack(dataset, ["x"], placement=placement) as rows:
            assert_same(rows.take(np.arange(len(rows))), dataset.read(["x"]))
            assert rows.features["x"].size == 2**40 + 1


def pack_in_a_subgroup(folder):
    rank = join_group()
    group, dataset = dist.new_group([0, 2]), rl.open(folder)
    if rank == 1:
        with refused(ValueError, "not in the group"):
            rl.distributed.pack(dataset, FEATURES, group=group)
        with refused(TypeError, "must be a torch.distributed process group"):
            rl.distributed.pack(dataset, FEATURES, group=[0, 2])
        return
    with rl.distributed.pack(dataset, FEATURES, group=group, placement="sharded") as rows:
        assert_same_rows(rows, dataset.pack(FEATURES), rank=rank // 2, world_size=2)


def disagree(folder):
    odd, whole = join_group() == 1, rl.open(folder)
    cases = [
        ("data", rl.open(Path(folder, f"{int(odd)}.parquet")), ["plain"], "local"),
        ("data, in column 'x'", rl.open({"x": np.arange(9) + odd}), ["x"], "local"),
        ("filters and splits", whole.split([0.5, 0.5], seed=int(odd))[0], ["plain"], "local"),
        ("features", whole, {"x": rl.vocab("city", min_count=1 + odd)}, "sharded"),
        ("placement", whole, ["plain"], PLACEMENTS[odd]),
    ]
    for fact, dataset, features, placement in cases:
        with refused(ValueError, f"differ in their {fact}: rank 0 on .* and rank 1 on"):
            rl.distributed.pack(dataset, features, placement=placement)


def fail_on_one_rank(folder):
    """Returns each error's type and message. The group stays usable after each."""
    odd, whole, errors = join_group() == 1, rl.open(folder), []

    def attempt(*arguments, **options):
        try:
            rl.distributed.pack(*arguments, **options)
        except rl.Error as error:
            errors.append(f"{type(error).__name__}: {error}")

    attempt(whole, ["plian" if odd else "plain"])
    attempt(whole, ["plain"], placement="spread" if odd else "local")
    for placement in PLACEMENTS:  # only the third file has nulls
        attempt(whole, {"x": rl.column("stock")}, placement=placement)
    with cache_in(Path(folder, "0.parquet") if odd else "good"):
        attempt(whole, ["plain"])
    if odd:
        _sharded.memory_limit = lambda: 1000
    attempt(whole, ["plain"], placement="sharded")
    os.environ["ROWLANE_HOST"] = "a" * 99 if odd else ""  # too long even to be looked up
    attempt(whole, ["plain"])
    return errors


def be_struck_while_packing(folder, placement, number):
    if join_group() == 1:
        Union.read = lambda *arguments: os.kill(os.getpid(), number)
    _team.SILENCE_SECONDS, _team.PULSE_SECONDS, _team.LAST_WORDS_SECONDS = 3, 0.1, 0.5
    rl.distributed.pack(rl.open(folder), FEATURES, placement=placement)


def numbers():
    return rl.distributed.pack(rl.open({"i": np.arange(200_000)}), ["i"], placement="sharded")


def start_no_more_threads(*sharded):
    """As at the exit of Python 3.12, long after the last message."""
    pools = [peer._queue._workers for one in sharded for peer in one._store._team.peers.values()]
    workers._thread = mock.Mock(start_new_thread=mock.Mock(side_effect=RuntimeError))
    while any(pool.count for pool in pools):
        time.sleep(0.01)


def exit_without_threads():
    join_group()
    workers.IDLE_SECONDS = 0.01
    start_no_more_threads(numbers())


def read_on_after_rank_1(ending):
    """Rank 1 ends at once, in some way. Rank 0 returns its epochs' error, if there is one."""
    rank = join_group()
    workers.IDLE_SECONDS, _team.LAST_WORDS_SECONDS = 0.01, 60  # however busy the machine is
    rows, others = numbers(), numbers()
    dist.barrier()
    dist.destroy_process_group()
    if rank == 1:
        if ending == "returns":
            return None
        if ending == "is killed":
            os.kill(os.getpid(), signal.SIGKILL)
        blocks = {"raises within": rows, "closes finally": contextlib.closing(rows)}
        with blocks.get(ending, contextlib.nullcontext()):
            if isinstance(ending, int):
                start_no_more_threads(rows, others)
                sys.exit(ending)
            raise RuntimeError("the loss is NaN")
    is_normal = ending in ("returns", 0)
    deadline = time.monotonic() + (0.5 if is_normal else 60)
    try:
        while time.monotonic() < deadline:
            loader = rl.Loader(rows, 50_000, world_size=1)
            assert sum(batch["i"].sum() for batch in loader) == np.arange(200_000).sum()
            time.sleep(0.1)
    except ConnectionError as error:
        cause = str(error)
    else:
        rows.close()  # before `others`, though rank 1's exit handler takes them the other way round
        others.close()
        return None
    with refused(ConnectionError, "rank 1"):
        rows.close()
    return cause


def read_through_outages():
    """Rank 0 loses its connections, then rank 1 freezes for a while, and then for good."""
    rank, everything = join_group(), np.arange(200_000)
    _gateways.FIRST_TOLERANCE_SECONDS = 0.05
    rows, processes = numbers(), [None, None]
    dist.all_gather_object(processes, os.getpid())
    if rank == 1:
        time.sleep(200)
    for channels in rows._store._gateways._channels:
        channels[0].cut()
    assert_same(rows.take(everything)["i"], everything)
    os.kill(processes[1], signal.SIGSTOP)
    threading.Timer(0.5, os.kill, (processes[1], signal.SIGCONT)).start()
    (batch,) = rl.Loader(rows, len(everything), world_size=1)
    assert_same(np.sort(batch["i"]), everything)
    os.kill(processes[1], signal.SIGSTOP)
    _team.SILENCE_SECONDS = _team.LAST_WORDS_SECONDS = 0.5
    with rows:
        while True:
            rows.take(everything)


def misuse_sharded_rows():
    join_group()
    with numbers() as rows:
        assert (rows[-1], rows.nbytes) == ({"i": 199_999}, 600_000)
        with refused(TypeError, "cannot be pickled"):
            pickle.dumps(rows)
        with refused(IndexError, "out of range"):
            rows.take([200_000])
        if (child := os.fork()) == 0:
            with refused(ValueError, "a forked child cannot read"):
                rows.take([0])
            rows.close()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        batches = iter(rl.Loader(rows, 10, order=lambda epoch: np.arange(200_000)))
        next(batches)
    rows.close()
    with refused(ValueError, "closed"):
        list(batches)
    with refused(ValueError, "closed"):
        rows.take([0])


def meet_at_a_name_for_loopback(setting):
    """As when the first host's own name stands for 127.0.1.1 there. Returns the address."""
    if os.environ["RANK"] == "0":
        os.environ["MASTER_ADDR"] = "127.0.0.1"
    join_group()
    if os.environ["RANK"] == "1":
        os.environ["ROWLANE_HOST"] = setting
    with numbers() as rows:
        assert rows.take([0, -1])["i"].tolist() == [0, 199_999]
        return Ticket.decode(rows._store.service._team.agent.ticket()).host


def pack_own_copy(folder):
    """Each rank opens its own copy of the files, and so has a cache key of its own."""
    copy = Path(os.environ["ROWLANE_CACHE"], f"copy {join_group()}")
    dataset = rl.open(shutil.copytree(folder, copy))
    rows = rl.distributed.pack(dataset, ["plain"])
    assert_same(rows.take(np.arange(len(rows))), dataset.read(["plain"]))
    assert rows._store.container.path == dataset.pack(["plain"])._store.container.path
