"""The work that Callgrind counts. It dumps its counters at every call of `getppid`."""

import collections
import gc
import os
import subprocess
import sys

import numpy as np
import pyarrow as pa

import rowlane as rl
from rowlane._bench.clicks import FEATURES
from rowlane._queue.workers import Workers


def cases(path):
    """Each case's work, and how many rows or commands that is."""
    dataset = rl.open(path)
    count, table = len(dataset), dataset.to_arrow()
    rows, indices = dataset.pack(FEATURES), np.random.default_rng(0).permutation(count)
    rows._store.sections["records"].specialise()  # which a worker would do
    words = rl.open({"s": table["c19"].cast(pa.string())})
    keys = words.fit({"v": rl.vocab("s"), "h": rl.hashed("s", 2**20)})
    queue = rl.Queue()

    def epoch(batch_size, **options):
        loader = rl.Loader(rows, batch_size, **options)
        return lambda: [collections.deque(loader, maxlen=1) for _ in range(5)], 5 * count

    return {
        "loader_4096": epoch(4096),
        "loader_256": epoch(256),
        "loader_transform": epoch(1024, transform=lambda batch, rng: batch),
        "take": (lambda: rows.take(indices), count),
        "read": (lambda: dataset.read(FEATURES), count),
        "pack": (lambda: rl.open(table).pack(FEATURES), count),
        "strings": (lambda: words.read(keys), count),
        "submit_and_wait": (lambda: [queue.submit(int).wait() for _ in range(500)], 500),
    }


def main():
    # Workers would race and spin. Without them the caller runs every command, in a fixed order.
    Workers.wake = lambda self: None
    gc.disable()
    work = cases(sys.argv[1])
    for action, _ in [*work.values()] * 2:
        action()
    if "--count" in sys.argv:
        subprocess.run(
            ["callgrind_control", "--instr=on", str(os.getpid())], check=True, capture_output=True
        )
        for name, (action, units) in work.items():
            os.getppid()
            action()
            os.getppid()
            print(f"{name}={units}", flush=True)
        os._exit(0)  # shutting down under Callgrind takes seconds


if __name__ == "__main__":
    main()
