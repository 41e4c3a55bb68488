import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
from support import assert_same, lists_of, refused, write_parquet

import rowlane as rl

ROWS = 200_000
FEATURES = {"m": rl.stack(["a", "key"]), "l": rl.ragged("l"), "row": rl.row_index()}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder, a = tmp_path_factory.mktemp("table"), np.arange(ROWS)
    offsets = np.append(0, (a % 3).cumsum())
    lists = pa.LargeListArray.from_arrays(offsets, np.repeat(a, a % 3))
    table = pa.table({"a": a, "key": a % 1000, "l": lists})
    write_parquet(folder / "day=1" / "part", table[:150_000], row_group_size=70_000)
    write_parquet(folder / "day=2" / "part", table[150_000:], row_group_size=999)
    return rl.open(folder)


def expected(a, positions=None):
    a = np.asarray(a, np.int64)
    return {
        "m": np.stack([a, a % 1000], 1),
        "l": rl.Ragged(np.repeat(a, a % 3), np.append(0, (a % 3).cumsum())),
        "row": np.arange(len(a)) if positions is None else np.asarray(positions, np.int64),
    }


def test_read(dataset):
    assert_same(dataset.read(FEATURES), expected(range(ROWS)))


@pytest.mark.parametrize("size", [999, 65_536, 150_001, 10**9])
def test_scan_gives_full_batches_across_files(dataset, size):
    starts = range(0, ROWS, size)
    for start, batch in zip(starts, dataset.scan(FEATURES, batch_rows=size), strict=True):
        rows = range(start, min(start + size, ROWS))
        assert_same(batch, expected(rows, rows))


@pytest.mark.parametrize("indices", [[], [5], [-1, 70_000, 3, 3, 149_999, 150_000, -ROWS]])
def test_take(dataset, indices):
    rows = np.arange(ROWS)[indices]
    assert_same(dataset.take(indices, FEATURES), expected(rows, rows))


@pytest.mark.parametrize("index", [ROWS, -ROWS - 1, 2**64 - 1, 10**30])
def test_an_index_out_of_range(dataset, index):
    with refused(IndexError, f"index {index} is out of range for {ROWS} rows"):
        dataset.take([index], FEATURES)


@pytest.mark.parametrize("indices", [[0.5], [True], [[0]], 3])
def test_indices_of_the_wrong_kind(dataset, indices):
    with refused(TypeError, "indices must"):
        dataset.take(indices, FEATURES)


def test_filters_chain_and_renumber_the_rows(dataset):
    narrow = dataset.filter(pc.field("key") < 10).filter(
        (pc.field("day") == 2) | (pc.field("a") < 5)
    )
    kept = np.array([a for a in range(ROWS) if a % 1000 < 10 and (a >= 150_000 or a < 5)])
    assert len(narrow) == len(kept)
    assert_same(narrow.read(FEATURES), expected(kept))
    assert_same(narrow.take([7, -1], FEATURES), expected(kept[[7, -1]], [7, len(kept) - 1]))
    assert_same(narrow.pack(FEATURES).take(np.arange(len(kept))), expected(kept))
    assert narrow.to_arrow(["a"])["a"].to_pylist() == kept.tolist()


def test_a_dataset_without_rows(dataset):
    empty = dataset.filter(pc.scalar(False))
    assert_same(empty.read(FEATURES), expected([]))
    assert_same(empty.pack(FEATURES).take([]), expected([]))
    assert list(empty.scan(FEATURES)) == list(rl.Loader(empty.pack(FEATURES), 4)) == []
    assert empty.to_arrow().schema == dataset.schema


def test_a_filter_keeps_nan_rows_that_statistics_would_drop(tmp_path):
    dataset = rl.open(write_parquet(tmp_path / "a", {"x": [3.0, math.nan, None, 3.0]}))
    for expression in pc.field("x") != 3, ~(pc.field("x") < 5), pc.field("x").is_nan():
        assert_same(dataset.filter(expression).read(["x"])["x"], np.array([math.nan]))


@pytest.mark.parametrize(
    ("expression", "builtin", "message"),
    [
        (pc.field("dya") < 2, KeyError, "no column 'dya'. Did you mean 'day'"),
        (pc.field("day") == "x", ValueError, "does not suit this data"),
        (pc.field("day") + 1, TypeError, "gives int64"),
        ("day < 2", TypeError, "pyarrow expression"),
    ],
)
def test_a_bad_filter_is_refused_at_once(dataset, expression, builtin, message):
    with refused(builtin, message):
        dataset.filter(expression)


