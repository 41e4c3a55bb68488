"""Decides whether a run is a regression."""

import datetime
import fnmatch
import functools
import html
import re
import statistics
from dataclasses import dataclass

from benchmarks.gate.history import Run
from benchmarks.results import Result

EWMA_WEIGHT = 0.15
THRESHOLDS = {"count": 0.01, "ratio": 0.05}
# A ratio moves with the machine's neighbours. Its history must show by how much, and only a
# change well beyond that counts.
MIN_RATIO_RUNS, RECENT_RUNS, NOISE_SIGMAS = 5, 20, 4


@dataclass(frozen=True)
class Rules:
    baseline: str = "ewma"
    since: datetime.datetime | None = None
    threshold: float | None = None
    gated: tuple[str, ...] = ("*",)


@dataclass(frozen=True)
class Verdict:
    result: Result
    outcome: str
    """"regression", "worse" (but not gated), "better", "same", "new" or "missing"."""
    baseline: float | None = None
    margin: float | None = None


def comparable(run: Run, history: list[Run], rules: Rules) -> list[Run]:
    return [
        past
        for past in history
        if (past.machine, past.preset) == (run.machine, run.preset)
        and past.time != run.time
        and (rules.since is None or past.time >= rules.since)
    ]


def judge(run: Run, history: list[Run], rules: Rules) -> list[Verdict]:
    """Bare times and rates are left out: they cannot tell a change from the machine's mood."""
    verdicts = []
    for name, result in run.results.items():
        if result.kind in THRESHOLDS:
            values = [past.results[name].value for past in history if name in past.results]
            verdicts.append(_judge(result, values, rules))
    for name, result in history[-1].results.items() if history else ():
        if name not in run.results and result.kind in THRESHOLDS:
            verdicts.append(Verdict(result, "missing"))
    return verdicts


def _judge(result: Result, values: list[float], rules: Rules) -> Verdict:
    if len(values) < (MIN_RATIO_RUNS if result.kind == "ratio" else 1) or min(values) == 0:
        return Verdict(result, "new")
    if rules.baseline == "median":
        baseline = statistics.median(values)
    else:
        baseline = functools.reduce(lambda mean, one: mean + EWMA_WEIGHT * (one - mean), values)
    margin = THRESHOLDS[result.kind] if rules.threshold is None else rules.threshold
    low = high = result.value
    if result.kind == "ratio":
        margin = max(margin, NOISE_SIGMAS * statistics.stdev(values[-RECENT_RUNS:]) / baseline)
        if len(result.samples) > 3:  # three quarters of the rounds must agree
            low, _, high = statistics.quantiles(result.samples)
    is_above, is_below = low > baseline * (1 + margin), high < baseline / (1 + margin)
    if not (is_above or is_below):
        outcome = "same"
    elif is_above == result.higher_is_better:
        outcome = "better"
    else:
        is_gated = any(fnmatch.fnmatchcase(result.name, pattern) for pattern in rules.gated)
        outcome = "regression" if is_gated else "worse"
    return Verdict(result, outcome, baseline, margin)


def summary(run: Run, history: list[Run], verdicts: list[Verdict]) -> str:
    """Markdown."""

    def count(*outcomes: str) -> int:
        return sum(verdict.outcome in outcomes for verdict in verdicts)

    if not history:
        headline = "No earlier run of this preset on this kind of machine: nothing to compare with."
    elif count("regression"):
        headline = f"**Regression** in {count('regression')} of {len(verdicts)} benchmarks."
    elif count("better", "worse"):
        headline = f"No regression: {count('better')} better, {count('worse')} worse but not gated."
    elif count("same"):
        headline = f"There is no measurable change in {count('same')} benchmarks."
    else:
        headline = "No benchmark has enough history yet: nothing to compare with."
    lines = [
        f"## Benchmarks at {_text(run.commit)}",
        "",
        headline,
        "",
        f"{_text(run.machine)}; preset {_text(run.preset)}; earlier runs: {len(history)}.",
        "",
        "| Benchmark | Now | Baseline | Change | Margin | Verdict |",
        "|---|--:|--:|--:|--:|---|",
    ]
    for verdict in sorted(verdicts, key=lambda verdict: verdict.outcome != "regression"):
        result, cells = verdict.result, ["", "", ""]
        if verdict.baseline is not None:
            change = result.value / verdict.baseline - 1
            cells = [f"{verdict.baseline:.5g}", f"{change:+.1%}", f"{verdict.margin:.1%}"]
        now = "" if verdict.outcome == "missing" else f"{result.value:.5g} {_text(result.unit)}"
        lines.append(f"| {' | '.join([_text(result.name), now, *cells, verdict.outcome])} |")
    return "\n".join(lines) + "\n"


def _text(label: str) -> str:
    """A label as text, in Markdown and on a terminal."""
    return re.sub(r"([|*`\[\]\\])", r"\\\1", html.escape(ascii(label)[1:-1], quote=False))
