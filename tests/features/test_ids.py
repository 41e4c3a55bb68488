"""Ids never swap, merge or round, and no size is given that the rows exceed."""

import datetime
import decimal

import numpy as np
import pyarrow as pa
import pytest
from support import FIXTURES, read, refused, write_parquet

import rowlane as rl

TRAIN, VALIDATION = {"y": ["cat", "cat", "dog"]}, {"y": ["dog", "dog", "cat"]}
NAIVE, ZONED = (pa.array([0, 3600], pa.timestamp("s", zone)) for zone in (None, "Asia/Tokyo"))


@pytest.mark.parametrize(
    "holder",
    [lambda one: one, lambda one: rl.stack([one, rl.row_index()])],
    ids=["bare", "stacked"],
)
@pytest.mark.parametrize("is_cached", [False, True])
def test_one_feature_object_is_not_packed_to_two_results(tmp_path, cache, holder, is_cached):
    train, validation = (
        rl.open(write_parquet(tmp_path / f"{number}.parquet", table))
        for number, table in enumerate([TRAIN, VALIDATION])
    )
    if is_cached:
        validation.pack({"y": holder(rl.vocab("y", reserve=False))})
    label = rl.vocab("y", reserve=False)
    rows = train.pack({"y": holder(label)})
    with refused(ValueError, r"'y' was fitted on other data.*rows\.features"):
        validation.pack({"y": holder(label)})
    assert len(list(cache.glob("*.rowlane"))) == 1 + is_cached
    assert train.pack({"y": holder(label)}).features == rows.features
    assert validation.pack(rows.features)[0]["y"].flat[0] == 1
    assert validation.pack(validation.fit({"y": holder(label)}))[0]["y"].flat[0] == 0


@pytest.mark.parametrize(
    ("feature", "first", "second"),
    [
        (lambda: rl.stack("*"), {"a": [1], "b": [2]}, {"b": [2], "a": [1]}),
        (lambda: rl.column("t"), {"t": NAIVE}, {"t": NAIVE.cast(pa.timestamp("ms"))}),
        (lambda: rl.hashed("k", 9), {"k": [4]}, {"k": ["4"]}),
        (lambda: rl.ragged(rl.vocab("l")), {"l": [[1, 1, 2]]}, {"l": [[2, 2, 1]]}),
    ],
)
@pytest.mark.parametrize("verb", ["fit", "pack"])
def test_nor_to_other_columns_or_units(feature, first, second, verb):
    features = {"x": feature()}
    getattr(rl.open(first), verb)(features)
    with refused(ValueError, "rows.features"):
        rl.open(second).pack(features)
    with refused(ValueError, "rows.features|not fitted"):
        rl.open(second).read(features)


def test_a_feature_whose_values_mean_the_same_is_packed_again():
    features = {"x": rl.stack("*", dtype="int64"), "v": rl.vocab("a", values=[9, 1])}
    assert rl.open({"a": [1]}).pack(features).features["x"].sizes == (2,)
    assert rl.open({"a": np.array([9], "i1")}).pack(features).features["x"].sizes == (10,)


def test_a_pack_that_failed_is_no_first_fit():
    features = {"y": rl.vocab("y"), "n": "n"}
    with refused(ValueError, "nulls"):
        rl.open(TRAIN | {"n": [1, None, 2]}).pack(features)
    assert len(rl.open(VALIDATION | {"n": [1, 1, 2]}).pack(features)) == 3


def test_whole_decimals_do_not_round_unasked():
    ids = pa.array([decimal.Decimal(2**53 + n) for n in (0, 1)] + [None], pa.decimal128(38, 0))
    for feature in "x", rl.stack(["x"]):
        with refused(ValueError, '9007199254740993.*dtype="int64"'):
            read(ids, feature)
    with refused(ValueError, 'dtype="int64"'):
        rl.open({"x": ids}).read(rl.open({"x": ids[:1]}).fit(["x"]))
    assert read(ids, rl.column("x", dtype="int64", fill=0)).tolist() == [2**53, 2**53 + 1, 0]
    rounding = rl.open({"x": ids}).pack({"x": rl.column("x", dtype="float64")}).features
    assert rl.open({"x": ids}).read(rounding)["x"][:2].tolist() == [2**53, 2**53]
    assert read([decimal.Decimal(2**53) + decimal.Decimal("0.25")]).tolist() == [2**53]


