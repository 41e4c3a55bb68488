"""Cuts a file into parts. They depend on the file alone, never on threads or the columns read."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple

from rowlane._formats.parquet.footer import Footer
from rowlane._formats.reader import BATCH_BYTES, BATCH_ROWS, runs
from rowlane._system.memory import Array

PARTS_A_FILE = 8
SMALLEST_PART, LARGEST_PART = 2 * BATCH_ROWS, 8 * BATCH_ROWS
MOST_WASTE = 0.25
"""The share of a row group that its parts may decode again, as they begin within pages."""


class Part(NamedTuple):
    groups: range
    rows: range
    """Counted from the first of those row groups."""
    group_rows: int


def cut(footer: Footer, waste_of_a_cut: Callable[[], Array] | None) -> list[Part]:
    """Small row groups are joined. Large ones are cut, given what a cut wastes of each."""
    counts = footer.group_rows
    # In rows, with more for those that are so wide that a batch holds fewer.
    weights = [
        max(rows, size * BATCH_ROWS // BATCH_BYTES)
        for rows, size in zip(counts, footer.group_bytes, strict=True)
    ]
    wanted, parts = min(max(sum(weights) // PARTS_A_FILE, SMALLEST_PART), LARGEST_PART), []
    for groups in _stretches(weights, wanted):
        rows, pieces = sum(counts[groups.start : groups.stop]), 1
        if waste_of_a_cut is not None and weights[groups[0]] >= 1.5 * wanted:
            affordable = 1 + int(MOST_WASTE / waste_of_a_cut()[groups[0]])
            pieces = max(1, min(round(weights[groups[0]] / wanted), affordable, rows))
            pieces -= pieces % 2 if pieces > 1 else 0  # cores come in even numbers
        cuts = [rows * number // pieces for number in range(pieces + 1)]
        parts += [Part(groups, range(*ends), rows) for ends in itertools.pairwise(cuts)]
    return parts


def _stretches(weights: list[int], large: int) -> list[range]:
    """As `runs`, but a large row group is never joined to the small ones before it."""
    stretches = []
    for run in runs(weights, SMALLEST_PART * 3 // 4):
        is_parted = len(run) > 1 and weights[run[-1]] >= large
        stretches += [run[:-1], run[-1:]] if is_parted else [run]
    return stretches
