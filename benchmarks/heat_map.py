"""The picture of the index suite's grid, losses included."""

import itertools
from pathlib import Path

from benchmarks.gate.history import GateError, Run

PANELS = {
    "scatter_add,\nagainst index_put_": "index.scatter_add.{}.against_index_put",
    "scatter_add,\nagainst torch's best": "index.scatter_add.{}.against_best",
    "gather, against the better\nof take and index_select": "index.gather.{}.against_best",
}
DARKEST = 8


def draw(run: Run, path: Path) -> None:
    import matplotlib
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure

    from benchmarks.suites.index import COUNTS, KINDS, WIDTHS, Cell

    if "index.grid.scatter_add.against_best" not in run.results:
        raise GateError("the heat map needs a run of the index suite")
    rows = list(itertools.product(COUNTS, KINDS))
    figure = Figure(figsize=(9, 4.4), layout="constrained")
    figure.suptitle("Times as fast as the peer: blue is a gain, and red a loss")
    panels = figure.subplots(1, len(PANELS), sharey=True)
    for axes, (title, name) in zip(panels, PANELS.items(), strict=True):
        gains = [
            [run.results[name.format(Cell(count, width, kind))].value for width in WIDTHS]
            for count, kind in rows
        ]
        axes.pcolormesh(gains, cmap="RdBu", norm=LogNorm(1 / DARKEST, DARKEST), edgecolor="white")
        for y, row in enumerate(gains):
            for x, gain in enumerate(row):
                label = f"{gain:.{0 if gain >= 10 else 1 if gain >= 1 else 2}f}"
                colour = "black" if 0.3 < gain < 3.3 else "white"
                axes.text(x + 0.5, y + 0.5, label, ha="center", va="center", color=colour)
        axes.set_title(title, fontsize=10)
        axes.set_xticks([x + 0.5 for x in range(len(WIDTHS))], [f"{width:,}" for width in WIDTHS])
        axes.set_xlabel("width")
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    labels = [f"{count:,} {kind}" for count, kind in rows]
    panels[0].set_yticks([y + 0.5 for y in range(len(rows))], labels)
    panels[0].set_ylabel("indices")
    panels[0].invert_yaxis()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "rowlane"}):
        figure.savefig(path, metadata={"Date": None})
