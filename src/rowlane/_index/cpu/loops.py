"""The inner loops, generated in milliseconds for each type, and for each size of a short row.

The kernels that plan a call and share it out call these by address, and so are compiled only once.
Indices are int64 and count from the start. Strides and sizes are in bytes. Each loop keeps an index
within the table even after the check, because another thread may have changed it since.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from rowlane._compile.kernel import inline
from rowlane._compile.vector import CACHE_LINE, Compiled, Value
from rowlane._index.cpu.row_programs import NumberVector, RowProgram
from rowlane.trace._spans import stage

ANY_SIZE, LONGEST_FIXED = 0, 256
RUN = 16
"""This many equal indices in a row are added in registers, without a trip through memory each."""
ROWS_AHEAD, BYTES_AHEAD = 32, 4 << 10
TINY_ROW, NEAR_TABLE = 16, 2 << 20
"""Rows of at most these bytes are added in unrolled loops, which prefetch only a larger table."""
NEAR_SOURCE = 4 << 20
"""The same limit for copying rows of up to a cache line, where no row waits for an earlier one."""
_programs: list[Compiled] = []  # owns the code, also if two threads race to compile it


def _generated(generate: Callable[..., RowProgram]) -> Callable[..., int]:
    """Makes a function that generates a program into one that gives its address."""

    @functools.cache
    @functools.wraps(generate)
    def address(*arguments: object, **options: object) -> int:
        with stage("compile"):
            compiled = generate(*arguments, **options).compile()
        _programs.append(compiled)
        return compiled.address

    return address


@inline
def fixed_size(size: int) -> int:
    """Which loop serves rows of this size."""
    return size if size <= LONGEST_FIXED else ANY_SIZE


def _lead(code: RowProgram, size: Value) -> Value:
    """How many rows ahead to prefetch."""
    lead = code.integer(ROWS_AHEAD)
    for rows in 16, 8, 4, 2:
        lead = lead.replace(size.exceeds(BYTES_AHEAD // (2 * rows)), rows)
    return lead


@_generated
def copy_loop(fixed: int) -> RowProgram:
    """`out[at] = table[indices[at]]`. Stops and gives 1 at an index that is out of range."""
    code = RowProgram(9, "uint8")
    table, stride, rows, indices, count, out, out_stride, size, is_large = code.arguments
    lead, last_row = _lead(code, size), rows - 1

    def source(at: Value, stride: Value | int) -> Value:
        row = code.load(indices + at * 8)
        with code.rarely(row.exceeds(last_row)):
            code.leave(1)
        return table + row * stride

    def copy_rows(copy: Callable[[Value, Value, int], None]) -> None:
        with code.loop(0, count) as at:
            row, target = source(at, stride), out + at * out_stride
            ahead = table + code.load(indices + (at + lead).at_most(count - 1) * 8) * stride
            for offset, piece in code.pieces(fixed or size):
                code.prefetch_lines(ahead + offset, piece)
                copy(target + offset, row + offset, piece)
            code.prefetch(ahead + (fixed or size) - 1)

    # A result that outgrows the cache is better written around it, which saves reading it first.
    for unit in (unit for unit in (CACHE_LINE, 16) if fixed % unit == 0):
        is_aligned = ((out & (unit - 1)) + (size & (unit - 1))).equals(0)
        with code.case(is_large.exceeds(0) & is_aligned & out_stride.equals(size)):
            copy_rows(functools.partial(code.stream, unit=unit))
            code.fence()
    if 0 < fixed <= CACHE_LINE:
        is_near = code.integer(NEAR_SOURCE // fixed + 1).exceeds(rows)
        with code.case(stride.equals(fixed) & out_stride.equals(fixed) & is_near):
            for at in code.unrolled(count, 8):
                code.copy(out + at * fixed, source(at, fixed), fixed)
    copy_rows(code.copy)
    return code


@_generated
def add_loop(dtype: str, fixed: int, *, is_scaled: bool) -> RowProgram:
    """`table[indices[at]] += values[picks[at]] * scales[at]`, in order. `picks` may be 0."""
    code = RowProgram(11, dtype)
    table, stride, rows, indices, count, values, value_stride, size, *rest = code.arguments
    picks, scales, is_large = rest
    lead, last_row = _lead(code, size), rows - 1

    def target(at: Value, stride: Value | int = stride) -> Value:
        return table + code.load(indices + at * 8).at_most(last_row) * stride

    def add_piece(at: Value, row: Value, value: Value, piece: int) -> None:
        term = code.numbers(value, piece)
        term = term.scaled(code.load(scales + at * 8)) if is_scaled else term
        code.put(row, code.numbers(row, piece) + term)

    def add_rows(start: Value | int, stop: Value, is_picked: bool = False) -> None:
        def source(at: Value) -> Value:
            return values + (code.load(picks + at * 8) if is_picked else at) * value_stride

        with code.loop(start, stop) as at:
            later = (at + lead).at_most(count - 1)
            row, ahead, value, value_ahead = target(at), target(later), source(at), source(later)
            for offset, piece in code.pieces(fixed or size):
                code.prefetch_lines(ahead + offset, piece)
                if fixed == ANY_SIZE:  # short values, and those in the cache, come quickly enough
                    with code.when(is_large.exceeds(0)):
                        code.prefetch_lines(value_ahead + offset, piece)
                add_piece(at, row + offset, value + offset, piece)
            code.prefetch(ahead + size - 1)

    def add_compact_block(first: Value) -> None:
        with code.when(rows.exceeds(NEAR_TABLE // fixed)):
            later = (first + ROWS_AHEAD).at_most(count - RUN)
            for step in range(RUN):
                code.prefetch(table + code.load(indices + later * 8 + step * 8) * fixed)
        for at in (first + step for step in range(RUN)):
            row, value = target(at, fixed), values + at * fixed
            for offset, piece in code.pieces(fixed):
                add_piece(at, row + offset, value + offset, piece)

    def add_run(first: Value) -> None:
        row, value = target(first), values + first * value_stride
        for offset, piece in code.pieces(fixed):
            total = code.numbers(row + offset, piece)
            for step in range(RUN):
                total += code.numbers(value + value_stride * step + offset, piece)
            code.put(row + offset, total)

    def add_blocks(add_block: Callable[[Value], None]) -> None:
        with code.loop(0, count & -RUN, RUN) as first:
            is_run = code.all_equal(indices + first * 8, RUN)
            with code.when(is_run):
                add_run(first)
            with code.when(is_run.equals(0)):
                add_block(first)
        add_rows(count & -RUN, count)

    with code.case(picks.exceeds(0)):
        add_rows(0, count, is_picked=True)
    if fixed == ANY_SIZE or is_scaled:  # a long row has enough separate sums to hide the trip
        add_rows(0, count)
        return code
    if fixed <= TINY_ROW:
        with code.case(stride.equals(fixed) & value_stride.equals(fixed)):
            add_blocks(add_compact_block)
    add_blocks(lambda first: add_rows(first, first + RUN))
    return code


@_generated
def sum_loop(
    dtype: str, fixed: int, *, is_scaled: bool, is_mean: bool, is_onto_rows: bool
) -> RowProgram:
    """For each group, the sum of `source[picks[at]] * scales[at]` over its items, rounded once.

    Group `g` has the items from `bounds[g]` to `bounds[g + 1]`. Its sum replaces `target[g]`, or
    with `is_onto_rows` starts from `target[rows[g]]` and replaces that.
    """
    code = RowProgram(11, dtype)
    source, stride, source_rows, picks, scales, bounds, groups, *rest = code.arguments
    target, target_stride, rows, size = rest
    last = code.load(bounds + groups * 8) - 1

    def item(at: Value) -> Value:
        return source + code.load(picks + at * 8).at_most(source_rows - 1) * stride

    def step(offset: Value | int, piece: int, total: NumberVector, at: Value) -> NumberVector:
        code.prefetch_lines(item((at + ROWS_AHEAD // 2).at_most(last)) + offset, piece)
        numbers = code.numbers(item(at) + offset, piece)
        return total + (numbers.scaled(code.load(scales + at * 8)) if is_scaled else numbers)

    with code.loop(0, groups) as group:
        start, stop = code.load(bounds + group * 8), code.load(bounds + group * 8 + 8)
        row = target + (code.load(rows + group * 8) if is_onto_rows else group) * target_stride
        for offset, piece in code.pieces(fixed or size):
            first = code.numbers(row + offset, piece) if is_onto_rows else code.zeros(piece)
            total = code.fold(start, stop, first, functools.partial(step, offset, piece))
            if is_mean:
                total = total.divided((stop - start).replace(stop.equals(start), 1))
            code.put(row + offset, total)
    return code
