"""Records that a device unpacks give the CPU's bits, from host memory and from its own."""

import pickle
import warnings

import numpy as np
import pyarrow as pa
import pytest
import torch
from gpu_checks import assert_same_on
from gpu_targets import compiling, recording
from support import FIXTURES, assert_same, numbered, refused

import rowlane as rl
from rowlane._loader import device as device_pass
from rowlane._loader.orders import gpu as loader_gpu
from rowlane._loader.orders.shuffled import Shuffled
from rowlane._records import gpu as packed_gpu
from rowlane._records.codecs import CODECS
from rowlane._records.unpack_device import DeviceUnpacker
from rowlane._torch import gpu

DTYPES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]


def table(count, seed=0):
    rng = np.random.default_rng(seed)
    high = 10 ** (seed + 2)
    lists = [rng.integers(0, high, rng.integers(0, 6)).tolist() for _ in range(count)]
    return {
        "a": rng.integers(-high, high, count),
        "b": rng.choice(rng.integers(0, 2**62, 5 + seed), count),
        "price": np.where(rng.random(count) < 0.2, np.nan, rng.integers(0, 50 * high, count) / 100),
        "seen": pa.array(lists, pa.list_(pa.int32())),
    }


FEATURES = {"ids": rl.stack(["a", "b", "a"]), "price": "price", "seen": "seen"}


def packed(count, seed=0):
    return rl.open(table(count, seed)).pack(FEATURES)


def assert_takes_alike(device, placed, rows, indices):
    assert_same_on(device, placed(rows).take(indices, device=device), rows.take(indices))


def test_every_codec_type_and_shape(device, placed):
    rng, count = np.random.default_rng(0), 3000
    rare = np.arange(count) % 997 == 0
    specials = np.array([0xFFF8000000000123, 1 << 63, 0x7FF << 52, 1], "u8").view("f8")
    columns = {
        **{f"bits_{one}": np.frombuffer(rng.bytes(8 * count), one)[:count] for one in DTYPES[1:]},
        **{f"small_{one}": rng.integers(0, 2, count).astype(one) for one in DTYPES},
        "constant": np.full(count, -7),
        "stepped": (1_700_000_000 + np.arange(count)) * 10**9,
        "widest": rng.integers(0, 2**57, count),
        "outliers": np.where(rare, rng.integers(-(2**63), 2**63, count), np.arange(count)),
        "sparse_ids": rng.choice(rng.integers(0, 2**63, 20), count),
        "prices": np.where(rare, rng.choice(specials, count), np.arange(count) / 100),
        "single_prices": (rng.integers(-9000, 9000, count) / 10).astype("f4"),
        "tokens": rng.integers(0, 50_000, (count, 131)),
        "images": rng.integers(0, 256, (count, 3, 7, 7), "u1"),
    }
    rows = rl.open(columns).pack(list(columns))
    fields = [field for group in rows._store.groups for field in group.fields]
    assert {field.codec for field in fields} == set(CODECS)
    assert any(len(field.table) > 1 and field.codec != "dict" for field in fields)
    assert_takes_alike(
        device, placed, rows, [-1, *np.flatnonzero(rare), *rng.integers(0, count, 9)]
    )


def test_lists_of_vectors_bfloat16_and_the_stored_fixture(device, placed):
    vectors = pa.array([[[1.5, 2]], [], [[3, 4], [5, -0.0]]], pa.list_(pa.list_(pa.float32(), 2)))
    rows = placed(rl.open({"v": vectors}).pack({"v": rl.column("v", dtype="bfloat16")}))
    got = rows.take([2, 1, 0], device=device)["v"]
    assert (got.values.dtype, got.offsets.tolist()) == (torch.bfloat16, [0, 2, 2, 3])
    assert got.values.tolist() == [[3, 4], [5, 0], [1.5, 2]]
    stored = rl.open_packed(FIXTURES / "version-1.rowlane")
    assert_takes_alike(device, placed, stored, [len(stored) - 1, 0, 1])


def test_bfloat16_keeps_its_bits(device, placed):
    bits = np.int16([[0x7F81, -1, -0x8000, 1] * 5, [0x7FC1, 0x3FC0, 0, -0x7FFF] * 5])
    values = torch.from_numpy(bits).view(torch.bfloat16)
    rows = placed(rl.open({"row": values, "one": values[:, 0]}).pack(["row", "one"]))
    out = {"row": np.empty(bits.shape, np.float32)}
    assert_same(rows.take([0, 1], out=out, device=device)["row"], values.float().numpy())
    for got in rows.take([0, 1], device=device), *rl.Loader(rows, 2, shuffle=False, device=device):
        assert {one.dtype for one in got.values()} == {torch.bfloat16}
        got = {name: one.view(torch.int16) for name, one in got.items()}
        assert_same_on(device, got, {"row": bits, "one": bits[:, 0]})


def test_no_rows_no_items_and_no_bits(device, placed):
    assert_takes_alike(device, placed, packed(9), [])
    assert_takes_alike(device, placed, packed(0), [])
    empty = rl.open({"x": [5, 5], "seen": pa.array([[], []], pa.list_(pa.int8()))})
    assert_takes_alike(device, placed, empty.pack(["x", "seen"]), [1, 0])


