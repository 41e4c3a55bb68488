"""The columns of a matrix get fields of their own where that pays."""

import json

import numpy as np
import pytest
import safetensors
import torch
from support import assert_same

import rowlane as rl
from rowlane._bench.clicks import FEATURES, clicks
from rowlane._records import layout

rng = np.random.default_rng(0)
EMBEDDINGS = {
    "normal": rng.normal(size=(3000, 768)).astype("f4"),
    "uniform": rng.random((3000, 32), "f4"),
    "half": rng.normal(size=(3000, 64)).astype("f2"),
    "quantised": rng.normal(0, rng.uniform(15, 40, 96), (3000, 96)).clip(-127, 127).astype("i1"),
    "one_dead_column": (rng.normal(size=(3000, 128)) * (np.arange(128) > 0)).astype("f4"),
}


def version_of(path):
    with safetensors.safe_open(path, "numpy") as file:
        return file.metadata()["version"]


def test_matrices_take_as_few_bytes_as_their_columns(tmp_path):
    dataset = rl.open(clicks(30_000))
    matrices, from_columns = dataset.read(FEATURES), dataset.pack(FEATURES)
    rl.open(matrices).pack(list(matrices), path=tmp_path / "rows")
    rows = rl.open_packed(tmp_path / "rows")
    assert rows._store.record_bytes <= 1.05 * from_columns._store.record_bytes
    assert_same(rows.take(np.arange(30_000)), matrices)
    assert rows.features["ids"].size == max(from_columns.features["ids"].sizes)
    assert version_of(tmp_path / "rows") == "2"


@pytest.mark.parametrize("width", [2, 60, 300])
def test_a_table_of_any_width(width):
    matrix = rng.integers(0, 2 ** (1 + np.arange(width) * 13 % 20), (500, width)).astype("f4")
    rows = rl.open({"m": matrix}).pack(["m"])
    assert len(rows._store.groups[0].fields) == width
    assert_same(rows.take(np.arange(500))["m"], matrix)


@pytest.mark.parametrize("kind", EMBEDDINGS)
def test_an_embedding_stays_one_copy(kind, tmp_path):
    (group,) = rl.open({"e": EMBEDDINGS[kind]}).pack(["e"], path=tmp_path / "rows")._store.groups
    assert (group.is_bulk, len(group.fields), version_of(tmp_path / "rows")) == (True, 1, "1")


def test_packs_with_one_field_and_with_many_are_joined():
    days = [rng.integers(0, [9, 9, 9], (50, 3)), rng.integers(0, [2, 9, 2**40], (50, 3))]
    first = rl.open({"m": days[0]}).pack(["m"])
    packs = [first, rl.open({"m": days[1]}).pack(first.features)]
    assert [len(one._store.groups[0].fields) for one in packs] == [1, 3]
    got = rl.concat(packs).take(np.arange(100), device="cpu")["m"]
    assert torch.equal(got, torch.from_numpy(np.concatenate(days)))


@pytest.mark.parametrize("count", [0, 2, 4])
def test_a_matrix_with_other_than_a_field_for_each_column_is_refused(count):
    features = rl.open({"m": np.zeros((1, 3))}).fit(["m"])
    field = {"codec": "raw", "width": 64, **layout.UNUSED_NUMBERS, "table": 0}
    layout.parse(features, json.dumps([[field] * 3]), np.empty(0, "u1"), "x")
    with pytest.raises(ValueError, match="fields"):
        layout.parse(features, json.dumps([[field] * count]), np.empty(0, "u1"), "x")
