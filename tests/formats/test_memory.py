"""Frames, datasets and iterables. What all sources share is in test_formats.py."""

import tempfile

import datasets
import h5py
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pytest
import torch
from support import assert_same, refused, write_parquet

import rowlane as rl
from rowlane._formats import spill

GOOD = {"a": [1, 2]}
WIDE, OBJECTS = pl.Series([1, 2**100], dtype=pl.Int128), pl.Series([object(), 1], dtype=pl.Object)
UNCONVERTIBLE = {
    "pandas_mixed": lambda: pd.DataFrame(GOOD | {"bad": [1, "x"]}),
    "pandas_huge": lambda: pd.DataFrame(GOOD | {"bad": [1, 2**70]}),
    "pandas_complex": lambda: pd.DataFrame(GOOD | {"bad": [1j, 2]}),
    "pandas_sparse": lambda: pd.DataFrame(GOOD | {"bad": pd.arrays.SparseArray([0, 1])}),
    "pandas_sets": lambda: pd.DataFrame(GOOD | {"bad": [{1, "x"}, set()]}),
    "pandas_twice": lambda: pd.DataFrame([[0, 1, 0], [0, 2, 0]], columns=["bad", "a", "bad"]),
    "pandas_index": lambda: pd.DataFrame(GOOD, pd.Index([1, "x"], name="bad")),
    "pandas_level": lambda: pd.DataFrame(GOOD | {"bad": [1, "x"]}).set_index(["bad", "a"]),
    "polars_wide": lambda: pl.DataFrame(GOOD | {"bad": WIDE}),
    "polars_nested": lambda: pl.DataFrame(GOOD | {"bad": WIDE}).with_columns(pl.struct("bad")),
    "polars_objects": lambda: pl.DataFrame(GOOD | {"bad": OBJECTS}),
    "lazy": lambda: pl.LazyFrame(GOOD | {"bad": WIDE}),
    "list": lambda: GOOD | {"bad": [1, "x"]},
    "iterator": lambda: GOOD | {"bad": iter([1, "x"])},
    "surrogate": lambda: GOOD | {"bad": ["\ud800", ""]},
    "complex": lambda: GOOD | {"bad": np.ones(2, complex)},
    "tensor": lambda: GOOD | {"bad": torch.ones(2, dtype=torch.complex64)},
    "series": lambda: GOOD | {"bad": OBJECTS},
    "second_batch": lambda: [{"a": [1], "bad": [None]}, {"a": [2], "bad": [object()]}],
}


def columns_of(source):
    return rl.open(source).to_arrow().to_pydict()


@pytest.mark.parametrize("kind", UNCONVERTIBLE)
def test_an_unconvertible_column_troubles_only_those_who_ask(kind):
    dataset = rl.open(UNCONVERTIBLE[kind]())
    assert dataset.read(["a"])["a"].tolist() == [1, 2]
    for features in ["bad"], {"x": rl.stack("*")}, {"x": rl.hashed("bad", 9)}:
        with refused(ValueError, "column 'bad' cannot become an Arrow array: .+ Convert it"):
            dataset.read(features)
    with refused(ValueError, "column 'bad' cannot become"):
        dataset.to_arrow()


def test_the_users_frame_stays_as_it_was():
    frame = pd.DataFrame({"bad": [1, "x"], "sets": [{2, 1}, set()], "f": [np.nan, 1]})
    got = rl.open(frame).to_arrow(["sets", "f"]).to_pydict()
    assert got == {"sets": [[1, 2], []], "f": [None, 1]}
    assert (list(frame["bad"]), list(frame["sets"])) == ([1, "x"], [{1, 2}, set()])


