"""Takes a sample of each leaf, and starts a survey for it or for each of its columns."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rowlane._decode.narrow import Narrow
from rowlane._features.chunks import Part
from rowlane._features.columns import Columns
from rowlane._features.encode import encode, of_bounded_size
from rowlane._features.fills import bits_of
from rowlane._features.resolve import source_columns
from rowlane._queue.parallel import map_parts
from rowlane._records import cpu_survey
from rowlane._records.codecs.field import MAX_WIDTH
from rowlane._records.codecs.sample import Sample
from rowlane._records.codecs.tallies import Extremes, integers
from rowlane._records.layout import RECORDS
from rowlane._records.survey import ARRAY_SHARE, MAX_BFLOAT16_WIDTH, Survey
from rowlane._records.surveyor import Seen
from rowlane._system.memory import Array
from rowlane._system.recycling import pooled
from rowlane._torch.tensors import BFLOAT16
from rowlane._writing.columns import PackedLeaf

SAMPLED_PARTS = 4
SAMPLE_VALUES = 1 << 14
"""For each field: from the first rows of the sampled parts, or in runs from a held table."""
RUN_ROWS = 32
MOST_VALUES = 1 << 20
"""Of one leaf, in each sampled part."""
SORTED_AT_ONCE = 64
VALUES_TO_SHARE = 1 << 17
"""Fewer are sorted before another thread has woken."""

MAX_OWN_FIELDS = 1024
"""The columns of a wider matrix share a field."""
TABLE_COLUMNS = 256
"""A wider matrix is seldom a table, and must gain more by giving its columns their own fields."""
TABLE_SHARE = 0.96
GLANCED_COLUMNS, GLANCED_ROWS = 24, 1024


def sampled_parts(parts: int) -> list[int]:
    count = min(SAMPLED_PARTS, parts)
    return [number * parts // count for number in range(count)]


def read_sample(part: Part, leaves: Sequence[PackedLeaf], names: Columns, rows: int) -> list[Array]:
    """Whole rows or items of each leaf, as flat `integers`."""
    wanted = source_columns((one.feature for one in leaves), names)
    first, samples = next(part.read(wanted, batch_rows=rows, expands=False)).cut(slice(rows)), []
    for leaf in leaves:
        chunk = next(of_bounded_size(first, [leaf.feature], names))
        (values,) = encode(leaf.feature, chunk, names).columns
        most = max(1, min(rows, MOST_VALUES // max(len(leaf.columns), 1)))
        # An odd stride reaches every position of the usual, even-sized lists.
        stride = (len(values) - 1) // most | 1 if len(values) else 1
        samples.append(integers(values[::stride].flatten()))
    return samples


class SpreadSample:
    """Runs of rows that are spread over a table. Threads add its tiles as they decode them."""

    def __init__(self, own: range, rows: int, width: int) -> None:
        """It gets the rows in `own`, of a table that has so many rows and columns."""
        wanted = min(SAMPLE_VALUES, max(SAMPLE_VALUES // 4, rows // 64))
        runs = max(1, min(wanted, SAMPLED_PARTS * MOST_VALUES // max(width, 1)) // RUN_ROWS)
        self._period = period = max(RUN_ROWS, -(-rows // runs))
        self._origin = origin = own.start - own.start % period
        self._start, stop = (
            (at - origin) // period * RUN_ROWS + min((at - origin) % period, RUN_ROWS)
            for at in (own.start, own.stop)
        )
        self._values, self.seen = pooled((width, stop), np.dtype(np.int64)), Seen(width)

    def add(self, first: int, pieces: Sequence[Narrow]) -> None:
        """Their rows count from `first`."""
        for tiles, data, rows in pieces:
            runs = self._origin - first - rows.start, self._period, RUN_ROWS
            cpu_survey.sample(tiles, data, runs, self._values, self.seen.of_this_thread())

    def of(self, columns: range) -> Array:
        """As `read_sample` gives a leaf."""
        return self._values[columns.start : columns.stop, self._start :].T.reshape(-1)


class Sampled(NamedTuple):
    """Some values of a leaf, or of one of its columns."""

    leaf: PackedLeaf
    values: Array
    width: int
    whole: Extremes | None = None


def start_surveys(leaves: Sequence[Sampled]) -> Iterator[list[Survey]]:
    """For each leaf: one for all its columns, or one for each where that saves enough bytes."""
    for sampled, shared in zip(leaves, _surveys(leaves), strict=True):
        leaf, values, width, _ = sampled
        is_flat = leaf.section == RECORDS and len(leaf.feature.leaves[0].shape or ()) == 1
        is_matrix = is_flat and 1 < width <= MAX_OWN_FIELDS and len(values)
        yield _for_matrix(sampled, shared) if is_matrix else [shared]


def _surveys(wanted: Sequence[Sampled]) -> Iterator[Survey]:
    """Threads share the sorting. Proposing takes Python, in which they would only take turns."""
    for first in range(0, len(wanted), SORTED_AT_ONCE):
        some = wanted[first : first + SORTED_AT_ONCE]
        is_shared = sum([len(one.values) for one in some]) >= VALUES_TO_SHARE
        samples = map_parts(sort_sample, some) if is_shared else map(sort_sample, some)
        for one, sample in zip(some, samples, strict=True):
            is_bfloat16 = one.leaf.feature.dtype == BFLOAT16
            yield Survey(sample, one.width, MAX_BFLOAT16_WIDTH if is_bfloat16 else MAX_WIDTH)


def sort_sample(sampled: Sampled) -> Sample:
    leaf, values, width, whole = sampled
    (own,) = leaf.feature.leaves
    # The sample may have no nulls, though later rows have many.
    fill = bits_of(own.null_value, str(own.dtype)) if own.dtype == leaf.feature.dtype else None
    stride = max(1, len(values) // SAMPLE_VALUES)
    while math.gcd(stride, width or 1) > 1:
        stride += 1
    return Sample(values[::stride], leaf.dtype, fill, whole)


def _for_matrix(matrix: Sampled, shared: Survey) -> list[Survey]:
    def surveys_of(columns: Array) -> list[Survey]:
        return list(_surveys([Sampled(matrix.leaf, one, 1) for one in columns]))

    width = matrix.width
    columns = matrix.values.reshape(-1, width).T
    if width > 2 * GLANCED_COLUMNS:  # a glance rules out an embedding
        glanced = columns[np.linspace(0, width - 1, GLANCED_COLUMNS).astype(int), :GLANCED_ROWS]
        if _share_of(shared, surveys_of(glanced)) == 1:
            return [shared]
    separate = surveys_of(columns)
    pays = _share_of(shared, separate) <= (TABLE_SHARE if width <= TABLE_COLUMNS else ARRAY_SHARE)
    return separate if pays else [shared]


def _share_of(shared: Survey, separate: Sequence[Survey]) -> float:
    """What separate fields would take of a shared one's bits, or 1 if they gain none.

    Where a row could be copied, a column counts as gaining only if it shrinks as an array must.
    """
    whole = shared.likely_width
    most = whole * ARRAY_SHARE if shared.is_settled else math.inf
    widths = [one.likely_width if one.likely_width <= most else whole for one in separate]
    return min(1, sum(widths) / (whole * len(widths))) if whole else 1
