"""Digests of rows by their values, which are equal however the rows were packed.

Loader states keep those of samples, so the sampled rows and their hashing can never change.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from rowlane._features.output import Batch, slice_rows
from rowlane._features.ragged import Ragged
from rowlane._system.memory import Array

if TYPE_CHECKING:
    from rowlane._stores.store import Store

SAMPLE_RUNS = 64
MAX_RUN_ROWS = 16
SAMPLE_BYTES = 4 << 20
CHUNK_BYTES = 16 << 20


def run_rows_for(store: Store) -> int:
    """Runs of adjacent rows cost no more reads than single ones, unless the rows are wide."""
    return max(1, min(MAX_RUN_ROWS, SAMPLE_BYTES // (SAMPLE_RUNS * store.row_bytes)))


def of_sample(store: Store, bounds: Sequence[int], run_rows: int) -> dict[str, str]:
    """For each feature, a digest of runs that are spread over every stretch between `bounds`."""
    runs = [np.empty(0, np.int64)]
    for start, stop in itertools.pairwise(bounds):
        length = min(run_rows, stop - start)
        count, room = (
            max(2, SAMPLE_RUNS * (stop - start) // (bounds[-1] - bounds[0] or 1)),
            stop - start - length,
        )
        firsts = np.array([start + room * number // (count - 1) for number in range(count)])
        runs.append((firsts[:, None] + np.arange(length)).reshape(-1))
    rows = np.concatenate(runs)
    step = max(1, CHUNK_BYTES // store.row_bytes)
    chunks = (rows[first : first + step] for first in range(0, len(rows), step))
    return _digests(store, map(store.take, chunks))


def of_runs(store: Store, starts: Sequence[int], run_rows: int) -> Iterator[dict[str, str]]:
    """For each of these runs that lies within the rows, a digest of each feature."""
    starts = [start for start in starts if start + run_rows <= store.rows]
    step = max(1, CHUNK_BYTES // (store.row_bytes * max(1, run_rows)))
    for first in range(0, len(starts), step):
        some = np.array(starts[first : first + step], np.int64)
        batch = store.take((some[:, None] + np.arange(run_rows)).reshape(-1))
        for number in range(len(some)):
            rows = number * run_rows, (number + 1) * run_rows
            yield _digests(store, [{name: slice_rows(one, *rows) for name, one in batch.items()}])


def of_all(store: Store) -> dict[str, str]:
    step = max(1, CHUNK_BYTES // store.row_bytes)
    firsts = range(0, store.rows, step)
    chunks = (np.arange(first, min(first + step, store.rows)) for first in firsts)
    return _digests(store, map(store.take, chunks))


def of_bytes(*parts: bytes | Array) -> str:
    import xxhash

    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(part)  # type: ignore[arg-type]
    return digest.hexdigest()


def _digests(store: Store, batches: Iterable[Batch]) -> dict[str, str]:
    import xxhash

    states = {name: (xxhash.xxh3_64(), xxhash.xxh3_64()) for name in store.features}
    for batch in batches:
        for name, values in batch.items():
            parts = (values.values, values.lengths) if isinstance(values, Ragged) else (values,)
            for state, part in zip(states[name], parts, strict=False):
                state.update(np.asarray(part).data)
    return {name: of_bytes(*(one.digest() for one in pair)) for name, pair in states.items()}
