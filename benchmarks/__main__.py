"""python -m benchmarks run | compare | report | chart | heat-map"""

import argparse
import datetime
import functools
import importlib
import os
import sys
import tempfile
from pathlib import Path

from benchmarks import chart, heat_map
from benchmarks.gate import compare, report
from benchmarks.gate.history import GateError, Run, load_history
from benchmarks.suites import PRESETS

HERE = Path(__file__).parent
LATEST, HISTORY = HERE / "data" / "latest.json", HERE / "history"
REGRESSION, NO_VERDICT = 1, 2


def run_suites(options) -> None:
    preset, results = PRESETS[options.preset], []
    with tempfile.TemporaryDirectory() as cache:
        os.environ["ROWLANE_CACHE"] = cache
        for suite in options.suite or preset.suites:
            for result in importlib.import_module(f"benchmarks.suites.{suite}").run(preset):
                print(f"{result.name:60} {result.value:12.4g} {result.unit}", flush=True)
                results.append(result)
    Run.here(options.preset, results).save(options.output)


def compare_run(options) -> int:
    run = Run.load(options.run)
    rules = compare.Rules(
        options.baseline, options.since, options.threshold, tuple(options.gate or ["*"])
    )
    history = compare.comparable(run, load_history(options.history), rules)
    verdicts = compare.judge(run, history, rules)
    text = compare.summary(run, history, verdicts)
    print(text)
    if options.summary:
        options.summary.write_text(text)
    if options.dry_run:
        return 0
    if any(verdict.outcome == "regression" for verdict in verdicts):
        return REGRESSION
    if options.record:
        run.add_to(options.history)
    return 0


def write_report(options) -> None:
    options.output.write_text(report.page(load_history(options.history)), encoding="utf-8")
    print(options.output)


def draw(picture, options) -> None:
    picture.draw(Run.load(options.run), options.output)


def date(text: str) -> datetime.datetime:
    moment = datetime.datetime.fromisoformat(text)
    return moment if moment.tzinfo else moment.replace(tzinfo=datetime.UTC)


def fraction(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise ValueError(text)
    return float(text)


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(prog="python -m benchmarks")
    commands = root.add_subparsers(required=True)

    def command(name, action, about):
        sub = commands.add_parser(name, help=about, description=about)
        sub.set_defaults(action=action)
        return sub.add_argument

    add = command("run", run_suites, "Run benchmarks, and save their results as JSON.")
    add("--preset", choices=PRESETS, default="quick")
    add("--suite", choices=PRESETS["full"].suites, action="append", help="only this; repeatable")
    add("--output", type=Path, default=LATEST)

    add = command("compare", compare_run, "Hold a run against its machine's history.")
    add("run", type=Path, nargs="?", default=LATEST)
    add("--history", type=Path, default=HISTORY)
    add("--baseline", choices=["ewma", "median"], default="ewma")
    add("--since", type=date, metavar="DATE", help="ignore earlier runs")
    add("--threshold", type=fraction, help="default: 0.01 for counts, 0.05 for ratios")
    add("--gate", action="append", metavar="GLOB", help="only these may fail; repeatable")
    add("--summary", type=Path, metavar="FILE", help="also write the Markdown here")
    add("--record", action="store_true", help="add the run to the history if it passes")
    add("--dry-run", action="store_true", help="neither fail nor record")

    add = command("report", write_report, "Draw the history as one HTML page.")
    add("--history", type=Path, default=HISTORY)
    add("--output", type=Path, default=HISTORY / "report.html")

    for name, picture, about, file in (
        ("chart", chart, "Draw the README's chart.", "shuffle.svg"),
        ("heat-map", heat_map, "Draw the grid of the index suite.", "indexing.svg"),
    ):
        add = command(name, functools.partial(draw, picture), about)
        add("run", type=Path, nargs="?", default=LATEST)
        add("--output", type=Path, default=HERE.parent / "docs" / file)
    return root


def main(arguments=None) -> int:
    options = parser().parse_args(arguments)
    try:
        return options.action(options) or 0
    except (GateError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return NO_VERDICT


if __name__ == "__main__":
    sys.exit(main())
