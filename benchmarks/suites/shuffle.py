"""A shuffled epoch from packed rows, against decoded matrices in RAM."""

import numpy as np
import torch

import rowlane as rl
from benchmarks import data
from benchmarks.results import Result, fastest, rate, ratio
from rowlane._bench.clicks import FEATURES
from rowlane._bench.shuffle import check_epoch, loader_epoch, numpy_epoch, shuffled_batches
from rowlane._bench.timing import take_turns
from rowlane._system.threads import thread_count

LONG_EPOCH_ROWS = 10_000_000


def run(preset):
    for rows in filter(None, (preset.rows, preset.large_rows)):
        sizes = (4096, 256) if rows == preset.rows else (4096,)
        dataset = rl.open(data.clicks_parquet(rows))
        yield from compare(
            f"shuffle.clicks_{rows / 1e6:g}m",
            dataset,
            FEATURES,
            sizes,
            preset.rounds if rows == preset.rows else 7,
        )
    wide = np.random.default_rng(0).standard_normal((preset.rows // 8, 768), np.float32)
    yield from compare(
        "shuffle.floats_768", rl.open({"x": wide}), ["x"], (4096, 256), preset.rounds
    )


def compare(name, dataset, features, batch_sizes, rounds):
    rows = dataset.pack(features)
    decoded = dataset.read(rows.features)
    arrays = list(decoded.values())
    yield Result(f"{name}.bytes_a_row", rows.nbytes / len(rows), "bytes", "count", False)
    decoded_size = sum(array.nbytes for array in arrays) / len(rows)
    yield Result(f"{name}.decoded_bytes_a_row", decoded_size, "bytes", higher_is_better=False)
    for batch_size in batch_sizes:
        check_epoch(rows, decoded, batch_size)
        batches = shuffled_batches(len(rows), batch_size)
        peers = {
            "numpy_one_thread": numpy_epoch(arrays, batches, 1),
            "numpy_all_cores": numpy_epoch(arrays, batches, thread_count()),
            "torch": torch_epoch(arrays, batches),
        }
        # A short epoch would still meet the spinning of torch's idle threads.
        runs = {"rowlane": loader_epoch(rows, batch_size), **peers}
        seconds = take_turns(runs, rounds, warm_each_turn=len(rows) < LONG_EPOCH_ROWS)
        case = f"{name}.batch_{batch_size}"
        yield ratio(f"{case}.speedup", fastest(seconds, peers), seconds["rowlane"])
        yield from (rate(f"{case}.{who}", len(rows), times) for who, times in seconds.items())


def torch_epoch(arrays, batches):
    """`index_select` on torch's own threads, into reused buffers."""
    tensors = [torch.as_tensor(array) for array in arrays]
    indices = [torch.from_numpy(batch) for batch in batches]
    buffers = {
        size: [tensor[:size].clone() for tensor in tensors] for size in set(map(len, batches))
    }

    def epoch():
        for batch in indices:
            for tensor, buffer in zip(tensors, buffers[len(batch)], strict=True):
                torch.index_select(tensor, 0, batch, out=buffer)

    return epoch
