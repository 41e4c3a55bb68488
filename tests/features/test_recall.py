"""A pack takes its ids from the pass that fitted them, where there is memory for that."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import vortex
from support import assert_same, write_parquet

import rowlane as rl
from rowlane._features import feed, recall
from rowlane._features.encode import encode
from rowlane._features.fit import learn_to_pack
from rowlane._features.resolve import resolve, source_columns
from rowlane._features.vocabulary import counts

ROWS = 5000
NUMBERS = np.random.default_rng(0).zipf(1.3, ROWS) % 3000
TABLE = pa.table(
    {
        "few": pa.array((NUMBERS % 9).astype(str), mask=NUMBERS % 7 == 3),
        "many": pa.array(np.random.default_rng(1).integers(0, 3000, ROWS).astype(str)),
        "number": pa.array(NUMBERS * 10**12, mask=np.arange(ROWS) < 2000),
        "none": pa.nulls(ROWS, pa.string()),
        "twice": NUMBERS % 5,
        "label": NUMBERS % 2,
        "list": [[one] * (one % 3) for one in NUMBERS.tolist()],
        "row": np.arange(ROWS),
    }
)
KEPT = {"few", "many", "number", "none"}


def kept_features():
    texts = [rl.vocab(name, shared="texts", min_count=2) for name in ("few", "many", "none")]
    return {"texts": rl.stack(texts, dtype="int16"), "number": rl.vocab("number", max_size=50)}


def all_features():
    return kept_features() | {
        "twice": rl.stack([rl.vocab("twice"), "twice"]),
        "label": rl.vocab("label", reserve=False),
        "list": rl.ragged(rl.vocab("list")),
    }


@pytest.fixture(scope="module", params=["memory", "parquet", "vortex"])
def dataset(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("recall") / "table"
    if request.param == "parquet":
        options = {"dictionary_pagesize_limit": 2000, "write_batch_size": 100}
        write_parquet(path, TABLE, row_group_size=1800, **options)
    elif request.param == "vortex":
        vortex.io.write(TABLE, str(path))
    return rl.open(TABLE if request.param == "memory" else path)


def columns_read_again(dataset, features):
    """Checks the values that a packer gets, in batches that are not those of the fit."""
    names, asked = dataset._names, []

    def watched(part):
        return part._replace(read=lambda own, **hints: asked.append(own) or part.read(own, **hints))

    parts = list(map(watched, dataset._select().parts()))
    fitted, parts = learn_to_pack(resolve(features, names), parts, names)
    expected = dataset.read(fitted)
    asked.clear()
    for part in parts:
        for whole in part.read(source_columns(fitted.values(), names), batch_rows=1024):
            chunk = whole.cut(slice(1, None))
            for name in fitted.keys() - {"list"}:
                got = np.stack(encode(fitted[name], chunk, names).columns, axis=1)
                assert_same(got, expected[name][chunk.positions].reshape(got.shape))
    return {name for own in asked for name in own}


@pytest.mark.parametrize("is_filtered", [False, True])
def test_a_column_that_only_its_vocabulary_reads_is_read_once(dataset, monkeypatch, is_filtered):
    monkeypatch.setattr(feed, "SLICE_ROWS", 700)
    some = dataset.filter(pc.bit_wise_and(pc.field("row"), 3) != 1) if is_filtered else dataset
    assert columns_read_again(some, kept_features()) == set()
    assert columns_read_again(some, all_features()) == {"twice", "label", "list"}
    rows = some.pack(all_features())
    assert_same(rows.take(np.arange(len(rows))), some.read(rows.features))


@pytest.mark.parametrize(
    ("owner", "limit", "value"), [(recall, "MOST_BYTES", 12_000), (counts, "MOST_RECALLED_IDS", 20)]
)
def test_beyond_a_bound_columns_are_read_again(dataset, monkeypatch, owner, limit, value):
    monkeypatch.setattr(feed, "SLICE_ROWS", 700)
    monkeypatch.setattr(owner, limit, value)
    monkeypatch.setenv("ROWLANE_THREADS", "1")  # another thread may count its keys only at the end
    assert set() < columns_read_again(dataset, kept_features()) <= KEPT
