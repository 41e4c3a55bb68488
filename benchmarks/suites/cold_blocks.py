"""A first "block" epoch from a cold page cache, against reading the same file from end to end.

The Loader is told that it has half as much memory as the pack needs, so it evicts what lies behind
it, as it would with data larger than RAM. Its time includes opening, compiling and every checksum.
"""

import mmap
import os
import resource
import statistics
from unittest import mock

import numpy as np
import pyarrow as pa

import rowlane as rl
from benchmarks import data
from benchmarks.results import Result, fastest, ratio
from rowlane._bench.clicks import FEATURES, clicks
from rowlane._bench.timing import take_turns
from rowlane._loader import read_ahead

PART_ROWS, READ_BYTES, ROUNDS = 1 << 18, 16 << 20, 3


def floats():
    values = np.random.default_rng(0).standard_normal(PART_ROWS * 128, np.float32)
    return pa.table({"x": pa.FixedSizeListArray.from_arrays(values, 128)}), {"x": "x"}, 40


def histories():
    rng = np.random.default_rng(0)
    offsets = np.cumsum([0, *rng.integers(0, 200, PART_ROWS)])
    seen = pa.LargeListArray.from_arrays(offsets, rng.integers(0, 2**24, offsets[-1]))
    return pa.table({"seen": seen}), {"seen": "seen"}, 64


KINDS = {
    "clicks": lambda: (clicks(PART_ROWS), FEATURES, 240),
    "floats_128": floats,
    "histories": histories,
}
"""Each gives a table, its features, and how many copies of it pack to about 5 GB."""


def run(preset):
    for kind in KINDS:
        yield from compare(kind)


def stored_pack(kind):
    def write(path):
        table, features, copies = KINDS[kind]()
        rl.open(pa.concat_tables([table] * copies)).pack(
            features | {"row": rl.row_index()}, path=path
        )

    return data.stored(f"cold-{kind}.rowlane", write)


def compare(kind):
    path, name, amounts = stored_pack(kind), f"cold_blocks.{kind}", []
    size = path.stat().st_size

    def epoch():
        before, total = resource.getrusage(resource.RUSAGE_SELF).ru_inblock, 0
        with (
            mock.patch.object(read_ahead, "memory_limit", return_value=size // 2),
            rl.open_packed(path) as rows,
        ):
            for batch in rl.Loader(rows, 4096, shuffle="block"):
                total += int(batch["row"].sum())
        assert total == len(rows) * (len(rows) - 1) // 2
        amounts.append(512 * (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before))

    peers = {"direct": lambda: read_all(path, os.O_DIRECT), "buffered": lambda: read_all(path, 0)}
    runs = {"rowlane": epoch, **peers}
    seconds = take_turns(runs, ROUNDS, before_each=lambda: evict(path))
    assert min(amounts) > 0.99 * size, "the page cache was not cold"
    yield ratio(f"{name}.share_of_disk", fastest(seconds, peers), seconds["rowlane"])
    yield Result(f"{name}.times_read", statistics.median(amounts) / size, "x", "info", False)
    for who, times in seconds.items():
        yield Result(f"{name}.{who}", size / statistics.median(times) / 1e9, "GB/s")


def read_all(path, flags):
    buffer = mmap.mmap(-1, READ_BYTES, mmap.MAP_PRIVATE)  # aligned, as O_DIRECT needs
    buffer.madvise(mmap.MADV_HUGEPAGE)
    with open(os.open(path, os.O_RDONLY | flags), "rb", buffering=0) as file:
        while file.readinto(buffer) == READ_BYTES:
            pass


def evict(path):
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
