"""Shuffled batches from loaders that read files, as far as they are installed.

They are too slow for a whole epoch, so each takes the first batches of one, from a warm page cache,
on one thread or on all cores, whichever is faster. Their time stops at the Arrow batch: the
conversion to matrices is left out, in their favour.
"""

import importlib.util
import os
import statistics
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import rowlane as rl
from benchmarks import data
from benchmarks.results import Result, fastest, rate
from rowlane._bench.clicks import FEATURES
from rowlane._bench.shuffle import loader_epoch, shuffled_batches
from rowlane._bench.timing import take_turns

BATCHES, BATCH_SIZE = 8, 4096


def vortex_take(table):
    import vortex

    file = vortex.open(str(data.clicks_vortex(len(table))), memory_map=True)
    return lambda rows: (
        file.scan(indices=vortex.array(pa.array(rows, pa.uint64()))).read_all().to_arrow_table()
    )


def lance_take(table):
    import lance

    path = data.stored(f"clicks-{len(table)}.lance", lambda path: lance.write_dataset(table, path))
    return lance.dataset(path).take


def lancedb_take(table):
    import lancedb
    from lancedb.permutation import Permutation

    def write(path):
        lancedb.connect(path).create_table("clicks", table)

    stored = lancedb.connect(data.stored(f"clicks-{len(table)}.lancedb", write)).open_table(
        "clicks"
    )
    permutation = Permutation.identity(stored).with_format("arrow")
    return lambda rows: permutation.__getitems__(rows.tolist())


def hugging_face_take(table):
    import datasets

    def write(path):
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table.combine_chunks())

    dataset = datasets.Dataset.from_file(str(data.stored(f"clicks-{len(table)}.arrows", write)))
    return dataset.with_format("arrow").__getitem__


LOADERS = {
    "vortex": vortex_take,
    "lance": lance_take,
    "lancedb": lancedb_take,
    "datasets": hugging_face_take,
}


def run(preset):
    path = data.clicks_parquet(preset.rows)
    table, rows = pq.read_table(path), rl.open(path).pack(FEATURES)
    batches = [np.sort(batch) for batch in shuffled_batches(len(rows), BATCH_SIZE)[:BATCHES]]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for name, opener in LOADERS.items():
            if importlib.util.find_spec(name) is None:
                continue
            take = opener(table)
            assert pa.table(take(batches[0])).to_pydict() == table.take(batches[0]).to_pydict(), (
                name
            )
            peers = {
                "one thread": lambda take=take: list(map(take, batches)),
                "all cores": lambda take=take: list(pool.map(take, batches)),
            }
            seconds = take_turns({"rowlane": loader_epoch(rows, BATCH_SIZE), **peers}, rounds=3)
            theirs = rate(f"file_loaders.{name}", BATCHES * BATCH_SIZE, fastest(seconds, peers))
            ours = len(rows) / statistics.median(seconds["rowlane"]) / 1e6
            yield theirs
            yield Result(f"file_loaders.{name}.speedup", ours / theirs.value, "x")
