"""Packing with vocabularies against Polars' count, sort and join, and the memory of a key."""

import functools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import rowlane as rl
from benchmarks import data
from benchmarks.results import Result, duration, fastest, ratio
from rowlane._bench.clicks import clicks
from rowlane._bench.timing import take_turns

IDS = [f"c{number}" for number in range(26)]
SCATTER = np.uint64(0x9E3779B97F4A7C15)

# The heap is anonymous memory. It is counted from after a small run, which loads the kernels.
RUN_AND_WATCH = """
import json, re, sys, threading, time
from pathlib import Path
import rowlane as rl

def heap():
    return 1024 * int(re.search(r"RssAnon:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

def watch():
    global peak
    while True:
        peak = max(peak, heap())
        time.sleep(0.001)

verb, small, large = sys.argv[1:]
getattr(rl.open(small), verb)({"key": rl.vocab("key")})
peak = before = heap()
threading.Thread(target=watch, daemon=True).start()
result = getattr(rl.open(large), verb)({"key": rl.vocab("key")})
print(json.dumps([peak - before, len(getattr(result, "features", result)["key"].values)]))
"""


def hex_ids(ids: pa.ChunkedArray, column: int) -> pa.Array:
    """Eight hexadecimal digits of a hash of each id, as Criteo publishes them."""
    mixed = (ids.to_numpy().astype("uint64") + np.uint64(column + 1)) * SCATTER
    digits = (mixed >> np.uint64(32)).astype(">u4").tobytes().hex().encode()
    fixed = pa.Array.from_buffers(pa.binary(8), len(ids), [None, pa.py_buffer(digits)])
    return fixed.cast(pa.string())


def long_ids(ids: pa.ChunkedArray, column: int) -> pa.Array:
    """Of 15 to 48 bytes, with a common beginning."""
    repeats = pa.array(ids.to_numpy() % 4)
    tails = pc.binary_repeat(hex_ids(ids, column), repeats)
    return pc.binary_join_element_wise("shop/product", ids.cast(pa.string()), tails, "/")


def clicks_with(as_text, rows: int) -> pa.Table:
    table = clicks(rows)
    texts = {name: as_text(table[name], number) for number, name in enumerate(IDS)}
    return pa.table({name: texts.get(name, table[name]) for name in table.column_names})


def sources(kind: str, rows: int) -> dict[str, Path]:
    make = functools.partial(clicks_with, {"hex": hex_ids, "long": long_ids}[kind], rows)
    name = f"clicks-{kind}-{rows}"
    return {
        "parquet": data.stored(f"{name}.parquet", lambda path: pq.write_table(make(), path)),
        "vortex": data.vortex_file(name, make),
    }


def distinct_keys(count: int) -> Path:
    def write(path):
        keys = (np.arange(count, dtype="uint64") * SCATTER).view("int64")
        pq.write_table(pa.table({"key": keys}), path)

    return data.stored(f"distinct-{count}.parquet", write)


def features():
    return {
        "dense": rl.stack("i*", dtype="float32", fill=0),
        "ids": rl.stack([rl.vocab(name) for name in IDS]),
        "label": "label",
    }


def frame_of(path: Path) -> pl.DataFrame:
    if path.suffix == ".parquet":
        return pl.read_parquet(path)
    import vortex

    return pl.from_arrow(vortex.open(str(path)).scan().read_all().to_arrow_table(), rechunk=False)


def ranked(column: pl.LazyFrame, name: str) -> pl.LazyFrame:
    counted = column.group_by(name).len().sort(["len", name], descending=[True, False])
    return counted.select(name).with_row_index("id", offset=2)


def by_joining(frame: pl.DataFrame) -> list[pl.Series]:
    def query(name):
        column = frame.lazy().select(name)
        return column.join(ranked(column, name), name, "left", maintain_order="left").select("id")

    return [query(name).collect(engine="streaming").to_series().alias(name) for name in IDS]


def by_replacing(frame: pl.DataFrame) -> list[pl.Series]:
    tables = [ranked(frame.lazy(), name).collect(engine="streaming") for name in IDS]
    pairs = zip(IDS, tables, strict=True)
    return frame.select(
        pl.col(n).replace_strict(ids[n], ids["id"]) for n, ids in pairs
    ).get_columns()


def polars_ids(path: Path, number) -> pl.DataFrame:
    """It ends at a frame of 32-bit ids in memory, and so does less than a pack."""
    frame = frame_of(path)
    return frame.select(pl.col("^i.*$").cast(pl.Float32).fill_null(0), "label", *number(frame))


PEERS = {"join": by_joining, "replace": by_replacing}


def time_packing(name, source, folder, rounds):
    made = []

    def pack():
        made.append(Path(folder, str(len(made))))
        with rl.open(source).pack(features(), path=made[-1]) as rows:
            return len(rows)

    def clear():
        for one in made:
            one.unlink(missing_ok=True)

    runs = {peer: functools.partial(polars_ids, source, number) for peer, number in PEERS.items()}
    seconds = take_turns({"rowlane": pack, **runs}, rounds, warm_each_turn=True, tidy=clear)
    yield ratio(f"{name}.speedup", fastest(seconds, runs), seconds["rowlane"])
    yield duration(f"{name}.rowlane", seconds["rowlane"])
    yield duration(f"{name}.polars", fastest(seconds, runs))


def check(source, folder):
    with rl.open(source).pack(features(), path=Path(folder, source.name)) as rows:
        ids = rows.take(np.arange(len(rows)))["ids"]
    for peer, number in PEERS.items():
        assert np.array_equal(ids, polars_ids(source, number).select(IDS).to_numpy()), peer


def bytes_a_key(verb: str, count: int) -> float:
    command = [sys.executable, "-c", RUN_AND_WATCH, verb, *map(distinct_keys, (600_000, count))]
    peak, keys = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert keys == count
    return peak / count


def run(preset):
    with tempfile.TemporaryDirectory(dir=data.FOLDER) as folder:
        for kind, rows in ("hex", preset.rows), ("long", preset.rows // 2):
            for form, source in sources(kind, rows).items():
                name = f"vocabularies.{kind}.{form}"
                check(source, folder)
                yield from time_packing(name, source, folder, min(preset.rounds, 3))
    if preset.large_rows and sys.platform == "linux":
        for verb in "fit", "pack":
            peak = bytes_a_key(verb, preset.large_rows)
            yield Result(f"vocabularies.{verb}.peak_a_key", peak, "bytes", higher_is_better=False)
