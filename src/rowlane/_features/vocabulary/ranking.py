"""Puts counted keys in the order of their ids. Many are cut into buckets, which sort apart."""

from __future__ import annotations

import itertools

import numpy as np
import pyarrow as pa

from rowlane._features import arrow
from rowlane._features.vocabulary import cpu_sort, cpu_table
from rowlane._features.vocabulary.cpu_sort import Counted, Lineup
from rowlane._features.vocabulary.words import numbers_as, texts_at, zeros
from rowlane._queue.parallel import idle_threads, map_parts
from rowlane._system.memory import Array, frozen
from rowlane._system.recycling import pooled

BUCKET_KEYS = 1 << 18
KEYS_A_THREAD = 1 << 16
MOST_BUCKETS = 128
SAMPLES_A_BUCKET = 64


def ranked(
    counted: Counted, kind: pa.DataType, least: int, most: int | None, places: Array | None = None
) -> pa.Array:
    """The first `most` keys with a count of at least `least`. Texts come as large_binary.

    Each one's place among them is written to its row of `places`.
    """
    rows, bounds = _buckets(counted, least)
    kept = bounds[-1] if most is None else min(bounds[-1], most)

    def rank_bucket(span: tuple[int, int]) -> pa.Array | None:
        start, stop = span
        _sort(counted, rows[start:stop])
        own = rows[start : min(stop, kept)]
        if places is not None:
            places[own] = np.arange(start, start + len(own), dtype=places.dtype)
        if arrow.is_text(kind):
            return texts_at(counted.keys, own)
        cpu_sort.replace_with_words(counted.keys.words, own)  # in place, to save their memory
        return None

    spans = [span for span in itertools.pairwise(bounds) if span[0] < kept]
    texts = map_parts(rank_bucket, spans or [(0, 0)])
    if arrow.is_text(kind):
        return texts[0] if len(texts) == 1 else pa.concat_arrays(texts)
    return numbers_as(kind, rows if kept == len(rows) else rows[:kept].copy())


def _sort(counted: Counted, rows: Array) -> None:
    room = 1 << len(rows).bit_length()  # so that the pool keeps blocks of few sizes
    spare_rows, *digits = pooled((3, room), np.dtype(np.uint64))
    cpu_sort.sort_rows(
        counted,
        Lineup(rows, digits[0]),
        Lineup(spare_rows.view(np.int64), digits[1]),
        np.empty(len(rows) // 2 + 1, cpu_sort.SPAN),
        np.empty(1 << cpu_sort.MOST_BITS, np.uint32),
    )


def _buckets(counted: Counted, least: int) -> tuple[Array, list[int]]:
    """The rows that are counted often enough, grouped in buckets, and the bounds of those."""
    size = len(counted.counts)
    wanted = max(-(-size // BUCKET_KEYS), min(size // KEYS_A_THREAD, 1 + 3 * idle_threads()))
    if wanted < 2:
        rows = np.flatnonzero(counted.counts >= least)
        return rows, [0, len(rows)]
    count = min(1 << (wanted - 1).bit_length(), MOST_BUCKETS)
    sample = np.unique(np.random.default_rng(0).integers(0, size, count * SAMPLES_A_BUCKET))
    _sort(counted, sample)
    fences = sample[np.arange(1, count) * len(sample) // count]
    step = min(-(-size // count), BUCKET_KEYS)
    picks, firsts = zeros(size, np.uint8), range(0, size, step)

    def pick_buckets(first: int) -> Array:
        own, sizes = picks[first : first + step], np.zeros((1, count + 1), np.int64)
        cpu_sort.pick_buckets(counted, fences, least, first, own)
        cpu_table.count_codes(frozen(own), sizes)
        return sizes[0]

    sizes = np.array(map_parts(pick_buckets, firsts))
    starts = sizes.T.cumsum().reshape(count + 1, -1).T - sizes
    rows = zeros(size, np.int64)

    def fill_buckets(number: int) -> None:
        first = firsts[number]
        cpu_table.group_rows(picks[first : first + step], first, starts[number].copy(), rows)

    map_parts(fill_buckets, range(len(firsts)))
    return rows, starts[0].tolist()
