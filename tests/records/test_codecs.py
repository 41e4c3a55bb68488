import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support import assert_same, write_parquet

import rowlane as rl
from rowlane._bench.clicks import FEATURES, clicks

ROWS = 300_000
DTYPES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]


def packed_field(column):
    """The field that a column gets, having checked that every bit comes back."""
    rows = rl.open({"x": column}).pack(["x"])
    assert_same(rows.take(np.arange(len(column)))["x"], column)
    return rows._store.groups[0].fields[0]


def replaced(column, places, values):
    column[places] = values
    return column


rng = np.random.default_rng(0)
SOME, FEW, LATE = rng.random(ROWS) < 0.3, rng.random(ROWS) < 1e-4, slice(ROWS - 5, ROWS)
SPECIALS = np.array([0x7FF8000000000000, 0xFFF8000000000123, 1 << 63, 0x7FF << 52, 1], "u8").view(
    "f8"
)
CASES = {
    "constant": (np.full(ROWS, -7), "for", 0),
    "negative": (rng.integers(-500, 500, ROWS), "for", 10),
    "offset": (rng.integers(0, 1000, ROWS).astype("u8") + np.uint64(2**64 - 1000), "for", 10),
    "sorted_times": ((1_700_000_000 + np.arange(ROWS)) * 10**9, "for", 19),
    "times_with_a_fill": (replaced(1_700_000_000_000 + np.arange(ROWS), SOME, 0), "for", 19),
    "rare_outliers": (
        replaced(rng.integers(0, 900, ROWS), FEW, rng.integers(-(2**63), 2**63, FEW.sum())),
        "for",
        10,
    ),
    "late_extremes": (
        replaced(rng.integers(0, 900, ROWS), LATE, [-(2**63), 2**63 - 1, -1, 0, 901]),
        "for",
        10,
    ),
    "late_off_step": (replaced(rng.integers(0, 900, ROWS) * 60, LATE, 61), "for", 10),
    "sparse_ids": (rng.choice(rng.integers(0, 2**63, 1000), ROWS), "dict", 10),
    "late_new_ids": (
        replaced(
            rng.choice([1, 2**50, 2**60 + 1], ROWS),
            slice(200_000, None),
            rng.integers(0, 2**63, 100_000),
        ),
        "raw",
        64,
    ),
    "few_floats": (rng.choice(rng.random(30), ROWS), "dict", 5),
    "prices": (rng.integers(-30_000, 30_000, ROWS) / 100, "scaled", 16),
    "prices_float32": ((rng.integers(0, 60_000, ROWS) / 100).astype("f4"), "scaled", 16),
    "prices_with_nan": (replaced(rng.integers(0, 60_000, ROWS) / 100, SOME, np.nan), "scaled", 16),
    "late_specials": (replaced(rng.integers(0, 60_000, ROWS) / 100, LATE, SPECIALS), "scaled", 16),
    "late_decimals": (
        replaced(
            rng.integers(0, 60_000, ROWS) / 100, slice(200_000, None), rng.normal(size=100_000)
        ),
        "raw",
        64,
    ),
    "noise": (rng.normal(size=ROWS).astype("f4"), "raw", 32),
    "tokens": (rng.integers(0, 50_000, (2000, 131)), "for", 16),
    "embeddings": (rng.normal(size=(300, 768)).astype("f4"), "raw", 32),
    "images": (rng.integers(0, 256, (9, 3, 200, 200), "u1"), "raw", 8),
}


@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_data_gets_its_codec(case):
    column, codec, width = CASES[case]
    field = packed_field(column)
    assert (field.codec, field.width) == (codec, width)


@given(st.sampled_from(DTYPES), st.sampled_from([(), (), (3,)]), st.integers(1, 3000), st.data())
def test_any_values_come_back_bit_for_bit(dtype, shape, rows, data):
    """A few arbitrary values, strewn among a run of ordinary ones."""
    odd = data.draw(arrays.arrays(dtype, st.integers(1, 6)))
    rng = np.random.default_rng(rows)
    column = rng.integers(0, data.draw(st.sampled_from([1, 2, 100])), (rows, *shape)).astype(dtype)
    places = rng.random(column.shape) < data.draw(st.sampled_from([0.001, 0.2, 1]))
    packed_field(replaced(column, places, rng.choice(odd, places.sum())))


@pytest.mark.parametrize(
    "values",
    [[2.0, 0.0, -0.0, -2.0], [-(2**63), -(2**62), 0, 2**62], [-7 * 10**18, 0, 7 * 10**18, 1]],
)
@pytest.mark.parametrize("counts", [[4, 3, 2, 1], [1, 2, 3, 4]])
def test_steps_that_span_most_of_the_integers(values, counts):
    packed_field(np.tile(np.repeat(values, counts), 500))


def test_bfloat16_and_lists_of_vectors():
    vectors = pa.array([[[1.5, 2]], [], [[3, 4], [5, -0.0]]], pa.list_(pa.list_(pa.float32(), 2)))
    rows = rl.open({"v": vectors}).pack({"v": rl.column("v", dtype="bfloat16")})
    got = rows.take([2, 1, 0], device="cpu")["v"]
    assert (got.values.dtype, got.offsets.tolist()) == (torch.bfloat16, [0, 2, 2, 3])
    assert got.values.tolist() == [[3, 4], [5, 0], [1.5, 2]]


def test_the_click_log_has_the_same_bytes_at_any_thread_count(tmp_path, monkeypatch):
    dataset = rl.open(write_parquet(tmp_path / "a", clicks(ROWS), row_group_size=40_000))
    features = {**FEATURES, "city": rl.vocab("c9", min_count=3)}
    for threads in "135":
        monkeypatch.setenv("ROWLANE_THREADS", threads)
        rows = dataset.pack(features, path=tmp_path / threads)
    assert len({(tmp_path / threads).read_bytes() for threads in "135"}) == 1
    assert_same(rows.take(np.arange(ROWS)), dataset.read(rows.features))
    assert rows.features == dataset.fit(features)


def test_false_statistics_change_neither_values_nor_sizes(tmp_path):
    column = replaced(rng.integers(0, 1000, ROWS), -1, 0x123456)
    path = write_parquet(tmp_path / "a", {"x": column})
    data = path.read_bytes()
    footer = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    truth, lie = (number.to_bytes(8, "little") for number in (0x123456, 1001))
    path.write_bytes(data[:footer] + data[footer:].replace(truth, lie))
    assert pq.read_metadata(path).row_group(0).column(0).statistics.max == 1001
    rows = rl.open(path).pack(["x"])
    assert_same(rows.take(np.arange(ROWS))["x"], column)
    assert rows.features["x"].size == 0x123456 + 1


def test_a_stack_of_many_columns():
    matrix = rng.integers(0, 2 ** (np.arange(700) % 50), (40, 700))
    dataset = rl.open({f"c{number}": column for number, column in enumerate(matrix.T)})
    assert_same(dataset.pack({"m": rl.stack("c*")}).take(np.arange(40))["m"], matrix)


def test_thousands_of_separate_features():
    columns = {f"c{number}": rng.integers(0, 2 ** (number % 50), 100) for number in range(3000)}
    (batch,) = rl.Loader(rl.open(columns).pack(list(columns)), 100, shuffle=False)
    assert list(batch) == list(columns)
    assert_same(np.stack(list(batch.values())), np.stack(list(columns.values())))