@pytest.mark.parametrize(
    "leaf", [lambda: rl.vocab("x"), lambda: rl.hashed("x", 5000), rl.row_index]
)
def test_ids_do_not_merge_in_a_stack_of_floats(leaf):
    dataset = rl.open({"x": np.arange(5000)})
    with refused(ValueError, "float16 would merge those over 2,048"):
        dataset.pack({"s": rl.stack([leaf()], dtype="float16")})
    exact, floats = (read(np.arange(5000), rl.stack([leaf()], dtype=t)) for t in ("i8", "f4"))
    assert np.array_equal(exact, floats)


@pytest.mark.parametrize("make", [rl.column, rl.vocab, lambda name: rl.hashed(name, 99)])
@pytest.mark.parametrize(("first", "later"), [(NAIVE, ZONED), (ZONED, NAIVE)])
def test_times_with_and_without_a_zone_do_not_mix(tmp_path, make, first, later):
    rl.open({"t": first}).fit({"t": make("t")}).save(tmp_path / "f")
    with refused(ValueError, "shift by hours"):
        rl.open({"t": later}).read(rl.Features.load(tmp_path / "f"))
    with refused(ValueError, "cannot follow"):
        rl.concat([rl.open({"t": one}).pack({"t": make("t")}) for one in (first, later)])


@pytest.mark.parametrize(("first", "huge"), [(np.float32([1]), 2**24 + 1), ([None], 2**53 + 1)])
def test_later_integers_do_not_round_to_a_float_that_nobody_asked_for(first, huge):
    fitted = rl.open({"x": first}).fit(["x"])
    assert rl.open({"x": [huge - 1]}).read(fitted)["x"] == huge - 1
    with refused(ValueError, f"{huge}, which would round"):
        rl.open({"x": [huge]}).read(fitted)
    assert read([huge], rl.column("x", dtype=fitted["x"].dtype)) == huge - 1


def test_another_zone_is_the_same_time():
    fitted = rl.open({"t": ZONED}).fit({"t": "t", "v": rl.vocab("t")})
    got = rl.open({"t": ZONED.cast(pa.timestamp("ms", "UTC"))}).read(fitted)
    assert (got["t"].tolist(), got["v"].tolist()) == ([0, 3600], [2, 3])


def test_features_of_version_2_still_open():
    features = rl.Features.load(FIXTURES / "version-2.features")
    assert rl.open({"t": ZONED}).read(features)["t"].tolist() == [0, 3600]
    with refused(ValueError, "shift by hours"):
        rl.open({"t": NAIVE}).read(features)


def test_a_fill_is_a_time_like_its_columns():
    noon = datetime.datetime(1970, 1, 1, 12)
    for zone, fill in ("Asia/Tokyo", noon), (None, noon.replace(tzinfo=datetime.UTC)):
        with refused(ValueError, "shift by hours"):
            read([None], rl.column("x", fill=fill), pa.timestamp("s", zone))
    assert read([None], rl.column("x", fill=noon), pa.timestamp("s", "UTC")) == 43200
    assert read([None], rl.column("x", fill=np.timedelta64(3, "10s")), pa.duration("s")) == 30


@pytest.mark.parametrize(("later", "size"), [([900, -3], None), ([900, 3], 901), ([0, 1], 9)])
@pytest.mark.parametrize("in_file", [False, True])
def test_packed_rows_give_no_size_that_they_exceed(tmp_path, later, size, in_file):
    features = {"x": "x", "l": "l", "s": rl.stack(["x", rl.row_index()])}
    fitted = rl.open({"x": [8], "l": [[7, 8]]}).fit(features)
    table = {"x": later, "l": [later, []]}
    got = rl.open(write_parquet(tmp_path / "a", table) if in_file else table).pack(fitted).features
    floats = {"f": rl.stack([fitted["x"]], dtype="float32")}
    assert rl.open(table).pack(floats).features["f"].sizes == (None,)
    assert (got["x"].size, got["l"].size, got["s"].sizes) == (size, size, (size, 2))
