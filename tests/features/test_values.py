import datetime
import math
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, lists_of, read, refused

import rowlane as rl

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
NUMBERS = ["bool", *INTEGERS, "float16", "float32", "float64"]


@pytest.mark.parametrize("dtype", NUMBERS)
def test_a_column_keeps_its_type_at_any_offset(dtype):
    values = (np.arange(30) % 3).astype(dtype)
    for start in (0, 3, 9):
        assert_same(read(pa.array(values)[start:]), values[start:])


@given(st.sampled_from(INTEGERS), st.sampled_from(["bool", *INTEGERS]), st.data())
def test_integers_convert_exactly_or_are_refused(source, target, data):
    limits = np.iinfo(source)
    values = data.draw(
        st.lists(st.none() | st.integers(int(limits.min), int(limits.max)), max_size=6)
    )
    low, high = (0, 1) if target == "bool" else (np.iinfo(target).min, np.iinfo(target).max)
    feature = rl.column("x", dtype=target, fill=1)
    if all(value is None or low <= value <= high for value in values):
        assert read(values, feature, source).tolist() == [1 if v is None else v for v in values]
    else:
        with refused(ValueError, f"'x' holds .* does not fit {target}"):
            read(values, feature, source)


def test_large_unsigned_values_with_nulls_stay_exact():
    values = [None, 2**53 + 1, 2**64 - 1]
    assert read(values, rl.column("x", fill=0), "uint64").tolist() == [0, *values[1:]]
    with refused(ValueError, "18446744073709551615, which does not fit int64"):
        read(values, rl.column("x", dtype="int64", fill=0), "uint64")


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (0.5, "int32"),
        (math.nan, "int64"),
        (math.inf, "uint8"),
        (2.0**63, "int64"),
        (1e39, "float32"),
        (70000, "float16"),
        (Decimal("1.5"), "int64"),
    ],
)
def test_a_value_that_does_not_fit_is_an_error(value, dtype):
    with refused(ValueError, f"'x' holds .*not fit {dtype}"):
        read([value], rl.column("x", dtype=dtype))


def test_floats_round_and_whole_ones_become_integers():
    assert_same(read([0.1, math.inf], rl.column("x", dtype="f4")), np.array([0.1, math.inf], "f4"))
    assert read([3.0, -2.0], rl.column("x", dtype=torch.int8)).tolist() == [3, -2]


def test_what_lies_under_a_null_does_not_matter():
    hidden = pa.array(np.array([1, 10**12, 3]), mask=np.array([False, True, False]))
    assert read(hidden, rl.column("x", dtype="int8", fill=-1)).tolist() == [1, -1, 3]


def test_nulls():
    assert_same(read([1, None], rl.column("x", dtype="float32")), np.array([1, np.nan], "f4"))
    assert_same(read([math.nan, None], rl.column("x", fill=-0.0)), np.array([np.nan, -0.0]))
    assert read([None, None], rl.column("x", dtype="int8", fill=7)).tolist() == [7, 7]
    assert read([math.nan, None], rl.valid("x")).tolist() == [True, False]
    with refused(ValueError, r"'x' has nulls.*fill=0"):
        read([1, None])
    with refused(ValueError, "fill of 'x' holds -1"):
        read([1], rl.column("x", dtype="uint8", fill=-1))


def test_times_dates_and_decimals():
    noon = datetime.datetime(1970, 1, 2, 12)
    assert_same(read([noon], kind=pa.timestamp("s", "UTC")), np.array([129600]))
    assert_same(read([noon.time()], kind=pa.time32("ms")), np.array([43_200_000]))
    assert_same(
        read([datetime.timedelta(seconds=2)], kind=pa.duration("us")), np.array([2_000_000])
    )
    for kind in pa.date32(), pa.date64():
        assert_same(read([noon.date()], kind=kind), np.array([1], "int32"))
    assert read([None], rl.column("x", fill=noon), pa.timestamp("s")).tolist() == [129600]
    assert read([Decimal("1.25"), Decimal("-7.50")]).tolist() == [1.25, -7.5]
    assert read([Decimal(2**62 + 1)], rl.column("x", dtype="int64")).tolist() == [2**62 + 1]


