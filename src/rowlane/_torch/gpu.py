"""Whether Triton's kernels can run on a device, and how they are launched."""

from __future__ import annotations

import functools
import os
import sys
import threading
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from rowlane._errors import DeviceError
from rowlane._lock import Lock
from rowlane._types import TorchDevice

if TYPE_CHECKING:
    from triton import JITFunction

_interpreter = threading.Lock()  # it keeps the running program's state in globals
_turns: dict[Callable[..., object], Lock] = {}
"""For each kernel. Triton has no lock, so all of a Loader's threads would compile it at once."""


def runs_triton(device: TorchDevice | None) -> bool:
    """Whether work for this resolved device, or for None, goes to the GPU kernels."""
    if device is None:
        return False
    if device.type == "cuda":
        return _triton_works()
    if device.type != "cpu" or os.environ.get("ROWLANE_KERNELS") != "triton":
        return False
    if os.environ.get("TRITON_INTERPRET") != "1":
        raise DeviceError("ROWLANE_KERNELS=triton needs TRITON_INTERPRET=1 as well")
    return True


@functools.cache
def _triton_works() -> bool:
    try:
        import triton

        triton.runtime.driver.active.get_current_target()  # builds its launcher with a C compiler
    except Exception as error:
        reason = str(error).partition("\n")[0]
        warnings.warn(
            f"Triton cannot run here ({reason}), so rowlane does without its GPU kernels. "
            "Install triton and a C compiler to use them.",
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    return True


def launch(
    kernel: JITFunction, grid: tuple[int, ...], on: TorchDevice, *values: object, **named: object
) -> None:
    """Runs a kernel on the current stream of a device. An empty grid does nothing."""
    if 0 in grid:
        return
    if on.type == "cuda":
        with _turns.setdefault(kernel.fn, Lock()), sys.modules["torch"].cuda.device(on):
            # Results are exact only if each product is rounded before it is added.
            kernel[grid](*values, enable_fp_fusion=False, **named)
    else:
        with _interpreter, np.errstate(all="ignore"):
            kernel[grid](*values, **named)
