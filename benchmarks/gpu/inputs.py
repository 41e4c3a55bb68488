"""The files of the full run. `make gpu-inputs` writes the one that needs vortex-data."""

import importlib.util

import rowlane as rl
from benchmarks import data
from benchmarks.gpu.figures import NotMeasuredError
from benchmarks.gpu.sizes import SIZES
from rowlane._bench.clicks import FEATURES


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def vortex_file(sizes):
    try:
        return data.clicks_vortex(sizes.vortex_rows)
    except ModuleNotFoundError:
        raise NotMeasuredError("it needs vortex-data, or the file of make gpu-inputs") from None


def write(sizes):
    """The pack goes to the run's cache."""
    data.clicks_parquet(sizes.first_epoch_rows)
    rl.open(data.clicks_parquet(sizes.rows)).pack(FEATURES)
    return ()


if __name__ == "__main__":
    print(vortex_file(SIZES["full"]))
