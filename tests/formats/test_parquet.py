"""Our Parquet decoder, against pyarrow and DuckDB."""

import weakref

import duckdb
import numpy as np
import parquet_cases
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from parquet_cases import SMALL_PAGES, WRITERS
from support import assert_same, fresh, run_python, write_parquet

import rowlane as rl
from rowlane._features.kinds.hashed import Hashed
from rowlane._formats.parquet import memory, parts, reader, sharing
from rowlane._formats.reader import Request
from rowlane._system import zstd

ROWS = 9000  # more than two pieces
FEATURES = {
    "numbers": rl.stack(["[iuf][1248]", "required", "flag", "cents"], dtype="float64", fill=-1),
    "times": rl.stack(["rising", "date", "absent", "struct.b.c"], dtype="int64", fill=0),
    "has": rl.stack([rl.valid(name) for name in ("f4", "city", "seen", "struct")]),
    "ids": rl.stack([rl.vocab("city"), rl.vocab("url"), rl.hashed("bytes", 99), rl.vocab("i1")]),
    "none": rl.hashed("no_text", 5),
    "seen": rl.ragged(rl.column("seen", fill=0)),
    "tags": rl.ragged(rl.vocab("tags")),
    "vector": "vector",
}


@pytest.fixture(scope="module")
def table():
    return parquet_cases.table(ROWS)


@pytest.fixture(scope="module", params=WRITERS)
def written(request, table, tmp_path_factory):
    path = tmp_path_factory.mktemp("parquet") / request.param
    WRITERS[request.param](table, str(path))
    return path


@pytest.fixture
def left_to_pyarrow(monkeypatch):
    """The names of the columns that it has been given."""
    names, real = set(), reader.ForeignColumns

    def noting(file, footer, part, columns, request):
        names.update(columns)
        return real(file, footer, part, columns, request)

    monkeypatch.setattr(reader, "ForeignColumns", noting)
    return names


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(parts, "SMALLEST_PART", 1000)
    monkeypatch.setattr(parts, "MOST_WASTE", 100)


def assert_equal(got, expected):
    got.validate(full=True)
    assert got.schema == expected.schema
    assert [name for name in got.column_names if got[name] != expected[name]] == []


def assert_same_features(dataset, reference, features=FEATURES):
    expected = reference.read(reference.fit(fresh(features)))
    assert_same(dataset.read(dataset.fit(fresh(features))), expected)


def test_every_type_and_encoding_is_ours_and_gives_pyarrows_values(written, left_to_pyarrow):
    dataset, expected = rl.open(written), pq.read_table(written)
    assert_equal(dataset.to_arrow(), expected)
    assert_same_features(dataset, rl.open(expected))
    assert left_to_pyarrow == set()


@pytest.mark.xfail(
    duckdb.__version__.startswith("1.4."),
    raises=duckdb.Error,
    reason="it reads no split integers",
    strict=False,
)
def test_duckdb_reads_the_same(written):
    theirs = duckdb.read_parquet(str(written)).to_arrow_table()
    ours = rl.open(written).to_arrow()
    assert_equal(ours, theirs.cast(ours.schema))


@pytest.mark.parametrize("batch_rows", [333, 5000])
def test_parts_and_batches_may_begin_anywhere(written, small_parts, batch_rows):
    (own,), expected = rl.open(written)._union.readers, pq.read_table(written)
    assert len(own.part_rows) >= 6
    request = Request(expected.column_names, batch_rows=batch_rows)
    for part in reversed(range(len(own.part_rows))):
        got = pa.Table.from_batches(own.read(part, request)).cast(expected.schema)
        assert_equal(got, expected[own.part_starts[part] : own.part_starts[part + 1]])


def test_filters_takes_and_scans_of_a_row_group_in_parts(written, small_parts):
    dataset, reference = rl.open(written), rl.open(pq.read_table(written))
    features, indices = reference.fit(fresh(FEATURES)), [ROWS - 1, 0, 4097, 4096, 7000]
    assert_same(dataset.take(indices, features), reference.take(indices, features))
    scans = (one.scan(features, batch_rows=3500) for one in (dataset, reference))
    for got, expected in zip(*scans, strict=True):
        assert_same(got, expected)
    some = pc.field("required") > 2
    assert_same(dataset.filter(some).read(features), reference.filter(some).read(features))


@pytest.mark.parametrize("distinct", [1, 2, 5, 256, 257, 3000, 65_536, 65_537])
def test_codes_of_every_size(tmp_path, distinct):
    rng = np.random.default_rng(distinct)
    ids = np.append(
        np.arange(distinct), rng.integers(0, distinct, 2000).repeat(rng.integers(1, 20, 2000))
    )
    assert_same(rl.open(write_parquet(tmp_path / "a", {"x": ids * 7})).read(["x"])["x"], ids * 7)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_deltas_of_every_width(tmp_path, dtype):
    rng, bits = np.random.default_rng(0), 8 * np.dtype(dtype).itemsize
    steps = (
        rng.integers(0, 2**64, (bits, 256), np.uint64)
        >> np.arange(64 - bits, 64, dtype="u8")[:, None]
    )
    values = steps.cumsum().astype(dtype)
    options = {"use_dictionary": False, "column_encoding": "DELTA_BINARY_PACKED"}
    path = write_parquet(tmp_path / "a", {"x": values}, **options)
    assert_same(rl.open(path).read(["x"])["x"], values)


def test_duckdbs_deltas_of_33_bits(tmp_path):
    values = np.random.default_rng(0).integers(-(2**31), 2**31, 5000, np.int32)
    duckdb.from_arrow(pa.table({"x": values})).query(
        "written", f"copy written to '{tmp_path}/a.parquet' (parquet_version v2)"
    )
    assert_same(rl.open(tmp_path).read(["x"])["x"], values)


