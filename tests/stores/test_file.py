import json
import os
import pickle

import numpy as np
import pytest
import safetensors
import stored
import torch
import xxhash
from support import FIXTURES, assert_same, lists_of, numbered, refused, write_parquet

import rowlane as rl
from rowlane._records import container
from rowlane._stores.rows import PackedRows

TABLE = {
    "n": [5, 6, 7, 9] * 50,
    "id": [2**60, 1, 2**40 + 1, 2**50] * 50,
    "price": [n / 4 if n % 5 else None for n in range(200)],
    "noise": np.sin(np.arange(1, 201, dtype="f8")).round(15) * 2.0**-30,
    "s": ["b", "a", None, "b"] * 50,
    "l": [[1, 2], [], [3], None] * 50,
}
FEATURES = {"m": rl.stack(["n", "id", rl.vocab("s")]), "price": "price", "noise": "noise", "l": "l"}


@pytest.fixture
def path(tmp_path):
    rl.open(TABLE).pack(FEATURES, path=tmp_path / "rows").close()
    return tmp_path / "rows"


def rewrite_header(path, old, new):
    """Edits the header as a hostile writer would, with a checksum to match."""
    data = bytearray(path.read_bytes())
    size = 8 + int.from_bytes(data[:8], "little")
    sums = size + json.loads(data[8:size])["checksums"]["data_offsets"][0]
    assert old in data[:size]
    data[:size] = data[:size].replace(old, new, 1).rstrip().ljust(size)
    data[sums : sums + 8] = xxhash.xxh3_64_intdigest(data[:size]).to_bytes(8, "little")
    path.write_bytes(data)


def test_it_is_valid_safetensors(path):
    with safetensors.safe_open(path, "numpy") as file:
        assert (file.metadata()["format"], file.metadata()["version"]) == ("rowlane", "1")
        assert len(file.get_tensor("records")) == 200
        assert set(file.keys()) == {"records", "heap.0", "tables", "features", "slack", "checksums"}
    assert (8 + int.from_bytes(path.read_bytes()[:8], "little")) % 4096 == 0
    assert rl.open_packed(path).nbytes == path.stat().st_size


def test_a_fresh_pack_is_read_without_hashing_its_blocks(path, monkeypatch):
    expected = rl.open_packed(path).take(range(200))
    monkeypatch.delattr(container.Section, "_passes")
    with path.open("rb") as file:
        rows = PackedRows(container.Container(file.fileno(), path, is_fresh=True))
    assert_same(rows.take(range(200)), expected)


def test_files_of_version_1_still_open():
    rows = rl.open_packed(FIXTURES / "version-1.rowlane")
    features = rl.Features.load(FIXTURES / "version-1.features")
    assert rows.features == features == rl.open(TABLE).fit(FEATURES)
    got, expected = rows.take(np.arange(200)), rl.open(TABLE).read(features)
    np.testing.assert_allclose(got.pop("noise"), expected.pop("noise"), rtol=1e-12)
    assert_same(got, expected)
    codecs = {field.codec for group in rows._store.groups for field in group.fields}
    assert codecs == {"raw", "for", "dict", "scaled"}


def test_a_pack_of_version_2_still_opens():
    rows = rl.open_packed(FIXTURES / "version-2.rowlane")
    assert_same(rows.take(np.arange(200))["m"], stored.matrix())
    assert len(rows._store.groups[0].fields) == 5


def test_times_and_states_of_version_1_still_open():
    rows = rl.open_packed(FIXTURES / "version-1-times.rowlane")
    features, dataset = (
        rl.Features.load(FIXTURES / "version-1-times.features"),
        rl.open(stored.TIMES),
    )
    expected = dataset.read(dataset.fit(stored.time_features()))
    assert rows.features == features
    assert_same(rows.take(range(12)), expected)
    assert_same(dataset.read(features), expected)
    assert (
        len(rl.concat([rows, dataset.pack(stored.time_features()), dataset.pack(features)])) == 36
    )
    loader = rl.Loader(rows, 5, shuffle="block", seed=3)
    loader.load_state_dict(json.loads((FIXTURES / "version-1-times.state.json").read_text()))
    assert [batch["rest"][:, 0].tolist() for batch in loader] == [[7, 5, 9, 4, 1], [2, 8]]