@pytest.mark.parametrize("by", [None, "a"])
def test_splits_partition_the_rows_also_when_nested(dataset, by):
    train, rest = dataset.split([0.8, 0.2], by=by)
    sides = [side.read(["a"])["a"] for side in (train, *rest.split([0.5, 0, 0.5], by=by))]
    assert np.array_equal(np.sort(np.concatenate(sides)), np.arange(ROWS))
    assert [len(side) / ROWS for side in sides] == pytest.approx([0.8, 0.1, 0, 0.1], abs=0.005)


def test_equal_keys_land_together_whatever_the_table():
    keys = [None, *map(str, range(200))]
    once, thrice = (
        rl.open({"k": keys}),
        rl.open({"k": pa.array(keys[::-1] * 3).dictionary_encode()}),
    )
    for small, large in zip(
        *(one.split([0.5, 0.5], by="k", seed=3) for one in (once, thrice)), strict=True
    ):
        assert set(small.to_arrow()["k"].to_pylist()) == set(large.to_arrow()["k"].to_pylist())
        assert 3 * len(small) == len(large) > 200


def test_a_split_is_independent_of_hashed(dataset):
    quarter, _ = dataset.split([0.25, 0.75], by="a")
    hashes = quarter.read({"h": rl.hashed("a", 2**63 - 1)})["h"]
    assert np.mean(hashes < 2**62) == pytest.approx(0.5, abs=0.01)


def test_splits_are_pinned():
    dataset = rl.open({"n": np.arange(100, 112), "s": [*"abcdefghijk", None]})

    def first(**options):
        return dataset.split([0.5, 0.5], **options)[0].read({"row": "n"})["row"].tolist()

    assert [first(), first(seed=1), first(by="n"), first(by="s")] == [
        [100, 104, 108, 109],
        [111],
        [102, 106, 111],
        [100, 101, 102, 103, 104, 106, 107, 109, 110, 111],
    ]


@pytest.mark.parametrize("fractions", [[0.5, 0.4], [1.5, -0.5], [], 0.5, [math.nan], [80, 20]])
def test_fractions_must_add_up(dataset, fractions):
    with refused(ValueError, "add up to 1"):
        dataset.split(fractions)


@pytest.fixture(params=["read", "take"])
def fill(request):
    dataset = rl.open({"a": [1, 2], "b": [3, 4], "l": [[5], [6, 7]]})
    features = {"m": rl.stack(["a", "b"]), "a": "a", "l": "l"}
    if request.param == "read":
        return lambda **options: dataset.read(features, **options)
    return lambda **options: dataset.pack(features).take([0, 1], **options)


def test_out_is_filled_in_place(fill):
    strided, tensor = np.zeros((2, 2), "int64").T, torch.zeros(2, dtype=torch.int64)
    lists = rl.Ragged(np.zeros(9, "int64"), np.zeros(3, "int64"))
    got = fill(out={"m": strided, "a": tensor, "l": lists})
    assert (got["m"] is strided, got["a"] is tensor, tensor._version) == (True, True, 1)
    assert (strided.tolist(), tensor.tolist(), lists_of(got["l"])) == (
        [[1, 3], [2, 4]],
        [1, 2],
        [[5], [6, 7]],
    )
    assert np.shares_memory(got["l"].values, lists.values)


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ({"a": np.zeros(3, "int64")}, r"int64 of shape \(2,\), not int64 of shape \(3,\)"),
        ({"a": np.zeros(2, "int32")}, "not int32"),
        ({"a": np.zeros(2, ">i8")}, "not >i8"),
        ({"a": np.frombuffer(bytes(16), "int64")}, "read-only"),
        ({"a": torch.zeros(1, dtype=torch.int64).expand(2)}, "repeats its memory"),
        ({"l": rl.Ragged(np.zeros(2, "int64"), np.zeros(3, "int64"))}, "room for 2 items"),
        ({"z": np.zeros(2)}, "no feature 'z'"),
    ],
)
def test_a_bad_out_is_refused(fill, out, message):
    with refused(ValueError, message):
        fill(out=out)


def test_devices(fill):
    assert fill(device="cpu")["l"].offsets.tolist() == [0, 1, 3]
    assert fill(device="meta")["m"].device.type == "meta"
    for device in "cuda:99", "gpu":
        with refused(RuntimeError, f"device '{device}' is not available"):
            fill(device=device)


def test_unfinished_scans_can_be_collected_at_any_moment():
    dataset = rl.open({"a": np.arange(100)})
    for number in range(1500):
        cycle = [dataset.scan(["a"], batch_rows=10), *([] for _ in range(number % 50))]
        cycle.append(cycle)
        assert len(next(cycle[0])["a"]) == 10