@given(
    st.floats(-3e38, 3e38)
    | st.integers(-(2**63), 2**63 - 1)
    | st.sampled_from([1 + 2**-8 + 2**-40, 2**62 + 2**54 + 1])
)
def test_bfloat16_rounds_once(value):
    feature = {"x": rl.column("x", dtype="bfloat16")}
    got = rl.open({"x": [value]}).read(feature, device="cpu")["x"]
    neighbours = (got.view(torch.int16) + torch.tensor([-1, 1], dtype=torch.int16)).view(
        torch.bfloat16
    )
    distance = abs(Fraction(got.item()) - Fraction(value))
    assert all(
        distance <= abs(Fraction(n) - Fraction(value))
        for n in neighbours.tolist()
        if math.isfinite(n)
    )


@pytest.mark.parametrize(
    "kind", [pa.decimal32(7, 2), pa.decimal128(10, 2), pa.decimal128(30, 2), pa.decimal256(9, 2)]
)
def test_decimals_become_the_nearest_float(kind):
    values = [Decimal(cents) / 100 for cents in range(-500, 500)]
    assert read(pa.array([None, *values], kind)[1:]).tolist() == list(map(float, values))


@pytest.mark.parametrize("dtype", ["float64", "int64"])
@pytest.mark.parametrize(
    "kind", [pa.decimal32(9, -10), pa.decimal128(9, 39), pa.decimal256(9, 400)]
)
def test_a_scale_that_pyarrow_cannot_compute_with_is_refused(kind, dtype):
    values = pa.Array.from_buffers(kind, 1, [None, pa.py_buffer(b"\1".ljust(32, b"\0"))])
    with refused(ValueError, "whose scale is beyond"):
        read(values, rl.column("x", dtype=dtype))


@pytest.mark.parametrize(
    "column",
    [
        pa.RunEndEncodedArray.from_arrays([1, 2], ["a", "b"]),
        pa.array(["a", "b"], pa.json_(pa.string_view())),
        pa.array([["a"], ["b"]], pa.list_view(pa.string_view())),
    ],
)
def test_types_that_pyarrow_cannot_filter(column):
    dataset = rl.open({"x": column})
    got = dataset.take([1], dataset.fit({"x": rl.vocab("x")}))["x"]
    assert getattr(got, "values", got).tolist() == [3]


def test_bfloat16_without_a_device_is_rounded_and_then_float32():
    assert_same(read([257.0, 259.0], rl.column("x", dtype="bfloat16")), np.float32([256, 260]))


def test_fixed_size_lists_and_tensors_keep_their_shape():
    cube = np.arange(24.0).reshape(4, 2, 3)
    assert_same(read(pa.array(cube.tolist(), pa.list_(pa.list_(pa.float64(), 3), 2))[1:]), cube[1:])
    assert_same(read(pa.FixedShapeTensorArray.from_numpy_ndarray(cube)[2:]), cube[2:])
    holed = read([[1, None], None, [5, 6]], rl.column("x", fill=0), pa.list_(pa.int8(), 2))
    assert holed.tolist() == [[1, 0], [0, 0], [5, 6]]


def test_struct_fields():
    dataset = rl.open({"a": [{"b": 1, "c": {"d": 2}}, None], "a.c": [8, 9]})
    got = dataset.read({"b": rl.column("a.b", fill=0), "d": rl.valid("a.c.d"), "literal": "a.c"})
    assert [one.tolist() for one in got.values()] == [[1, 0], [True, False], [8, 9]]
    with refused(ValueError, "such as 'a.b'"):
        dataset.read(["a"])


def test_encoded_columns_give_their_values():
    assert read(pa.array([5, 5, 7]).dictionary_encode()).tolist() == [5, 5, 7]
    assert read(pa.RunEndEncodedArray.from_arrays([2, 3], [5, 7])).tolist() == [5, 5, 7]


@given(
    st.integers(0, 300),
    st.integers(1, 40),
    st.sampled_from(["int8", "float16", "float32", "int64"]),
)
def test_a_stack_is_the_matrix_of_its_columns(rows, width, dtype):
    matrix = np.random.default_rng(rows).integers(0, 100, (rows, width)).astype(dtype)
    dataset = rl.open({f"c{width - n}": matrix[:, n] for n in range(width)})
    assert_same(dataset.read({"m": rl.stack("c*")})["m"], matrix)


