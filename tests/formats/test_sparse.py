"""SciPy's and torch's sparse matrices as columns."""

import itertools
import pickle
import tracemalloc
import warnings

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given
from hypothesis import strategies as st
from sparse_cases import both, counts
from support import ROOT, assert_same, refused
from test_docs import examples

import rowlane as rl
from rowlane._dataset import selection
from rowlane._features.sparse import matrices
from rowlane._features.sparse.column import SparseType
from rowlane._features.sparse.entries import stable_order
from rowlane._formats.memory import sparse

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (.* support is in beta|invariant checks)")
DENSE = counts()
FORMATS = "csr", "csc", "coo", "bsr", "dia", "lil", "dok"
DTYPES = "bool", "int8", "uint16", "int32", "int64", "uint64", "float32", "float64"


@pytest.fixture(autouse=True)
def small_pieces():
    """So that small matrices have many runs, parts and chunks. A test may `undo` it."""
    monkeypatch = pytest.MonkeyPatch()
    monkeypatch.setattr(matrices, "RUN_ENTRIES", 90)
    monkeypatch.setattr(sparse, "PART_ENTRIES", 100)
    monkeypatch.setattr(sparse, "MARK_ENTRIES", 4)
    monkeypatch.setattr(selection, "DENSE_VALUES", 200)
    yield monkeypatch
    monkeypatch.undo()


def read(matrix, **options):
    return rl.open({"x": matrix}).read(["x"], **options)["x"]


def unchecked(make, *arrays, size=DENSE.shape):
    return make(*map(torch.tensor, arrays), size, check_invariants=False)


@pytest.mark.parametrize("kind", ["matrix", "array"])
@pytest.mark.parametrize("form", FORMATS)
def test_each_of_scipys_formats(form, kind):
    with warnings.catch_warnings(action="ignore"):  # of many diagonals
        make = getattr(sp, f"{form}_{kind}")
        matrix = make(DENSE, blocksize=(4, 3)) if form == "bsr" else make(DENSE)
    assert_same(read(matrix), DENSE)
    for shape in (0, 4), (3, 0), (3, 4):
        assert_same(read(make(shape, dtype="int16")), np.zeros(shape, "int16"))


@pytest.mark.parametrize(
    ("form", "dtype"),
    [
        *itertools.product(["coo", "csr"], ["float32", "float16", "bfloat16", "bool", "int64"]),
        *[("csc", "bfloat16"), ("bsr", "float32"), ("bsc", "int64")],
    ],
)
def test_each_of_torchs_formats(form, dtype):
    dense, blocks = torch.tensor(DENSE).to(getattr(torch, dtype)), (4, 3) if "b" in form else None
    matrix = dense.to_sparse(layout=getattr(torch, f"sparse_{form}"), blocksize=blocks)
    data = rl.open({"x": matrix.requires_grad_(dense.is_floating_point())})
    for got in data.read(["x"], device="cpu"), data.pack(["x"]).take(range(60), device="cpu"):
        assert got["x"].dtype == dense.dtype
        assert torch.equal(got["x"], dense)


def test_other_numbers_of_axes():
    cube, line = DENSE.reshape(60, 4, 6), DENSE[:, 0].copy()
    for matrix in sp.coo_array(cube), *(torch.tensor(cube).to_sparse(n) for n in (1, 2, 3)):
        assert_same(read(matrix), cube)
        assert_same(rl.open({"x": matrix}).pack(["x"]).take([5, 2])["x"], cube[[5, 2]])
    for make in sp.coo_array, sp.csr_array, sp.dok_array, lambda x: torch.tensor(x).to_sparse():
        assert_same(read(make(line)), line)
    assert_same(read(torch.tensor(DENSE).to_sparse(1)), DENSE)


