"""Tests and timings on a GPU, each in a process with a time limit, and then a table of them."""

import argparse
import math
import os
import signal
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu import journal, table
from benchmarks.gpu.parts import NAMES, stages
from benchmarks.gpu.processes import Stage, run_stages

SECONDS = 470


def run(planned: list[Stage], folder: Path, seconds: float) -> int:
    """Returns 1 if a test or a part failed or ran out of time. A missed target is no failure."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in {journal.FILE, *(job.log for stage in planned for job in stage.jobs)}:
        (folder / name).write_text("")
    path = folder / journal.FILE
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            settings = os.environ | {"ROWLANE_CACHE": scratch, "TMPDIR": scratch}
            for _ in run_stages(planned, path, seconds, settings):
                (folder / table.FILE).write_text(table.summary(journal.read(path)))
    finally:
        entries = journal.read(path)
        (folder / table.FILE).write_text(text := table.summary(entries))
        print(f"\nThe results are in {folder}.\n\n{text}", end="", flush=True)
    return int(bool(table.faults(entries)))


def duration(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def main(arguments=None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--only", choices=NAMES, nargs="+", default=NAMES, metavar="PART", help=" ".join(NAMES))
    add("--results", type=Path, default=Path(__file__).parents[1] / "data" / "gpu")
    add("--seconds", type=duration, default=SECONDS, help="for all parts together")
    options = parser.parse_args(arguments)
    return run(stages(options.only), options.results.absolute(), options.seconds)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the parts end too
    sys.exit(main())
