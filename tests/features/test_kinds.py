"""What every kind of feature must do, and a kind that is added from outside the package."""

import pickle
import pickletools
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pytest
import torch
import vortex
from support import FIXTURES, assert_same, write_parquet

import rowlane as rl
from rowlane._features import arrow
from rowlane._features.kinds.base import KINDS
from rowlane._features.kinds.elementwise import Elementwise


@dataclass(frozen=True)
class Remainder(Elementwise, kind="remainder"):
    """The architecture page's recipe."""

    saved_members = ("column", "shape", "size")
    dtype = "int64"

    size: int = 2

    def for_type(self, kind):
        return self

    def convert(self, flat):
        return arrow.numbers(arrow.decoded(flat).fill_null(0)).astype(np.int64) % self.size


ROWS = 300
TABLE = pa.table(
    {
        "n": pa.array(np.arange(ROWS) * 7, mask=np.arange(ROWS) % 9 == 0),
        "s": [None if row % 11 == 0 else f"w{row % 13}" for row in range(ROWS)],
        "l": [[row] * (row % 4) for row in range(ROWS)],
        "t": pa.array(np.arange(ROWS) * 10**7, pa.timestamp("ms", "Europe/Oslo")),
    }
)
EXAMPLES = {
    "column": lambda: rl.column("n", dtype="int32", fill=-1),
    "vocab": lambda: rl.vocab("s", min_count=2),
    "hashed": lambda: rl.hashed("s", 50),
    "valid": lambda: rl.valid("n"),
    "text": lambda: rl.text("s"),
    "binary": lambda: rl.binary("s"),
    "row_index": rl.row_index,
    "stack": lambda: rl.stack(["n", rl.vocab("s"), Remainder("n")], dtype="float32", fill=0),
    "ragged": lambda: rl.ragged(Remainder("l", size=3), max_len=2, keep="last"),
    "remainder": lambda: Remainder("n", size=5),
    "clip": lambda: rl.clip(rl.column("n", fill=0), 10, 99, dtype="int16"),
    "log1p": lambda: rl.log1p("n"),
    "standardize": lambda: rl.standardize(Remainder("n", size=5)),
    "filled": lambda: rl.column("n", fill="median"),
    "arithmetic": lambda: rl.column("n") / (rl.vocab("s") + 1),
    "comparison": lambda: rl.column("n") > rl.row_index() * 6,
    "bucket": lambda: rl.bucket("n", quantiles=4),
    "time": lambda: rl.time("t", "hour"),
    "hashed_cross": lambda: rl.hashed(["s", rl.time("t", "weekday")], 50),
    "vocab_cross": lambda: rl.vocab(["s", rl.bucket("n", quantiles=3)]),
}


@pytest.fixture(scope="module")
def fitted():
    return rl.open(TABLE).fit({name: make() for name, make in EXAMPLES.items()})


def test_every_kind_has_an_example():
    assert all(make().kind == name for name, make in EXAMPLES.items())
    shown = {node.kind for make in EXAMPLES.values() for node in make().nodes()}
    assert shown == set(KINDS) - {"viewed", "padded", "sparse", "sparse_positions"}


def test_a_kind_from_outside_gives_its_values(fitted):
    got = rl.open(TABLE).read(fitted)
    assert got["remainder"][:4].tolist() == [0, 2, 4, 1]
    assert got["ragged"].values[:5].tolist() == [1, 2, 2, 0, 0]


def test_files_packs_and_loaders_give_the_same_bits(fitted, tmp_path):
    expected = rl.open(TABLE).read(fitted)
    vortex.io.write(TABLE, str(tmp_path / "a.vortex"))
    for path in tmp_path / "a.vortex", write_parquet(tmp_path / "a.parquet", TABLE):
        assert_same(rl.open(path).read(fitted), expected)
        rows = rl.open(path).pack({name: make() for name, make in EXAMPLES.items()})
        assert rows.features == fitted
        assert_same(next(iter(rl.Loader(rows, ROWS, shuffle=False))), expected)


@pytest.mark.parametrize("kind", EXAMPLES)
def test_a_request_gives_the_same_bits(fitted, kind):
    expected = rl.open(TABLE).read({kind: fitted[kind]})
    assert_same(fitted.encode(TABLE.to_pylist(), features=[kind]), expected)


@pytest.mark.parametrize("kind", EXAMPLES)
def test_a_kind_says_what_it_gives(fitted, kind):
    feature = fitted[kind]
    values = rl.open(TABLE).read({kind: feature})[kind]
    if isinstance(values, pa.Array):
        assert (str(values.type), feature.shape, feature.sizes) == (feature.dtype, (), (None,))
        return
    values = values.values if feature.is_ragged else values
    assert (values.dtype.name, values.shape[1:]) == (feature.dtype, feature.shape)
    for column, size in zip(values.reshape(len(values), -1).T, feature.sizes, strict=True):
        assert size is None or 0 <= column.min() <= column.max() < size


@pytest.mark.parametrize("kind", EXAMPLES)
def test_a_kind_is_saved_whole_and_pickled_under_public_names(fitted, kind):
    for feature in EXAMPLES[kind](), fitted[kind]:
        data = pickle.dumps(feature)
        assert pickle.loads(data) == feature
        assert not any("rowlane." in str(one) for _, one, _ in pickletools.genops(data))
    assert rl.open(TABLE).fit({kind: fitted[kind]})[kind] == fitted[kind]


def test_stored_kinds_still_give_their_values(fitted):
    stored = rl.Features.load(FIXTURES / "version-2-transforms.features")
    assert len(stored) == 10
    assert_same(rl.open(TABLE).read(stored), rl.open(TABLE).read({n: fitted[n] for n in stored}))


def test_features_can_sit_in_a_checkpoint_of_weights(fitted, tmp_path):
    torch.save({"features": fitted}, tmp_path / "checkpoint")
    with torch.serialization.safe_globals([rl.Features]):
        assert torch.load(tmp_path / "checkpoint")["features"] == fitted
