"""`Features.encode` against `read`, in each of its ways."""

import collections
import datetime
import decimal
import json
import math
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from support import assert_same, refused, run_python

import rowlane as rl
from rowlane._features.requests import encoder
from rowlane._features.requests.inputs import Input

ROWS, NAN = 700, math.nan
TEXTS = ["", "a", "eight by", "nine byte", "é" * 30, "zero\0", "\0", "x" * 100, "😀"]


def random_table(seed):
    rng = np.random.default_rng(seed)

    def holed(values, kind=None):
        values = values.tolist() if isinstance(values, np.ndarray) else values
        return pa.array([None if rng.random() < 0.15 else one for one in values], kind)

    def lists(make):
        return [make(length).tolist() for length in lengths]

    lengths, seconds = rng.integers(0, 6, ROWS), rng.integers(-(10**9), 2 * 10**9, ROWS)
    return pa.table(
        {
            "n": holed(rng.integers(-5, 100, ROWS), pa.int32()),
            "f": holed(rng.lognormal(0, 3, ROWS)),
            "single": holed(rng.random(ROWS), pa.float32()),
            "flag": holed(rng.random(ROWS) < 0.5),
            "big": holed(
                np.uint64(2**64 - 1) - rng.integers(0, 9 + seed, ROWS).astype("u8"), pa.uint64()
            ),
            "s": holed(
                [TEXTS[n % 9] + "!" * (n // 9) for n in rng.integers(0, 30 + 9 * seed, ROWS)]
            ),
            "raw": holed([bytes([255, n]) for n in rng.integers(0, 9 + seed, ROWS)]),
            "at": holed(seconds * 1000 + 250, pa.timestamp("ms", "Europe/Oslo")),
            "day": holed(seconds // 86400 % 50, pa.date32()),
            "seen": pa.array(lists(lambda length: rng.integers(0, 20 + seed, length))),
            "gaps": pa.array(lists(rng.random)),
            "xy": holed(rng.random((ROWS, 2, 3)), pa.list_(pa.list_(pa.float64(), 3), 2)),
            "user": holed([{"age": n, "tags": [{"id": n}]} for n in range(ROWS)]),
            "label": rng.integers(0, 2, ROWS),
        }
    )


def all_features():
    hour = rl.time("at", "hour", fill=24)
    return {
        "n": rl.column("n", dtype="int8", fill=-1),
        "plain": rl.stack(["n", "f", "single", "flag", rl.vocab("s")], dtype="float32", fill=0),
        "half": rl.column("f", dtype="float64") / 1e4 < rl.column("single", dtype="float16"),
        "short": rl.column("single", dtype="float16"),
        "flag": rl.column("flag", fill=False),
        "logs": rl.standardize(rl.log1p(rl.clip(rl.stack(["n", "f"], fill="median"), 0, None))),
        "ids": rl.stack(
            [
                make(name)
                for name in ("n", "s", "big", "raw", "flag", "at", "day")
                for make in (rl.vocab, lambda name: rl.hashed(name, 2**31))
            ],
            dtype="int32",
        ),
        "label": rl.vocab("label", reserve=False),
        "present": rl.stack([rl.valid(name) for name in ("f", "s", "seen", "user")]),
        "times": rl.stack([hour, rl.time("day", "day"), "at", "day"], dtype="int64", fill=0),
        "bucket": rl.bucket("f", quantiles=10),
        "cross": rl.stack([rl.hashed(["s", hour, "big"], 1000), rl.vocab(["flag", "s"])]),
        "seen": rl.ragged(rl.vocab("seen"), max_len=3, keep="last"),
        "aged": rl.ragged(rl.column("seen") * rl.column("gaps") - rl.column("n", fill=0)),
        "pairs": rl.ragged(rl.hashed(["s", "seen"], 99), max_len=2, keep="first"),
        "xy": rl.standardize(rl.column("xy", fill="mean")),
        "age": rl.column("user.age", fill=-1),
        "tags": "user.tags.id",
        "row": rl.row_index(),
    }


@pytest.fixture(scope="module")
def fitted():
    return rl.open(random_table(0)).fit(all_features())


@pytest.fixture
def no_tables(monkeypatch):
    monkeypatch.delattr(encoder, "encode_as_table")


@pytest.mark.parametrize("rows", [slice(0), slice(1), slice(None)])
def test_steps_give_the_bits_of_read(fitted, rows, no_tables):
    table = random_table(1)[rows]
    assert_same(fitted.encode(table.to_pylist()), rl.open(table).read(fitted))


def test_without_borrowing_the_bits_are_the_same(fitted, monkeypatch):
    monkeypatch.setattr(encoder, "can_run", lambda: False)
    table, plain = random_table(1), rl.Features(fitted)
    for some in table, table[:0]:
        assert_same(plain.encode(some.to_pylist()), rl.open(some).read(fitted))


def test_plain_values_never_meet_python(fitted, no_tables, monkeypatch):
    names = ["plain", "logs", "present", "seen", "aged", "pairs", "xy"]
    monkeypatch.delattr(Input, "plain")
    table = random_table(1)
    expected = rl.open(table).read({name: fitted[name] for name in names})
    assert_same(fitted.encode(table.to_pylist(), features=names), expected)


def test_json_gives_the_same_bits_with_the_row_axis_kept(fitted, no_tables):
    table = random_table(2).drop_columns("raw").append_column("raw", pa.nulls(ROWS))
    for row in range(20):
        sent = {
            key: one for key, one in table[row : row + 1].to_pylist()[0].items() if one is not None
        }
        request = json.loads(json.dumps(sent | {"extra": {}}, default=lambda one: one.isoformat()))
        assert_same(fitted.encode(request), rl.open(table[row : row + 1]).read(fitted))


def test_other_objects_serve_as_the_plain_ones_do(fitted, no_tables):
    plain = {"n": 3, "f": 0.25, "single": None, "flag": True, "s": "a", "seen": [1, 2], "label": 1}
    plain |= {"gaps": [0.5, 1.0], "xy": [[1, 2, 3], [4, 5, 6]], "at": "2024-03-31T01:30:00Z"}
    other = {"n": np.int8(3), "f": decimal.Decimal("0.25"), "single": pd.NA, "flag": np.True_}
    other |= {"s": np.str_("a"), "seen": (1, 2), "gaps": torch.tensor([0.5, 1]), "label": 1}
    other |= {"xy": np.arange(1, 7).reshape(2, 3), "at": pd.Timestamp("2024-03-31 03:30+02:00")}
    expected = fitted.encode(plain | {"user": {"age": 4}})
    assert_same(
        fitted.encode((collections.ChainMap(other, {"user.age": 4.0, "user": {}}),)), expected
    )


def test_a_feature_without_steps_joins_the_others():
    table = {"v": np.ones((2, 3)), "n": [2, 4], "u": np.uint64([1, 2**64 - 1])}
    dataset = rl.open(table)
    fitted = dataset.fit({"ratio": rl.column("v") / rl.column("n"), "n": "n", "u": "u"})
    rows = dataset.to_arrow().to_pylist()
    for count in 1, 2:
        assert_same(fitted.encode(rows[:count]), dataset.take(range(count), fitted))


@pytest.mark.parametrize(
    ("kind", "given", "ticks"),
    [
        (pa.timestamp("ns"), "1970-01-01 00:00:01.000000002", 10**9 + 2),
        (pa.timestamp("ns"), np.datetime64(-1, "ns"), -1),
        (pa.timestamp("ns"), pd.Timestamp(-1), -1),
        (pa.timestamp("s"), datetime.date(1969, 12, 31), -86400),
        (pa.timestamp("s", "UTC"), "1970-01-01T02:00+01:00", 3600),
        (pa.date32(), np.datetime64("1970-01-03"), 2),
        (pa.time32("ms"), "00:00:01.5", 1500),
        (pa.duration("ns"), pd.Timedelta(-1), -1),
        (pa.duration("s"), datetime.timedelta(minutes=1), 60),
    ],
)
def test_times_count_the_fitted_unit(kind, given, ticks):
    fitted = rl.open({"t": pa.array([], kind)}).fit(["t"])
    assert fitted.encode({"t": given})["t"].tolist() == [ticks]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("n", "7", "'n' holds '7', which is not a number"),
        ("n", 300, "'n' holds 300, which does not fit int8"),
        ("n", 1.5, "'n' holds 1.5, which does not fit int8"),
        ("n", NAN, "'n' holds nan, which does not fit int8"),
        pytest.param("f", 10**5000, "'f' holds an enormous integer", id="enormous"),
        ("f", 1e300, "'f' holds 1e.300, which does not fit float32"),
        ("f", [1.0], r"'f' holds \[1.0\], which is not a number"),
        ("single", 1e6, "'single' holds 1000000.0, which does not fit float16"),
        ("s", 7, "'s' holds 7, which is not a string"),
        ("s", "\ud800", "'s' holds '.ud800', which is not valid Unicode"),
        ("big", "7", "'big' holds '7', which is not an integer"),
        ("big", 7.0, "'big' holds 7.0, which is not an integer"),
        ("big", 2**64, "'big' holds 18446744073709551616, which does not fit 64 bits"),
        ("label", 5, "'label' holds 5, which its vocabulary has no id for"),
        ("at", "soon", "'at' holds 'soon', which is not a timestamp"),
        ("at", 1700000000, "'at' holds 1700000000, which is not a timestamp"),
        ("at", "2024-01-01T09:00", "'at' holds '2024-01-01T09:00', which has no zone"),
        ("at", "2024-01-01T09:00:00.0001Z", "'at' holds .* finer than the timestamp.ms."),
        ("seen", 3, "'seen' holds 3, which is not a list"),
        ("seen", [1], "'seen' and 'gaps' have lists of 1 and 0 items in row 1"),
        ("xy", [[1, 2, 3]], "'xy' has, in row 1, a list of 1 items where its shape needs 2"),
        ("user", 5, "'user.age' holds 5, which is not a dict"),
    ],
)
def test_a_wrong_value_is_named_with_its_key(fitted, key, value, message):
    with refused(ValueError, message):
        fitted.encode([{"label": 0}, {"label": 0, key: value}])


def test_other_mistakes_are_named(fitted):
    for request in "{}", [1], None, pd.DataFrame({"n": [1]}):
        with refused(TypeError, "a dict or a list of dicts"):
            fitted.encode(request, features=["n"])
    with refused(KeyError, "Did you mean 'logs'"):
        fitted.encode({}, features=["log"])
    with refused(ValueError, "lacks 'y'.*features="):
        rl.open({"y": [1]}).fit(["y"]).encode({})
    with refused(ValueError, "over max_len=1"):
        rl.open({"l": [[1]]}).fit({"l": rl.ragged("l", max_len=1)}).encode({"l": [1, 2]})
    with refused(ValueError, "not fitted"):
        rl.Features({"s": rl.vocab("s")}).encode({"s": "a"})
    with refused(ValueError, "would round"):
        rl.open({"id": np.float32([1])}).fit(["id"]).encode({"id": 2**24 + 1})


def test_minus_one_is_not_the_greatest_unsigned_key(fitted):
    signed = rl.open({"big": [-1]}).fit({"v": rl.vocab("big")})
    assert signed.encode([{"big": -1}, {"big": 2**64 - 1}])["v"].tolist() == [2, 1]
    assert fitted.encode({"big": -1}, features="ids")["ids"][0, 4] == 1


def test_tensors_on_a_device():
    table = {"x": [0.1, 3.0], "l": [[1], [2, 3]]}
    fitted = rl.open(table).fit({"x": rl.log1p("x", dtype="bfloat16"), "l": "l"})
    got = fitted.encode(pa.table(table).to_pylist(), device="cpu")
    torch.testing.assert_close(got, rl.open(table).read(fitted, device="cpu"), rtol=0, atol=0)
    assert_same(fitted.encode(pa.table(table).to_pylist()), rl.open(table).read(fitted))


def test_threads_share_it(fitted):
    rows = random_table(3).to_pylist()[:60]
    shared = rl.Features(fitted)
    with ThreadPoolExecutor(4) as pool:
        for got, row in zip(pool.map(shared.encode, rows), rows, strict=True):
            assert_same(got, fitted.encode(row))


def test_it_keeps_no_references_and_no_memory(fitted):
    good = {"s": "a" * 20, "f": 0.5, "seen": [1, 2], "gaps": [0.5, 0.5]}
    requests, names = [good, good | {"n": np.int8(1)}], ["pairs", "aged", "plain"]
    watched = [*good.values(), good, np.dtype("float32")]

    def run():
        for request in requests * 300:
            fitted.encode(request, features=names)
        return list(map(sys.getrefcount, watched)), tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        (counts, before), (later_counts, after) = run(), run()
    finally:
        tracemalloc.stop()
    assert counts == later_counts
    assert after - before < 5000


def test_features_fitted_on_pandas_take_nan_for_null(tmp_path):
    frame = pd.DataFrame({"x": [1.0, NAN], "s": ["a", None], "k": [7, 7], "l": [[1], None]})
    features = {
        "x": rl.column("x", fill=0),
        "has": rl.valid("x"),
        "log": rl.log1p(rl.stack("x*", fill=0)),
    }
    features |= {"s": rl.vocab("s"), "k": rl.hashed("k", 99), "l": "l"}
    rl.open(frame).fit(features).save(tmp_path / "f")
    fitted, request = rl.Features.load(tmp_path / "f"), dict.fromkeys("xskl", NAN)
    expected = fitted.encode({})
    assert [expected[name].item() for name in ("x", "has", "log", "s", "k")] == [0] * 5
    assert_same(fitted.encode(request), expected)
    assert_same(rl.open({"x": [NAN], "s": [NAN], "k": [NAN], "l": [None]}).read(fitted), expected)
    assert_same(fitted.encode({"k": 7.0}), fitted.encode({"k": 7}))
    with refused(ValueError, "'k' holds 7.5"):
        rl.open({"k": [7.5]}).read({"k": fitted["k"]})


def test_only_fitting_sets_the_mark_of_pandas_and_concat_ignores_it():
    frame, table = rl.open(pd.DataFrame({"x": [1.0, NAN]})), rl.open({"x": [2.0, NAN]})
    packs = [one.pack({"x": rl.column("x", fill=0)}) for one in (frame, table)]
    assert str(rl.concat(packs).take(range(4))["x"].tolist()) == "[1.0, 0.0, 2.0, nan]"
    assert math.isnan(frame.fit(packs[1].features).encode({"x": NAN})["x"].item())


def test_serving_needs_neither_torch_nor_pandas(fitted, tmp_path):
    fitted.save(tmp_path / "f")
    code = """
        import sys, rowlane as rl
        print(rl.Features.load(sys.argv[1]).encode({"n": 4, "label": 1})["n"])
        assert not {"torch", "pandas"} & set(sys.modules)
    """
    assert run_python(code, tmp_path / "f") == "[4]\n"
