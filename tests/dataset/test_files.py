import datetime
import os

import fsspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.feather
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
from support import refused, write_parquet

import rowlane as rl


def values(source, name="a", **options):
    return rl.open(source, **options).to_arrow()[name].to_pylist()


@pytest.fixture
def tree(tmp_path):
    names = [
        "b.parquet",
        "a.parquet",
        "sub/c.PARQUET",
        "sub/deep/d",
        "_tmp/x.parquet",
        ".x.parquet",
    ]
    for name in names:
        write_parquet(tmp_path / name, {"a": [name]})
    return tmp_path


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("", "a.parquet b.parquet sub/c.PARQUET sub/deep/d"),
        ("**", "a.parquet b.parquet sub/c.PARQUET sub/deep/d"),
        ("*.parquet", "a.parquet b.parquet"),
        ("[b-z].parquet", "b.parquet"),
        ("s?b", "sub/c.PARQUET sub/deep/d"),
        ("*/*.*", "sub/c.PARQUET"),
        ("**/d", "sub/deep/d"),
        ("_tmp", "_tmp/x.parquet"),
        (".x.parquet", ".x.parquet"),
    ],
)
def test_folders_and_globs(tree, monkeypatch, pattern, expected):
    monkeypatch.chdir(tree)
    for source in tree / pattern, pattern or ".", f"{tree.as_uri()}/{pattern}":
        assert values(source) == expected.split()


def test_a_list_keeps_its_order(tree):
    assert values([tree / "b.parquet", str(tree / "a.parquet")]) == ["b.parquet", "a.parquet"]
    assert values(tree.glob("[ab].*")) == ["a.parquet", "b.parquet"]


def test_a_dataset_outlives_a_change_of_folder(tree, monkeypatch):
    monkeypatch.chdir(tree)
    dataset = rl.open("a.parquet")
    monkeypatch.chdir(tree / "sub")
    assert dataset.to_arrow()["a"].to_pylist() == ["a.parquet"]


def test_a_name_that_looks_like_a_glob(tmp_path):
    assert values(write_parquet(tmp_path / "day [1] 50%.parquet", {"a": [1]})) == [1]


def test_other_file_systems(tree):
    below = pa.fs.SubTreeFileSystem(str(tree), pa.fs.LocalFileSystem())
    assert values("sub/*.PARQUET", filesystem=below) == ["sub/c.PARQUET"]
    memory = fsspec.filesystem("memory")
    memory.pipe("/bucket/k=1/a.parquet", (tree / "a.parquet").read_bytes())
    assert values("/bucket", "k", filesystem=memory) == [1]


def test_equal_names_on_two_file_systems_do_not_share_a_pack(tmp_path):
    for number in 1, 2:
        # Equal in size, time and footer: only the middle of the files differs.
        column = [0] * 20_000 + [3] * 20_000
        column[5] = number
        path = write_parquet(
            tmp_path / str(number) / "a", {"a": column}, use_dictionary=False, compression=None
        )
        os.utime(path, ns=(0, 0))
        system = pa.fs.SubTreeFileSystem(str(path.parent), pa.fs.LocalFileSystem())
        assert rl.open("a", filesystem=system).pack(["a"])[5]["a"] == number


@pytest.mark.parametrize("pattern", ["missing.parquet", "*.vortex", "nowhere/*"])
def test_no_matching_file_is_an_error(tree, pattern):
    with refused(FileNotFoundError, "no file matches"):
        rl.open(tree / pattern)


def test_a_spark_folder(tmp_path):
    write_parquet(tmp_path / "part-00001.snappy.parquet", {"a": [1, 2]})
    pq.ParquetWriter(tmp_path / "part-00000.snappy.parquet", pa.schema({"a": pa.int64()})).close()
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / ".part-00001.snappy.parquet.crc").write_bytes(b"crc")
    assert rl.open(tmp_path).pack(["a"]).take([0, 1])["a"].tolist() == [1, 2]


def test_files_unite_by_column_name(tmp_path):
    write_parquet(tmp_path / "1", {"a": [1]})
    write_parquet(tmp_path / "2", {"b": [7], "a": [2]})
    got = rl.open(tmp_path).read({"a": "a", "b": rl.column("b", fill=-1)})
    assert (got["a"].tolist(), got["b"].tolist()) == ([1, 2], [-1, 7])


@pytest.mark.parametrize(
    ("first", "second", "united"),
    [
        (pa.array([-1], "int8"), pa.array([200], "uint8"), pa.int16()),
        (pa.array([2**31 - 1], "int32"), pa.array([0.5], "float32"), pa.float64()),
        (pa.array([None]), pa.array(["a"]), pa.string()),
        (
            pa.array(["a"]).dictionary_encode(),
            pa.array(["b"], pa.large_string()),
            pa.large_string(),
        ),
        (pa.array([1], pa.timestamp("ms")), pa.array([1], pa.timestamp("us")), pa.timestamp("us")),
        (pa.array([[], None]), pa.array([[1.5]]), pa.list_(pa.float64())),
        (pa.array([[1, 2]], pa.list_(pa.int8(), 2)), pa.array([[300]]), pa.list_(pa.int64())),
        (
            pa.array([1], pa.decimal128(5, 0)),
            pa.array([1], pa.decimal128(3, 2)),
            pa.decimal128(7, 2),
        ),
    ],
)
def test_types_widen_where_nothing_is_lost(tmp_path, first, second, united):
    write_parquet(tmp_path / "1", {"a": first})
    write_parquet(tmp_path / "2", {"a": second})
    assert rl.open(tmp_path).schema.field("a").type == united
    assert values(tmp_path) == first.to_pylist() + second.to_pylist()


