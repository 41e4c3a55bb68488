"""Dense batches of a sparse count matrix against SciPy, and the heap that packing it takes."""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import scipy.sparse

import rowlane as rl
from benchmarks.results import Result, duration, fastest, rate, ratio
from rowlane._bench.shuffle import loader_epoch, shuffled_batches
from rowlane._bench.timing import take_turns
from rowlane._loader.orders.shuffled import Shuffled
from rowlane._queue import run_parts
from rowlane._system.threads import thread_count

ROWS, WIDTH, FILLED, BATCH_SIZES = 100_000, 20_000, 0.03, (32, 256, 2048)
SOURCES = "scipy_csr", "scipy_csc", "torch_csr", "torch_coo", "h5ad"
PACK = """
import sys, time
import rowlane as rl
from benchmarks.suites.sparse import Path, load

folder, kind = Path(sys.argv[1]), sys.argv[2]
source = load(kind, folder)
print(flush=True)
input()
start = time.perf_counter()
rl.open(source).pack(["x"], path=folder / "packed")
print(time.perf_counter() - start)
"""


def counts():
    """As in single cells: genes differ widely in how often they show, and cells in their depth."""
    rng, pieces = np.random.default_rng(0), []
    genes = rng.lognormal(0, 1.5, WIDTH)
    for _ in range(ROWS // 1000):
        draws = rng.lognormal(np.log(1.09 * FILLED * WIDTH), 0.4, 1000).astype(int)
        columns = rng.choice(WIDTH, draws.sum(), p=genes / genes.sum()).astype(np.int32)
        values = rng.geometric(0.6, len(columns)).astype(np.float32)
        offsets = np.append(0, draws.cumsum()).astype(np.int32)
        pieces.append(scipy.sparse.csr_array((values, columns, offsets), (1000, WIDTH)))
        pieces[-1].sum_duplicates()
    return scipy.sparse.vstack(pieces, "csr")


def on_threads(make, batches, threads):
    """Each thread makes whole batches in one buffer of its own, and gets its indices for free."""
    buffers = np.ones((threads, len(batches[0]), WIDTH), np.float32)

    def work(thread):
        for indices in batches[thread::threads]:
            make(indices, buffers[thread, : len(indices)])
        yield 0

    return lambda: run_parts(work, range(threads), label=None)


def check_epoch(rows, matrix, size):
    order = Shuffled(ROWS, 0, 0).rows(0, ROWS)
    assert len(np.unique(order)) == ROWS
    for first, batch in zip(range(0, ROWS, size), rl.Loader(rows, size), strict=True):
        assert np.array_equal(batch["x"], matrix[order[first : first + size]].toarray())


def batches_of(rows, matrix, size, rounds):
    def expand(indices, out):
        matrix[indices].toarray(out=out)

    def clear(indices, out):
        out.view(np.uint8).fill(0)

    batches, threads = shuffled_batches(ROWS, size), thread_count()
    peers = {f"scipy_{count}": on_threads(expand, batches, count) for count in {1, threads}}
    others = {"rowlane": loader_epoch(rows, size), "clear": on_threads(clear, batches, threads)}
    seconds, name = take_turns(others | peers, rounds), f"sparse.batch_{size}"
    yield rate(f"{name}.rowlane", ROWS, seconds["rowlane"])
    yield rate(f"{name}.scipy", ROWS, best := fastest(seconds, peers))
    yield ratio(f"{name}.against_scipy", best, seconds["rowlane"])
    yield ratio(f"{name}.against_clearing", seconds["clear"], seconds["rowlane"])


def save(matrix, kind, folder):
    if kind == "h5ad":
        import anndata

        anndata.AnnData(matrix).write_h5ad(folder / "cells.h5ad")
    elif kind == "torch_coo":  # in random order, which is the hardest
        listed, order = matrix.tocoo(), np.random.default_rng(0).permutation(matrix.nnz)
        indices = np.stack([one[order] for one in listed.coords], dtype=np.int64)
        np.savez(folder / "arrays.npz", indices, listed.data[order])
    else:
        own = matrix.asformat(kind[-3:])
        np.savez(folder / "arrays.npz", own.indptr, own.indices, own.data)


def load(kind, folder):
    """What `rl.open` gets. No memory is freed on the way, which packing could then use unseen."""
    if kind == "h5ad":
        import anndata

        cells = anndata.read_h5ad(folder / "cells.h5ad", backed="r")
        return ({"x": x} for x, _, _ in cells.chunked_X(2000))
    arrays = list(np.load(folder / "arrays.npz").values())
    if kind.startswith("scipy"):
        make = getattr(scipy.sparse, f"{kind[-3:]}_array")
        return {"x": make(tuple(arrays[::-1]), (ROWS, WIDTH))}
    import torch

    make = getattr(torch, f"sparse_{kind[-3:]}_tensor")
    return {"x": make(*map(torch.from_numpy, arrays), (ROWS, WIDTH), check_invariants=False)}


def packing(matrix, kind, folder):
    """Anonymous memory is the heap of every allocator. It includes the kernels that are loaded."""
    save(matrix, kind, folder)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", PACK, folder, kind], **pipes) as child:

        def heap():
            found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{child.pid}/status").read_text())
            return int(found[1]) / 1024 if found else 0

        child.stdout.readline()
        before = peak = heap()
        print(file=child.stdin, flush=True)
        while child.poll() is None:
            peak = max(peak, heap())
            time.sleep(0.002)
        seconds = float(child.stdout.read())
    some = np.arange(0, ROWS, 97)
    packed = rl.open_packed(folder / "packed").take(some)["x"]
    assert np.array_equal(packed, matrix[some].toarray())
    yield Result(f"sparse.pack_{kind}.peak_heap", peak - before, "MiB", higher_is_better=False)
    yield duration(f"sparse.pack_{kind}", [seconds])


def fitting(matrix):
    def fit(rows):
        return rl.open({"x": rows}).fit({"x": rl.standardize(rl.log1p("x"))})

    fit(matrix[:10])  # loads the kernels
    start = time.perf_counter()
    fitted = fit(matrix)
    yield duration("sparse.fit_standardize", [time.perf_counter() - start])
    assert np.allclose(fitted["x"].mean, matrix.astype(np.float64).log1p().mean(axis=0))


def run(preset):
    matrix = counts()
    rows = rl.open({"x": matrix}).pack(["x"])
    yield Result("sparse.filled", 100 * matrix.nnz / ROWS / WIDTH, "%")
    yield Result("sparse.size", rows.nbytes / matrix.nnz, "bytes an entry", "count", False)
    for size in BATCH_SIZES:
        check_epoch(rows, matrix, size)
        yield from batches_of(rows, matrix, size, preset.rounds)
    yield from fitting(matrix)
    for kind in SOURCES:
        with tempfile.TemporaryDirectory() as folder:
            yield from packing(matrix, kind, Path(folder))