def test_packs_of_different_layouts_go_in_one_launch(device, placed):
    first = packed(300)
    later = [rl.open(table(count, seed)).pack(first.features) for count, seed in [(1, 1), (400, 3)]]
    rows = rl.concat([first, *later])
    assert len({one.layout["records"].size for one in rows._store.members}) == 3
    assert_takes_alike(device, placed, rows, np.random.default_rng(0).permutation(701))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": False},
        {"shuffle": "block", "drop_last": True},
        {"order": lambda epoch: [5, 5, 200, 0] * 75},
        {"rank": 2, "world_size": 3},
        {"rank": 0, "world_size": 4, "shuffle": False, "transform": lambda batch, rng: batch},
    ],
)
def test_a_loader_gives_the_cpus_batches(device, placed, options, monkeypatch):
    for name in "STAGED_RUN_BYTES", "RESIDENT_RUN_BYTES":
        monkeypatch.setattr(device_pass, name, 20_000)
    rows = packed(601)
    expected = list(rl.Loader(rows, 75, **options))
    got = list(rl.Loader(placed(rows), 75, device=device, **options))
    assert len(got) == len(expected)
    for ours, theirs in zip(got, expected, strict=True):
        assert_same_on(device, ours, theirs)


def test_a_rank_without_rows_gets_an_empty_batch(device, placed):
    (batch,) = rl.Loader(placed(packed(1)), 4, device=device, rank=1, world_size=2)
    assert_same_on(device, batch, packed(1).take([]))


@pytest.mark.parametrize("count", [900, 4097, 2**32 + 3, 2**62 - 1])
def test_the_permutation_is_the_cpus(device, count):
    permutation, first = Shuffled(count, 7, 1), max(0, count - 1100)
    positions = torch.arange(first, count, device=device)
    permutation.on_device(positions)
    assert_same_on(device, positions, permutation.rows(first, count))


def test_records_lie_past_32_bits(device):
    rows = rl.open({"x": [0, 2**16 - 1, 258]}).pack(["x"])
    unpacker = DeviceUnpacker([rows._store.layout["records"]], torch.device(device))
    assert unpacker.stride == 2
    words = torch.empty(2**29 + 1, dtype=torch.int64, device=device)  # of which little is touched
    words[0], words[-1] = 0, 258 << 16
    indices = torch.tensor([2**31 + 1, 1], device=device)
    assert unpacker.unpack(words, 2, indices, None)["x"].tolist() == [258, 0]


def test_the_size_of_a_batch_never_compiles_anew(device):
    rows = rl.concat([rl.open({"x": np.arange(9)}).pack(["x"])] * 2)
    with recording(packed_gpu.unpack) as forms:
        for count in 1, 3, 16, 17:
            rows.take(range(count), device=device)
    assert len(forms) == 2  # one for each make


def test_out_is_filled_wherever_it_lies(device, placed):
    rows, room = packed(20), torch.zeros(30, dtype=torch.int32, device=device)
    out = {"ids": np.empty((2, 3), "i8"), "seen": rl.Ragged(room, room[:3].long())}
    got, expected = placed(rows).take([3, 1], out=out, device=device), rows.take([3, 1])
    assert got["ids"] is out["ids"]
    assert_same(out["ids"], expected["ids"])
    assert_same_on(device, got["seen"], expected["seen"])
    assert got["seen"].values.data_ptr() == room.data_ptr()


def test_moved_rows_are_still_rows(device):
    rows = packed(20)
    moved = rows.to(device)
    assert moved.to(device)._device_stores == moved._device_stores
    rows.close()
    assert_same(pickle.loads(pickle.dumps(moved)).take([4]), moved.take([4]))
    assert moved[4]["ids"].tolist() == moved.take([4], device=device)["ids"][0].tolist()
    with refused(IndexError, "index 20"):
        moved.take([20], device=device)
    moved.close()
    with refused(ValueError, "closed"):
        moved.take([0], device=device)


def test_a_list_outside_its_heap_is_refused(device, placed):
    rows = packed(20)
    _, length = rows._store.groups[-1].fields
    object.__setattr__(length, "reference", 1000)
    with refused(OSError, "'seen' lies outside its heap"):
        placed(rows).take([0], device=device)


def test_a_device_that_is_absent_is_named():
    for use in lambda rows: rows.to("cuda:99"), lambda rows: rl.Loader(rows, 1, device="cuda:99"):
        with refused(RuntimeError, "'cuda:99' is not available"):
            use(numbered(3))


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton runs here")
def test_where_triton_cannot_run_there_is_one_warning():
    gpu._triton_works.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert not any(gpu.runs_triton(torch.device("cuda")) for _ in range(3))
    assert ["Triton cannot run" in str(warning.message) for warning in caught] == [True]


def test_without_triton_the_host_unpacks_and_copies(device, placed, monkeypatch):
    monkeypatch.setattr(gpu, "_triton_works", lambda: False)
    rows = placed(packed(9))
    assert_takes_alike(device, placed, rows, [8, 0])
    for got, expected in zip(rl.Loader(rows, 4, device=device), rl.Loader(rows, 4), strict=True):
        assert_same_on(device, got, expected)
    assert not rows._device_stores


def test_the_kernels_compile_for_both_makes(device):
    rows = rl.open({"x": np.ones((2000, 5))}).pack(["x"])
    with compiling(packed_gpu.unpack, loader_gpu.permute) as assembly:
        rows.take([0], device=device)
        next(iter(rl.Loader(rl.concat([rows] * 2).to(device), 5000, device=device)))
    assert len(assembly) == 6
