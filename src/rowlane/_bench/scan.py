"""Scans a table once, and says where the time went."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rowlane._bench.shuffle import row_count
from rowlane._dataset.dataset import Dataset
from rowlane._features.ragged import Ragged
from rowlane._progress import progress
from rowlane.trace._recorder import attached
from rowlane.trace._stages import StageTimes

# Sleeping is not work, and a batch only groups its stages.
_NOT_STAGES = ("wait", "batch")


class ScanReport(NamedTuple):
    rows: int
    bytes: int
    seconds: float
    stages: list[tuple[str, float]]
    """Seconds summed over threads, the greatest first."""
    unfused: list[tuple[str, float]]
    """The same for each column that the host decodes outside the fused pass."""


def timed_scan(
    dataset: Dataset,
    features: Mapping[str, object] | Sequence[str],
    batch_rows: int,
    device: str | None,
) -> ScanReport:
    next(dataset.scan(features, batch_rows=1, device=device), None)  # compiles the kernels
    times, size = StageTimes(), 0
    rows = row_count(dataset, features)
    with attached(times), progress("Scanning", rows) as advance:
        start = time.perf_counter()
        for batch in dataset.scan(features, batch_rows=batch_rows, device=device):
            for values in batch.values():
                size += sum(
                    one.nbytes for one in (values if isinstance(values, Ragged) else [values])
                )
            advance(batch_rows)
        seconds = time.perf_counter() - start
    stages = {name: spent for name, spent in times.seconds.items() if name not in _NOT_STAGES}
    return ScanReport(rows, size, seconds, _ranked(stages), _ranked(times.unfused))


def _ranked(seconds: dict[str, float]) -> list[tuple[str, float]]:
    return sorted(seconds.items(), key=lambda entry: -entry[1])
