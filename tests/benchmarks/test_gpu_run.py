"""`make gpu`: one of its measurements in the interpreter, and how it bears with faults."""

import pkgutil

import pytest
from support import python

from benchmarks import data
from benchmarks.gpu import journal, parts, table
from benchmarks.gpu.__main__ import run
from benchmarks.gpu.measure import measure
from benchmarks.gpu.processes import Job, Stage
from benchmarks.gpu.sizes import SIZES


def rows_of(text):
    """The line of each row of the table, by its name."""
    lines = text.splitlines()[-len(table.ROWS) :]
    return {row.name: line for row, line in zip(table.ROWS, lines, strict=True)}


def test_a_part_fills_its_rows_unless_values_are_wrong(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    import interpreting

    monkeypatch.setattr(data, "FOLDER", tmp_path)
    monkeypatch.setenv("ROWLANE_TEST_DEVICE", "cpu")
    monkeypatch.setenv("ROWLANE_KERNELS", "triton")
    monkeypatch.setenv(journal.VARIABLE, str(path := tmp_path / journal.FILE))
    for function, _ in parts.MEASURES.values():
        assert callable(pkgutil.resolve_name(f"benchmarks.gpu.{function}"))
    monkeypatch.setitem(SIZES, "least", SIZES["interpreted"]._replace(rows=9, batches={"large": 9}))
    journal.add(path, "machine", name="card", note="interpreter")
    with interpreting.strictly():
        measure("from_host", "rows:from_host", "least")
        monkeypatch.setattr("benchmarks.gpu.rows.select_into", lambda *given: given[-1].zero_())
        with pytest.raises(AssertionError, match="dense has wrong values"):
            measure("from_host", "rows:from_host", "least")
    lines = rows_of(table.summary(journal.read(path)))
    assert "| 2.5x | 5x | ran; no timing |" in lines["from_host.large"]
    assert "| not measured | AssertionError: dense has wrong" in lines["from_host.small"]


def reporting(part, figures, then=""):
    code = f"""
        import os, signal, time
        from benchmarks.gpu import journal
        for name, value, note in {figures}:
            path = os.environ[journal.VARIABLE]
            journal.add(path, {part!r}, name=name, value=value, note=note, samples=[])
        {then}
    """
    return Job(part, python(code), "timings.log")


def test_parts_that_crash_or_fail_keep_their_figures_and_stop_no_other(tmp_path, capsys):
    (tests := tmp_path / "test_faults.py").write_text(
        "import os\ndef test_a(): assert 1 == 2\ndef test_b(): os._exit(1)\ndef test_c(): pass"
    )
    jobs = [
        parts.pytest_job(str(tests), workers=1),
        reporting("machine", [("card", None, "Some GPU")]),
        reporting("from_host", [("from_host.small", 2.4, "")], "os.kill(os.getpid(), 9)"),
        reporting("from_device", [("from_device.large", 1.1, "")], "1 / 0"),
        reporting("unpack", [("unpack.7.of_copy", 0.3, ""), ("unpack.7.of_copy", 0.91, "")]),
    ]
    assert run([Stage(1, [job]) for job in jobs], tmp_path, 1000) == 1
    text = (tmp_path / table.FILE).read_text()
    assert capsys.readouterr().out.endswith(text)
    assert "Tests: 2 failed, 1 passed, 0 did not end" in text
    assert "assert 1 == 2" in (tmp_path / journal.FILE).read_text()
    lines = rows_of(text)
    assert "| Some GPU | 2.4x |  | 2.5x | 5x | MISSED |" in lines["from_host.small"]
    assert "| not measured | killed by signal 9 |" in lines["from_host.large"]
    assert "| 1x | 2x | Must met |" in lines["from_device.large"]
    assert "| 91% |  | 50% | 90% | Aim met |" in lines["unpack.7.of_copy"]
    assert "the part was not run" in lines["training.small"]


def test_a_part_that_hangs_is_ended_with_its_children(tmp_path):
    hanging = ["sh", "-c", "(sleep 0.6; echo late) & sleep 1000"]
    last = Job("index", ["sleep", "0.6"], "b.log")
    stages = [Stage(1, [Job("unpack", hanging, "a.log")]), Stage(999, [last])]
    assert run(stages, tmp_path, 200) == 1
    assert table.faults(journal.read(tmp_path / journal.FILE)) == ["unpack: out of time"]
    assert "late" not in (tmp_path / "a.log").read_text()
