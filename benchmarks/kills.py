"""python -m benchmarks.kills: kills examples/ddp.py at random, and resumes it on 1 to 4 ranks.

Each run counts up to the checkpoint that the next one resumes from. Together they must give every
row once an epoch.
"""

import argparse
import collections
import contextlib
import os
import runpy
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import rowlane as rl
from benchmarks import hosts
from benchmarks.launcher import ROOT, Launcher

EXAMPLES = ROOT / "examples"
ROWS = 40_000


def prepare():
    import torch._dynamo  # noqa: F401  # every optimizer imports it

    list(rl.Loader(rl.open({"x": ["a"]}).pack({"x": rl.vocab("x")}), 1))
    rl.Agent().close()


def run_example(name, *arguments):
    sys.argv = [str(EXAMPLES / name), *map(str, arguments)]
    sys.path.insert(0, str(EXAMPLES))
    runpy.run_path(sys.argv[0], run_name="__main__")


def steps_begun(folder):
    path = folder / "rows.0.txt"
    return path.read_text().count("\n") if path.exists() else 0


def wait_for_steps(folder, count, timeout=200):
    deadline = time.monotonic() + timeout
    while steps_begun(folder) < count:
        if time.monotonic() > deadline:
            raise TimeoutError(f"the run has made only {steps_begun(folder)} steps")
        time.sleep(0.002)


def collect(folder, last_step=None):
    """The rows of each step that the journals hold, up to `last_step`. It removes the journals."""
    steps = collections.defaultdict(list)
    for journal in sorted(folder.glob("rows.*.txt")):
        for line in journal.read_text().split("\n")[:-1]:  # a kill may have cut the last short
            step, *rows = map(int, line.split())
            if last_step is None or step <= last_step:
                steps[step] += rows
        journal.unlink()
    return [steps[step] for step in sorted(steps)]


def collect_until_checkpoint(folder):
    path = folder / "checkpoint.pt"
    return collect(folder, torch.load(path)[0] if path.exists() else 0)


def lost_and_repeated(steps, epochs, rows=ROWS):
    """Whatever lies beyond the last epoch is counted with it."""
    seen = np.concatenate(steps)
    counts = np.array(
        [np.bincount(one, minlength=rows) for one in np.split(seen, np.arange(1, epochs) * rows)]
    )
    return int((counts == 0).sum()), int((counts - 1).clip(0).sum())


def main(kills, seed):
    rng, steps = np.random.default_rng(seed), []
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ["ROWLANE_CACHE"] = str(folder / "cache")
        launcher = stack.enter_context(Launcher("benchmarks.kills"))
        host = stack.enter_context(hosts.lone_host()) if hosts.can_make_hosts() else None
        for number in range(kills + 1):
            size, placement = int(rng.integers(1, 5)), str(rng.choice(["local", "sharded"]))
            epochs = 1000 if number < kills else sum(map(len, steps)) // ROWS + 1
            command = "ddp.py", folder, "--epochs", epochs, "--placement", placement
            with launcher.job("run_example", size, *command, hosts=host and [host] * size) as job:
                if number == kills:
                    assert not any(outcome.status for outcome in job.outcomes())
                    steps += collect(folder)
                    break
                wait_for_steps(folder, rng.integers(1, 80))
                time.sleep(rng.uniform(0, 0.01))
                job.signal(victim := int(rng.integers(size)), signal.SIGKILL)
                # The others must end by themselves, since nothing here does torchrun's job.
                assert all(outcome.status for outcome in job.outcomes(timeout=60))
            begun = steps_begun(folder)
            steps += (kept := collect_until_checkpoint(folder))
            print(
                f"Killed rank {victim} of {size} ({placement}): {len(kept)} of {begun} steps kept"
            )
    lost, repeated = lost_and_repeated(steps, epochs)
    print(f"{kills} kills in {epochs} epochs of {ROWS:,} rows: {lost} lost, {repeated} repeated")
    return lost + repeated > 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    sys.exit(main(options.kills, options.seed))