def test_widening_does_not_depend_on_the_order_of_files(tmp_path):
    for name, kind in enumerate(["uint32", "int32", "float64"]):
        write_parquet(tmp_path / str(name), {"a": pa.array([name], kind)})
    assert values(tmp_path) == [0.0, 1.0, 2.0]


def test_a_folder_takes_the_type_that_other_files_store(tmp_path):
    write_parquet(tmp_path / "d=2020-01-01" / "part", {"d": [datetime.date(2020, 1, 1)]})
    write_parquet(tmp_path / "d=2020-01-02" / "part", {"a": [0]})
    assert values(tmp_path, "d") == [datetime.date(2020, 1, day) for day in (1, 2)]


def test_a_link_back_up_is_not_followed(tree):
    (tree / "sub" / "latest").symlink_to(tree)
    assert len(rl.open(tree)) == 4


def test_a_broken_link_is_a_missing_file_if_it_matches(tmp_path):
    write_parquet(tmp_path / "1.parquet", {"a": [1]})
    (tmp_path / "2.parquet").symlink_to("unfetched")
    assert values(tmp_path / "1*") == [1]
    for source in tmp_path, tmp_path / "*.parquet":
        with refused(FileNotFoundError, "2.parquet'"):
            rl.open(source)
    with refused(FileNotFoundError, "2.parquet'"):
        rl.open_packed(tmp_path / "2*")


def test_structs_unite_by_field_name(tmp_path):
    write_parquet(tmp_path / "1", {"a": [{"x": 1}, None]})
    write_parquet(tmp_path / "2", {"a": [{"y": "b", "x": 2}]})
    assert values(tmp_path) == [{"x": 1, "y": None}, None, {"x": 2, "y": "b"}]


@pytest.mark.parametrize("other", [pa.uint64(), pa.string(), pa.timestamp("ms")])
def test_a_conflict_names_the_column_and_both_files_once_it_is_asked_for(tmp_path, other):
    write_parquet(tmp_path / "first", {"a": [1], "b": [5]})
    write_parquet(tmp_path / "second", {"a": pa.array([1]).cast(other), "b": [6]})
    dataset = rl.open(tmp_path)
    assert dataset.read(["b"])["b"].tolist() == [5, 6]
    for ask in (
        dataset.to_arrow,
        lambda: dataset.read(["a"]),
        lambda: dataset.pack({"all": rl.stack("*")}),
        lambda: len(dataset.filter(pc.field("a").is_null())),
        lambda: dataset.split([0.5, 0.5], by="a"),
    ):
        with refused(ValueError, "'a' is int64 in .*first' but .* in .*second'"):
            ask()


@pytest.mark.parametrize("suffix", ["parquet", "arrow", None])
def test_a_repeated_column_name_troubles_only_who_asks_for_it(tmp_path, suffix):
    source = pa.table([[1], [2], [3]], names=["a", "a", "b"])
    if suffix:
        write = pq.write_table if suffix == "parquet" else pyarrow.feather.write_feather
        write(source, source := tmp_path / f"twice.{suffix}")
    assert rl.open(source).read(["b"])["b"].tolist() == [3]
    with refused(ValueError, "2 columns named 'a'"):
        rl.open(source).read(["a"])


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        (["code=04", "code=4"], ["04", "4"]),
        (["code=-3", "code=10", "code=__HIVE_DEFAULT_PARTITION__", "other"], [-3, 10, None, None]),
        (["code=1", f"code={2**63}"], ["1", str(2**63)]),
        (["code=", "code=a%2Fb%20c"], ["", "a/b c"]),
    ],
)
def test_folders_are_columns(tmp_path, folders, expected):
    for folder in folders:
        write_parquet(tmp_path / folder / "part", {"a": [0]})
    assert values(tmp_path, "code") == expected


def test_a_stored_column_wins_over_a_folder(tmp_path):
    assert values(write_parquet(tmp_path / "a=x" / "part", {"a": [5]})) == [5]


@pytest.mark.parametrize("use", ["read", "pack", "fit"])
@pytest.mark.parametrize("change", ["rewrite", "truncate", "delete"])
def test_a_file_that_changes_after_open_is_an_error(tmp_path, use, change):
    path = write_parquet(tmp_path / "a", {"a": [1, 2]})
    dataset = rl.open(path)
    dataset.pack(["a"])
    before = path.stat()
    if change == "rewrite":
        write_parquet(path, {"a": [3, 4]})
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    else:
        path.unlink() if change == "delete" else os.truncate(path, 10)
    with refused(OSError, "changed or vanished after rl.open"):
        getattr(dataset, use)(["a"])


def test_a_file_that_changes_during_a_scan_is_an_error(tmp_path):
    path = write_parquet(tmp_path / "a", {"a": range(500_000)})
    batches = rl.open(path).scan(["a"])
    next(batches)
    write_parquet(path, {"a": range(1, 500_001)})
    with refused(OSError, "changed or vanished"):
        list(batches)
