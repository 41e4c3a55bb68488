"""From a file that was never packed to the end of one shuffled epoch."""

import collections
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import vortex

import rowlane as rl
from benchmarks import data
from benchmarks.results import duration, fastest, ratio
from benchmarks.suites.packing import assert_same, discard, polars_matrices
from benchmarks.suites.vortex_scan import tables, then
from rowlane._bench.clicks import FEATURES, clicks
from rowlane._bench.shuffle import check_epoch, numpy_epoch, shuffled_batches
from rowlane._bench.timing import take_turns
from rowlane._system.threads import thread_count

BATCH_SIZE = 4096


def files(name, make_table):
    def parquet(compression):
        def write(path):
            pq.write_table(make_table(), path, compression=compression)

        return data.stored(f"{name}{'-zstd' * (compression == 'zstd')}.parquet", write)

    return {
        "snappy": parquet("snappy"),
        "zstd": parquet("zstd"),
        "vortex": data.vortex_file(name, make_table),
    }


def frames(path, columns):
    """The peers' ways to a Polars frame."""
    if path.suffix == ".parquet":
        return {
            way: lambda way=way: pl.read_parquet(path, columns=columns, parallel=way)
            for way in ("row_groups", "columns")
        }
    return then(tables(path, columns), lambda frame: frame)


def contest(name, path, features, columns, matrices, rounds):
    """The disk finishes between turns, so that it slows no peer. The peers' indices are free."""
    batches = shuffled_batches(len(rl.open(path)), BATCH_SIZE)

    def peer(frame):
        arrays = list(matrices(frame()).values())
        numpy_epoch(arrays, batches, thread_count())()

    with tempfile.TemporaryDirectory(dir=data.FOLDER) as folder:
        target = Path(folder, "rows")

        def ours():
            rows = rl.open(path).pack(features(), path=target)
            collections.deque(rl.Loader(rows, BATCH_SIZE), maxlen=1)

        peers = {
            way: lambda frame=frame: peer(frame) for way, frame in frames(path, columns).items()
        }
        rows = rl.open(path).pack(features(), path=Path(folder, "checked"))
        decoded = rl.open(path).read(rows.features)
        check_epoch(rows, decoded, BATCH_SIZE)
        for frame in frames(path, columns).values():
            assert_alike(decoded, matrices(frame()))
        del decoded
        seconds = take_turns(
            {"rowlane": ours, **peers}, rounds, warm_each_turn=True, tidy=lambda: discard(target)
        )
    yield ratio(f"first_epoch.{name}.speedup", fastest(seconds, peers), seconds["rowlane"])
    yield duration(f"first_epoch.{name}.rowlane", seconds["rowlane"])
    yield duration(f"first_epoch.{name}.peer", fastest(seconds, peers))


def assert_alike(ours, theirs):
    """Polars numbers its categories in any order, which spares it counting and sorting them."""
    if "categories" in theirs:
        for own, other in zip(ours["categories"].T, theirs.pop("categories").T, strict=True):
            assert len(np.unique(own << 32 | other)) == len(np.unique(own)) == len(np.unique(other))
    assert_same(ours, theirs)


def click_log(preset):
    for kind, path in files(f"clicks-{preset.rows}", lambda: clicks(preset.rows)).items():
        name = f"clicks.{kind}"
        yield from contest(name, path, lambda: FEATURES, None, polars_matrices, preset.rounds)


def flights(preset):
    table = data.flights()
    numbers = [field.name for field in table.schema if pa.types.is_integer(field.type)]
    texts = [field.name for field in table.schema if pa.types.is_string(field.type)]

    def features():
        return {
            "numbers": rl.stack(numbers, dtype="float32", fill=0),
            "categories": rl.stack([rl.vocab(name) for name in texts]),
        }

    def matrices(frame):
        ids = pl.col(texts).cast(pl.Categorical).to_physical().cast(pl.Int64)
        return {
            "numbers": frame.select(pl.col(numbers).cast(pl.Float32).fill_null(0)).to_numpy(
                order="c"
            ),
            "categories": frame.select(ids).to_numpy(order="c"),
        }

    for kind, path in files("flights", lambda: table).items():
        columns, rounds = numbers + texts, 3 * preset.rounds
        yield from contest(f"flights.{kind}", path, features, columns, matrices, rounds)


def run(preset):
    vortex.set_worker_threads(thread_count())
    yield from click_log(preset)
    yield from flights(preset)
