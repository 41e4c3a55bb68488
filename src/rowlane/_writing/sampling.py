"""Takes a sample of each leaf, and starts a survey for it or for each of its columns."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from rowlane._features.arrow import Columns
from rowlane._features.chunks import Part
from rowlane._features.encode import encode
from rowlane._features.fills import bits_of
from rowlane._features.resolve import source_columns
from rowlane._records import cpu
from rowlane._records.codecs.sample import Sample
from rowlane._records.layout import RECORDS
from rowlane._records.survey import ARRAY_SHARE, Survey
from rowlane._system.memory import Array, address
from rowlane._writing.columns import NarrowChunk, PackedLeaf

SAMPLED_PARTS = 4
SAMPLE_VALUES = 1 << 14
"""For each field: from the first rows of the sampled parts, or in runs from a held table."""
RUN_ROWS = 32
MOST_VALUES = 1 << 20
"""Of one leaf, in each sampled part."""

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
    """Whole rows or items of each leaf, flat."""
    wanted = source_columns((one.feature for one in leaves), names)
    chunk, samples = next(part.read(wanted, batch_rows=rows)).cut(slice(rows)), []
    for leaf in leaves:
        (values,) = encode(leaf.feature, chunk, names).columns
        most = max(1, min(rows, MOST_VALUES // max(len(leaf.columns), 1)))
        # An odd stride reaches every position of the usual, even-sized lists.
        samples.append(
            values[:: (len(values) - 1) // most | 1].flatten() if len(values) else values.flatten()
        )
    return samples


def held_sample(
    chunks: Iterable[tuple[int, NarrowChunk]],
    own: range,
    rows: int,
    leaves: Sequence[PackedLeaf],
    width: int,
) -> list[Array]:
    """As `read_sample`, from runs that are spread over all `rows` of a table of `width` columns.

    The chunks hold the rows in `own`, and come with their parts' first rows.
    """
    wanted = min(SAMPLE_VALUES, max(SAMPLE_VALUES // 4, rows // 64))
    runs = max(1, min(wanted, SAMPLED_PARTS * MOST_VALUES // max(width, 1)) // RUN_ROWS)
    period = max(RUN_ROWS, -(-rows // runs))
    origin = own.start - own.start % period
    start, stop = (
        (at - origin) // period * RUN_ROWS + min((at - origin) % period, RUN_ROWS)
        for at in (own.start, own.stop)
    )
    values = np.empty((width, stop), np.int64)
    for first, chunk in chunks:
        for tiles, data in chunk.pieces[RECORDS]:
            cpu.sample(tiles, address(data), origin - first, period, RUN_ROWS, values)
    own_values = (values[one.columns.start : one.columns.stop, start:].T for one in leaves)
    return [
        columns.astype(f"u{leaf.dtype.itemsize}", order="C").view(leaf.dtype).reshape(-1)
        for leaf, columns in zip(leaves, own_values, strict=True)
    ]


def start_surveys(leaf: PackedLeaf, sample: Array) -> list[Survey]:
    """One for all of the leaf's columns, or one for each where that saves enough bytes."""
    (own,), width = leaf.feature.leaves, len(leaf.columns)
    # The sample may have no nulls, though later rows have many.
    fill = bits_of(own.null_value, str(own.dtype)) if own.dtype == leaf.feature.dtype else None
    strides = itertools.count(max(1, len(sample) // SAMPLE_VALUES))
    stride = next(one for one in strides if math.gcd(one, width or 1) == 1)
    shared = Survey(Sample(sample[::stride], fill), width)
    is_matrix = leaf.section == RECORDS and own.shape == (width,) and 1 < width <= MAX_OWN_FIELDS
    if not is_matrix or len(sample) == 0:
        return [shared]

    def surveys_of(columns: Array) -> list[Survey]:
        return [Survey(Sample(one, fill), 1) for one in columns]

    columns = sample.reshape(-1, width).T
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
