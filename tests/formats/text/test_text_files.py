"""Text files as sources: compressed, many, elsewhere, and found in the cache."""

import bz2
import gzip
import io
import lzma
import zipfile

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pytest
import zstandard
from support import assert_same, refused, write_parquet

import rowlane as rl
from rowlane._bench.clicks import FEATURES, clicks
from rowlane._formats import remembered
from rowlane._formats.text import parsing

TEXTS = {"csv": b"n,s\n1,a\n2,b\n", "tsv": b"n\ts\n1\ta\n2\tb\n"}
TEXTS["jsonl"] = b'{"n":1,"s":"a"}\n{"n":2,"s":"b"}\n'
COLUMNS = {"n": [1, 2], "s": ["a", "b"]}
COMPRESS = {
    "gz": gzip.compress,
    "zst": zstandard.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
}


@pytest.fixture
def parsed(monkeypatch):
    """The names of the files that have been parsed."""
    names, parse = [], parsing.parse

    def counting(sources):
        names.extend(one.file.name.rpartition("/")[2] for one in sources)
        return parse(sources)

    monkeypatch.setattr(parsing, "parse", counting)
    return names


def zipped(**members):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return content.getvalue()


@pytest.mark.parametrize("codec", COMPRESS)
def test_compressed_in_several_members_or_cut_short(opened, codec):
    for suffix, text in TEXTS.items():
        content = COMPRESS[codec](text[:5]) + COMPRESS[codec](text[5:])
        assert opened(content, f"A.{suffix}.{codec}".upper()).to_arrow().to_pydict() == COLUMNS
        with refused(OSError, "a.*truncated"):
            opened(content[:-3], f"a.{suffix}.{codec}")


def test_content_wins_over_the_suffix(opened, tmp_path):
    parquet = write_parquet(tmp_path / "p", COLUMNS).read_bytes()
    for content in parquet, gzip.compress(TEXTS["csv"]), zipped(a=TEXTS["csv"]):
        assert opened(content).to_arrow().to_pydict() == COLUMNS
    with refused(ValueError, "ZIP archive of 2 files"):
        opened(zipped(a="", b=""))
    with refused(ValueError, r"format=rl.csv\(\)"):
        opened(TEXTS["csv"], "a.txt")
    assert rl.open(next(tmp_path.glob("*/a.txt")), format=rl.csv()).schema.names == ["n", "s"]


def test_a_folder_of_text_and_columnar_files_is_refused(tmp_path, parsed):
    write_parquet(tmp_path / "a.parquet", COLUMNS)
    (tmp_path / "b.csv").write_bytes(TEXTS["csv"])
    with refused(
        ValueError, "b.csv' is CSV, but .*a.parquet' is Parquet.*glob such as '.\\.parquet' or"
    ):
        rl.open(tmp_path)
    assert parsed == []


def test_files_without_rows_and_with_other_columns(tmp_path):
    (tmp_path / "0.csv").touch()
    with refused(ValueError, "0.csv' holds no text"):
        rl.open(tmp_path)
    (tmp_path / "1.csv").write_text("n,s\n")
    assert (len(rl.open(tmp_path)), rl.open(tmp_path).schema.names) == (0, ["n", "s"])
    (tmp_path / "2.csv").write_text("s;n\na;1\n")
    (tmp_path / "3.jsonl").write_text('{"n": 2, "l": [1]}\n{}\n')
    expected = {"n": [1, 2, None], "s": ["a", None, None], "l": [None, [1], None]}
    assert rl.open(tmp_path).to_arrow().to_pydict() == expected


def test_a_repeated_name_troubles_only_who_asks(opened):
    dataset = opened("a,b,a\n1,2,x\n")
    assert dataset.read(["b"])["b"].tolist() == [2]
    with refused(ValueError, "2 columns named 'a'"):
        dataset.read(["a"])


def test_a_pack_is_found_without_parsing(tmp_path, parsed):
    (path := tmp_path / "a.csv").write_bytes(TEXTS["csv"])
    features = {"n": "n", "s": rl.hashed("s", 99)}
    first = rl.open(path).pack(features).take([0, 1])
    again = rl.open(path)
    assert_same(again.pack(features).take([0, 1]), first)
    assert (len(again), parsed) == (2, ["a.csv"])
    assert again.to_arrow().to_pydict() == again.to_arrow().to_pydict() == COLUMNS
    assert parsed == ["a.csv"] * 2

    named = rl.csv(names=["s", "n"], skip=2, nulls=["b"])
    assert rl.open(path, format=named).to_arrow().to_pydict() == {"s": [2], "n": [None]}
    late = rl.open(path)
    path.write_bytes(TEXTS["csv"].replace(b"1", b"7"))
    assert rl.open(path).pack(features).take([0])["n"].tolist() == [7]
    with refused(OSError, "changed or vanished"):
        late.to_arrow()


def test_a_remembered_file_takes_the_types_of_its_new_table(tmp_path, parsed):
    (tmp_path / "1.csv").write_text("x,n\n01/02/2024,1\n")
    assert rl.open(tmp_path).schema.types == [pa.string(), pa.int64()]
    (tmp_path / "2.csv").write_text("x,n\n13/02/2024,0.5\n")
    dataset = rl.open(tmp_path)
    assert parsed == ["1.csv", "2.csv"]
    assert dataset.to_arrow()["x"].cast("string").to_pylist() == ["2024-02-01", "2024-02-13"]
    assert len(remembered.files()) == 2


def test_a_filter_on_folders_spares_their_files(tmp_path, parsed):
    for day, text in enumerate([TEXTS["csv"], b'n,s\n1,"broken']):
        (tmp_path / f"day={day}").mkdir()
        (tmp_path / f"day={day}" / f"{day}.csv").write_bytes(text)
    table = rl.open(tmp_path).filter(pc.field("day") == 0).to_arrow()
    assert (table.to_pydict(), parsed) == (COLUMNS | {"day": [0, 0]}, ["0.csv"])


def test_through_fsspec(tmp_path, parsed):
    system = fsspec.filesystem("memory")
    system.pipe(path := f"{tmp_path}/a.jsonl.gz", gzip.compress(TEXTS["jsonl"]))
    assert rl.open(path, filesystem=system).to_arrow().to_pydict() == COLUMNS
    assert parsed == ["a.jsonl.gz"]


def test_a_click_log_of_several_parts(tmp_path, monkeypatch):
    monkeypatch.setattr("rowlane._formats.text.delimited._BYTES_A_COLUMN", 1)
    monkeypatch.setattr("rowlane._formats.text.stream.BLOCK_BYTES", 100_000)
    pyarrow.csv.write_csv(table := clicks(10_000), tmp_path / "a.csv")
    features = FEATURES | {"label": rl.column("label", dtype="int8")}
    dataset, expected = rl.open(tmp_path), rl.open(table).read(features)
    assert len(dataset._union.pieces) > 1
    assert_same(dataset.read(features), expected)
    assert_same(dataset.pack(features).take(np.arange(10_000)), expected)