@given(st.integers(0, 2**32), st.sampled_from(DTYPES), st.sampled_from(["int32", "int64"]))
def test_untidy_entries_give_scipys_bits_and_stay_untidy(seed, dtype, index_type):
    rng = np.random.default_rng(seed)
    count, shape = rng.integers(300), (rng.integers(1, 12), rng.integers(1, 12))
    odd = [0.0, -0.0, 0.1, -0.1, 1e8, np.inf] if "float" in dtype else [0, 1, 100]
    count = min(count, 100) if dtype == "int8" else count
    odd = [0, 1, -1] if dtype == "int8" else odd
    values = rng.choice(odd, count).astype(dtype)
    rows, columns = (rng.integers(length, size=count).astype(index_type) for length in shape)
    each = [sp.coo_array((values, (rows, columns)), shape)]
    for make, major, minor, axis in (
        (sp.csr_array, rows, columns, 0),
        (sp.csc_array, columns, rows, 1),
    ):
        order = np.argsort(major, kind="stable")
        offsets = np.searchsorted(major[order], range(shape[axis] + 1)).astype(index_type)
        each.append(make((values[order], minor[order], offsets), shape))
    for matrix in each:
        before = pickle.dumps(matrix)
        got = read(matrix)
        assert pickle.dumps(matrix) == before
        assert_same(got, each[0].toarray())
    tensor = unchecked(torch.sparse_coo_tensor, np.stack([rows, columns]), values, size=shape)
    assert_same(read(tensor), each[0].toarray())
    assert count < 2 or not tensor.is_coalesced()


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "uint64"])
def test_repeated_integers_may_not_wrap(dtype):
    def matrices(*values):
        values, zeros = np.array(values, dtype), np.zeros(len(values), "int32")
        yield sp.coo_array((values, (zeros, zeros)), (1, 1))
        yield sp.csr_array((values, zeros, [0, len(values)]), (1, 1))
        yield sp.coo_array((values, (zeros,)), (1,))

    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    for matrix in *matrices(most - 1, 1), *(matrices(most, 1, -1) if least else ()):
        assert read(matrix).item() == most
    for matrix in *matrices(most, 1), *(matrices(least, -1) if least else ()):
        with refused(ValueError, f"'x' has repeated entries .* does not fit {dtype}"):
            read(matrix)


def test_stored_zeros_are_dropped_and_nan_is_kept():
    values = np.array([0.0, -0.0, np.nan, -np.inf, 2, -2, 5e-324])
    arrays = values, [0, 1, 2, 3, 0, 0, 1], [0, 4, 7]
    tensor = unchecked(torch.sparse_csr_tensor, *arrays[::-1], size=(2, 4))
    for matrix in (expected := sp.csr_array(arrays, (2, 4))), tensor:
        rows = rl.open({"x": matrix}).pack(["x"])
        assert_same(rows.take([0, 1])["x"], expected.toarray())
        assert rows._pack.items["x"] == 3


def test_keys_too_wide_for_one_word_keep_their_order():
    keys = np.array([2**62, 5, 2**62, 0, 5])
    assert stable_order(keys).tolist() == stable_order(keys % 1000).tolist() == [3, 1, 4, 0, 2]


def broken(form, **arrays):
    matrix = sp.csr_array(np.eye(4)).asformat(form)
    for name, values in arrays.items():
        setattr(
            matrix, name, tuple(map(np.array, values)) if name == "coords" else np.array(values)
        )
    return matrix


def with_row(indices, values):
    matrix = broken("lil")
    matrix.rows[0], matrix.data[0] = indices, values
    return matrix


