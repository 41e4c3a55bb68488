"""bfloat16 columns. torch's own conversions are the reference."""

import ml_dtypes
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch
from support import assert_same, refused, run_python

import rowlane as rl
from rowlane._features import bfloat16

EVERY = np.random.default_rng(0).permutation(2**16).astype(np.uint16)
"""Each bit pattern: NaN with any payload, both zeros and the subnormals."""


def tensor(bits):
    return torch.from_numpy(bits).view(torch.bfloat16)


def bits_of(values):
    assert values.dtype == torch.bfloat16
    return values.view(torch.uint16).numpy()


def singles(bits):
    return tensor(bits).float().numpy()


def column(values):
    """Of numbers and None."""
    rounded = torch.tensor([one or 0 for one in values], dtype=torch.bfloat16)
    places = [None if one is None else at for at, one in enumerate(values)]
    return bfloat16.from_bits(bits_of(rounded)).take(pa.array(places, pa.int64()))


def write(table, path, **options):
    if path.suffix == ".parquet":
        pq.write_table(table, path, **options)
    else:
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table)
    return path


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("data.arrow", {}),
        ("coded.parquet", {}),
        ("plain.parquet", {"use_dictionary": False}),
        ("split.parquet", {"use_dictionary": False, "use_byte_stream_split": True}),
        ("for_pyarrow.parquet", {"compression": "gzip"}),
    ],
)
def test_a_file_keeps_the_type_and_every_bit(tmp_path, name, options):
    flat = bfloat16.from_bits(EVERY)
    table = pa.table({"one": flat[:8192], "row": pa.FixedSizeListArray.from_arrays(flat, 8)})
    data = rl.open(write(table, tmp_path / name, **options))
    batch = data.read(["one", "row"], device="cpu")
    assert np.array_equal(bits_of(batch["one"]), EVERY[:8192])
    assert np.array_equal(bits_of(batch["row"]), EVERY.reshape(-1, 8))
    assert data.to_arrow().equals(table)
    features = {"one": "one", "row": "row", "wide": rl.column("row", dtype="float32")}
    matrix = singles(EVERY).reshape(-1, 8)[[7, 2]]
    expected = {"one": singles(EVERY)[[7, 2]], "row": matrix, "wide": matrix}
    assert_same(data.take([7, 2], features), expected)
    assert_same(data.pack(features).take([7, 2]), expected)


@pytest.mark.parametrize("name", ["data.arrow", "data.parquet"])
def test_casts_and_fills_go_by_value(tmp_path, name):
    data = rl.open(write(pa.table({"x": column([1.0, None, -384.0])}), tmp_path / name))
    for dtype in "bfloat16", "float16", "float32", "float64", "int16":
        got = data.read({"x": rl.column("x", dtype=dtype, fill=7)}, device="cpu")["x"]
        assert (got.dtype, got.tolist()) == (getattr(torch, dtype), [1, 7, -384])
    assert data.read(["x"], device="cpu")["x"].isnan().tolist() == [False, True, False]
    with pytest.raises(rl.Error, match=r"holds -384\.0, which does not fit uint16"):
        data.read({"x": rl.column("x", dtype="uint16", fill=0)})


def test_its_values_are_no_keys():
    data = rl.open(pa.table({"x": column([1.0, 2.0])}))
    for use in (
        lambda: data.fit({"x": rl.vocab("x")}),
        lambda: data.read({"x": rl.hashed("x", 8)}),
        lambda: len(data.split([0.5, 0.5], by="x")[0]),
    ):
        with pytest.raises(rl.Error, match="floats and decimals cannot be keys"):
            use()


def test_a_filter_compares_values():
    values = column([0.5, -2.0, None, 3.0])
    lists = pa.FixedSizeListArray.from_arrays(values, 1)
    struct = pa.StructArray.from_arrays([values], ["x"])
    data = rl.open(pa.table({"x": values, "lists": lists, "in": struct, "n": [0, 1, 2, 3]}))
    for value in pc.field("x"), pc.list_element(pc.field("lists"), 0), pc.field("in", "x"):
        assert data.filter(value > 0).read(["n"])["n"].tolist() == [0, 3]
    assert data.filter(pc.field("n") > 2).read(["x"], device="cpu")["x"].tolist() == [3]


