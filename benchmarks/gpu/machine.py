"""The hardware and the versions of a run."""

import os
import platform
import sys
from importlib import metadata
from pathlib import Path

from benchmarks.gpu.figures import Figure
from benchmarks.gpu.sizes import is_interpreted

PACKAGES = "torch", "triton", "numba", "numpy", "pyarrow", "polars", "vortex-data"


def places() -> list[tuple[int, int]]:
    """The usable processors, each after its place among those that share a core."""
    if sys.platform != "linux":
        return [(0, number) for number in range(os.cpu_count() or 1)]
    found, cores = [], []
    for number in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{number}/topology/thread_siblings_list")
        core = siblings.read_text() if siblings.exists() else number
        found.append((cores.count(core), number))
        cores.append(core)
    return sorted(found)


def describe(sizes):
    import llvmlite.binding as llvm

    cores = sum(place == 0 for place, _ in places())
    yield Figure("cpu", None, f"{llvm.get_host_cpu_name()}, {len(places())} on {cores} cores")
    versions = {one.name: one.version for one in metadata.distributions() if one.name in PACKAGES}
    listed = (f"{name} {versions[name]}" for name in PACKAGES if name in versions)
    yield Figure("versions", None, ", ".join([f"Python {platform.python_version()}", *listed]))

    import torch

    from benchmarks.gpu.devices import DEVICE

    card = "interpreter" if is_interpreted() else torch.cuda.get_device_name(DEVICE)
    yield Figure("card", None, card)
    yield Figure("threads", None, f"torch uses {torch.get_num_threads()} threads")
