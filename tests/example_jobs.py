"""What runs on the ranks in the tests of the examples."""

import gc
import io
import sys

from benchmarks import kills
from benchmarks.kills import run_example


def prepare():
    import accelerate  # noqa: F401
    import lightning  # noqa: F401

    kills.prepare()
    gc.freeze()


def run_with_input(text, *command):
    sys.stdin = io.StringIO(text)
    run_example(*command)
