"""Sparse features in packs, which must give what dense ones do."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from gpu_checks import assert_same_on
from sparse_cases import both, counts, stored_features, stored_table
from store_kinds import assert_loads, assert_takes
from support import FIXTURES, assert_same, refused

import rowlane as rl
from rowlane._features import encode
from rowlane._features.chunks import Encoded
from rowlane._features.kinds import sparse
from rowlane._records import container
from rowlane._stores.views import cpu_sparse
from rowlane._stores.views.expanded import Expanded

ROWS = 60
DENSE, OTHER = counts(dtype="int32"), counts(seed=1)
COLUMNS = {
    "i": np.arange(ROWS),
    "total": DENSE.sum(1),
    "user": np.arange(ROWS) // 7,
    "seen": [[row] * (row % 3) for row in range(ROWS)],
    "name": [f"cell {row}" for row in range(ROWS)],
}
FEATURES = {
    "column": lambda: "x",
    **{one: lambda one=one: rl.column("x", dtype=one) for one in ("uint8", "float16", "float64")},
    "log1p": lambda: rl.log1p("x"),
    "clip": lambda: rl.clip("x", 2, 5, dtype="int8"),
    "negative zeros": lambda: -rl.column("x"),
    "standardize": lambda: rl.clip(rl.standardize(rl.log1p("x")), None, 2),
    "by a total that may be 0": lambda: rl.log1p(rl.column("x") / rl.column("total") * 1e4),
    "and then standardized": lambda: rl.standardize(rl.column("x") / rl.column("total")),
    "unlike in every row": lambda: rl.standardize("x") + rl.row_index(),
    "two matrices": lambda: rl.column("x") - rl.column("other") * rl.valid("other"),
    "filled": lambda: rl.column("x", fill="mean"),
    "comparison": lambda: rl.column("x") < 3,
    "bucket": lambda: rl.bucket("x", quantiles=[0.9]),
    "vocab": lambda: rl.vocab("x", min_count=40),
    "hashed": lambda: rl.hashed("x", 1000),
}


@pytest.mark.parametrize("name", FEATURES)
def test_a_feature_gives_the_bits_of_a_dense_column(name, monkeypatch):
    monkeypatch.setattr(encode, "EXPANDED_BYTES", 200 * sparse.ENTRY_BYTES)
    ours = rl.open({"x": sp.csr_array(DENSE), "other": sp.coo_array(OTHER), **COLUMNS})
    theirs = rl.open({"x": DENSE, "other": OTHER, **COLUMNS})
    rows, fitted = ours.pack({"f": FEATURES[name]()}), theirs.fit({"f": FEATURES[name]()})
    assert rows.features == fitted == ours.fit({"f": FEATURES[name]()})
    assert_same(rows.take(range(ROWS)), theirs.read(fitted))
    assert_same(ours.read(fitted), theirs.read(fitted))
    is_full = name == "unlike in every row"
    assert (rows._pack.items["f"] > DENSE.size / 2) == is_full


@pytest.mark.parametrize("shift", [0, 0.1])
def test_statistics_from_entries_are_those_of_the_dense_values(shift):
    """With random bits, floats have every exponent, and the last column has the extremes."""
    values = np.random.default_rng(0).integers(2**64, size=DENSE.shape, dtype="u8").view("f8")
    values[:6, -1] = np.finfo("f8").max, np.finfo("f8").min, 5e-324, -5e-324, np.nan, 1
    values[:, :12] = np.frexp(values[:, :12])[0]
    values[:, :-1][DENSE[:, :-1] == 0] = 0
    ours, theirs = (
        data.fit({"z": rl.standardize(rl.column("x") + shift)}) for data in both(values)
    )
    assert (ours["z"].mean, ours["z"].std) == (theirs["z"].mean, theirs["z"].std)


def test_an_infinite_blank_has_no_mean_only_where_it_occurs():
    def fit(dense):
        return both(dense)[0].fit({"z": rl.standardize(1 / rl.column("x"))})["z"]

    assert fit(np.array([[1, 4], [2, 4]])).mean == (0.75, 0.25)
    with refused(ValueError, "has an infinite value"):
        fit(np.array([[1, 4], [2, 0]]))


WIDE = {
    "bytes": lambda: rl.column("x") < 2,
    "halves": lambda: rl.column("x", dtype="float16"),
    "floats": lambda: "x",
    "a blank for each position": lambda: rl.standardize("x"),
    "doubles": lambda: rl.standardize("x", dtype="float64"),
}


@pytest.mark.parametrize("name", WIDE)
def test_a_large_batch_overwrites_whatever_was_there(name):
    """Its rows are streamed, in tiles, and begin anywhere in a cache line."""
    ours, dense = both(counts(5, 2051))
    rows = ours.pack({"x": WIDE[name]()})
    count = 3 * cpu_sparse.STREAMED_BYTES // 2 // rows._store.row_bytes
    indices = np.random.default_rng(0).integers(5, size=count)
    memory = np.full((count + 2, 2051), 1, rows.features["x"].dtype)
    rows.take(indices, out={"x": memory[1:-1]})
    assert_same(memory[1:-1], dense.read(rows.features)["x"][indices])
    assert (memory[[0, -1]] == 1).all()


def test_the_caller_may_write_to_a_batch():
    ours = both(dense := counts(ROWS, 600), i=COLUMNS["i"])[0]
    loader = rl.Loader(ours.pack(["x", "i"]), 700, order=lambda epoch: np.arange(8400) ** 2 % ROWS)
    for batch in loader:
        assert_same(batch["x"], dense[batch["i"]])
        batch["x"] += 1


def test_a_zero_is_an_error_only_where_there_is_one():
    def features():
        return {"x": rl.clip(6 / rl.column("x"), None, None, dtype="int8")}

    assert both(np.full((2, 2), 3))[0].pack(features())[1]["x"].tolist() == [2, 2]
    with refused(ValueError, "holds inf, which does not fit int8"):
        both(np.eye(2))[0].pack(features())


def test_a_feature_that_would_be_dense_and_huge_is_refused():
    data = rl.open({"x": sp.eye_array(1000, 10**6), "bias": np.arange(1000)})
    with refused(ValueError, "'y' would store about 996,000,000 values.*Loader's transform"):
        data.pack({"y": rl.column("x") + rl.column("bias")})
    with refused(ValueError, "'x has values at' is reserved"):
        data.pack({"x": "x", "x has values at": "bias"})


def test_with_a_dense_matrix_it_is_dense():
    rows = both(DENSE, other=OTHER)[0].pack({"sum": rl.column("x") + rl.column("other")})
    assert_same(rows.take(range(ROWS))["sum"], DENSE.astype("float32") + OTHER)
    assert rows._pack.container.metadata["version"] != "3"


def test_a_request_may_be_dense_or_sparse():
    data = both(DENSE)[0]
    fitted = pickle.loads(pickle.dumps(data.pack({"x": rl.standardize("x")}).features))
    row = DENSE[5]
    forms = row, sp.csr_matrix(DENSE)[5], sp.coo_array(row), torch.tensor(row).to_sparse()
    assert_same(fitted.encode([{"x": one} for one in forms]), data.take([5] * 4, fitted))
    with refused(TypeError, "(?s)'x' holds .* is not one row"):
        fitted.encode({"x": sp.csr_array(DENSE)})


@pytest.fixture(scope="module")
def packs(tmp_path_factory):
    """The paths of a sparse pack, and of a dense one."""
    paths = [tmp_path_factory.mktemp("packs") / "cells" for _ in range(2)]
    for data, path in zip(both(DENSE, **COLUMNS), paths, strict=True):
        features = {"seen": "seen", "x": "x", "i": "i", "user": "user", "name": rl.text("name")}
        data.pack(features | {"z": rl.standardize("x")}, path=path)
    return paths


def numbers(rows):
    return rows.select(["z", "user", "x"])


VIEWS = {
    "pack": lambda rows, dense: rows,
    "select": lambda rows, dense: rows.select(["name", "z"]),
    "without it": lambda rows, dense: rows.select(["seen"]),
    "subset": lambda rows, dense: rows.subset([2] * 40 + [1, 59]),
    "split": lambda rows, dense: rl.concat(rows.split([0.5, 0.5], by="user")[::-1]),
    "concat": lambda rows, dense: rl.concat([rows, rows]),
    "with a dense pack": lambda rows, dense: rl.concat([rows, dense]),
    "zip": lambda rows, dense: rl.zip([dense.select("i"), numbers(rows)]),
    "join": lambda rows, dense: dense.select("seen").join(numbers(rows), "seen"),
    "absent": lambda rows, dense: dense.select("i").join(
        numbers(rows).subset([0, 7]), "i", key="user", missing=9
    ),
    "windows": lambda rows, dense: numbers(rows).windows(3, within="user"),
    "groups": lambda rows, dense: numbers(rows).groups("user"),
    "padded": lambda rows, dense: rows.padded(length=2),
}


@pytest.mark.parametrize("name", VIEWS)
def test_views_give_what_they_do_of_dense_rows(name, packs, monkeypatch):
    monkeypatch.setattr(container, "VERIFIED_AT_ONCE_BYTES", 0)
    ours, dense = map(rl.open_packed, packs)
    view, expected = VIEWS[name](ours, dense), VIEWS[name](dense, dense)
    assert view.features == expected.features
    assert_takes(view, expected.take, 99)
    assert_loads(pickle.loads(pickle.dumps(view)), expected.take, 16, shuffle="block")


def test_other_ways_to_take(packs):
    ours, dense = (numbers(rl.open_packed(path)) for path in packs)
    assert_same(ours.take([[1, 2], [59, 0]]), dense.take([[1, 2], [59, 0]]))
    assert_same(ours[2], dense[2])
    out = {"x": np.full((2, 24), -1, "int32")}
    assert ours.take([1, 9], out=out)["x"] is out["x"]
    assert_same(out["x"], DENSE[[1, 9]])
    assert ours.features.describe(ours) == dense.features.describe(dense)
    with refused(ValueError, "'x'"):
        ours.lengths("x")


def test_states_and_mixtures_do_not_tell_it_from_dense_rows(packs):
    def loaders(rows):
        sources = {"a": rows, "b": rows.subset(slice(9))}
        yield rl.Loader(rows, 25)
        yield rl.Loader(rl.mix(sources, weights={"a": 1, "b": 2}, label="source"), 25)

    for ours, dense in zip(*(loaders(rl.open_packed(path)) for path in packs), strict=True):
        next(batches := iter(dense))
        ours.load_state_dict(dense.state_dict())
        for got, expected in zip(ours, batches, strict=True):
            assert_same(got, expected)
        assert ours.state_dict() == dense.state_dict()


def test_packs_share_one_unpack_unless_their_blanks_differ():
    features = {"x": rl.column("x") + rl.column("bias")}
    first = both(DENSE, bias=np.zeros(ROWS))[0].pack(features)
    same, other = (both(OTHER, bias=np.full(ROWS, n))[0].pack(first.features) for n in (0.0, 1.0))
    assert isinstance(rl.concat([first, same])._store, Expanded)
    assert isinstance(rl.concat([first, same.subset([3])])._store.base, Expanded)
    for rows, bias in (same, 0), (other, 1):
        assert_same(rl.concat([first, rows]).take([ROWS + 4])["x"], OTHER[[4]] + bias)


def test_a_device_expands_it(packs, monkeypatch):
    monkeypatch.setenv("ROWLANE_KERNELS", "triton")
    ours, dense = (rl.open_packed(path).select(["z", "x"]) for path in packs)
    for rows in ours, ours.to("cpu"):
        (batch,) = rl.Loader(rows, 3, order=lambda epoch: [59, 1, 2], device="cpu")
        assert_same_on("cpu", batch, dense.take([59, 1, 2]))


@pytest.mark.parametrize("kernels", ["", "triton"])
@pytest.mark.parametrize("positions", [([3, 0], [1, 1]), ([0, 1], [2, 0])], ids=["wide", "moved"])
def test_entries_outside_their_row_are_damage(positions, kernels, monkeypatch):
    items, lengths = map(np.array, positions)
    monkeypatch.setattr(sparse.SparsePositions, "encode", lambda *_: Encoded([items], lengths))
    monkeypatch.setattr(sparse.SparsePositions, "id_count", 4)
    monkeypatch.setenv("ROWLANE_KERNELS", kernels)
    with refused(ValueError, "is damaged"):
        both(np.eye(2, 3))[0].pack(["x"]).take([0, 1], device="cpu")


def test_the_stored_pack_opens_and_is_written_alike():
    ours, dense = stored_table()
    stored = rl.open_packed(FIXTURES / "version-3-sparse.rowlane")
    assert_same(stored.take(range(12)), dense.read(dense.fit(stored_features())))
    assert stored._pack.container.metadata["version"] == "3"
    assert ours.pack(stored_features())._pack.checksum == stored._pack.checksum
