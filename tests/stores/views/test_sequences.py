"""`rows.sequences`. It is also among the views of `test_stacks`."""

import hashlib

import numpy as np
import pytest
from documents import documents, lists_in
from packing_models import sequences_of
from store_kinds import assert_loads
from support import assert_same, refused

import rowlane as rl
from rowlane._stores.views import layout

MODES = "concat", "best_fit"
every_mode = pytest.mark.parametrize("mode", MODES)


def everything(rows, **options):
    return rows.take(np.arange(len(rows)), **options)


def test_the_layouts_of_a_few_documents():
    rows = rl.open({"x": [[1, 2], [], [3, 4, 5, 6, 7, 8], [9], [10, 11, 12]]}).pack(["x"])
    concat, best_fit = (everything(rows.sequences(5, mode=one, pad={"x": -1})) for one in MODES)
    assert {name: values.tolist() for name, values in concat.items()} == {
        "x": [[1, 2, 3, 4, 5], [6, 7, 8, 9, 10], [11, 12, -1, -1, -1]],
        "position_ids": [[0, 1, 0, 1, 2], [0, 1, 2, 0, 0], [0, 1, 0, 0, 0]],
        "segment_ids": [[1, 1, 2, 2, 2], [1, 1, 1, 2, 3], [1, 1, 0, 0, 0]],
    }
    assert {name: values.tolist() for name, values in best_fit.items()} == {
        "x": [[3, 4, 5, 6, 7], [10, 11, 12, 1, 2], [8, 9, -1, -1, -1]],
        "position_ids": [[0, 1, 2, 3, 4], [0, 1, 2, 0, 1], [0, 0, 0, 0, 0]],
        "segment_ids": [[1, 1, 1, 1, 1], [1, 1, 1, 2, 2], [1, 2, 0, 0, 0]],
    }


