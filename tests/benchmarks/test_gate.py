import dataclasses
import datetime
import json
import random
import re

import pytest

from benchmarks.__main__ import main
from benchmarks.gate.history import Run, load_history
from benchmarks.results import Result

START = datetime.datetime(2030, 1, 1, tzinfo=datetime.UTC)


def count(value, name="work"):
    return Result(name, value, "instructions", "count", higher_is_better=False)


def speedup(value, samples=()):
    return Result("speedup", value, "x", "ratio", samples=list(samples))


def make_run(day, *results, **changes):
    run = Run(
        START + datetime.timedelta(day),
        f"c{day}",
        "some CPU",
        "quick",
        {},
        {one.name: one for one in results},
    )
    return dataclasses.replace(run, **changes)


@pytest.fixture
def history(tmp_path):
    return tmp_path / "history"


@pytest.fixture
def gate(tmp_path, history, capsys):
    """Adds the earlier results to the history, and compares the last: exit code and output."""

    def compare(results, *flags):
        for day, result in enumerate(results[:-1]):
            make_run(day, result).add_to(history)
        make_run(999, results[-1]).save(tmp_path / "run.json")
        code = main(
            ["compare", str(tmp_path / "run.json"), "--history", str(history), *map(str, flags)]
        )
        return code, "".join(capsys.readouterr())

    return compare


@pytest.mark.parametrize(
    ("value", "code", "message"),
    [(1005, 0, "no measurable change"), (1020, 1, "**Regression**"), (900, 0, "1 better")],
)
def test_counts(gate, tmp_path, value, code, message):
    outcome = gate([count(1000), count(value)], "--summary", tmp_path / "summary.md")
    assert outcome[0] == code
    assert message in outcome[1]
    assert f"| work | {value} instructions | 1000 |" in (tmp_path / "summary.md").read_text()


def test_bare_times_never_fail(gate):
    assert (
        gate([Result("time", value, "s", higher_is_better=False) for value in (1, 1, 50)])[0] == 0
    )


def test_a_ratio_fails_only_beyond_its_own_noise(gate):
    rng = random.Random(0)
    steady, noisy = ([speedup(rng.gauss(4, sigma)) for _ in range(10)] for sigma in (0.02, 0.3))
    assert gate([*steady, speedup(3.6)])[0] == 1
    assert gate([*steady, speedup(3.6, samples=[3, 3.5, 3.7, 4, 4.1])])[0] == 0
    assert gate([*noisy, speedup(3.6)])[0] == 0
    assert gate([*noisy, speedup(2.5)])[0] == 1


def test_a_ratio_needs_some_history(gate):
    code, output = gate([speedup(4), speedup(4), speedup(1)])
    assert (code, "nothing to compare with" in output) == (0, True)


def test_the_baselines(gate):
    results = [count(100), count(100), count(200), count(110)]
    assert "| 115 |" in gate(results)[1]
    assert gate(results, "--baseline", "median")[0] == 1
    assert "| 200 |" in gate(results, "--since", "2030-01-03")[1]


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        (["--threshold", 0.3], 0),
        (["--gate", "other*"], 0),
        (["--gate", "x", "--gate", "w*"], 1),
        (["--dry-run"], 0),
    ],
)
def test_what_may_fail(gate, flags, code):
    assert gate([count(100), count(120)], *flags)[0] == code


@pytest.mark.parametrize(
    ("value", "flags", "runs"), [(100, [], 2), (120, [], 1), (100, ["--dry-run"], 1)]
)
def test_only_a_passing_run_is_recorded(gate, history, value, flags, runs):
    gate([count(100), count(value)], "--record", *flags)
    assert len(load_history(history)) == runs


def test_other_machines_and_presets_do_not_count(gate, history):
    make_run(1, count(1), machine="another CPU").add_to(history)
    make_run(2, count(1), preset="full").add_to(history)
    code, output = gate([count(100)])
    assert (code, "No earlier run" in output) == (0, True)


def test_a_benchmark_that_vanished_is_listed(gate):
    assert "| gone |  |  |  |  | missing |" in gate([count(1, "gone"), count(1)])[1]


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:40],
        lambda text: "",
        lambda text: "[]",
        lambda text: text.replace("100", "NaN"),
        lambda text: text.replace("100", '"fast"'),
        lambda text: json.dumps(json.loads(text) | {"version": 2}),
    ],
)
def test_a_damaged_history_is_named(gate, history, damage):
    make_run(0, count(100)).save(path := history / "old.json")
    path.write_text(damage(path.read_text()))
    code, output = gate([count(100)])
    assert (code, "old.json' is damaged" in output) == (2, True)


def test_a_run_records_where_it_was_made(tmp_path):
    run = Run.here("quick", [count(5)])
    run.save(tmp_path / "run.json")
    assert Run.load(tmp_path / "run.json") == run
    assert {"python", "numba", "pyarrow"} <= set(run.versions)
    assert run.machine.endswith("cores")


def test_the_report_is_self_contained_and_shows_names_as_text(gate, history, tmp_path, capsys):
    arguments = ["report", "--history", str(history), "--output", str(tmp_path / "report.html")]
    assert main(arguments) == 2
    assert "history is empty" in capsys.readouterr().err
    assert "&lt;script&gt;\\|" in gate([count(value, "<script>|") for value in (1, 2, 3, 3)])[1]
    assert main(arguments) == 0
    page = (tmp_path / "report.html").read_text()
    assert (page.count("<circle"), page.count("&lt;script&gt;")) == (3, 1)
    assert not re.search("<script|src=|href=|url\\(", page)
