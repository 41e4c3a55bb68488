import io
import json
import tracemalloc
import zipfile

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import safetensors.numpy
import safetensors.torch
import scipy.sparse
import torch
from support import assert_same, refused, write_parquet

import rowlane as rl
from rowlane._formats import reader
from rowlane._formats.arrays import reader as array_reader
from rowlane._formats.arrays import rows as stored_rows

RNG = np.random.default_rng(0)
ARRAYS = {
    "x": RNG.normal(size=(300, 3, 5)).astype("float16"),
    "y": RNG.integers(0, 9, 300),
    "flags": RNG.random((300, 2)) < 0.5,
    "nothing": np.zeros((300, 0), "uint8"),
}


def save_npz(path, arrays, save=np.savez):
    with open(path, "wb") as file:
        save(file, **arrays)


def save_zip64(path, arrays):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 100)
        save_npz(path, arrays)


def foreign(arrays):
    return {k: np.asfortranarray(v, v.dtype.newbyteorder(">")) for k, v in arrays.items()}


WRITERS = {
    "npz": save_npz,
    "zip64": save_zip64,
    "compressed": lambda path, arrays: save_npz(path, arrays, np.savez_compressed),
    "foreign": lambda path, arrays: save_npz(path, foreign(arrays)),
    "foreign compressed": lambda path, arrays: save_npz(path, foreign(arrays), np.savez_compressed),
    "safetensors": lambda path, arrays: safetensors.numpy.save_file(arrays, path, {"a": "b" * 999}),
}


def set_batch_bytes(monkeypatch, size):
    for module in reader, stored_rows:
        monkeypatch.setattr(module, "BATCH_BYTES", size)
    monkeypatch.setattr(array_reader, "_table_of", array_reader._Table)  # which remembers nothing


@pytest.fixture
def small_batches(monkeypatch):
    set_batch_bytes(monkeypatch, 3000)
    monkeypatch.setattr(stored_rows, "LOCAL_GAP_BYTES", 100)


def at(indices, arrays=ARRAYS):
    return {name: one[indices] for name, one in arrays.items()}


def saved(path, array):
    np.save(path, array)
    return rl.open(path)


@pytest.mark.parametrize("writer", WRITERS)
def test_every_writer_gives_the_same_whatever_the_name(tmp_path, writer, small_batches):
    for number, rows in enumerate([slice(0, 0), slice(0, 299), slice(299, None)]):
        WRITERS[writer](tmp_path / f"{number}.csv", at(rows))
    dataset, names = rl.open(tmp_path), list(ARRAYS)
    assert_same(dataset.read(names), ARRAYS)
    assert_same(dataset.take(some := [299, 5, 5, 6, 8, 170, 0], names), at(some))
    assert_same(dataset.filter(pc.field("y") == 3).read(names), at(ARRAYS["y"] == 3))
    assert_same(list(dataset.scan(names, batch_rows=7))[3], at(slice(21, 28)))
    assert_same(dataset.pack(names).take(np.arange(300)), ARRAYS)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["?", "i1", "<u2", ">i4", ">u8", ">f2", "<f4", ">f8"])
def test_a_npy_file_is_the_column_values(tmp_path, dtype, order, small_batches):
    array = np.asarray(RNG.integers(0, 100, (500, 2, 3)), dtype, order)
    got = saved(tmp_path / "a.npy", array).read(["values"])["values"]
    assert_same(got, np.ascontiguousarray(array, array.dtype.newbyteorder("=")))


@pytest.mark.parametrize(
    "array",
    [
        np.array([["a", "é\0z"], ["", "long"]], ">U4"),
        np.array([b"a\0b", b""]),
        np.array(["2020-01-01T10:00", "NaT"], ">M8[s]"),
        np.array(["1969-12-31", "2020-02-29"], "M8[D]"),
        np.array([3, -1], "m8[10ms]"),
    ],
    ids=lambda array: array.dtype.str,
)
def test_strings_and_times(tmp_path, array):
    assert saved(tmp_path / "a.npy", array).to_arrow()["values"].to_pylist() == array.tolist()


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_a_structured_array_is_a_struct(tmp_path):
    array = np.zeros(3, [("年", "u1"), ("xy", ">f4", 2), ("inner", [("s", "U2")])])
    array[1] = 7, [1.5, 2], ("ab",)
    dataset = saved(tmp_path / "a.npy", array)
    row = {"年": 7, "xy": [1.5, 2], "inner": {"s": "ab"}}
    assert dataset.to_arrow()["values"][1].as_py() == row
    assert_same(dataset.read(["values.xy"])["values.xy"], array["xy"].astype("f4"))