MALFORMED = {
    "index 4 is out of range for its 4 columns": lambda: broken("csr", indices=[0, 4, 2, 3]),
    "index -1 is out of range for its 4 columns": lambda: broken("csr", indices=[0, -1, 2, 3]),
    "index 4294967297 is out of range": lambda: broken("csr", indices=[0, 2**32 + 1, 2, 3]),
    "index 9 is out of range for its 4 rows": lambda: broken("csc", indices=[0, 9, 2, 3]),
    "index 7 is out": lambda: broken("coo", coords=([0, 1, 2, 7], [0, 1, 2, 3])),
    "index 8 is out of range for its 4 columns of": lambda: broken("bsr", indices=[0, 1, 2, 8]),
    "index 6 is out": lambda: with_row([6], [1.0]),
    "its lists of indices and values differ": lambda: with_row([0, 1], [1.0]),
    "its indices are float64": lambda: broken("csr", indices=[0.0, 1, 2, 3]),
    "its indices and values differ": lambda: broken("csr", data=[1.0]),
    "its indices and values differ in": lambda: broken("coo", data=[1.0]),
    "its offsets and diagonals differ": lambda: broken("dia", offsets=[0, 1]),
    "its indptr": lambda: broken("csr", indptr=[0, 3, 2, 3, 4]),
    "its indptr is": lambda: broken("csc", indptr=[0, 1, 2, 3, 10**9]),
    "its indptr is not": lambda: broken("csr", indptr=[1, 1, 2, 3, 4]),
    "its indptr is not 5 integers": lambda: broken("csr", indptr=[0, 4]),
    "index 24 is out": lambda: unchecked(torch.sparse_coo_tensor, [[0, 0], [24, 1]], [1.0, 2.0]),
    "index 99 is out": lambda: unchecked(torch.sparse_csr_tensor, [0] + [1] * 60, [99], [1.0]),
    "its indptr is not 25": lambda: unchecked(torch.sparse_csc_tensor, [0] * 25, [0], [1.0]),
}


@pytest.mark.parametrize("reason", MALFORMED)
def test_a_malformed_matrix_is_named(reason):
    with refused(ValueError, f"column 'genes' is a malformed sparse matrix: {reason}"):
        rl.open({"genes": MALFORMED[reason]()})


def test_an_index_that_goes_wrong_later_or_in_a_file_is_named(tmp_path):
    data = rl.open({"x": (matrix := sp.csr_array(DENSE))})
    kind = data.schema.field("x").type
    matrix.indices[-1] = 24
    row = kind.wrap_array(pa.array([[{"index": 24, "value": 1}]], kind.storage_type))
    pq.write_table(pa.table({"x": row}), tmp_path / "a.parquet")
    for source in data, rl.open(tmp_path / "a.parquet"):
        for use in source.read, source.pack, source.to_arrow:
            with refused(ValueError, "column 'x' is a malformed sparse matrix: index 24"):
                use(["x"])


def drop_ones(matrix):
    matrix.data[matrix.data == 1] = 0
    matrix.eliminate_zeros()


CHANGES = {
    "fewer entries": drop_ones,
    "one more": lambda matrix: matrix.__setitem__((1, 0), 5),
    "floats": lambda matrix: setattr(matrix, "data", np.log1p(matrix.data)),
    "fewer values": lambda matrix: setattr(matrix, "data", matrix.data[:-1]),
    "wider": lambda matrix: matrix.resize(60, 25),
}


@pytest.mark.filterwarnings("ignore:Changing the sparsity structure")
@pytest.mark.parametrize("change", CHANGES)
def test_csr_that_changes_after_open_is_refused(change):
    data = rl.open({"x": (matrix := sp.csr_array(DENSE.astype("int32")))})
    CHANGES[change](matrix)
    for use in data.read, data.pack:
        with refused(ValueError, "column 'x' is a matrix whose .* changed since it was opened"):
            use(["x"])


@pytest.mark.parametrize("form", ["csc", "coo", "bsr"])
def test_other_formats_stay_as_they_were_opened(form):
    data = rl.open({"x": (matrix := sp.csr_array(DENSE).asformat(form))})
    drop_ones(matrix)
    assert_same(data.read(["x"])["x"], DENSE)


def test_totals_with_an_axis_of_one_are_refused_with_the_remedy():
    data = rl.open({"x": (matrix := sp.csr_matrix(DENSE)), "total": matrix.sum(1)})
    with refused(ValueError, "cannot be combined. Flatten .* with np.ravel"):
        data.read({"x": rl.column("x") / rl.column("total")})