@pytest.mark.parametrize("options", [{}, {"use_dictionary": False, **SMALL_PAGES}])
def test_a_batch_may_hold_far_more_than_the_average(tmp_path, small_parts, options):
    lists = [[None, "a"]] * 2999 + [[None, *map(str, range(30_000))]] + [[], None] * 2500
    table = pa.table({"l": lists, "s": [None, "a"] * 3999 + ["b" * 300_000, "c"]})
    assert_equal(rl.open(write_parquet(tmp_path / "a", table, **options)).to_arrow(), table)


def test_other_columns_and_codecs_go_to_pyarrow_one_by_one(tmp_path, small_parts, left_to_pyarrow):
    numbers = np.arange(ROWS)
    table = pa.table(
        {
            "ours": numbers,
            "half": numbers.astype("float16"),
            "gzip": numbers.astype(str),
            "deep": [[[n], None] for n in numbers],
            "pairs": [[{"a": n}] for n in numbers],
            "category": pa.array((numbers % 7).astype(str)).dictionary_encode(),
        }
    )
    path = write_parquet(tmp_path / "a", table, compression={"gzip": "gzip", "ours": "zstd"})
    dataset, features = (
        rl.open(path),
        {"x": "ours", "c": rl.vocab("category"), "g": rl.vocab("gzip")},
    )
    assert_same_features(dataset, rl.open(table), features)
    assert left_to_pyarrow == {"gzip"}
    assert_equal(dataset.to_arrow(), pq.read_table(path))
    assert left_to_pyarrow == {"gzip", "deep", "pairs", "category"}
    odd = pc.field("gzip") > "5"
    assert_same_features(dataset.filter(odd), rl.open(table).filter(odd), features)


def test_zstd_goes_to_pyarrow_where_its_library_is_missing(tmp_path, monkeypatch, left_to_pyarrow):
    monkeypatch.setattr(zstd, "is_available", lambda: False)
    path = write_parquet(tmp_path / "a", {"x": [1, 2]}, compression="zstd")
    assert (rl.open(path).read(["x"])["x"].tolist(), left_to_pyarrow) == ([1, 2], {"x"})


def test_huge_pages_lie_in_a_file(tmp_path, table, monkeypatch):
    sizes, real = [], memory._in_a_file
    monkeypatch.setattr(memory, "MOST_HEAP_BYTES", 500_000)
    monkeypatch.setattr(memory, "HUGE_BYTES", 30_000)
    monkeypatch.setattr(memory, "_in_a_file", lambda size: sizes.append(size) or real(size))
    path = write_parquet(tmp_path / "a", table)
    assert_equal(rl.open(path).to_arrow(), pq.read_table(path))
    assert max(sizes) > 300_000


def test_a_file_system_other_than_the_local_one(written):
    system = pa.fs._MockFileSystem()
    with system.open_output_stream("a") as stream:
        stream.write(written.read_bytes())
    assert_equal(rl.open("a", filesystem=system).to_arrow(), pq.read_table(written))


def test_a_large_row_group_is_cut_unless_its_pages_are_large_too(tmp_path, monkeypatch):
    columns = {name: np.arange(800_000) % 999 for name in "ab"}
    cut = write_parquet(tmp_path / "cut", columns, data_page_size=20_000)
    foreign = write_parquet(tmp_path / "foreign", columns, compression="lz4")
    for threads in "1", "5":
        monkeypatch.setenv("ROWLANE_THREADS", threads)
        (ours, theirs) = rl.open([cut, foreign])._union.readers
        assert (len(ours.part_rows), sum(ours.part_rows), theirs.part_rows) == (
            6,
            800_000,
            [800_000],
        )
        assert_same(rl.open(cut).read(["a", "b"]), columns)


def test_row_groups_without_rows_lie_among_others(tmp_path, table, left_to_pyarrow):
    with pq.ParquetWriter(tmp_path / "a", table.schema) as writer:
        for rows in table[:0], table[:50], table[:0], table[50:99], table[:0]:
            writer.write_table(rows)
    assert_equal(rl.open(tmp_path / "a").to_arrow(), pq.read_table(tmp_path / "a"))
    assert left_to_pyarrow == set()


def test_the_parts_of_a_row_group_hash_its_dictionary_once(tmp_path, small_parts, monkeypatch):
    sizes, real = [], Hashed.convert
    monkeypatch.setattr(Hashed, "convert", lambda *both: sizes.append(len(both[1])) or real(*both))
    cities = pa.array(["Oslo", "Lima", None] * 3000, pa.large_string())
    dataset = rl.open(write_parquet(tmp_path / "a", {"x": cities}))
    ids = dataset.read({"x": rl.hashed("x", 1000)})["x"]
    assert (len(dataset._union.pieces), sizes, len(set(ids.tolist()))) == (8, [2], 3)


def test_parts_share_their_row_group_in_any_order_and_then_let_it_go():
    class Group:
        pass

    made = []

    def make():
        made.append(weakref.ref(group := Group()))
        return group

    for rows in 5, 1, 4:
        sharing.shared(made.append, make, rows, 10)
    assert [one() for one in made] == [None]


def test_a_tiny_file_needs_none_of_the_decoders_kernels(tmp_path):
    code = """
        import sys, rowlane as rl
        from rowlane._decode import cpu
        rows = rl.open(sys.argv[1]).pack(["x"])
        print(rows.take([2, 0])["x"].tolist(), cpu.decode.signatures)
    """
    assert run_python(code, write_parquet(tmp_path / "a", {"x": [4, 5, 6]})) == "[6, 4] []\n"
