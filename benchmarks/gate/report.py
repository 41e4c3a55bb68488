"""The history as one HTML page, with no scripts and nothing to fetch."""

import collections
from html import escape

from benchmarks.gate.history import GateError, Run
from benchmarks.results import Result

WIDTH, HEIGHT, LEFT, PAD = 320, 110, 66, 12
KINDS = {
    "count": "Counts, which can fail the gate",
    "ratio": "Ratios to a peer, which can fail the gate",
    "info": "Times and rates, for information",
}
STYLE = """
:root { color-scheme: light dark; font: 15px/1.4 system-ui, sans-serif }
body { max-width: 1100px; margin: 2em auto; padding: 0 1em }
section { display: grid; grid-template-columns: repeat(auto-fill, minmax(300px, 1fr)); gap: 1em }
figure { margin: 0; padding: .6em; border: 1px solid #8884; border-radius: 6px }
figcaption { overflow-wrap: anywhere } small { display: block; opacity: .75 }
svg { width: 100% } text { font-size: 10px; fill: currentColor; opacity: .75 }
polyline { fill: none; stroke: #2f7ed8; stroke-width: 1.5 } circle { fill: #2f7ed8 }
line { stroke: #8884 }
"""


def page(history: list[Run]) -> str:
    if not history:
        raise GateError("the history is empty. `compare --record` adds a run to it.")
    groups = collections.defaultdict(list)
    for run in history:
        groups[run.machine, run.preset].append(run)
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width"><title>rowlane benchmarks</title>',
        f"<style>{STYLE}</style><h1>rowlane benchmarks</h1>",
    ]
    for (machine, preset), runs in groups.items():
        series = collections.defaultdict(list)
        for run in runs:
            for name, result in run.results.items():
                series[name].append((run, result))
        parts.append(f"<h2>{escape(machine)}: {escape(preset)}</h2>")
        parts.append(f"<p>Runs: {len(runs)}. Point at one to see its commit.</p>")
        for kind, title in KINDS.items():
            if charts := [
                _chart(points) for points in series.values() if points[-1][1].kind == kind
            ]:
                parts.append(f"<h3>{title}</h3><section>{''.join(charts)}</section>")
    return "\n".join(parts) + "</html>\n"


def _chart(points: list[tuple[Run, Result]]) -> str:
    latest, values = points[-1][1], [result.value for _, result in points]
    # At least 5% either way, so that a steady value looks steady.
    low, high = min(*values, 0.95 * latest.value), max(*values, 1.05 * latest.value)
    step, bottom = (WIDTH - LEFT - PAD) / max(len(points) - 1, 1), HEIGHT - 2 * PAD

    def height(value: float) -> float:
        return round(bottom - (value - low) / ((high - low) or 1) * (bottom - PAD), 1)

    places = [
        (round(LEFT + number * step, 1), height(value)) for number, value in enumerate(values)
    ]
    shapes = [
        f'<line x1="{LEFT}" x2="{WIDTH - PAD}" y1="{height(edge)}" y2="{height(edge)}"/>'
        f'<text x="{LEFT - 6}" y="{height(edge) + 3}" text-anchor="end">{edge:.5g}</text>'
        for edge in (low, high)
    ]
    shapes.append(f'<polyline points="{" ".join(f"{x},{y}" for x, y in places)}"/>')
    for (x, y), (run, result) in zip(places, points, strict=True):
        label = escape(f"{result.value:.6g} at {run.commit}, {run.time:%Y-%m-%d %H:%M}")
        shapes.append(f'<circle cx="{x}" cy="{y}" r="3"><title>{label}</title></circle>')
    for x, anchor, (run, _) in (LEFT, "start", points[0]), (WIDTH - PAD, "end", points[-1]):
        shapes.append(
            f'<text x="{x}" y="{HEIGHT - 4}" text-anchor="{anchor}">{run.time:%Y-%m-%d}</text>'
        )
    better = "higher" if latest.higher_is_better else "lower"
    return (
        f"<figure><figcaption><b>{escape(latest.name)}</b>"
        f"<small>{latest.value:.5g} {escape(latest.unit)}; {better} is better</small></figcaption>"
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img">{"".join(shapes)}</svg></figure>'
    )
