"""A shuffled epoch from packed rows, against one from decoded arrays in RAM."""

from __future__ import annotations

import collections
import functools
import math
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rowlane._bench.timing import speedup, take_turns
from rowlane._dataset.dataset import Dataset
from rowlane._errors import DataError
from rowlane._features.resolve import FeatureSpecs, resolve, source_columns
from rowlane._loader.loader import Loader
from rowlane._loader.orders.shuffled import Shuffled
from rowlane._queue import Steps, run_parts
from rowlane._stores.rows import Rows
from rowlane._system.cgroups import memory_limit
from rowlane._system.memory import Array
from rowlane._system.threads import thread_count

ROUNDS, FIRST_ROUNDS = 7, 3
MEMORY_A_VALUE = 32


class Contender(NamedTuple):
    name: str
    rows_a_second: float
    bytes_a_row: float
    speedup: float
    """Rowlane's speed over this one's."""


def loader_epoch(
    rows: Rows, batch_size: int, transform: Callable[..., object] | None = None
) -> Callable[[], object]:
    loader = Loader(rows, batch_size, transform=transform)
    return lambda: collections.deque(loader, maxlen=1)


def shuffled_batches(rows: int, batch_size: int) -> list[Array]:
    """A peer's indices. It gets them for free, while the Loader computes its own."""
    order = np.random.default_rng(0).permutation(rows)
    return [order[start : start + batch_size] for start in range(0, rows, batch_size)]


def numpy_epoch(
    arrays: Sequence[Array], batches: list[Array], threads: int
) -> Callable[[], object]:
    """`np.take` at its fastest: unchecked, into reused buffers, each thread on whole batches."""

    def take(share: list[Array]) -> Steps:
        buffers = [array[: len(batches[0])].copy() for array in arrays]
        for indices in share:
            for array, buffer in zip(arrays, buffers, strict=True):
                array.take(indices, axis=0, out=buffer[: len(indices)], mode="clip")
        yield 0

    shares = [batches[thread::threads] for thread in range(threads)]
    return lambda: run_parts(take, shares, label="np.take")


def check_epoch(rows: Rows, decoded: dict[str, Array], batch_size: int) -> None:
    """Raises unless an epoch gives every decoded row, bit for bit, and each once."""
    order, start = Shuffled(len(rows), 0, 0).rows(0, len(rows)), 0
    is_right = bool((np.bincount(order, minlength=len(rows)) == 1).all())
    for batch in Loader(rows, batch_size):
        indices = order[start : (start := start + batch_size)]
        is_right &= all(
            batch[name].tobytes() == array[indices].tobytes() for name, array in decoded.items()
        )
    if not is_right or start < len(rows):
        raise DataError("the Loader's batches differ from the decoded rows. Please report this.")


def row_count(dataset: Dataset, features: FeatureSpecs) -> int:
    """Where arrays differ in length, it depends on the features."""
    names = dataset._names
    return dataset._select(source_columns(resolve(features, names).values(), names)).rows


def share_to_time(dataset: Dataset, features: FeatureSpecs, most_rows: int) -> float:
    """Wide rows are fewer, since the comparison holds two packs and two decoded copies."""
    values = sum(math.prod(one.shape or ()) for one in resolve(features, dataset._names).values())
    rows = min(most_rows, max(1, memory_limit() // (MEMORY_A_VALUE * max(values, 1))))
    return rows / max(rows, row_count(dataset, features))


def compare_with_numpy(
    opened: Callable[[], Dataset], features: FeatureSpecs, folder: Path, batch_size: int
) -> tuple[list[Contender], list[Contender]]:
    """In the first epoch, which begins by opening the data, and in later ones."""
    rows = opened().pack(features, path=folder / "later")
    if len(rows) == 0:
        raise DataError("there are no rows to time")
    decoded = opened().read(rows.features)
    check_epoch(rows, decoded, batch_size)
    arrays, batches = list(decoded.values()), shuffled_batches(len(rows), batch_size)
    needs_fit = any(
        leaf.learner() for one in resolve(features, opened()._names).values() for leaf in one.leaves
    )

    def pack_first() -> None:
        loader_epoch(opened().pack(features, path=folder / "first"), batch_size)()

    def read_first() -> None:
        dataset = opened()
        read = dataset.read(dataset.fit(features) if needs_fit else features)
        numpy_epoch(list(read.values()), batches, thread_count())()

    def contenders(seconds: dict[str, list[float]]) -> list[Contender]:
        decoded_bytes = sum(array.nbytes for array in arrays)
        return [
            Contender(
                name,
                len(rows) / statistics.median(times),
                (rows.nbytes if name == "rowlane" else decoded_bytes) / len(rows),
                speedup(seconds["rowlane"], times),
            )
            for name, times in seconds.items()
        ]

    first = {"rowlane": pack_first, "Dataset.read, then np.take": read_first}
    later = {"rowlane": loader_epoch(rows, batch_size)}
    for threads in sorted({1, thread_count()}):
        name = f"np.take, {threads} thread{'s' * (threads > 1)}"
        later[name] = numpy_epoch(arrays, batches, threads)
    tidy = functools.partial((folder / "first").unlink, missing_ok=True)
    return contenders(take_turns(first, FIRST_ROUNDS, tidy=tidy)), contenders(
        take_turns(later, ROUNDS)
    )
