"""Counting, ranking and looking up, against Python's Counter and sorted."""

import collections
import threading

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import vortex
from hypothesis import given
from hypothesis import strategies as st
from support import read, refused, write_parquet

import rowlane as rl
from rowlane._features import feed, fit
from rowlane._features.vocabulary import ranking, tables, words
from rowlane._features.vocabulary.cpu_words import Keys
from rowlane._features.vocabulary.shards import Shards

ROWS = 6000


@pytest.fixture(scope="module", autouse=True)
def small_limits():
    """So that a few thousand keys take several slices, shards, tables and buckets."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fit, "ROWS_A_THREAD", 10)
        patch.setattr(feed, "SLICE_ROWS", 1500)
        patch.setattr(tables, "FIRST_CAPACITY", 4)
        patch.setattr(tables, "KEYS_A_CALL", 700)
        patch.setattr(ranking, "BUCKET_KEYS", 500)
        yield


def expected(values, min_count=1, max_size=None):
    counts = collections.Counter(one for one in values if one is not None)
    kept = (one for one in counts if counts[one] >= min_count)
    ranked = sorted(kept, key=lambda one: (-counts[one], one))[:max_size]
    ids = {None: 0} | {one: number for number, one in enumerate(ranked, 2)}
    return ranked, [ids.get(one, 1) for one in values]


def check(dataset, values, **options):
    ranked, ids = expected(values, **options)
    fitted = dataset.fit({"x": rl.vocab("x", **options)})
    assert fitted["x"].values.to_pylist() == ranked
    assert dataset.read(fitted)["x"].tolist() == ids
    rows = dataset.pack({"x": rl.vocab("x", **options)})
    assert rows.features == fitted
    assert rows.take(np.arange(len(ids)))["x"].tolist() == ids


def drawn(keys, seed=0):
    """Some keys often and most seldom, with nulls."""
    rng = np.random.default_rng(seed)
    picks = (rng.random(ROWS) ** 3 * len(keys)).astype(int)
    return [None if pick % 50 == 7 else keys[pick] for pick in picks]


def awkward_bytes():
    """Of every length around a word's, and alike but for zeros, 0xFF or a late byte."""
    rng = np.random.default_rng(1)
    starts = b"", b"\0", b"\xff", b"abcdefg", b"abcdefgh", b"https://example.com/products/"
    ends = (bytes(rng.choice([0, 0, 1, 97, 255], rng.integers(11)).tolist()) for _ in range(4000))
    return [starts[number % len(starts)] + end for number, end in enumerate(ends)]


KEYS = {
    "hex": (pa.string(), lambda: [f"{one * 2654435761 % 2**32:08x}" for one in range(4000)]),
    "mixed": (pa.large_string(), lambda: [f"é{one}" * (one % 4) for one in range(4000)]),
    "bytes": (pa.binary(), awkward_bytes),
    "fixed": (pa.binary(9), lambda: [(one * 997).to_bytes(9, "little") for one in range(4000)]),
    "signed": (pa.int64(), lambda: [(one - 2048) << 52 for one in range(4096)]),
    "unsigned": (pa.uint64(), lambda: [2**64 - 1 - one * 2**52 for one in range(4096)]),
    "narrow": (pa.int8(), lambda: list(range(-128, 128))),
    "flags": (pa.bool_(), lambda: [True, False] * 30),
}


@pytest.mark.parametrize("threads", ["1", "3"])
@pytest.mark.parametrize("name", KEYS)
def test_keys_of_every_kind_rank_alike_on_any_threads(monkeypatch, name, threads):
    monkeypatch.setenv("ROWLANE_THREADS", threads)
    kind, make = KEYS[name]
    values = drawn(make())
    dataset = rl.open({"x": pa.array(values, kind)})
    check(dataset, values)
    check(dataset, values, min_count=2, max_size=700)
    assert dataset.fit({"x": rl.vocab("x")})["x"].values.type == kind


@given(st.lists(st.lists(st.sampled_from([b"\0", b"\xff", b"a", b"bcdefgh"])).map(b"".join)))
def test_bytes_keep_their_order(values):
    assert read(values, rl.vocab("x"), pa.binary()).tolist() == expected(values)[1]