@pytest.mark.parametrize("kind", ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"])
def test_every_float8_has_torchs_value(tmp_path, kind):
    tensor = torch.arange(256, dtype=torch.uint8).view(getattr(torch, f"float8_{kind}"))
    safetensors.torch.save_file({"x": tensor.reshape(-1, 2)}, tmp_path / "a")
    got, expected = rl.open(tmp_path / "a").read(["x"])["x"].ravel(), tensor.float().numpy()
    np.testing.assert_array_equal(got, expected, strict=True)
    assert (np.signbit(got) == np.signbit(expected))[expected == 0].all()


class Unpickled:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


@pytest.mark.parametrize(
    ("array", "reason"),
    [
        (np.array([Unpickled()] * 5), "Python objects"),
        (np.zeros(2, [("o", "O")]), "Python objects"),
        (np.zeros(2, "c8"), "no type for complex64"),
        (np.zeros(2, "V2"), "bfloat16"),
        (np.zeros(2, "M8[Y]"), "unit"),
        (np.array(3), "a single value"),
    ],
)
def test_an_array_that_cannot_be_read_troubles_only_those_who_ask(tmp_path, array, reason):
    save_npz(tmp_path / "a", {"odd.one": array, "x": np.arange(2)})
    dataset = rl.open(tmp_path / "a")
    assert (len(dataset), dataset.read(["x"])["x"].tolist()) == (2, [0, 1])
    with refused(ValueError, f"'odd.one' of .*a' cannot be read: .*{reason}"):
        dataset.read(["odd.one"])
    with refused(ValueError, f"'values' of .*b.npy' cannot be read: .*{reason}"):
        saved(tmp_path / "b.npy", array).read(["values"])


def handmade(entries, body):
    text = json.dumps(entries).encode()
    return len(text).to_bytes(8, "little") + text + body


def entry(dtype, shape, *offsets):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def test_an_unknown_type_of_safetensors_is_named(tmp_path):
    entries = {"q": entry("F4", [2, 2], 0, 2), "x": entry("U8", [2], 2, 4)}
    (tmp_path / "a").write_bytes(handmade(entries, b"\0\0\5\6"))
    assert rl.open(tmp_path / "a").read(["x"])["x"].tolist() == [5, 6]
    with refused(ValueError, "'q' .* type F4"):
        rl.open(tmp_path / "a").read(["q"])


@pytest.mark.parametrize(
    "entries",
    [
        {"x": entry("U8", [5], 0, 4)},
        {"x": entry("U8", [-2, -2], 0, 4)},
        {"x": entry("U8", [4.0], 0, 4)},
        {"x": entry("U8", [4], 0, 4), "y": entry("U8", [2], 2, 4)},
        {"x": entry("U8", [2], 2, 4)},
        {"x": entry(["U8"], [4], 0, 4)},
        {"x": 3},
    ],
)
def test_a_header_that_does_not_fit_its_file(tmp_path, entries):
    (tmp_path / "a").write_bytes(handmade(entries, bytes(4)))
    with refused(OSError, "cannot read .*a'"):
        rl.open(tmp_path / "a")


@pytest.mark.parametrize("writer", ["npy", "npz", "compressed", "safetensors"])
def test_damage_is_an_error_that_names_the_file(tmp_path, writer):
    path, small = tmp_path / "cut.npy", {"values": ARRAYS["x"][:4]}
    WRITERS.get(writer, lambda path, arrays: np.save(path, arrays["values"]))(path, small)
    data = path.read_bytes()
    for size in 3, 9, 40, len(data) // 2, len(data) - 1:
        path.write_bytes(data[:size])
        with refused(OSError, "cut.npy'"):
            rl.open(path)
    errors = 0
    for place in RNG.integers(0, len(data), 60):
        path.write_bytes(data[:place] + bytes([data[place] ^ 4]) + data[place + 1 :])
        try:
            rl.open(path).read(["values"])
        except rl.Error:
            errors += 1
    assert errors > 0


def test_shards_whose_headers_differ_only_in_length(tmp_path):
    shards = [RNG.integers(0, 9, (rows, 3), "u1") for rows in (1, 10, 0, 123, 1)]
    for number, shard in enumerate(shards):
        np.save(tmp_path / f"{number}.npy", shard)
    assert_same(rl.open(tmp_path).read(["values"])["values"], np.concatenate(shards))


def test_arrays_that_were_appended_to_one_file_are_not_dropped(tmp_path):
    with (tmp_path / "a").open("wb") as file:
        np.save(file, [1, 2])
        np.save(file, [3])
    with refused(ValueError, "several arrays"):
        rl.open(tmp_path / "a")


def test_days_that_no_date_holds_do_not_wrap_round(tmp_path):
    days = np.array(["NaT", 2**32], "M8[D]")
    assert saved(tmp_path / "a.npy", days[:1]).to_arrow()["values"].to_pylist() == [None]
    with refused(ValueError, "b.npy': its dates lie beyond"):
        saved(tmp_path / "b.npy", days).read(["values"])


def test_a_file_without_a_header_gets_its_remedy(tmp_path):
    for data, remedy in (bytes(64), "np.memmap"), (b"version https://git-lfs", "lfs pull"):
        (tmp_path / "a.npy").write_bytes(data)
        with refused(ValueError, remedy):
            rl.open(tmp_path / "a.npy")


def test_other_archives_are_no_tables(tmp_path):
    scipy.sparse.save_npz(tmp_path / "a.npz", scipy.sparse.eye_array(3, format="coo"))
    with refused(ValueError, r"a.npz' .* rl.open\({\"x\": scipy.sparse.load_npz"):
        rl.open(tmp_path / "a.npz")
    torch.save(torch.ones(2), tmp_path / "a.pt")
    with refused(ValueError, "Nothing is unpickled"):
        rl.open(tmp_path / "a.pt")


def test_shards_may_differ_in_type_but_not_in_shape(tmp_path):
    save_npz(tmp_path / "a", {"x": np.ones((2, 3), "f2"), "y": np.ones((2, 2), "f2")})
    save_npz(tmp_path / "b", {"x": np.ones((1, 4), "f2"), "y": np.ones((1, 2), "f4")})
    save_npz(tmp_path / "c", {"x": [], "y": np.zeros((0, 2))})
    assert_same(rl.open(tmp_path).read(["y"])["y"], np.ones((3, 2), "f4"))
    with refused(ValueError, r"'x' has rows of shape \(3,\) in .*a' but \(4,\) in .*b'"):
        rl.open(tmp_path).read(["x"])


@pytest.fixture
def uneven(tmp_path):
    for day in 1, 2:
        (tmp_path / f"day={day}").mkdir()
        arrays = {"x": np.arange(4) + 10 * day, "y": np.arange(4) % 2}
        save_npz(tmp_path / f"day={day}" / "a", arrays | {"mean": np.ones(2 + day)})
    return rl.open(tmp_path)


def test_arrays_of_different_lengths_are_tables_of_their_own(uneven):
    assert uneven.read(["x", "day"])["day"].tolist() == [1] * 4 + [2] * 4
    assert len(uneven.pack(["mean"])) == len(uneven.to_arrow(["mean"])) == 7
    assert uneven.take([-1], ["x"])["x"].tolist() == [23]
    odd = uneven.filter(pc.field("y") == 1)
    assert (len(odd), odd.read(["x"])["x"].tolist()) == (4, [11, 13, 21, 23])
    assert sum(len(side.read(["mean"])["mean"]) for side in uneven.split([0.5, 0.5])) == 7
    assert len(uneven.map_batches(lambda rows: rows, columns=["x"])) == 8
    assert len(uneven.filter(pc.field("day") == 2)) == 4
    fitted = uneven.fit({"v": rl.vocab("y")})
    assert fitted.extend(uneven) == fitted
    assert "vocab(y)" in fitted.describe(uneven)
    assert "some rows" in repr(uneven)


def test_they_cannot_be_asked_for_together(uneven):
    for ask in (
        lambda: uneven.read(["x", "mean"]),
        lambda: uneven.pack({"all": rl.stack("*", dtype="float64")}),
        lambda: uneven.filter(pc.field("mean") > 0).read(["x"]),
        lambda: len(uneven),
        uneven.to_arrow,
    ):
        with refused(ValueError, "day=1/a'.* differ in length.*'x' has 4 rows"):
            ask()


def test_beside_parquet_and_in_the_cache(tmp_path, cache):
    np.save(tmp_path / "a.npy", np.ones((2, 3), "f4"))
    write_parquet(tmp_path / "b", {"values": pa.array([[2] * 3], pa.list_(pa.float32(), 3))})
    dataset = rl.open(tmp_path)
    first, again = (one.pack(["values"])._store.container for one in (dataset, rl.open(tmp_path)))
    assert (first.path.parent, first.mapped.status.st_ino) == (cache, again.mapped.status.st_ino)
    np.save(tmp_path / "a.npy", np.zeros((2, 3), "f4"))
    assert rl.open(tmp_path).pack(["values"]).take([0, 2])["values"][:, 0].tolist() == [0, 2]
    for ask in lambda: dataset.read(["values"]), lambda: dataset.take([0], ["values"]):
        with refused(OSError, "a.npy' changed"):
            ask()


@pytest.mark.parametrize("writer", ["foreign", "compressed", "safetensors"])
def test_on_another_file_system(tmp_path, writer):
    WRITERS[writer](tmp_path / "a", ARRAYS)
    with zipfile.ZipFile(outer := io.BytesIO(), "w") as archive:
        archive.write(tmp_path / "a", "a")
    dataset = rl.open("a", filesystem=fsspec.filesystem("zip", fo=outer))
    assert_same(dataset.take([299, 3], list(ARRAYS)), at([299, 3]))


@pytest.mark.parametrize("writer", ["npz", "foreign", "compressed", "foreign compressed"])
def test_a_large_array_is_scanned_in_bounded_memory(tmp_path, writer, monkeypatch):
    WRITERS[writer](tmp_path / "a", {"x": np.zeros((96, 1 << 15), "f4")})  # 12 MiB
    set_batch_bytes(monkeypatch, 1 << 18)
    dataset, in_arrow = rl.open(tmp_path / "a"), pa.total_allocated_bytes()
    next(dataset.scan(["x"], batch_rows=2))
    tracemalloc.start()
    try:
        held = [pa.total_allocated_bytes() - in_arrow for _ in dataset.scan(["x"], batch_rows=2)]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(held) == 48
    assert peak + max(held) < 5 << 20


def test_a_file_of_statistics_among_shards_adds_no_rows(tmp_path):
    for name, arrays in {"a": "x", "c": "yz", "d": "xy"}.items():
        save_npz(tmp_path / name, dict.fromkeys(arrays, np.ones(2)))
    assert np.isnan(rl.open(tmp_path).read(["x"])["x"]).sum() == 2, "a shard may lack an array"
    save_npz(tmp_path / "stats", {"mean": np.ones(3)})
    for shard in {"x": np.ones(2)}, {"x": np.ones(2), "y": np.ones(2), "mean": np.ones(3)}:
        save_npz(tmp_path / "a", shard)
        with refused(ValueError, "stats' is no shard of the table in .*a'.*glob"):
            rl.open([tmp_path / "a", tmp_path / "stats"]).read(["x"])
    with refused(ValueError, "a' has no one number of rows.* It lacks 'z'"):
        rl.open([tmp_path / "a", tmp_path / "c"]).read(["z"])


def test_fields_of_unlike_shapes_do_not_become_lists(tmp_path):
    for width in 2, 3:
        np.save(tmp_path / f"{width}.npy", np.zeros(2, [("xy", "f4", width)]))
    with refused(ValueError, r"'values.xy' has rows of shape \(2,\) in .*2.npy' but \(3,\)"):
        rl.open(tmp_path).read(["values.xy"])
