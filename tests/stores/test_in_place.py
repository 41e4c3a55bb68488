import gc
import os
import pickle
import sys

import fsspec
import numpy as np
import pyarrow.compute as pc
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from gpu_checks import assert_same_on
from store_kinds import assert_loads, assert_takes
from support import assert_same, refused, write_parquet

import rowlane as rl
from rowlane._loader import read_ahead
from rowlane._loader.orders import blocks
from rowlane._stores.arrays import files
from rowlane._stores.pieces import PackFiles
from rowlane._system import mapping

ROWS = 3000
RNG = np.random.default_rng(0)
ARRAYS = {
    "x": RNG.normal(size=(ROWS, 7, 43)).astype("float16"),
    "i": np.arange(ROWS),
    "user": (np.arange(ROWS) // 100).astype("uint32"),
    "flags": RNG.random((ROWS, 3)) < 0.5,
    "nothing": np.zeros((ROWS, 0), "float32"),
}
NAMES = list(ARRAYS)


def at(indices, names=NAMES):
    return {name: ARRAYS[name][np.asarray(indices, int)] for name in names}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Shards of all sizes and byte orders, whose arrays begin at odd offsets."""
    folder = tmp_path_factory.mktemp("shards")
    for number, rows in enumerate(np.split(np.arange(ROWS), [1, 1, 2, 5, 1000, 1700])):
        if number % 2:
            safetensors.numpy.save_file(at(rows), folder / f"{number}.safetensors")
        else:
            order = "<>"[number > 2]
            arrays = {k: v.astype(v.dtype.newbyteorder(order)) for k, v in at(rows).items()}
            np.savez(folder / f"{number}.npz", mean=np.ones(9), **arrays)
    return folder


@pytest.fixture
def rows(folder):
    return rl.open(folder).in_place(NAMES)


def test_takes_and_loads(rows, cache):
    assert_takes(rows, at)
    for options in {}, {"shuffle": False}, {"shuffle": "block", "rank": 1, "world_size": 2}:
        assert_loads(rows, at, 700, **options)
    assert rows._store.native is not None
    assert not list(cache.iterdir())


def test_views(rows):
    some = RNG.integers(0, ROWS - 4, 50)
    assert_same(rows.select(["i", "x"]).take(some), at(some, ["i", "x"]))
    assert_same(rows.subset(some).take([3, 0]), at(some[[3, 0]]))
    assert_same(rows.windows(4).take(some), at(some[:, None] + np.arange(4)))
    assert_same(rows.groups("user")[9]["x"], ARRAYS["x"][900:1000])
    assert_same(rows.groups("user").padded().take([9])["x"][0], ARRAYS["x"][900:1000])
    assert_same(rl.zip([rows.select("x"), rows.select("i")]).take(some), at(some, ["x", "i"]))
    joined = rows.select("user").join(rows.select(["i", "x"]), on="user", key="i")
    assert_same(joined.take(some)["x"], ARRAYS["x"][some // 100])
    packed = rl.open(ARRAYS).pack(["user"])
    sides = (one.split([0.5, 0.5], by="user")[0][7]["user"] for one in (rows, packed))
    assert len(set(sides)) == 1


def test_concat_and_mixtures_with_one_another_and_with_packs(rows, folder):
    packed = rl.open(at(range(10))).pack(NAMES)
    assert_same(rl.concat([packed, rows]).take([9, 10, -1]), at([9, 0, -1]))
    each = rl.concat(rl.open(one).in_place(packed.features) for one in sorted(folder.iterdir()))
    assert_takes(each, at)
    assert each.features["i"].size is None, "the pack's is too small"
    for other in packed, each:
        batch = next(iter(rl.Loader(rl.mix({"a": rows, "b": other}, weights={"a": 1, "b": 1}), 99)))
        assert_same(batch, at(batch["i"]))


def test_a_state_resumes_on_a_pack_and_over_more_shards(rows, folder):
    paths = sorted(folder.iterdir())
    loader = rl.Loader(rows, 2000)
    next(iter(loader))
    resumed = rl.Loader(rl.open(folder).pack(NAMES), 2000)
    resumed.load_state_dict(state := loader.state_dict())
    assert_same(next(iter(resumed)), at(loader._order_of(0).rows(2000, ROWS)))
    with refused(ValueError, "other rows"):
        rl.Loader(rl.open(paths[::-1]).in_place(NAMES), 2000).load_state_dict(state)
    list(earlier := rl.Loader(rl.open(paths[:-1]).in_place(NAMES), 2000))
    loader.load_state_dict(earlier.state_dict())
    assert_same(next(iter(loader)), at(loader._order_of(1).rows(0, 2000)))


def test_a_pickle_holds_no_rows(rows):
    data = pickle.dumps(rows.subset(slice(5, None)))
    assert len(data) < 10_000
    assert_same(pickle.loads(data).take([0, -1]), at([5, -1]))


def test_a_device_gets_the_same_values(rows, monkeypatch):
    monkeypatch.setenv("ROWLANE_KERNELS", "triton")
    moved, some = rows.to("cpu"), [2999, 3, 1000]
    for one in rows, moved, moved.subset(slice(None)):
        (batch,) = rl.Loader(one, 3, order=lambda epoch: some, device="cpu")
        assert_same_on("cpu", batch, at(some))
        assert_same_on("cpu", one.take([], device="cpu"), at([]))
    copies = (
        one._on_device(torch.device("cpu"))._tensors for one in (moved, rows.select("x").to("cpu"))
    )
    assert len({id(one["x"]) for one in copies}) == 1


@pytest.mark.parametrize("kernels", ["", "triton"])
def test_bfloat16_keeps_its_bits_or_is_float32(tmp_path, monkeypatch, kernels):
    monkeypatch.setenv("ROWLANE_KERNELS", kernels)
    bits = torch.arange(-(2**15), 2**15).short().reshape(-1, 64)
    safetensors.torch.save_file({"x": bits.view(torch.bfloat16)}, tmp_path / "a")
    rows, widened = rl.open(tmp_path).in_place(["x"]), (bits.int() << 16).view(torch.float32)
    for one in rows, rows.to("cpu"):
        (batch,) = rl.Loader(one, 1024, order=lambda epoch: range(1024), device="cpu")
        assert batch["x"].dtype == torch.bfloat16
        assert torch.equal(batch["x"].view(torch.int16), bits)
    assert_same(next(iter(rl.Loader(rows, 1024, shuffle=False)))["x"], widened.numpy())
    assert_same(rl.open(tmp_path).read(["x"])["x"], widened.numpy())


def test_fields_times_and_other_names(tmp_path):
    array = np.zeros(5, [("a", "u1"), ("xy", ">f4", 2), ("at", "M8[ms]")])
    array["xy"], array["at"] = RNG.random((5, 2)), np.arange(5)
    np.save(tmp_path / "a.npy", array)
    dataset, names = rl.open(tmp_path), {"xy": "values.xy", "at": "values.at"}
    assert_same(dataset.in_place(names).take([4, 1]), dataset.take([4, 1], names))
    np.save(tmp_path / "a.npy", array[:0])
    assert list(rl.Loader(rl.open(tmp_path).in_place(names), 2, shuffle="block")) == []


def npz(save=np.savez, **arrays):
    return lambda folder: save(folder / "b.npz", **arrays)


@pytest.mark.parametrize(
    ("write", "reason"),
    [
        (npz(np.savez_compressed, x=np.ones((2, 2))), "'x' of .*b.npz' is compressed"),
        (npz(x=np.ones((2, 2), order="F")), "b.npz' is in Fortran order"),
        (npz(x=np.ones((2, 2), "f4")), r"float32\[2\] in .*b.npz', and would become"),
        (npz(y=np.ones(2)), "b.npz' does not store the column 'x'"),
        (lambda to: write_parquet(to / "b", rl.open(to).to_arrow()), "b' is Parquet"),
    ],
)
def test_one_shard_that_it_cannot_take(tmp_path, write, reason):
    np.savez(tmp_path / "a.npz", x=np.ones((2, 2)), y=np.ones(2))
    write(tmp_path)
    with refused(ValueError, f"{reason}.*dataset.pack"):
        rl.open(tmp_path).in_place(["x"])


def test_all_else_is_pointed_to_pack(tmp_path, folder):
    dataset, times = rl.open(folder), np.array([1, "NaT"], "m8[s]")
    np.savez(tmp_path / "a.npz", nat=times, days=np.zeros(2, "M8[D]"), text=["a", "b"])
    safetensors.torch.save_file({"f": torch.ones(2).to(torch.float8_e5m2)}, tmp_path / "b")
    archive = fsspec.filesystem("memory")
    archive.pipe("in-place", (tmp_path / "a.npz").read_bytes())
    for source, names, reason in [
        (dataset.filter(pc.field("i") > 1), ["x"], "filtered or split"),
        (dataset.split([0.5, 0.5])[0], ["x"], "filtered or split"),
        (dataset, {"x": rl.column("x", dtype="float32")}, "own numbers"),
        (dataset, {"id": rl.vocab("i")}, "own numbers"),
        (dataset.map_batches(lambda rows: rows, columns=["i"]), ["i"], "lies in no file"),
        (rl.open(ARRAYS), ["x"], "lies in no file"),
        (rl.open(tmp_path / "a.npz"), ["nat"], "NaT"),
        (rl.open(tmp_path / "a.npz"), ["days"], "has to be converted"),
        (rl.open(tmp_path / "a.npz"), ["text"], "own numbers"),
        (rl.open(tmp_path / "b"), ["f"], "F8_E5M2, which has to be converted"),
        (rl.open("in-place", filesystem=archive), ["nat"], "not on a local"),
    ]:
        with refused(ValueError, f"{reason}.*dataset.pack"):
            source.in_place(names)
    with refused(ValueError, "differ in length"):
        dataset.in_place(["x", "mean"])


def write_shards(folder, count, rows=2000):
    for number in range(count):
        np.save(folder / f"{number:04}.npy", np.full((rows, 4), number + 1, "i4"))


def write_within(path):
    with path.open("r+b") as file:
        file.seek(1000)
        file.write(b"\7")


CHANGES = {
    "emptied": lambda path: os.truncate(path, 0),
    "cut by a byte": lambda path: os.truncate(path, path.stat().st_size - 4),
    "saved again": lambda path: np.save(path, -np.load(path)),
    "written within": write_within,
    "deleted": os.unlink,
}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the handler")
@pytest.mark.parametrize("count", [2, 20])
@pytest.mark.parametrize("change", CHANGES)
def test_a_file_that_changes_is_an_error(tmp_path, monkeypatch, change, count):
    monkeypatch.setattr(files, "SECONDS_A_FILE", 1e9)
    write_shards(tmp_path, count)
    rows = (dataset := rl.open(tmp_path)).in_place(["values"])
    pickled, order = pickle.dumps(rows), np.arange(1 << 21) % len(rows)
    next(batches := iter(rl.Loader(rows, 4096, order=lambda epoch: order)))
    CHANGES[change](tmp_path / "0001.npy")

    def finish():
        for number, batch in enumerate(batches, 1):
            assert np.equal(batch["values"].T, order[number * 4096 :][:4096] // 2000 + 1).all()

    for use in (
        finish,
        lambda: rows[0],
        lambda: pickle.loads(pickled),
        lambda: dataset.in_place(["values"]),
    ):
        with refused(OSError, "0001.npy' changed"):
            use()


def test_a_state_notices_two_small_members_that_changed_places(tmp_path):
    for number, count in enumerate([5000, 1, 1, 9000]):
        np.save(tmp_path / f"{number}.npy", np.full(count, number))
    a, b, c, d = (rl.open(path).in_place(["values"]) for path in sorted(tmp_path.iterdir()))
    state = rl.Loader(rl.concat([rl.concat([a, b]), c, d]), 9).state_dict()
    rl.Loader(rl.open(tmp_path).in_place(["values"]), 9).load_state_dict(state)
    with refused(ValueError, "other rows"):
        rl.Loader(rl.concat([a, c, b, d]), 9).load_state_dict(state)


def test_ranks_can_tell_small_shards_that_changed_places(tmp_path):
    def checksum(folder, order):
        (folder := tmp_path / folder).mkdir()
        for number, value in enumerate(order):
            np.save(folder / f"{number}.npy", np.full((1 if value else 5000, 40), value))
        np.save(folder / "empty.npy", np.zeros((0, 40), int))
        return rl.open(folder).in_place(["values"])._store.checksum

    assert checksum("a", [0, 1, 2, 0]) == checksum("b", [0, 1, 2, 0]) != checksum("c", [0, 2, 1, 0])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_shards_hold_no_descriptors_and_a_mapping_each(tmp_path, monkeypatch):
    def held():
        with open("/proc/self/maps") as lines:
            return len(os.listdir("/proc/self/fd")), sum(str(tmp_path) in line for line in lines)

    write_shards(tmp_path, 1100, rows=1)
    gc.collect()
    before, dataset = held(), rl.open(tmp_path)
    with dataset.in_place(["values"]) as rows:
        assert rows.take(range(1100))["values"][:, 0].tolist() == list(range(1, 1101))
        assert held()[0] <= before[0] + 1, "one hears of writes to all files"
        assert held()[1] == 1100
        monkeypatch.setattr(mapping, "most_mapped_files", lambda: 2000)
        with refused(ValueError, "1,100 files: vm.max_map_count .* other rows hold .*dataset.pack"):
            dataset.in_place(["values"])
        assert rl.concat([rows, rows]).take([1099, 1100])["values"][:, 0].tolist() == [1100, 1]
    assert held()[1] == 0
    assert len(dataset.in_place(["values"])) == 1100


def test_blocks_are_read_ahead_and_evicted(tmp_path, monkeypatch):
    for number, own in enumerate(np.split(whole := np.arange(2**20).reshape(-1, 4), [9, 200_000])):
        np.savez(tmp_path / f"{number}.npz", unread=np.zeros_like(own), x=own)
    loaded, load = set(), PackFiles.load
    monkeypatch.setattr(PackFiles, "load", lambda own, some: (load(own, some), loaded.update(some)))
    monkeypatch.setattr(blocks, "WINDOW_BLOCKS", 4)
    monkeypatch.setattr(blocks.BlockShuffled, "scattered_rows", 4 * blocks.BLOCK_ROWS)
    monkeypatch.setattr(read_ahead, "memory_limit", lambda: 4 << 20)
    rows = rl.open(tmp_path).in_place(["x"])
    with pytest.warns(RuntimeWarning, match="Pass shuffle='block'"):
        rl.Loader(rows, 100)
    assert_loads(rows, lambda some: {"x": whole[some]}, 50_000, shuffle="block")
    assert len(loaded) == 1 + 7 + 3, "the blocks of x, and none that holds only the other array"
