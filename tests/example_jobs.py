"""What runs on the ranks in the tests of the examples."""

import gc
import io
import itertools
import sys

from support import numbered

import rowlane as rl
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


def break_early_under_accelerate():
    """Prints how many of three epochs differed."""
    from accelerate import Accelerator

    loader = rl.Loader(numbered(1000), 8)
    next(iter(loader))  # before the group, as in a look at the batch's shape
    accelerator = Accelerator(cpu=True)
    assert len(loader) == 63
    print(len({str(list(itertools.islice(loader, 2))) for _ in range(3)}))
    accelerator.wait_for_everyone()
