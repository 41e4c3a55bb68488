"""Parquet files of several writers into matrices, beside Polars."""

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

import rowlane as rl
from benchmarks import data
from benchmarks.results import duration, fastest, ratio
from rowlane._bench.clicks import FEATURES, clicks
from rowlane._bench.timing import take_turns


def by_pyarrow(**options):
    return lambda table, path: pq.write_table(table, path, **options)


WRITERS = {
    "snappy": by_pyarrow(data_page_version="2.0"),
    "zstd": by_pyarrow(compression="zstd"),
    "one_group": by_pyarrow(row_group_size=1 << 26),
    "v1_pages": by_pyarrow(data_page_version="1.0"),
    "polars": lambda table, path: pl.from_arrow(table).write_parquet(path),
    "duckdb": lambda table, path: duckdb.from_arrow(table).write_parquet(str(path)),
}


def written(name, writer, make_table):
    return data.stored(f"{name}-{writer}.parquet", lambda path: WRITERS[writer](make_table(), path))


def contest(name, path, features, columns, convert, rounds):
    peers = {
        way: lambda way=way: convert(pl.read_parquet(path, columns=columns, parallel=way))
        for way in ("row_groups", "columns")
    }
    ours = rl.open(path).read(features)
    for key, theirs in peers["columns"]().items():
        assert (ours[key].shape, ours[key].dtype) == (theirs.shape, theirs.dtype), key
        assert ours[key].tobytes() == theirs.tobytes(), key
    del ours, theirs
    runs = {"rowlane": lambda: rl.open(path).read(features), **peers}
    seconds = take_turns(runs, rounds, warm_each_turn=True)
    yield ratio(f"parquet.{name}.speedup", fastest(seconds, peers), seconds["rowlane"])
    yield duration(f"parquet.{name}.rowlane", seconds["rowlane"])
    yield duration(f"parquet.{name}.polars", fastest(seconds, peers))


def floats(frame, columns):
    return frame.select(columns.cast(pl.Float32).fill_null(0)).to_numpy(order="c")


def click_log(preset, writer):
    def matrices(frame):
        return {
            "dense": floats(frame, pl.col("^i.*$")),
            "ids": frame.select(pl.col("^c.*$")).to_numpy(order="c"),
            "label": frame["label"].to_numpy(),
        }

    path = written(f"clicks-{preset.rows}", writer, lambda: clicks(preset.rows))
    yield from contest(f"clicks.{writer}", path, FEATURES, None, matrices, preset.rounds)


def flights(preset, writer):
    def matrix(frame):
        return {"x": floats(frame, pl.all())}

    path = written("flights", writer, data.flights)
    names = [field.name for field in pq.read_schema(path) if pa.types.is_integer(field.type)]
    features = {"x": rl.stack(names, dtype="float32", fill=0)}
    yield from contest(f"flights.{writer}", path, features, names, matrix, 3 * preset.rounds)


def run(preset):
    for writer in WRITERS:
        yield from click_log(preset, writer)
        if writer != "one_group":  # which flights are anyway
            yield from flights(preset, writer)
