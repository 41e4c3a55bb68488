"""How many threads kernels may use."""

from __future__ import annotations

import os
import sys

from rowlane._errors import ArgumentError

MAX_THREADS = 1024
VARIABLE = "ROWLANE_THREADS"


def thread_count() -> int:
    """`ROWLANE_THREADS`, else torch's count if it is loaded, else the usable cores."""
    if setting := os.environ.get(VARIABLE):
        if not (setting.isdecimal() and 1 <= int(setting) <= MAX_THREADS):
            raise ArgumentError(
                f"{VARIABLE} must be a number from 1 to {MAX_THREADS}, not {setting!r}"
            )
        return int(setting)
    if torch_count := getattr(sys.modules.get("torch"), "get_num_threads", None):
        return torch_count()
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