@pytest.mark.parametrize(
    ("other", "common"),
    [("float16", "float32"), ("uint16", "float32"), ("int32", "float64"), ("float64", "float64")],
)
def test_files_of_other_types_widen_it(tmp_path, other, common):
    paths = []
    for at, values in enumerate([column([2.0**100, -0.5]), pa.array(np.array([3, 4], other))]):
        table = pa.table({"x": values, "row": pa.FixedSizeListArray.from_arrays(values, 1)})
        paths.append(write(table, tmp_path / f"{at}.parquet"))
    for values in rl.open(paths).read(["x", "row"]).values():
        assert (values.dtype, values.ravel().tolist()) == (common, [2.0**100, -0.5, 3, 4])


def test_tensors_in_every_way_of_reading():
    cube, some = EVERY.reshape(-1, 2, 4), np.array([5, -1, 5, 0])
    offsets = np.arange(len(cube) + 1) * 3
    columns = {"cube": cube, "strided": cube[:, 1, ::2], "one": cube[:, 0, 0]}
    data = rl.open(
        {name: tensor(one) for name, one in columns.items()}
        | {"lists": rl.Ragged(tensor(EVERY), torch.from_numpy(offsets))}
    )
    names = data.schema.names

    def expected(rows, convert):
        items = EVERY[: offsets[-1]].reshape(-1, 3)[rows].ravel()
        lists = rl.Ragged(convert(items), offsets[: len(items) // 3 + 1])
        return {name: convert(one[rows]) for name, one in columns.items()} | {"lists": lists}

    def as_bits(batch):
        values, offsets = batch.pop("lists")
        lists = rl.Ragged(bits_of(values), offsets.numpy())
        return {name: bits_of(one) for name, one in batch.items()} | {"lists": lists}

    for rows, read in [
        (slice(None), lambda device: data.read(names, device=device)),
        (some, lambda device: data.take(some, names, device=device)),
        (slice(100, 200), lambda device: list(data.scan(names, batch_rows=100, device=device))[1]),
        (slice(None), lambda device: rl.open(data.to_arrow()).read(names, device=device)),
    ]:
        assert_same(read(None), expected(rows, singles))
        assert_same(as_bits(read("cpu")), expected(rows, np.asarray))


MATRIX = EVERY.reshape(-1, 16)
SOURCES = {
    "batches": lambda: rl.open({"x": one} for one in tensor(MATRIX).split(1000)),
    "returned": lambda: rl.open({"n": np.arange(len(MATRIX))}).map_batches(
        lambda batch: {"x": tensor(MATRIX[batch["n"].to_numpy()])}
    ),
    "mapped": lambda: rl.open({"x": tensor(MATRIX)}).map_batches(
        lambda batch: rl.open(batch).read(["x"], device="cpu")
    ),
    "ml_dtypes": lambda: rl.open({"x": np.asfortranarray(MATRIX).view(ml_dtypes.bfloat16)}),
    "polars": lambda: rl.open(pl.from_arrow(rl.open({"x": tensor(MATRIX)}).to_arrow())),
}


@pytest.mark.parametrize("source", SOURCES)
def test_other_sources_keep_every_bit(source):
    assert np.array_equal(bits_of(SOURCES[source]().read(["x"], device="cpu")["x"]), MATRIX)


def test_lances_type_keeps_every_bit():
    """In a process of its own, since lance warns of every fork after its import."""
    code = """
        import lance.arrow, ml_dtypes, numpy as np, pyarrow as pa, rowlane as rl
        bits = np.arange(2**16, dtype=np.uint32).reshape(-1, 16)
        values = bits.astype(np.uint16).reshape(-1).view(ml_dtypes.bfloat16)
        lists = pa.FixedSizeListArray.from_arrays(lance.arrow.BFloat16Array.from_numpy(values), 16)
        data = rl.open({"x": lists})
        assert np.array_equal(data.read(["x"])["x"].view(np.uint32), bits << 16)
        print(data.fit(["x"])["x"].dtype)
    """
    assert run_python(code) == "bfloat16\n"


def test_a_masked_value_is_null():
    values = np.ma.array(np.array([1.5, 2], ml_dtypes.bfloat16), mask=[True, False])
    assert rl.open({"x": values}).read({"x": rl.column("x", fill=9)})["x"].tolist() == [9, 2]


def test_a_file_that_was_read_before_the_import_keeps_the_type(tmp_path):
    path = write(pa.table({"x": column([1.5, -2.0])}), tmp_path / "data.parquet")
    code = """
        import sys, pyarrow.parquet as pq
        table = pq.ParquetFile(sys.argv[1]).read()
        import rowlane as rl
        print(rl.open(table).read(["x"]), "torch" in sys.modules)
    """
    assert run_python(code, path) == "{'x': array([ 1.5, -2. ], dtype=float32)} False\n"


def test_out_is_bfloat16_for_torch_and_float32_for_numpy():
    data = rl.open({"x": tensor(MATRIX)})
    rows, every = data.pack(["x"]), np.arange(len(MATRIX))
    for fill in (
        lambda **options: data.read(["x"], **options),
        lambda **options: rows.take(every, **options),
    ):
        for device in None, "cpu":
            array, own = np.empty(MATRIX.shape, np.float32), tensor(np.empty_like(MATRIX))
            for out in array, own:
                assert fill(out={"x": out}, device=device)["x"] is out
            assert_same(array, singles(MATRIX))
            assert_same(bits_of(own), MATRIX)
        with refused(ValueError, "must be float32 .* not uint16"):
            fill(out={"x": np.empty_like(MATRIX)})
        with refused(ValueError, "must be bfloat16 .* not float16"):
            fill(out={"x": torch.empty(MATRIX.shape, dtype=torch.float16)})


def test_features_give_what_they_do_for_the_same_values_in_float32(tmp_path):
    values = column([1.5, None, -2.0, 2.0**-130, float("nan"), 300.0])
    wide = pa.array([1.5, None, -2.0, 2.0**-130, float("nan"), 300.0], pa.float32())

    def outcome(x):
        lists = pa.ListArray.from_arrays([0, 2, 2, 3, 4, 6, 6], x)
        table = pa.table({"x": x, "y": x[::-1], "n": range(6), "lists": lists})
        data = rl.open(write(table, tmp_path / f"{x.type.byte_width}.parquet"))
        features = {
            "stack": rl.stack(["x", "y"], fill=-1),
            "mixed": rl.stack(["x", "n"], dtype="float64"),
            "rounded": rl.stack([rl.column("n", dtype="bfloat16"), "x"], dtype="float32"),
            "last": rl.ragged("lists", max_len=1, keep="last"),
            "shaped": rl.log1p(rl.clip("x", 0, None)) + rl.column("y", fill="median"),
            "standard": rl.standardize("x"),
            "bucket": rl.bucket("x", edges=[0, 2]),
            "valid": rl.valid("x"),
        }
        fitted = data.fit(features)
        request = {"x": torch.tensor(1.5).bfloat16(), "y": -2, "n": 257, "lists": [0.5]}
        described = [fitted.describe(one) for one in (data, data.pack(fitted))]
        words = " ".join(described).replace("bfloat16", "float32").split()
        return data.read(fitted), fitted.encode(request), words

    (*got, got_words), (*expected, expected_words) = outcome(values), outcome(wide)
    for one, other in zip(got, expected, strict=True):
        assert_same(one, other)
    assert got_words == expected_words


def test_features_are_saved_and_meet_data_of_the_other_type(tmp_path):
    halves, wide = rl.open({"x": tensor(MATRIX)}), rl.open({"x": singles(MATRIX)})
    halves.fit(["x"]).save(tmp_path / "features")
    loaded = rl.Features.load(tmp_path / "features")
    assert loaded["x"].dtype == "bfloat16"
    is_number = ~np.isnan(singles(MATRIX))
    assert_same(bits_of(wide.read(loaded, device="cpu")["x"])[is_number], MATRIX[is_number])
    # As the last release fitted such a tensor.
    got = halves.pack(wide.fit(["x"])).take(np.arange(len(MATRIX)), device="cpu")["x"]
    assert_same(got.numpy(), singles(MATRIX))


def test_later_integers_may_not_round_to_it():
    fitted = rl.open({"x": column([1.0])}).fit(["x"])
    assert rl.open({"x": [-256, 512]}).read(fitted)["x"].tolist() == [-256, 512]
    with refused(ValueError, "257, which would round to the bfloat16"):
        rl.open({"x": [257]}).read(fitted)