def test_stacks_of_mixed_members():
    dataset = rl.open({"a": [1, None], "b": [0.5, None], "s": ["x", "y"]})
    members = [
        "b",
        rl.column("a", fill=-1),
        rl.valid("a"),
        rl.row_index(),
        rl.vocab("s", values=["y"]),
    ]
    got = dataset.read({"m": rl.stack(members, dtype="float32", fill=9)})["m"]
    assert got.tolist() == [[0.5, 1, 1, 0, 1], [9, -1, 0, 1, 2]]
    with refused(ValueError, r"mixes int64 \('a'\) with float64 \('b'\)"):
        dataset.read({"m": rl.stack(["a", "b"], fill=0)})


@pytest.mark.parametrize("kind", [pa.list_, pa.large_list, pa.list_view])
def test_a_sliced_list_column(kind):
    got = read(pa.array([[1], [2, 3], None, [4, 5, 6]], kind(pa.int32()))[1:], rl.ragged("x"))
    assert_same(got, rl.Ragged(np.arange(2, 7, dtype="int32"), np.array([0, 2, 2, 5])))


@given(st.lists(st.none() | st.lists(st.integers(0, 9), max_size=6), max_size=8), st.integers(0, 4))
def test_keep_cuts_lists(lists, most):
    whole = [one or [] for one in lists]
    for keep, cut in (
        ("first", lambda one: one[:most]),
        ("last", lambda one: one[max(0, len(one) - most) :]),
    ):
        got = read(lists, rl.ragged("x", max_len=most, keep=keep), pa.list_(pa.int64()))
        assert lists_of(got) == list(map(cut, whole))


def test_a_long_list_without_keep_is_an_error():
    with refused(ValueError, "'x' has a list of 3 items in row 1, over max_len=2"):
        read([[1], [1, 2, 3]], rl.ragged("x", max_len=2))


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("dtype", ["int64", "uint32", "float32"])
def test_padding(device, dtype):
    features = {"x": rl.column("x", dtype=dtype)}
    ragged = rl.open({"x": [[1], [], [2, 3]]}).read(features, device=device)["x"]
    assert ragged.lengths.tolist() == [1, 0, 2]
    assert ragged.padded().tolist() == [[1, 0], [0, 0], [2, 3]]
    assert ragged.padded(3, side="left", value=9).tolist() == [[9, 9, 1], [9, 9, 9], [9, 2, 3]]
    assert ragged.padded().dtype == ragged.values.dtype
    with refused(ValueError, "row 2 has 2 items"):
        ragged.padded(1)


@pytest.mark.parametrize(
    ("features", "builtin", "message"),
    [
        (lambda: ["agee"], KeyError, "no column 'agee'. Did you mean 'age'"),
        (lambda: {"m": rl.stack("z*")}, KeyError, "no column matches 'z\\*'"),
        (lambda: ["city"], ValueError, "rl.vocab\\('city'\\) or rl.hashed"),
        (lambda: {"v": rl.vocab("city")}, ValueError, "not fitted"),
        (lambda: {"r": rl.ragged("age")}, ValueError, "needs a column of lists"),
        (lambda: {"m": rl.stack(["seen"])}, ValueError, "outside a stack"),
        (lambda: ["pairs"], ValueError, "to_arrow"),
        (lambda: "age", TypeError, "list of column names"),
        (lambda: [rl.valid("age")], TypeError, "needs a name"),
        (lambda: {"a": 3}, TypeError, "feature 'a' must be"),
        (dict, ValueError, "no features"),
        (lambda: rl.column("age", dtype="complex64"), TypeError, "dtype must be one of"),
        (lambda: {"a": rl.column("age", fill="x")}, TypeError, "must be a number"),
        (lambda: rl.hashed("city", 0), ValueError, "buckets must be at least 1"),
        (lambda: rl.ragged("seen", keep="last"), ValueError, "needs a max_len"),
    ],
)
def test_mistakes_are_named(features, builtin, message):
    pairs = pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8()))
    dataset = rl.open({"age": [1], "city": ["a"], "seen": [[1]], "pairs": pairs})
    assert dataset.read(["age"])["age"].tolist() == [1]
    with refused(builtin, message):
        dataset.read(features())