@pytest.mark.parametrize("name", ["hex", "mixed", "signed"])
@pytest.mark.parametrize("form", ["parquet", "overflowing", "vortex"])
def test_files_with_dictionaries_count_only_the_rows_that_are_in(tmp_path, name, form):
    kind, make = KEYS[name]
    values = drawn(make()[:900])
    table, path = pa.table({"x": pa.array(values, kind), "n": np.arange(ROWS)}), tmp_path / "a"
    if form == "vortex":
        vortex.io.write(table, str(path))
    else:
        limit = 2000 if form == "overflowing" else None
        options = {"dictionary_pagesize_limit": limit, "write_batch_size": 100}
        write_parquet(path, table, row_group_size=2500, **options)
    check(rl.open(path), values, min_count=2)
    check(rl.open(path).filter(pc.bit_wise_and(pc.field("n"), 7) == 3), values[3::8])


def test_a_dictionary_may_hold_nulls_repeats_and_unused_values():
    dictionary = pa.array(["unused", "a", None, "b", "a"])
    values = pa.DictionaryArray.from_arrays(pa.array([1, 3, 3, 2, 4, None, 4], "int8"), dictionary)
    check(rl.open({"x": values}), values.to_pylist())


def test_a_dictionary_that_batches_share_is_looked_up_once(monkeypatch):
    monkeypatch.setenv("ROWLANE_THREADS", "1")
    values, sizes, keys_of = pa.array(drawn(["a", "b"])).dictionary_encode(), [], words.keys_of
    monkeypatch.setattr(words, "keys_of", lambda some: sizes.append(len(some)) or keys_of(some))
    assert rl.open({"x": values}).fit({"x": rl.vocab("x")})["x"].size == 4
    assert sizes == [2]


def test_only_used_entries_must_fit_a_shared_type():
    times = pa.array([2**62, 5], pa.timestamp("s"))
    table = {
        "s": pa.DictionaryArray.from_arrays([1], times),
        "ns": pa.array([5 * 10**9], pa.timestamp("ns")),
    }
    features = {name: rl.vocab(name, shared="t") for name in table}
    assert rl.open(table).fit(features)["s"].size == 3
    with refused(ValueError, "cannot hold a key"):
        rl.open(table | {"s": times[:1]}).fit(features)


def test_a_string_that_is_not_utf8_is_refused():
    with refused(ValueError, "UTF-?8"):
        rl.open({"x": pa.array([b"\xfe"]).view(pa.string())}).fit({"x": rl.vocab("x")})


def colliding(texts):
    keys = words.keys_of(pa.array(texts))
    return words.read_only(Keys(np.full(len(texts), keys.words[0]), keys.offsets, keys.data))


def test_texts_whose_hashes_collide_stay_apart():
    texts = ["-" * at + "x" + "-" * (n - at - 1) for n in (9, 31, 48, 70) for at in range(n)]
    index = tables.KeyIndex(colliding(texts))
    assert index.find(colliding([*texts, "-" * 31]), 0).tolist() == [*range(len(texts)), -1]
    shards = Shards(threads=0)
    shards.add(colliding(texts + texts[:3]), None)
    assert shards.close(pa.string()).counts.tolist() == [2] * 3 + [1] * (len(texts) - 3)


def test_counts_do_not_wrap():
    shards, keys = Shards(threads=0), words.keys_of(pa.array([7, 8]))
    for _ in range(3):
        shards.add(keys, None, np.array([2**31, 1]))
    assert shards.close(pa.int64()).counts.tolist() == [3 * 2**31, 3]


@pytest.mark.parametrize("shift", [0, 8, 20, 32, 44])
def test_patterned_keys_spread_over_the_table(shift):
    count = 50_000
    index = tables.KeyIndex(keys := words.keys_of(pa.array(np.arange(count) << shift)))
    assert np.array_equal(index.find(keys, 0), np.arange(count))
    full_lines = index._table.slots.reshape(-1, 16).all(axis=1)
    assert full_lines.mean() < 0.02


def test_threads_that_race_to_build_an_index_place_each_key_once():
    keys = words.keys_of(pa.array(np.arange(30_000)))
    index, found = tables.KeyIndex(keys), []
    threads = [threading.Thread(target=lambda: found.append(index.find(keys, 0))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    index._place(0)
    assert np.array_equal(found, [np.arange(30_000)] * 4)
    assert np.count_nonzero(index._table.slots) == 30_000


def test_a_table_that_cannot_grow_gives_its_own_error(monkeypatch):
    monkeypatch.setattr(tables, "MOST_KEYS", 100)
    with refused(ValueError, "more than 100 keys"):
        rl.open({"x": np.arange(ROWS)}).fit({"x": rl.vocab("x")})