def test_a_lazy_query_runs_once_and_keeps_its_order():
    seen = []

    def note(numbers):
        seen.append(len(numbers))
        return numbers

    noted = pl.col("a").map_batches(note, pl.Int64, is_elementwise=True)
    query = pl.LazyFrame({"a": np.arange(300_000)}).select(noted)
    dataset = rl.open(query.with_columns(c=(pl.col("a") // 1000).cast(str).cast(pl.Categorical)))
    for _ in range(2):
        np.testing.assert_array_equal(dataset.read(["a"])["a"], np.arange(300_000))
    assert dataset.to_arrow(["c"])[0][::1000].to_pylist() == list(map(str, range(300)))
    assert sum(seen) == 300_000


def test_a_source_without_rows_keeps_its_columns():
    table = pa.table(GOOD)
    for source in (
        pl.LazyFrame(GOOD).filter(pl.col("a") > 2),
        pa.RecordBatchReader.from_batches(table.schema, []),
        ds.dataset([], table.schema),
        [table[:0]],
    ):
        assert rl.open(source).to_arrow() == table[:0]
    with refused(ValueError, "gave no batch"):
        rl.open({}.values())


@pytest.fixture
def partitioned(tmp_path):
    for day, rows in (("02", 150_000), ("01", 3)):
        columns = {"a": np.arange(rows, dtype="int32"), "s": ["x"] * rows}
        write_parquet(tmp_path / "t" / day / "0.parquet", columns, row_group_size=40_000)
    return tmp_path / "t"


def test_a_pyarrow_dataset_gives_what_pyarrow_reads(partitioned):
    schema = pa.schema({"day": pa.int8(), "a": pa.float64(), "absent": pa.string()})
    plain = ds.dataset(partitioned, partitioning=["day"])
    some = next(plain.get_fragments(pc.field("day") == 2)).subset(row_group_ids=[1, 3])
    ds.write_dataset(plain, partitioned.with_name("ipc"), format="ipc")
    for source in (
        plain,
        ds.dataset(partitioned, schema, partitioning=["day"]),
        ds.FileSystemDataset([some], plain.schema, plain.format, plain.filesystem),
        plain.filter(pc.field("a") > 1),
        plain.scanner(columns={"twice": pc.field("a") * 2}),
        ds.dataset([plain, plain]),
        ds.dataset(partitioned.with_name("ipc"), format="ipc"),
    ):
        assert rl.open(source).to_arrow() == source.to_table()


def test_a_parquet_dataset_is_read_in_place_and_never_cached(partitioned, monkeypatch):
    monkeypatch.delattr(spill, "append")
    dataset = rl.open(ds.dataset(partitioned))
    assert dataset.take([150_002, 1], ["a"])["a"].tolist() == [149_999, 1]
    assert dataset._union.identity() is None
    write_parquet(partitioned / "01" / "0.parquet", {"a": [9, 9, 9]})
    with refused(OSError, "changed or vanished"):
        dataset.read(["a"])


def test_batches_whose_types_drift_are_united(tmp_path):
    (tmp_path / "a.csv").write_text("n,s\n1,\n2,\n,x\n4,y\n")
    with pd.read_csv(tmp_path / "a.csv", chunksize=2) as chunks:
        assert columns_of(chunks) == {"n": [1, 2, None, 4], "s": [None, None, "x", "y"]}
    dataset = rl.open([{"a": [1], "b": [1]}, {"b": ["x"], "a": [2], "c": [3]}])
    assert dataset.to_arrow(["a", "c"]).to_pydict() == {"a": [1, 2], "c": [None, 3]}
    with refused(ValueError, "int64 in 'the batches from row 0' but string in .* row 1'"):
        dataset.read(["b"])


def test_a_generator_may_use_its_memory_again():
    def batches(buffer):
        for number in range(3):
            buffer[:] = number
            yield {"x": buffer}

    assert columns_of(batches(np.empty((1, 2), int))) == {"x": [[0, 0], [1, 1], [2, 2]]}


def test_a_generators_own_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        rl.open({"a": [1 / n]} for n in (1, 0))
    with refused(TypeError, "not an iterable of int"):
        rl.open([GOOD, 3])


def test_a_stream_waits_in_the_spill_at_its_own_size(monkeypatch):
    sizes, append = [], spill.append

    def counted(batch):
        sizes.append((spilled := append(batch)).stream.size)
        return spilled

    monkeypatch.setattr(spill, "append", counted)
    monkeypatch.setattr(tempfile, "tempdir", "/absent")
    texts = pa.array([f"{n:100}" for n in range(10_000)], pa.string_view())
    table = pa.Table.from_arrays([texts, *[np.arange(10_000)] * 2], ["s", "twice", "twice"])
    dataset = rl.open(table.to_reader(100))
    assert dataset.to_arrow(["s"])[0].to_pylist() == texts.to_pylist()
    assert 1e6 < sum(sizes) < 1.2e6
    with refused(ValueError, "2 columns named 'twice'"):
        dataset.read(["twice"])


def test_hugging_faces_formats_choose_the_columns():
    made = datasets.Dataset.from_dict({"a": [1], "b": [0.1], "c": ["x"]})
    for kind in None, "numpy", "torch", "pandas":
        assert columns_of(made.with_format(kind, ["b", "a"])) == {"a": [1], "b": [0.1]}
    assert columns_of(made.with_format("numpy", ["a"], output_all_columns=True)) == made[:]
    with refused(ValueError, "dtype=int8.*with_format"):
        rl.open(made.with_format("numpy", dtype="int8"))


def test_hugging_faces_transform_is_named_and_a_lazy_map_applied():
    def times_ten(rows):
        return {"x": [10 * x for x in rows["x"]]}

    made = datasets.Dataset.from_dict({"x": [1, 2]})
    with refused(ValueError, "has a transform, .*times_ten"):
        rl.open(made.with_transform(times_ten))
    streamed = made.to_iterable_dataset().map(times_ten, batched=True)
    assert columns_of(streamed.filter(lambda row: row["x"] > 10)) == {"x": [20]}
    with refused(ValueError, r"data\['train'\]"):
        rl.open(datasets.IterableDatasetDict(train=streamed))


def test_other_libraries_arrays_keep_their_shape_and_values(tmp_path):
    values = np.arange(24, dtype="float32").reshape(4, 3, 2)
    negated = torch.complex(*[torch.from_numpy(-values)] * 2).conj().imag
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = values.astype(">f4")
        dataset = rl.open({"h5py": file["x"], "view": memoryview(values), "lazy": negated})
    assert_same(dataset.read(dataset.schema.names), dict.fromkeys(dataset.schema.names, values))


def test_days_that_no_date_holds_do_not_wrap_round():
    days = np.array([2**32], "M8[D]")
    for column in days, [days]:
        with refused(ValueError, "'x' .*(dates lie beyond|too large for date32)"):
            rl.open({"x": column}).to_arrow()
