"""The CPU kernels that sample narrow tiles, and find the values that codings lack."""

from __future__ import annotations

import numpy as np

from rowlane._compile.addresses import data_of, stack_words, words_at
from rowlane._compile.intrinsics import call_program, prefetch
from rowlane._compile.kernel import always_inline, kernel
from rowlane._compile.lanes import (
    LANES,
    WORD,
    load,
    repeat,
    store,
)
from rowlane._compile.native import words
from rowlane._decode.cpu_narrow import Tile, aligned, float_bits
from rowlane._records.cpu_codes import MISSED, SCRATCH_WORDS, Coding, fits_as_it_is
from rowlane._system.memory import Array

SEEN = words("count", "low", "high")


@always_inline
def _note(seen: np.record, tile: Tile) -> None:
    seen.count += tile.count
    seen.low, seen.high = min(seen.low, tile.low), max(seen.high, tile.high)


@kernel
def survey(
    tiles: Array, data: Array, seen: Array, watched: Array, codings: Array, found: Array, find: int
) -> tuple[int, int]:
    """Adds tiles to what is `seen` of their columns, and finds the values that codings lack.

    A column's codings are those from `watched[column, 0]` to `watched[column, 1]`. `found` gets a
    row of such values, and one of their codings. It stops where that might overflow, and returns
    how many tiles it has done and how many values it has found. `find` is `find_codes`.
    """
    scratch, total = aligned(stack_words(SCRATCH_WORDS)), 0
    tiles_at, data_at, codings_at = data_of(tiles), data_of(data), data_of(codings)
    for number in range(len(tiles)):
        tile = Tile(tiles_at, number)
        first, stop = watched[tile.column, 0], watched[tile.column, 1]
        if total + (stop - first) * tile.count > found.shape[1]:
            return number, total
        _note(seen[tile.column], tile)
        source = data_at + tile.offset
        for at in range(first, stop):
            coding, ahead = Coding(codings_at, at), source + tile.count * tile.size
            if not (coding.is_verbatim or fits_as_it_is(coding, tile)):
                asked = coding.address, tile.address, source, tile.count, scratch, ahead
                for miss in range(call_program(find, asked)):
                    found[0, total], found[1, total] = words_at(scratch + MISSED)[miss], at
                    total += 1
    return len(tiles), total


@kernel
def sample(tiles: Array, data: Array, runs: tuple[int, int, int], out: Array, seen: Array) -> None:
    """Adds tiles to what is `seen` of their columns, and some of their values to `out[column]`.

    `runs` is (origin, period, run): of the rows from the origin on, the first run in every period.
    """
    (origin, period, run), previous, low, high = runs, -1, 0, 0
    tiles_at, data_at, out_at = data_of(tiles), data_of(data), data_of(out)
    values = aligned(stack_words(SCRATCH_WORDS))
    for at in range(len(tiles)):
        tile = Tile(tiles_at, at)
        _note(seen[tile.column], tile)
        first, source = tile.first - origin, data_at + tile.offset
        if tile.first != previous:
            previous, low, high = tile.first, first // period, (first + tile.count - 1) // period
        for number in range(low, high + 1):
            start = max(number * period, first)
            count = min(number * period + run, first + tile.count) - start
            own = source + (start - first) * tile.size
            for row in range(0, count, LANES):  # and the next run, if the column's data go on
                prefetch(own + (period + row) * tile.size)
                lanes = load(own + row * tile.size, tile.size) if tile.size else repeat(0)
                lanes = lanes + tile.base
                lanes = float_bits(lanes, tile.float_size) if tile.float_size else lanes
                store(values + row * WORD, WORD, lanes)
            target = (
                out_at + tile.column * out.strides[0] + (number * (run - period) + start) * WORD
            )
            for row in range(count):
                words_at(target)[row] = words_at(values)[row]
