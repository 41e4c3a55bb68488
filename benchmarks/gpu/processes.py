"""Runs jobs in processes of their own, and ends those that outlast their share of the time."""

import contextlib
import math
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu import journal

ROOT = Path(__file__).parents[2]
GRACE_SECONDS = 1  # in which a job prints its stacks
DEADLINE = "ROWLANE_GPU_DEADLINE"


class Job(NamedTuple):
    name: str
    command: list[str]
    log: str
    settings: Mapping[str, str] = {}


class Stage(NamedTuple):
    """Jobs that run side by side."""

    share: float
    jobs: list[Job]


def run_stages(stages: list[Stage], path: Path, seconds: float, settings) -> Iterator[None]:
    """Yields after each stage. What one leaves of its time is shared out among those after it."""
    end, shares = time.monotonic() + seconds, [stage.share for stage in stages]
    for at, stage in enumerate(stages):
        limit = max(0, end - time.monotonic()) * stage.share / sum(shares[at:])
        print(f"{', '.join(job.name for job in stage.jobs)}: up to {limit:.0f} s", flush=True)
        own = {journal.VARIABLE: str(path), DEADLINE: str(time.time() + limit)}
        _run(stage.jobs, path, limit, {**settings, **own})
        yield


def seconds_left() -> float:
    """For the job of this process."""
    return float(os.environ.get(DEADLINE, math.inf)) - time.time()


def _run(jobs: list[Job], path: Path, limit: float, settings) -> None:
    start, running = time.monotonic(), {}

    def note(name: str, outcome: str) -> None:
        seconds = round(time.monotonic() - start, 1)
        journal.add(path, name, outcome=outcome, seconds=seconds)
        print(f"  {name}: {outcome} after {seconds} s", flush=True)

    try:
        for job in jobs:
            running[job.name] = _start(job, path.with_name(job.log), settings)
        while running and time.monotonic() < start + limit:
            time.sleep(0.02)
            for name in [name for name, one in running.items() if one.poll() is not None]:
                _signal(process := running.pop(name), signal.SIGKILL)  # whatever it left behind
                note(name, _outcome(process.returncode))
    finally:
        _end(list(running.values()))
    for name in running:
        note(name, "out of time")


def _start(job: Job, log: Path, settings) -> subprocess.Popen:
    with log.open("a") as output:
        print(f"== {job.name}", file=output, flush=True)
        return subprocess.Popen(
            job.command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=ROOT,
            env={**settings, **job.settings, "PYTHONUNBUFFERED": "1"},
            process_group=0,
        )


def _outcome(status: int) -> str:
    if status < 0:
        return f"killed by signal {-status}"
    return "failed" if status else "done"


def _end(processes: list[subprocess.Popen]) -> None:
    """One that is stuck in a driver may never end, so no wait is without a limit."""
    for number in signal.SIGTERM, signal.SIGKILL:
        deadline = time.monotonic() + GRACE_SECONDS
        for process in processes:
            _signal(process, number)
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(deadline - time.monotonic())


def _signal(process: subprocess.Popen, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):  # the group has ended
        os.killpg(process.pid, number)
