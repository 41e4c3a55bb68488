import gzip
import os
import pty
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import vortex
from support import python, run_python, write_parquet

import rowlane as rl
from rowlane._bench import shuffle
from rowlane._cli import main

HOSTILE = "[red]\x1b[2Jname"


@pytest.fixture
def rowlane(monkeypatch, capsys):
    """Runs a command, and returns its output or its error."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["rowlane", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            main()
        return exit_.value.code or capsys.readouterr().out

    return run


@pytest.fixture
def source(tmp_path):
    pairs = pa.array([[("k", 1)]] * 3, pa.map_(pa.string(), pa.int8()))
    columns = {
        "n": [1, None, 8],
        HOSTILE: [0.5, 1, 2],
        "s": ["a", "b", "a"],
        "l": [[1], [], [2]],
        "m": pairs,
    }
    return write_parquet(tmp_path / "a.parquet", columns)


def cells(output):
    return [line.split() for line in output.splitlines()]


def test_inspect_a_table(rowlane, source):
    output = rowlane("inspect", source)
    assert output.startswith("1 Parquet file: 3 rows")
    assert ["[red]\\x1b[2Jname", "double"] in cells(output)


def test_inspect_and_scan_a_vortex_file(rowlane, tmp_path):
    path, numbers = tmp_path / "a.vortex", np.random.default_rng(0).permutation(5000) + 10**9
    table = pa.table({"n\x1b": numbers, "s": [f"page {number}" for number in numbers]})
    vortex.io.write(table, str(path))
    lines = cells(rowlane("inspect", path))
    assert ["n\\x1b", "fused", "for(bitpacked)", "1"] in lines
    assert ["s", "by", "string"] in [line[:3] for line in lines]
    assert "planning chunks" in rowlane("scan", path, "--trace", tmp_path / "trace.pb")
    assert b"unpack" in (tmp_path / "trace.pb").read_bytes()


def test_pack_inspect_and_verify(rowlane, source, tmp_path):
    path = tmp_path / "rows"
    assert "'n' has nulls" in rowlane("pack", source)
    assert "Leaving out m" in rowlane("pack", source, "--fill", -1, "-o", path)
    assert rl.open_packed(path).take([1, 2])["n"].tolist() == [-1, 8]
    fields = cells(rowlane("inspect", path))
    assert ["n", "n", "int64", "for", "4"] in fields
    assert ["l", "(length)", "int64", "for", "1"] in fields
    assert ["s", "vocab(s)", "int64", "0.0%", "0.0%", "2", "3", "4"] in fields
    rl.open_packed(path).features.save(tmp_path / "features")
    assert ["s", "vocab(s)", "int64", "4"] in cells(rowlane("inspect", tmp_path / "features"))
    assert "intact, 3 rows" in rowlane("verify", path)
    path.write_bytes(path.read_bytes()[:-1])
    assert rowlane("verify", path).startswith(f"error: '{path}' is damaged")


def test_inspect_describes_a_sample_of_a_large_pack(rowlane, tmp_path, monkeypatch):
    monkeypatch.setattr("rowlane._cli.describe.DESCRIBED_BYTES", 10_000)
    rl.open({"i": np.arange(64_000)}).pack(["i"], path=tmp_path / "rows")
    *_, note, _, line = cells(rowlane("inspect", tmp_path / "rows"))
    assert (note[4], line[3:]) == ("4,864", ["0", "63,075", "64,000"])


def test_pack_with_columns_or_saved_features(rowlane, source, tmp_path):
    rowlane("pack", source, "--columns", "s, l", "-o", tmp_path / "first")
    features = rl.open_packed(tmp_path / "first").features
    assert list(features) == ["s", "l"]
    features.save(tmp_path / "features")
    rowlane("pack", source, "--features", tmp_path / "features", "-o", tmp_path / "second")
    assert rl.open_packed(tmp_path / "second").features == features
    assert "Did you mean 's'" in rowlane("pack", source, "--columns", "S")


def test_the_cache_commands_touch_only_cached_packs(rowlane, source, cache, monkeypatch):
    monkeypatch.setenv("ROWLANE_CACHE_SIZE", "2GB")
    rows = rl.open(source).pack(["l"])
    rl.open(source).pack(["l"], path=cache / "mine.rowlane")
    total = rowlane("cache", "list").splitlines()[-1]
    assert total.startswith("1 pack,")
    assert "of at most 2" in total
    assert rowlane("cache", "clear").startswith("Deleted 1 pack ")
    assert [path.name for path in cache.iterdir()] == ["mine.rowlane"]
    assert rows[2]["l"].tolist() == [2]


def test_scan_shows_the_time_by_stage(rowlane, source, tmp_path):
    flags = "--columns", "n,s,l", "--batch-rows", 2, "--device", "cpu", "--trace", tmp_path / "t.pb"
    output = rowlane("scan", source, *flags)
    shares = {
        line[0]: int(line[-1][:-1]) for line in cells(output) if line and line[-1].endswith("%")
    }
    assert set(shares) == {"read", "decompress", "decode", "convert", "unfused", "assemble"}
    assert sum(shares.values()) == pytest.approx(100, abs=3)
    assert output.startswith("3 rows in ")
    assert f" is {max(shares.values())}% of this scan.\n" in output
    assert b"decode" in (tmp_path / "t.pb").read_bytes()
    assert "cannot write a trace" in rowlane("scan", source, "--trace", tmp_path / "no" / "t.pb")


def test_bench_on_a_users_file(rowlane, source, cache):
    output = rowlane("bench", source)
    assert "3 shuffled rows" in output
    assert ["Dataset.read,", "then", "np.take"] in [line[:3] for line in cells(output)]
    assert ["np.take,", "1", "thread"] in [line[:3] for line in cells(output)]
    assert list(cache.iterdir()) == []


def test_bench_on_a_gzipped_tsv_without_a_header(rowlane, tmp_path):
    (path := tmp_path / "day.tsv.gz").write_bytes(gzip.compress(b"0\t\t68fd1e64\n1\t5\t05db9164\n"))
    assert "columns are numbered.\n" in rowlane("bench", path)
    assert "2 shuffled rows" in rowlane("bench", path, "--names", "y,n,id", "--columns", "y")
    assert "looks like a row" in (error := rowlane("pack", path))
    assert "--no-header" in error
    assert rowlane("inspect", path, "--no-header").startswith("1 TSV file: 2 rows")


def test_flags_for_text(rowlane, tmp_path):
    (path := tmp_path / "a.txt").write_text("x\nn\té\td\n1\t1,5\t1/2/2024\n2\t?\t?\n", "cp1252")
    flags = ["--skip", 1, "--encoding", "cp1252", "--separator", r"\t", "--null", "?"]
    assert "Column 'd' is text, since row 1 " in rowlane("inspect", path, *flags)
    flags += ["--decimal", ",", "--date-format", "%d/%m/%Y", "--type", "n=int8"]
    types = [["n", "int8"], ["é", "double"], ["d", "date32[day]"]]
    assert cells(rowlane("inspect", path, *flags))[-3:] == types
    assert rowlane("scan", path, *flags).startswith("2 rows in ")
    rowlane("pack", path, *flags, "--columns", "é", "-o", tmp_path / "rows")
    assert rl.open_packed(tmp_path / "rows")[0] == {"é": 1.5}
    assert "COLUMN=TYPE" in rowlane("inspect", path, "--type", "int8")
    assert rowlane("cache", "list").splitlines()[-1].startswith("0 packs and 2 remembered schemas")
    assert rowlane("cache", "clear").startswith("Deleted 0 packs and 2 remembered schemas ")
    assert rowlane("cache", "list").splitlines()[-1].startswith("0 packs, ")


def test_bench_needs_no_torch():
    code = """
        import runpy, sys
        sys.modules["torch"] = None
        sys.argv[1:] = ["bench", "--rows", "20000"]
        runpy.run_module("rowlane")
    """
    assert "261.0" in run_python(code)


def test_progress_shows_on_a_terminal_alone():
    code = """
        import rowlane as rl, rowlane._progress
        rowlane._progress.QUIET_SECONDS = 0
        rl.open({"a": range(200_000)}).pack(["a"])
    """
    assert subprocess.run(python(code), capture_output=True, check=True).stderr == b""
    ours, theirs = pty.openpty()
    subprocess.run(python(code), stderr=theirs, check=True, env=os.environ | {"TERM": "xterm"})
    shown = b""
    os.set_blocking(ours, False)
    while b"Packing" not in shown:
        shown += os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)


def test_files_of_arrays(rowlane, tmp_path):
    np.savez(path := tmp_path / "a.npz", x=np.ones((1234, 3)), mean=np.ones(3), version=2)
    shown = rowlane("inspect", path)
    assert all(one in shown for one in ("1 NumPy file", "1,234", "'version'", "a single value"))
    assert "1,234 rows" in rowlane("scan", path, "--columns", "x")
    assert "1,234 rows" in rowlane("pack", path, "--columns", "x")
    assert "differ in length" in rowlane("pack", path)
    assert ["x", "float64[3]", "1,234"] in cells(shown)


def test_bench_takes_as_many_wide_rows_as_fit(rowlane, tmp_path, monkeypatch):
    np.savez(path := tmp_path / "a.npz", x=np.ones((1000, 50)), mean=np.ones(50))
    monkeypatch.setattr(shuffle, "memory_limit", lambda: 200 * 50 * shuffle.MEMORY_A_VALUE)
    assert 150 < int(rowlane("bench", path, "--columns", "x").split()[0]) < 250


def test_a_column_that_cannot_be_read_is_left_out_with_the_reason(rowlane, tmp_path):
    for width in 2, 3:
        np.savez(tmp_path / f"{width}.npz", x=np.ones((4, width)), y=np.ones(4))
        np.save(tmp_path / f"{width}.npy", np.ones((4, width)))
    assert "out x: column 'x' has rows of shape" in rowlane("pack", tmp_path / "*.npz")
    for arguments in [tmp_path / "*.npz", "--columns", "y,x"], [tmp_path / "*.npy"]:
        assert rowlane("scan", *arguments).startswith("error: column")