@pytest.mark.parametrize(("dtype", "total"), [(torch.float16, 2048), (torch.bfloat16, 2064)])
def test_repeated_halves_add_up_and_reach_scipy_as_float32(dtype, total):
    values = torch.tensor([2048] + [1] * 16, dtype=dtype)
    matrix = torch.sparse_coo_tensor([[0] * 17] * 2, values, (1, 2), check_invariants=False)
    got = rl.open({"x": matrix}).to_arrow()["x"].chunk(0).to_scipy()
    assert_same(got.toarray(), np.array([[total, 0]], "float32"))


def test_what_is_not_supported_troubles_only_those_who_ask():
    data = rl.open(
        {
            "complex": sp.eye_array(2, dtype=complex),
            "wide": sp.coo_array((2, 2**31)),
            "batched": torch.ones(2, 2, 2).to_sparse_csr(),
            "y": [1, 2],
        }
    )
    assert data.read(["y"])["y"].tolist() == [1, 2]
    for name, reason in (
        ("complex", "complex128"),
        ("wide", "most is"),
        ("batched", "to_sparse_coo"),
    ):
        with refused(ValueError, f"{name}.*{reason}"):
            data.read([name])
    with refused(TypeError, "a sparse matrix is one column"):
        rl.open(sp.eye_array(2))
    for feature in "x", rl.log1p("x"):
        with refused(ValueError, "rl.ragged cannot take 'x', which is a sparse matrix"):
            both(DENSE)[0].read({"x": rl.ragged(feature)})
    with refused(ValueError, r"'x' has rows of \(24,\)"):
        both(DENSE)[0].read({"x": rl.stack(["x"])})


def test_it_reads_as_a_dense_column_does():
    features = {"x": rl.column("x", dtype="int16"), "has": rl.valid("x"), "i": "i"}

    def uses(data):
        yield data.take([59, 2, 2, 1], features)
        yield from data.scan(features, batch_rows=25)
        yield data.filter(pc.field("i") > 7).split([0.5, 0.5])[1].read(features)
        yield data.read(features, out={"x": np.ones((60, 24), "int16")})

    ours, theirs = both(DENSE, i=np.arange(60))
    for got, expected in zip(uses(ours), uses(theirs), strict=True):
        assert_same(got, expected)
    assert (fitted := ours.fit(features)) == theirs.fit(features)
    assert fitted.describe(ours) == fitted.describe(theirs)
    assert ours.to_arrow().to_pylist() == theirs.to_arrow().to_pylist()


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_arrow_keeps_it_sparse(tmp_path, suffix):
    table, path = both(DENSE, i=np.arange(60))[0].to_arrow(), tmp_path / f"a.{suffix}"
    assert len(table["x"].combine_chunks().storage.flatten()) == np.count_nonzero(DENSE)
    if suffix == "parquet":
        pq.write_table(table, path, row_group_size=25)
    else:
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table)
    features = {"x": "x", "v": rl.vocab("i"), "y": rl.column("x") * rl.column("i")}
    for source in pickle.loads(pickle.dumps(table)), path:
        data = rl.open(source)
        assert data.schema.field("x").type == table["x"].type
        assert_same(data.read(["x"])["x"], DENSE)
        rows = data.pack(features)
        assert_same(rows.take(range(60)), data.read(rows.features))
        assert rows._store.record_bytes < rows._store.row_bytes


def test_batches_may_differ_in_type_or_lack_it():
    def batches():
        yield {"x": sp.csr_array(DENSE[:20].astype("int8")), "i": range(20)}
        yield {"x": torch.tensor(DENSE[20:]).to_sparse(), "i": range(40)}
        yield {"i": range(2)}

    data = rl.open(batches())
    for fill in None, 0, 7:
        features = {"x": rl.column("x", fill=fill)}
        expected = np.vstack([DENSE, np.full((2, 24), np.nan if fill is None else fill, "f4")])
        assert_same(data.read(features)["x"], expected)
        assert_same(data.pack(features).take(range(62))["x"], expected)
    with refused(ValueError, "column 'x' has nulls"):
        data.pack({"x": rl.column("x", dtype="int8")})
    with refused(ValueError, r"'x' is sparse<double>\[2\] in .* but sparse<double>\[3\]"):
        rl.open([{"x": sp.eye_array(2)}, {"x": sp.eye_array(3)}]).read(["x"])


