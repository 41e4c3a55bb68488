"""Vortex files into matrices, beside vortex-data with Polars, and the unpack kernel alone."""

import os
from unittest import mock

import numpy as np
import polars as pl
import pyarrow as pa
import vortex

import rowlane as rl
from benchmarks import data
from benchmarks.results import Result, duration, fastest, ratio
from benchmarks.suites.packing import assert_same, polars_matrices
from rowlane._bench.clicks import FEATURES
from rowlane._bench.timing import take_turns
from rowlane._decode import plan
from rowlane._decode.plan import DecodePlan, DecodeStep
from rowlane._decode.run import ChunkPlan, OutputColumn, decode
from rowlane._system.threads import thread_count

BUCKETS = 2**20
CHUNK_VALUES = 1 << 18


def tables(path, columns=None):
    """Each way that vortex-data has to read a whole file."""

    def opened(mapped):
        return vortex.open(str(path), memory_map=mapped, without_segment_cache=True)

    return {
        "mapped": lambda: opened(True).to_arrow(columns).read_all(),
        "read": lambda: opened(False).to_arrow(columns).read_all(),
        "scan": lambda: opened(True).scan(columns).read_all().to_arrow_table(),
    }


def then(sources, convert):
    return {
        name: lambda source=source: convert(pl.from_arrow(source(), rechunk=False))
        for name, source in sources.items()
    }


def contest(name, ours, peers, rounds, check=assert_same):
    for peer in peers.values():
        check(ours(), peer())
    seconds = take_turns({"rowlane": ours, **peers}, rounds, warm_each_turn=True)
    yield ratio(f"vortex.{name}.speedup", fastest(seconds, peers), seconds["rowlane"])
    yield duration(f"vortex.{name}.rowlane", seconds["rowlane"])
    yield duration(f"vortex.{name}.peer", fastest(seconds, peers))


def clicks(preset, name="clicks", compact=False):
    path = data.clicks_vortex(preset.rows, compact=compact)
    peers = then(tables(path), polars_matrices)
    yield from contest(name, lambda: rl.open(path).read(FEATURES), peers, preset.rounds)


def compact_clicks(preset):
    yield from clicks(preset, "compact_clicks", compact=True)


def flights(preset):
    table = data.flights()
    names = [field.name for field in table.schema if pa.types.is_integer(field.type)]
    features = {"x": rl.stack(names, dtype="float32", fill=0)}

    def matrix(frame):
        return {"x": frame.select(pl.all().cast(pl.Float32).fill_null(0)).to_numpy(order="c")}

    for name, compact in ("flights", False), ("compact_flights", True):
        path = data.vortex_file("flights", lambda: table, compact=compact)
        peers = then(tables(path, names), matrix)
        yield from contest(
            name, lambda at=path: rl.open(at).read(features), peers, 3 * preset.rounds
        )


def take(preset):
    path, rounds = data.clicks_vortex(preset.rows), 3 * preset.rounds
    rng = np.random.default_rng(0)
    # Every call gets new rows, so that no side finds its last ones in the processor's cache.
    draws = [rng.integers(0, preset.rows, 4096) for _ in range(2 * rounds + 8)]

    def peer(opened, indices):
        distinct, order = np.unique(indices, return_inverse=True)
        table = opened.to_arrow(indices=vortex.array(pa.array(distinct, pa.uint64()))).read_all()
        matrices = polars_matrices(pl.from_arrow(table))
        return {name: matrix[order] for name, matrix in matrices.items()}

    def drawing(function):
        remaining = iter(draws)
        return lambda: function(next(remaining))

    dataset, mapped = rl.open(path), vortex.open(str(path), memory_map=True)
    ours = drawing(lambda indices: dataset.take(indices, FEATURES))
    yield from contest("take", ours, {"mapped": drawing(lambda rows: peer(mapped, rows))}, rounds)
    ours = drawing(lambda indices: rl.open(path).take(indices, FEATURES))
    theirs = drawing(lambda rows: peer(vortex.open(str(path), memory_map=True), rows))
    yield from contest("first_take", ours, {"mapped": theirs}, preset.rounds)


def strings(preset):
    path = data.vortex_file(f"urls-{preset.rows}", lambda: data.urls(preset.rows), compact=True)

    def same_strings(ours, theirs):
        assert ours.equals(theirs.cast(ours.schema))

    ours = lambda: rl.open(path).to_arrow()  # noqa: E731
    yield from contest("zstd_to_arrow", ours, tables(path), preset.rounds, same_strings)

    # Polars has a hash of its own, so ours is checked against the one of the decoded strings.
    features = {"ids": rl.stack([rl.hashed(name, BUCKETS) for name in ("page", "referrer")])}
    expected = rl.open(tables(path)["read"]()).read(features)
    peers = then(
        tables(path), lambda frame: frame.select(pl.all().hash() % BUCKETS).to_numpy(order="c")
    )

    def same_ids(ours, theirs):
        assert_same(ours, expected)
        assert theirs.shape == ours["ids"].shape

    ours = lambda: rl.open(path).read(features)  # noqa: E731
    yield from contest("zstd_hashed", ours, peers, preset.rounds, same_ids)


def unpack(preset):
    """On one thread, into 128 MiB that is mapped already, in chunks as a file has them."""
    count, reference, dtype = 1 << 25, 1_000_000, np.dtype(np.uint32)
    out, source = np.ones(count, dtype), np.ones(count, dtype)
    for width in 7, 20:
        data = pa.py_buffer(np.random.default_rng(0).bytes(count * width // 8))
        step = DecodeStep(plan.UNPACK, dtype.itemsize, width, data=data)
        packed, fused = (DecodePlan(count, (step._replace(a=a),)) for a in (0, reference))
        in_place = plan.from_array(out).then(DecodeStep(plan.ADD, dtype.itemsize, a=reference))

        def passes(*plans, step=count):
            for first in range(0, count, step):
                for one in plans:
                    rows = range(first, first + step)
                    assert decode(
                        [OutputColumn([ChunkPlan(0, one)])], rows, out[first : first + step]
                    )

        runs = {
            "unpack": lambda packed=packed: passes(packed),
            "fused": lambda fused=fused: passes(fused, step=CHUNK_VALUES),
            "by_chunk": lambda plans=(packed, in_place): passes(*plans, step=CHUNK_VALUES),
            "by_column": lambda plans=(packed, in_place): passes(*plans),
            "memcpy": lambda: np.copyto(out, source),
        }
        runs["unpack"]()
        expected = out + np.uint32(reference)
        for name in "fused", "by_chunk", "by_column":
            runs[name]()
            assert np.array_equal(out, expected)
        seconds = on_one_thread(lambda runs=runs: take_turns(runs, preset.rounds))
        name = f"vortex.unpack_{width}_bits"
        yield ratio(f"{name}.fused", fastest(seconds, ["by_chunk", "by_column"]), seconds["fused"])
        yield ratio(f"{name}.of_memcpy", seconds["memcpy"], seconds["unpack"])
        yield Result(f"{name}.rate", out.nbytes / np.median(seconds["unpack"]) / 1e9, "GB/s")


def on_one_thread(function):
    with mock.patch.dict(os.environ, ROWLANE_THREADS="1"):
        return function()


def run(preset):
    vortex.set_worker_threads(thread_count())
    for section in clicks, flights, take, compact_clicks, strings, unpack:
        yield from section(preset)