@pytest.mark.parametrize(
    ("mode", "seed", "count", "digest"),
    [
        ("concat", None, 3948, "52c4b2c7358de0e5"),
        ("concat", 7, 3948, "36f771d5e9bde86f"),
        ("best_fit", None, 3949, "dd5350e9f93ef84d"),
        ("best_fit", 7, 3949, "005d4b2946c2aadd"),
    ],
)
def test_layouts_never_change(mode, seed, count, digest):
    rows = documents(np.arange(3000) ** 2 % 1009 // 3).sequences(128, mode=mode, seed=seed)
    found = hashlib.sha256(b"".join(one.tobytes() for one in everything(rows).values()))
    assert (len(rows), found.hexdigest()[:16]) == (count, digest)


@every_mode
@pytest.mark.parametrize("seed", range(12))
def test_it_equals_the_plain_algorithm(mode, seed, monkeypatch):
    monkeypatch.setattr(layout, "PART_ROWS", 1)
    rng, length = np.random.default_rng(seed), [1, 2, 7, 16, 100, 257][seed % 6]
    spread = rng.lognormal(np.log(length / 3), 1.2, 400) if seed < 6 else rng.integers(0, 9, 400)
    rows = documents(spread.astype(int), labels="int64")
    options = {
        "mode": mode,
        "pad": {"labels": -100},
        "blank_first": ["labels"],
        "seed": seed or None,
    }
    expected = sequences_of(lists_in(rows), length, **options)
    packed = rows.sequences(length, **options)
    assert_same(everything(packed), expected)
    assert_loads(packed, lambda at: {name: one[at] for name, one in expected.items()}, 7)
    assert np.count_nonzero(expected["segment_ids"]) == rows.lengths("tokens").sum()


@every_mode
@pytest.mark.parametrize("lengths", [[], [0, 0], [8], [8, 16, 0, 24], [1] * 40])
def test_rows_that_are_absent_or_fill_sequences_exactly(mode, lengths):
    rows = documents(lengths)
    assert_same(everything(rows.sequences(8, mode=mode)), sequences_of(lists_in(rows), 8, mode))


@every_mode
def test_an_index_takes_at_most_twenty_bytes_a_document(mode):
    lengths = np.full(1000, 10**9 + 127)  # each is cut, and what is left has a sequence to itself
    index = layout.MODES[mode](lengths, 128)
    assert sum(one.nbytes for one in index[1:]) <= 20 * len(lengths) + 12
    assert index.sequences >= lengths.sum() / 128


@pytest.mark.parametrize(
    "view",
    [
        lambda rows: rows,
        lambda rows: rl.concat([rows, rows]).subset([2, 1]),
        lambda rows: rl.zip([rows.subset(slice(None, None, -1)), documents([1, 1], "other")]),
    ],
)
def test_only_the_pieces_of_a_long_document_are_read(view, tmp_path):
    path = tmp_path / "long"
    tokens = np.random.default_rng(0).integers(2**62, size=2_200_000)
    lists = rl.Ragged(tokens, np.array([0, 2_199_999, 2_200_000]))
    documents(lists, path=path).close()
    rows = view(rl.open_packed(path)).select("tokens").sequences(100)
    assert rows.take([3])["tokens"][0, 1] in tokens[300:302]
    heap = rows._store.containers[0].sections["heap.0"]
    assert heap.blocks["is_checked"].sum() == 1 < len(heap.blocks)


@every_mode
def test_lists_that_lie_in_no_heap_are_taken_whole(mode):
    users = np.append(np.arange(300), np.full(900, 7))  # one list far outgrows the room for it
    grouped = (
        rl.open({"user": users, "item": np.arange(1200)}).pack(["user", "item"]).groups("user")
    )
    rows = rl.concat([grouped, grouped.subset(slice(9))]).select("item")
    expected = sequences_of(lists_in(rows), 64, mode)
    assert_loads(
        rows.sequences(64, mode=mode), lambda at: {n: expected[n][at] for n in expected}, 1
    )
    assert_same(rows.padded().take([7])["item"], rows.take([7])["item"].padded())


def test_features_describe_the_output():
    rows = documents([3, 4], labels="int64").sequences(5, pad={"tokens": 50, "labels": -100})
    found = {name: (one.dtype, one.shape, one.size) for name, one in rows.features.items()}
    assert found == {
        "tokens": ("int32", (5,), 51),
        "labels": ("int64", (5,), None),
        "position_ids": ("int64", (5,), 5),
        "segment_ids": ("int64", (5,), 6),
    }


def test_errors_name_the_feature_and_the_row():
    table = {"a": [[1], [2, 3], [4]], "b": [[1], [2, 3], []], "label": [1, 2, 3]}
    rows = rl.open(table).pack(list(table))
    with refused(ValueError, "'label' holds one int64 in row 0.*select"):
        rows.sequences(4)
    with refused(ValueError, "in row 2, 'b' has 0 items and 'a' has 1"):
        rows.select(["a", "b"]).sequences(4)
    assert len(rows.select(["a", "b"]).subset([0, 1]).sequences(4)) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": 0}, "length must be at least 1"),
        ({"mode": "first_fit"}, "mode must be one of"),
        ({"pad": 0}, "pad as a dict by feature"),
        ({"pad": {"token": 0}}, "Did you mean 'tokens'"),
        ({"pad": {"tokens": 2**31}}, "pad value of 'tokens'"),
        ({"pad": {"tokens": None}}, "must be a number"),
        ({"blank_first": ["tokens"]}, "needs a value in pad"),
        ({"blank_first": ["labels"]}, "no feature for blank_first"),
        ({"seed": 0.5}, "seed must be an integer"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with refused(ValueError, message):
        documents([1, 2]).sequences(**{"length": 4, **options})


def test_what_cannot_be_packed_is_refused():
    with refused(ValueError, "adds its own 'position_ids'"):
        documents([1], "position_ids").sequences(4)
    with refused(ValueError, "'tokens' is padded already"):
        documents([1]).padded().sequences(4)