def test_map_batches_takes_and_gives_matrices():
    def first_genes(batch):
        (matrix := batch["x"].to_scipy()).data *= 2
        return {"x": matrix[:, :5]}

    data = both(DENSE)[0]
    assert_same(data.map_batches(first_genes).pack(["x"]).take(range(60))["x"], 2 * DENSE[:, :5])
    assert_same(data.read(["x"])["x"], DENSE)


@pytest.mark.parametrize("form", ["csr", "csc"])
def test_nothing_expands_more_than_a_piece(form, small_pieces):
    """Dense, it would take 160 GB."""
    small_pieces.undo()
    rows, width = 20_000, 10**6
    places = np.arange(rows).repeat(5), np.arange(5 * rows) * 7919 % width
    data = rl.open(
        {"x": sp.coo_array((np.full(5 * rows, 3), places), (rows, width)).asformat(form)}
    )
    packed = data.pack({"x": "x", "log": rl.log1p("x") + 1, "has": rl.valid("x")})
    assert packed.nbytes < 10**6
    assert data.fit(["x"])["x"].size == packed.features["x"].size == 4
    assert np.flatnonzero(packed[1]["x"]).tolist() == sorted(places[1][5:10])
    assert next(data.scan(["x"], batch_rows=2))["x"].sum() == 30


def test_statistics_need_no_dense_values(monkeypatch):
    monkeypatch.setattr(SparseType, "expanded", None)
    fitted = both(DENSE, y=np.arange(60))[0].fit({"z": rl.standardize("x"), "y": rl.vocab("y")})
    assert np.allclose(fitted["z"].std, DENSE.std(0))


def test_sorting_and_packing_hold_few_entries(small_pieces):
    small_pieces.setattr(matrices, "RUN_ENTRIES", 1 << 15)
    small_pieces.setattr(sparse, "PART_ENTRIES", 1 << 13)
    small_pieces.setattr(sparse, "MARK_ENTRIES", 256)
    rl.open({"x": sp.csc_array(DENSE)}).pack(["x"])  # loads the kernels
    matrix = sp.csc_array(np.ones((600, 1000)))
    tracemalloc.start()
    try:
        rl.open({"x": matrix}).pack(["x"])
        assert tracemalloc.get_traced_memory()[1] < matrix.data.nbytes / 2
    finally:
        tracemalloc.stop()


def test_the_recipe_streams_an_h5ad_file(tmp_path, small_pieces, monkeypatch):
    small_pieces.undo()
    monkeypatch.chdir(tmp_path)
    exec(examples(ROOT / "docs" / "sparse.md"), page := {})
    anndata, labels = page["anndata"], np.arange(60_001) % 3
    matrix = sp.csr_array(counts(len(labels), 200))
    anndata.AnnData(matrix, obs={"kind": list("abc") * 20_000 + ["a"]}).write_h5ad("big.h5ad")
    batches = page["batches_of_cells"]("big.h5ad", "kind")
    first = next(batches)  # which loads the labels
    tracemalloc.start()
    try:
        data = rl.open(itertools.chain([first], batches))
        assert tracemalloc.get_traced_memory()[1] < matrix.data.nbytes / 2
    finally:
        tracemalloc.stop()
    got = data.pack({"x": "x", "y": rl.vocab("label")}).take(range(len(labels)))
    assert_same(got, {"x": matrix.toarray(), "y": labels + 2})
    with refused(ValueError, "'big.h5ad' is not .* Stream it through anndata"):
        rl.open("big.h5ad")
    with h5py.File("big.h5ad") as file, refused(TypeError, "'x' is a matrix that lies in a file"):
        rl.open({"x": anndata.io.sparse_dataset(file["X"])})
