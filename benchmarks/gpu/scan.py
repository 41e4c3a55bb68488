"""Vortex onto a GPU: the unpack kernel alone, and files into device matrices."""

import shutil
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

import rowlane as rl
from benchmarks.gpu.devices import DEVICE, IS_GPU, pinned, taking_turns
from benchmarks.gpu.figures import OURS, NotMeasuredError, of_rounds, speedup
from benchmarks.gpu.inputs import is_installed, vortex_file
from rowlane._bench.clicks import FEATURES
from rowlane._decode import plan
from rowlane._decode.plan import DecodePlan, DecodeStep
from rowlane._decode.run import ChunkPlan, OutputColumn, evaluate
from rowlane._decode.run_device import DeviceRun
from rowlane._system.threads import thread_count

REFERENCE, WIDTHS = 1_000_000, (7, 20)
REPEATS = 20 if IS_GPU else 1  # so that the wait at the end of a turn does not count


def unpack(sizes):
    for width in WIDTHS:
        yield from unpack_bits(width, sizes.unpacked_values, sizes.rounds)


def unpack_bits(width: int, count: int, rounds: int):
    """On bytes that are on the device already. Adding the reference apart is our other kernel."""
    dtype, packed_bytes = np.dtype(np.int32), np.random.default_rng(0).bytes(count * width // 8)
    out, other = (torch.empty(count, dtype=torch.int32, device=DEVICE) for _ in range(2))

    def checked(one: DecodePlan, expected):
        run = DeviceRun([OutputColumn([ChunkPlan(0, one)])], range(count), 1, DEVICE)
        run.decode_into(out.fill_(-1))
        assert not run.has_failed()
        assert torch.equal(out, expected)
        return lambda: run.decode_into(out)

    def repeated(*launches):
        return lambda: [launch() for launch in launches * REPEATS]

    step = DecodeStep(plan.UNPACK, dtype.itemsize, width, data=pa.py_buffer(packed_bytes))
    packed, fused = (DecodePlan(count, (step._replace(a=a),)) for a in (0, REFERENCE))
    adding = DecodeStep(plan.ADD, dtype.itemsize, a=REFERENCE, b=plan.sign_bit(dtype))
    unpacked = evaluate([ChunkPlan(0, packed)], range(count), dtype)
    there, added = torch.from_numpy(unpacked).to(DEVICE), plan.from_array(unpacked).then(adding)
    runs = {
        "fused": repeated(checked(fused, there + REFERENCE)),
        "two": repeated(checked(packed, there), checked(added, there + REFERENCE)),
        "copy": repeated(lambda: other.copy_(out)),
    }
    seconds, moved = taking_turns(runs, rounds), out.nbytes + len(packed_bytes)
    each = {who: statistics.median(times) / REPEATS for who, times in seconds.items()}
    note = f"us: fused {each['fused'] * 1e6:.0f}, two {each['two'] * 1e6:.0f}"
    yield of_rounds(f"unpack.{width}.fused", seconds["two"], seconds["fused"], note)
    as_many_bytes = [one * moved / (2 * out.nbytes) for one in seconds["copy"]]
    rates = moved / each["fused"] / 1e9, 2 * out.nbytes / each["copy"] / 1e9
    note = "GB/s: fused {:.0f}, copy {:.0f}".format(*rates)
    yield of_rounds(f"unpack.{width}.of_copy", as_many_bytes, seconds["fused"], note)


def sent(arrays: dict, pins: bool) -> dict:
    tensors = {name: torch.from_numpy(np.require(one, None, "W")) for name, one in arrays.items()}
    return {
        name: pinned(one).to(DEVICE, non_blocking=True) if pins else one.to(DEVICE)
        for name, one in tensors.items()
    }


def by_vortex_data(paths) -> dict:
    import polars as pl
    import vortex

    from benchmarks.suites.packing import polars_matrices
    from benchmarks.suites.vortex_scan import tables

    vortex.set_worker_threads(thread_count())

    def peer(way, pins):
        with ThreadPoolExecutor(thread_count()) as pool:
            table = pa.concat_tables(pool.map(lambda path: tables(path)[way](), paths))
        return sent(polars_matrices(pl.from_arrow(table, rechunk=False)), pins)

    return {
        f"{way}{' and pinned' * pins}": lambda way=way, pins=pins: peer(way, pins)
        for way in ("mapped", "read")
        for pins in (False, True)
    }


def files(sizes):
    with tempfile.TemporaryDirectory() as folder:
        source, numbers = vortex_file(sizes), range(sizes.vortex_files)
        paths = [shutil.copy(source, Path(folder, f"{number}.vortex")) for number in numbers]

        def ours():
            return rl.open(paths).read(FEATURES, device=DEVICE)

        def contest(name, peers):
            got = ours()
            for peer in peers.values():
                theirs = peer()
                assert all(torch.equal(got[feature], theirs[feature]) for feature in FEATURES)
            seconds = taking_turns({OURS: ours, **peers}, sizes.rounds)
            return speedup(name, seconds, len(got["label"]))

        def on_the_cpu(pins):
            return lambda: sent(rl.open(paths).read(FEATURES), pins)

        if has_peers := is_installed("vortex") and is_installed("polars"):
            yield contest("vortex.peers", by_vortex_data(paths))
        yield contest("vortex.own_cpu", {"copied": on_the_cpu(False), "pinned": on_the_cpu(True)})
    if not has_peers:
        raise NotMeasuredError("it needs vortex-data and Polars")
