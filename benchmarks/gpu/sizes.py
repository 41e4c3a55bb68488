"""How much each measurement does."""

import os
from typing import NamedTuple


class Sizes(NamedTuple):
    rows: int
    first_epoch_rows: int
    vortex_rows: int
    """Of one file, which stays small enough to bring to a machine without vortex-data."""
    vortex_files: int
    unpacked_values: int
    batches: dict[str, int]
    steps: int
    threads: tuple[int, ...]
    rounds: int


BATCHES = {"small": 512, "large": 65_536}
SIZES = {
    "full": Sizes(8_000_000, 2_000_000, 500_000, 8, 1 << 27, BATCHES, 400, (1, 2, 4, 8, 16), 5),
    # The kernels of the full run, so that they are compiled before anything is timed.
    "warm_up": Sizes(150_000, 150_000, 500_000, 1, 1 << 16, BATCHES, 2, (1,), 1),
    # A shuffle of fewer rows takes many more rounds.
    "interpreted": Sizes(256, 24, 24, 1, 1024, {"small": 64, "large": 128}, 2, (1, 2, 16), 1),
}


def device_name() -> str:
    return os.environ.get("ROWLANE_TEST_DEVICE", "cuda")


def is_interpreted() -> bool:
    """Then the kernels run in Triton's interpreter, whose times mean nothing."""
    return device_name() == "cpu"
