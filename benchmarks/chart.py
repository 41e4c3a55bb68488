"""The README's chart, from a full run."""

from pathlib import Path

from benchmarks.gate.history import GateError, Run

CASE = "shuffle.clicks_2m.batch_4096"
BARS = {
    "rowlane": f"{CASE}.rowlane",
    "np.take in RAM, all cores": f"{CASE}.numpy_all_cores",
    "torch.index_select in RAM": f"{CASE}.torch",
    "np.take in RAM, one thread": f"{CASE}.numpy_one_thread",
    "Vortex": "file_loaders.vortex",
    "Lance": "file_loaders.lance",
    "LanceDB": "file_loaders.lancedb",
    "Hugging Face datasets": "file_loaders.datasets",
}


def draw(run: Run, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    if BARS["rowlane"] not in run.results:
        raise GateError("the chart needs a run of the full preset")
    bars = sorted(
        (run.results[name].value, label) for label, name in BARS.items() if name in run.results
    )
    values, labels = zip(*bars, strict=True)
    figure = Figure(figsize=(7.5, 3), layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh(
        labels, values, color=["#2f7ed8" if one == "rowlane" else "#aab" for one in labels]
    )
    axes.bar_label(
        drawn, [f"{value:.1f}" if value >= 1 else f"{value:.2f}" for value in values], padding=3
    )
    axes.set_title("Million shuffled rows a second: click log, batches of 4,096", loc="left")
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.set_xticks([])
    axes.tick_params(length=0)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "rowlane"}):
        figure.savefig(path, metadata={"Date": None})
