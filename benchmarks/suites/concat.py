"""A shuffled epoch from many packs, each with its own layout, against one pack of the same rows."""

import time

import numpy as np
import pyarrow as pa

import rowlane as rl
from benchmarks.results import Result, rate, ratio
from rowlane._bench.clicks import FEATURES, clicks
from rowlane._bench.shuffle import check_epoch, loader_epoch
from rowlane._bench.timing import take_turns

BATCH_SIZE = 4096
COUNTS = 24, 365


def run(preset):
    table = pa.concat_tables(clicks(preset.rows // 8, day) for day in range(24))
    one = rl.open(table).pack(FEATURES)
    decoded, runs = rl.open(table).read(FEATURES), {"one": loader_epoch(one, BATCH_SIZE)}
    for count in COUNTS:
        bounds = np.linspace(0, len(table), count + 1).astype(int)
        days = map(table.slice, bounds, np.diff(bounds))
        joined = rl.concat(rl.open(day).pack(one.features) for day in days)
        start = time.perf_counter()
        joined.take([0])
        seconds = time.perf_counter() - start
        yield Result(f"concat.packs_{count}.first_take", seconds, "s", higher_is_better=False)
        check_epoch(joined, decoded, BATCH_SIZE)
        runs[f"packs_{count}"] = loader_epoch(joined, BATCH_SIZE)
    seconds = take_turns(runs, preset.rounds)
    for name, times in seconds.items():
        yield rate(f"concat.{name}", len(table), times)
        if name != "one":
            yield ratio(f"concat.{name}.against_one", seconds["one"], times)
