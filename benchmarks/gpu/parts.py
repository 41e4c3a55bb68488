"""The parts of a run, and their shares of its time."""

import os
import sys

from benchmarks.gpu import sizes
from benchmarks.gpu.processes import Job, Stage

TESTS, TESTS_SHARE, WARM_UP_SHARE = "tests", 170, 110
MEASURES = {
    "from_host": ("rows:from_host", 45),
    "from_device": ("rows:from_device", 25),
    "training": ("training:measure", 30),
    "unpack": ("scan:unpack", 20),
    "vortex": ("scan:files", 30),
    "index": ("index:measure", 45),
    "from_pinned": ("rows:from_pinned", 20),
    "threads": ("threads:measure", 85),
}
"""Each is a function of this package, and its share. The shares are about seconds."""
NAMES = [TESTS, *MEASURES]
INPUTS = "inputs:write"
INTERPRETING = {"ROWLANE_KERNELS": "triton", "TRITON_INTERPRET": "1"}


def stages(names: list[str]) -> list[Stage]:
    """Nothing is timed until the tests are over. Meanwhile files are made and kernels compile."""
    size = "interpreted" if sizes.is_interpreted() else "full"
    measures = {name: one for name, one in MEASURES.items() if name in names}
    first = [_measuring("machine", "machine:describe", size, "warm-up.log")]
    if measures and size == "full":
        first.append(_measuring("inputs", INPUTS, size, "warm-up.log"))
        first += [
            _measuring(f"warm-up of {name}", function, "warm_up", "warm-up.log")
            for name, (function, _) in measures.items()
        ]
    timed = [
        Stage(share, [_measuring(name, function, size, "timings.log")])
        for name, (function, share) in measures.items()
    ]
    if TESTS in names:
        return [Stage(TESTS_SHARE, [pytest_job("tests/gpu"), *first]), *timed]
    return [Stage(WARM_UP_SHARE, first), *timed]


def _measuring(name: str, function: str, size: str, log: str) -> Job:
    command = [sys.executable, "-m", "benchmarks.gpu.measure", name, function, size]
    return Job(name, command, log, INTERPRETING if size == "interpreted" else {})


def pytest_job(folder: str, workers: int | None = None) -> Job:
    """The machine's own plugins and warnings are not ours to fail on."""
    workers = workers or min(12, max(1, (os.cpu_count() or 1) * 3 // 4))
    plugins = "xdist.plugin", "pytest_timeout", "benchmarks.gpu.outcomes", "no:cacheprovider"
    options = [
        *(f"-p{name}" for name in plugins),
        *(f"-n{workers}", "--dist=worksteal", "--max-worker-restart=1000"),
        # A signal would not end a wait for the device.
        *("--timeout=130", "--timeout-method=thread", "-ofaulthandler_timeout=120"),
        *("-Wdefault", "--tb=short", "--durations=20"),
    ]
    settings = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "ROWLANE_TEST_DEVICE": sizes.device_name()}
    return Job(TESTS, [sys.executable, "-m", "pytest", *options, folder], "tests.log", settings)
