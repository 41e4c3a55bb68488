"""Rows in place from shards of arrays, against one tensor in RAM and against mapping the shards."""

import gc
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

import rowlane as rl
from benchmarks.results import duration, fastest, rate, ratio
from benchmarks.suites.shuffle import torch_epoch
from rowlane._bench.shuffle import numpy_epoch, shuffled_batches
from rowlane._bench.timing import take_turns

WIDTH, BATCH_SIZE, SHARDS = 768, 4096, 1000
TYPES = {"npy": torch.float16, "safetensors": torch.float16, "bfloat16": torch.bfloat16}


def written(folder, bits, kind, bounds):
    folder.mkdir()
    paths = [folder / f"{number:04}.{kind}" for number in range(len(bounds) - 1)]
    for path, shard in zip(paths, np.split(bits, bounds[1:-1]), strict=True):
        values = torch.from_numpy(shard).view(TYPES[kind])
        if kind == "npy":
            np.save(path, values.numpy())
        else:
            safetensors.torch.save_file({"values": values}, path)
    os.sync()
    return str(folder / f"*.{kind}")


def loader_epoch(pattern, bits, kind, batch_size):
    loader = rl.Loader(rl.open(pattern).in_place(["values"]), batch_size, device="cpu")
    order = loader._order_of(0).rows(0, len(bits))
    batches = np.split(order, range(batch_size, len(order), batch_size))
    for rows, batch in zip(batches, loader, strict=True):
        assert batch["values"].dtype == TYPES[kind]
        assert np.array_equal(batch["values"].view(torch.int16).numpy(), bits[rows])
    return lambda: sum(1 for _ in loader)


def peers(bits, kind, batch_size):
    """They get their order for nothing, and write into the same buffers again and again."""
    batches = shuffled_batches(len(bits), batch_size)
    return {
        "index_select": torch_epoch([torch.from_numpy(bits).view(TYPES[kind])], batches),
        "np_take": numpy_epoch([bits], batches, torch.get_num_threads()),
    }


def epochs(name, pattern, bits, kind, rounds):
    for batch_size in BATCH_SIZE, 256:
        others, prefix = peers(bits, kind, batch_size), f"in_place.{name}.batch_{batch_size}"
        ours = loader_epoch(pattern, bits, kind, batch_size)
        seconds = take_turns({"rowlane": ours, **others}, rounds)
        for who, times in seconds.items():
            yield rate(f"{prefix}.{who}", len(bits), times)
        yield ratio(f"{prefix}.against_index_select", seconds["index_select"], seconds["rowlane"])
        yield ratio(f"{prefix}.against_best", fastest(seconds, others), seconds["rowlane"])


def opening(name, pattern, kind, rounds):
    """What a run has mapped is kept until its time has been taken."""
    kept = []

    def ours():
        loader = rl.Loader(rl.open(pattern).in_place(["values"]), BATCH_SIZE, device="cpu")
        kept.extend([batches := iter(loader), next(batches)])

    def load(path):
        if kind == "npy":
            return np.load(path, mmap_mode="r")
        return safetensors.torch.load_file(path)["values"]  # it maps the file too

    def mapped():
        paths = sorted(Path(pattern).parent.glob(Path(pattern).name))
        kept.append(shards := list(map(load, paths)))
        return shards

    def mapped_and_gathered():
        firsts = np.cumsum([0, *map(len, shards := mapped())])
        rows = np.sort(np.random.default_rng().integers(0, firsts[-1], BATCH_SIZE))
        each = zip(shards, np.split(rows, rows.searchsorted(firsts[1:-1])), firsts, strict=False)
        join = np.concatenate if kind == "npy" else torch.cat
        kept.append(join([one[own - first] for one, own, first in each]))

    runs = {"rowlane": ours, "mapping": mapped, "mapping_and_batch": mapped_and_gathered}
    seconds = take_turns(runs, rounds, tidy=lambda: (kept.clear(), gc.collect()))
    for who, times in seconds.items():
        yield duration(f"in_place.{name}.open.{who}", times)
        if who != "rowlane":
            yield ratio(f"in_place.{name}.open.against_{who}", times, seconds["rowlane"])


def run(preset):
    rng, rows = np.random.default_rng(0), preset.rows // 2
    bits = rng.integers(0, 0x7C00, (rows, WIDTH), np.int16)
    even = np.linspace(0, rows, SHARDS + 1).astype(int)
    uneven = np.sort(np.r_[0, rng.choice(rows, SHARDS - 1, replace=False), rows])
    with tempfile.TemporaryDirectory() as parent:
        for name, kind, bounds in [
            ("npy_1000", "npy", even),
            ("npy_1000_uneven", "npy", uneven),
            ("npy_10", "npy", even[::100]),
            ("safetensors_1000", "safetensors", even),
            ("bfloat16_1000", "bfloat16", even),
        ]:
            pattern = written(folder := Path(parent, name), bits, kind, bounds)
            yield from epochs(name, pattern, bits, kind, preset.rounds)
            if len(bounds) > SHARDS:
                yield from opening(name, pattern, kind, preset.rounds)
            shutil.rmtree(folder)