def test_any_flipped_bit_or_cut_is_an_error(path):
    data = path.read_bytes()
    for at in [*range(0, len(data), 23), len(data) - 1]:
        for damaged in data[:at], data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]:
            path.unlink()  # truncating waits for the disk
            path.write_bytes(damaged)
            with refused(OSError, "rows'"):
                rl.open_packed(path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"version":"1"', b'"version":"9"', "format version '9'"),
        (b'\\"for\\"', b'\\"delta\\"', "codec 'delta'"),
        (b'\\"for\\"', b'\\"scaled\\"', "malformed"),
        (b'\\"for\\"', b'\\"dict\\"', "malformed"),
        (b'\\"width\\":3', b'\\"width\\":57', "malformed"),
        (b'\\"width\\":3', b'\\"width\\":-3', "malformed"),
        (b'\\"width\\":3', b'\\"width\\":3.0', "malformed"),
        (b'\\"table\\":4', b'\\"table\\":5', "malformed"),
        (b'"shape":[200', b'"shape":[201', "malformed"),
        (b'"slack"', b'"other"', "malformed"),
        (
            b'\\"width\\":8,\\"reference\\":0,',
            b'\\"width\\":8,\\"reference\\":99,',
            "outside its heap",
        ),
    ],
)
def test_a_header_with_a_valid_checksum_is_still_checked(path, old, new, message):
    rewrite_header(path, old, new)
    with refused(ValueError, message):
        rl.open_packed(path).take(np.arange(200))


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_large_pack_is_checked_as_it_is_read(tmp_path, shuffle):
    path, column = tmp_path / "rows", np.random.default_rng(0).normal(size=3_000_000)
    rl.open({"x": column}).pack(["x"], path=path).close()
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), b"damage", 20_000_000)
    rows = rl.open_packed(path)
    assert rows[5]["x"] == column[5]
    with refused(OSError, "block 19 of 'records' fails its checksum"):
        rows.take([0, 2_499_500])
    with refused(OSError, "fails its checksum"):
        list(rl.Loader(rows, 4096, shuffle=shuffle))


def test_foreign_paths(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in write_parquet(tmp_path / "a", {"a": [1]}), tmp_path, tmp_path / "pipe":
        with refused(ValueError, "not a pack"):
            rl.open_packed(path)
    with refused(FileNotFoundError, "missing"):
        rl.open_packed(tmp_path / "missing")


def test_single_rows(path):
    rows = rl.open_packed(path)
    row = rows[-200]
    assert (row["m"].tolist(), row["l"].tolist(), row["price"].shape) == ([5, 2**60, 2], [1, 2], ())
    assert lists_of(rows.take([3, 2, 2])["l"]) == [[], [3], [3]]
    assert len(list(numbered(3))) == 3
    with refused(IndexError, "index 200"):
        rows[200]
    with refused(TypeError, "Use take"):
        rows[:2]


def test_closing(path):
    with rl.open_packed(path) as rows:
        batches = iter(rl.Loader(rows, 150))
        next(batches)
    assert len(next(batches)["m"]) == 50
    with refused(ValueError, "closed"):
        rows[0]


def test_pickling(path):
    assert pickle.loads(pickle.dumps(numbered(5)))[4]["i"] == 4
    pickled = pickle.dumps(rl.open_packed(path))
    assert len(pickled) < 500
    assert pickle.loads(pickled)[1]["m"].tolist() == [6, 1, 3]
    rl.open(TABLE).pack(["n"], path=path)
    with refused(OSError, "now holds other rows"):
        pickle.loads(pickled)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize(("start", "workers"), [("fork", 2), ("spawn", 1)])
def test_dataloader_workers_take_rows_after_their_parent(start, workers):
    rows = numbered(500_000)
    rows[0], rows.take(np.arange(500_000)), next(iter(rl.Loader(rows, 8)))
    loader = torch.utils.data.DataLoader(
        rows, 4, sampler=range(10), num_workers=workers, multiprocessing_context=start
    )
    assert torch.cat([batch["i"] for batch in loader]).tolist() == list(range(10))
