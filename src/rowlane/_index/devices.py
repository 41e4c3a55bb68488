"""Which kernels serve a tensor. Both kinds are imported on first use, to keep importing quick."""

from __future__ import annotations

import functools
import importlib
import os
from typing import Any

from rowlane._errors import DeviceError
from rowlane._torch.gpu import runs_triton

MAY_INTERPRET = "TRITON_INTERPRET" in os.environ or "ROWLANE_KERNELS" in os.environ
"""Otherwise no call on the host need read the environment, which takes a microsecond."""


def is_for_gpu(tensor: Any) -> bool:
    if tensor.is_cuda and not runs_triton(tensor.device):
        raise DeviceError(
            f"indexing on {tensor.device} needs Triton, which cannot run here. Install triton and "
            "a C compiler, or use rl.nn, which then leaves the work to torch."
        )
    return tensor.is_cuda or (MAY_INTERPRET and runs_triton(tensor.device))


def kernels_for(tensor: Any) -> Any:
    """The package `cpu` or `gpu`."""
    is_plain = tensor.is_cpu and not MAY_INTERPRET
    return kernels("cpu" if is_plain or not is_for_gpu(tensor) else "gpu")


@functools.cache
def kernels(kind: str) -> Any:
    return importlib.import_module(f"rowlane._index.{kind}")
