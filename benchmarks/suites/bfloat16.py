"""bfloat16 activations: packing against float16, and epochs against `index_select` in RAM."""

import collections
import functools
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import safetensors.torch
import torch

import rowlane as rl
from benchmarks.results import fastest, rate, ratio
from benchmarks.suites.shuffle import torch_epoch
from rowlane._bench.shuffle import check_epoch, numpy_epoch, shuffled_batches
from rowlane._bench.timing import take_turns
from rowlane._system.threads import thread_count

WIDTH, ITEMS_A_LIST = 768, 64


def run(preset):
    values = torch.randn(preset.rows // 16, WIDTH, generator=torch.Generator().manual_seed(0))
    with tempfile.TemporaryDirectory() as folder:
        for name, (source, own) in cases(values).items():
            yield from packing(name, source, own, Path(folder), preset.rounds)
    for batch_size in 4096, 256:
        yield from epochs(values.bfloat16(), batch_size, preset.rounds)


def cases(values):
    quarter = values[: len(values) // 4]
    return {
        "tensor": (as_tensor, values),
        "after_relu": (as_tensor, values.relu()),
        "safetensors": (as_safetensors, values),
        "parquet": (as_parquet, quarter),
        "lists": (as_lists, quarter),
    }


def as_tensor(values, path):
    return {"x": values}


def as_safetensors(values, path):
    safetensors.torch.save_file({"x": values}, path)
    return path


def as_parquet(values, path):
    table = rl.open({"x": values}).to_arrow()
    pq.write_table(table, path, row_group_size=8192, use_dictionary=False)
    return path


def as_lists(values, path):
    return {"x": rl.Ragged(values.flatten(), torch.arange(0, values.numel() + 1, ITEMS_A_LIST))}


def packing(name, source, values, folder, rounds):
    def pack(data):
        return rl.open(data).pack(["x"], path=folder / "pack")

    packs, tidy = {}, functools.partial((folder / "pack").unlink, missing_ok=True)
    for dtype in "bfloat16", "float16":
        data = source(own := values.to(getattr(torch, dtype)), folder / dtype)
        with pack(data) as rows:
            got = rows.take(np.arange(len(rows)), device="cpu")["x"]
        got = got.values.view(own.shape) if isinstance(got, rl.Ragged) else got
        assert got.dtype == own.dtype
        assert torch.equal(got, own)
        packs[dtype] = functools.partial(pack, data)
        tidy()
    # Pages that a virtual machine has not used lately cost more than the packing.
    seconds = take_turns(packs, 2 * rounds, warm_each_turn=True, tidy=tidy)
    case = f"bfloat16.pack.{name}"
    yield ratio(f"{case}.against_float16", seconds["float16"], seconds["bfloat16"])
    yield rate(f"{case}.rowlane", len(values), seconds["bfloat16"])


def epochs(values, batch_size, rounds):
    """NumPy's peers hold float32, or else convert each batch. All reuse their buffers."""
    rows, singles = rl.open({"x": values}).pack(["x"]), values.float()
    check_epoch(rows, {"x": singles.numpy()}, batch_size)
    pairs = zip(rl.Loader(rows, batch_size), rl.Loader(rows, batch_size, device="cpu"), strict=True)
    assert all(np.array_equal(array["x"], tensor["x"].float()) for array, tensor in pairs)
    batches = shuffled_batches(len(rows), batch_size)
    peers = {
        "tensors": {
            "index_select": torch_epoch([values], batches),
            "take": numpy_epoch([values.view(torch.uint16).numpy()], batches, thread_count()),
        },
        "numpy": {
            "index_select_and_convert": converting_epoch(values, batches),
            "index_select_float32": torch_epoch([singles], batches),
            "take_float32": numpy_epoch([singles.numpy()], batches, thread_count()),
        },
    }
    for kind, device in ("tensors", "cpu"), ("numpy", None):
        loader = rl.Loader(rows, batch_size, device=device)
        runs = {"rowlane": functools.partial(collections.deque, loader, maxlen=1), **peers[kind]}
        seconds = take_turns(runs, rounds, warm_each_turn=True)
        case = f"bfloat16.{kind}.batch_{batch_size}"
        yield ratio(f"{case}.speedup", fastest(seconds, peers[kind]), seconds["rowlane"])
        yield from (rate(f"{case}.{who}", len(rows), times) for who, times in seconds.items())


def converting_epoch(values, batches):
    indices = [torch.from_numpy(batch) for batch in batches]
    taken = values[: len(batches[0])].clone()
    singles = taken.float()

    def epoch():
        for batch in indices:
            torch.index_select(values, 0, batch, out=(own := taken[: len(batch)]))
            singles[: len(batch)].copy_(own)

    return epoch
