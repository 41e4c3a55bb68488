"""Vortex onto a GPU: the unpack kernel alone, and a file into device matrices."""

import importlib.util
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

import rowlane as rl
from benchmarks import data
from benchmarks.devices import DEVICE, taking_turns
from benchmarks.results import Result, duration, fastest, ratio
from rowlane._bench.clicks import FEATURES
from rowlane._decode import plan
from rowlane._decode.plan import DecodePlan, DecodeStep
from rowlane._decode.run import ChunkPlan, OutputColumn, evaluate
from rowlane._decode.run_device import DeviceRun
from rowlane._system.threads import thread_count

REFERENCE, REPEATS = 1_000_000, 10
COPIES = 8  # of one file, which stays small enough to bring to a machine without vortex-data


def unpack(preset):
    """On bytes that are on the device already. Adding the reference apart is our other kernel."""
    count, dtype = 16 * preset.large_rows // plan.BLOCK * plan.BLOCK, np.dtype(np.int32)
    out, other = (torch.empty(count, dtype=torch.int32, device=DEVICE) for _ in range(2))

    def shipped(one):
        return DeviceRun([OutputColumn([ChunkPlan(0, one)])], range(count), 1, DEVICE)

    for width in 7, 20:
        packed_bytes = pa.py_buffer(np.random.default_rng(0).bytes(count * width // 8))
        step = DecodeStep(plan.UNPACK, dtype.itemsize, width, data=packed_bytes)
        packed, fused = (DecodePlan(count, (step._replace(a=a),)) for a in (0, REFERENCE))
        adding = DecodeStep(plan.ADD, dtype.itemsize, a=REFERENCE, b=plan.sign_bit(dtype))
        unpacked = evaluate([ChunkPlan(0, packed)], range(count), dtype)
        kernels = {
            "fused": [shipped(fused)],
            "two": [shipped(packed), shipped(plan.from_array(unpacked).then(adding))],
        }

        def launches(decodings, repeats=REPEATS):
            for decoding in decodings * repeats:
                decoding.decode_into(out)

        for decodings in kernels.values():
            out.zero_()
            launches(decodings, 1)
            assert np.array_equal(out.cpu().numpy(), unpacked + REFERENCE)
        runs = {name: lambda own=own: launches(own) for name, own in kernels.items()}
        runs["copy"] = lambda: [other.copy_(out) for _ in range(REPEATS)]
        seconds, moved = taking_turns(runs, preset.rounds), out.nbytes + packed_bytes.size
        name = f"gpu.unpack_{width}_bits"
        yield ratio(f"{name}.fused", seconds["two"], seconds["fused"])
        as_many_bytes = [one * moved / (2 * out.nbytes) for one in seconds["copy"]]
        yield ratio(f"{name}.of_copy", as_many_bytes, seconds["fused"])
        yield Result(f"{name}.rate", REPEATS * moved / np.median(seconds["fused"]) / 1e9, "GB/s")


def by_vortex_data(paths):
    import polars as pl
    import vortex

    from benchmarks.suites.packing import polars_matrices
    from benchmarks.suites.vortex_scan import tables

    vortex.set_worker_threads(thread_count())

    def peer(way, pins):
        table = pa.concat_tables(tables(path)[way]() for path in paths)
        matrices = polars_matrices(pl.from_arrow(table, rechunk=False))
        tensors = {
            name: torch.from_numpy(np.require(one, requirements="W"))
            for name, one in matrices.items()
        }
        return {
            name: (one.pin_memory() if pins else one).to(DEVICE) for name, one in tensors.items()
        }

    return {
        f"{way}_{pins}": lambda way=way, pins=pins: peer(way, pins)
        for way in ("mapped", "read")
        for pins in {False, DEVICE.type == "cuda"}
    }


def files(preset):
    with tempfile.TemporaryDirectory() as folder:
        source = data.clicks_vortex(preset.rows)
        paths = [shutil.copy(source, Path(folder, f"{number}.vortex")) for number in range(COPIES)]

        def on_the_cpu():
            batch = rl.open(paths).read(FEATURES)
            return {name: torch.from_numpy(one).to(DEVICE) for name, one in batch.items()}

        peers = {}
        if all(map(importlib.util.find_spec, ["vortex", "polars"])):
            peers = by_vortex_data(paths)
        else:
            print("No ratio to vortex-data and Polars: they are not installed.", file=sys.stderr)
        runs = {"rowlane": lambda: rl.open(paths).read(FEATURES, device=DEVICE), "cpu": on_the_cpu}
        ours = runs["rowlane"]()
        for other in on_the_cpu, *peers.values():
            assert all(torch.equal(ours[name], one) for name, one in other().items())
        seconds = taking_turns(runs | peers, preset.rounds)
    if peers:
        yield ratio("gpu.vortex.speedup", fastest(seconds, peers), seconds["rowlane"])
    yield ratio("gpu.vortex.over_our_cpu", seconds["cpu"], seconds["rowlane"])
    yield duration("gpu.vortex.rowlane", seconds["rowlane"])


def run(preset):
    yield from unpack(preset)
    yield from files(preset)
