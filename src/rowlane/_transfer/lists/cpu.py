"""One pass each over a list of blocks.

A list is an int64 table whose rows are (start), (start, length) or (start, length, stride, count).
With one column, every block has the `common` length.
"""

from __future__ import annotations

from rowlane._compile.cpython import (
    integer_of,
    list_item,
    list_size,
    tuple_item,
    tuple_size,
    type_of,
)
from rowlane._compile.intrinsics import prefetch
from rowlane._compile.kernel import gil_kernel, inline, kernel
from rowlane._system.memory import Array
from rowlane._transfer.limits import MAX_OFFSET

ALL_GOOD = -1
BLOCKS_PER_RUN = 8  # with fewer, runs save too little to make up for slower indexing

_HEAD_START = 1024  # runs that a list may open with, before it is judged irregular
_OBJECTS_AHEAD, _ROWS_AHEAD = 32, 64


@inline
def run_at(table: Array, row: int, common: int) -> tuple[int, int, int, int]:
    """Any kind of row as (start, length, stride, count)."""
    if table.shape[1] == 4:
        return table[row, 0], table[row, 1], table[row, 2], table[row, 3]
    length = common if table.shape[1] == 1 else table[row, 1]
    return table[row, 0], length, length, 1


@inline
def _last_at_most(ascending: Array, value: int) -> int:
    """The position of the last entry that is not above `value`, or 0."""
    position, left = 0, len(ascending)
    while left > 1:
        half = left >> 1
        position += half if ascending[position + half] <= value else 0
        left -= half
    return position


@gil_kernel
def extremes(values: Array) -> tuple[int, int]:
    return extremes_of(values)


@inline
def extremes_of(values: Array) -> tuple[int, int]:
    low = high = values[0]
    for position in range(len(values)):
        low, high = min(low, values[position]), max(high, values[position])
    return low, high


@gil_kernel
def measure(table: Array) -> tuple[int, int, int, int, int, int]:
    return measures_of(table)


@inline
def measures_of(table: Array) -> tuple[int, int, int, int, int, int]:
    """The first bad row; then blocks, their total length, their bounds, and any common length."""
    blocks = total = high = longest = 0
    low = shortest = MAX_OFFSET
    for row in range(len(table)):
        start, length, stride, count = run_at(table, row, 0)
        # In floating point, which cannot wrap. The limit leaves room for its rounding.
        reach = float(start) + float(length) + float(stride) * (count - 1)
        size = float(total) + float(length) * count
        if (start | length | stride | count) < 0 or (
            max(reach, size, float(blocks) + count) > MAX_OFFSET
        ):
            return row, 0, 0, 0, 0, 0
        if count:
            blocks, total = blocks + count, total + length * count
            low, high = min(low, start), max(high, start + stride * (count - 1) + length)
            shortest, longest = min(shortest, length), max(longest, length)
    return ALL_GOOD, blocks, total, min(low, high), high, longest if shortest >= longest else -1


@gil_kernel
def find_runs(table: Array, common: int, runs: Array) -> int:
    """Fills `runs` with the evenly spaced stretches. Returns how many, or 0 if too many."""
    found = row = 0
    while row < len(table):
        if found == len(runs) or found > _HEAD_START + row // BLOCKS_PER_RUN:
            return 0
        start, length, stride, count = run_at(table, row, common)
        while row + count < len(table):
            following, its_length, _, _ = run_at(table, row + count, common)
            step = following - table[row + count - 1, 0]
            if its_length != length or step < 0 or (count > 1 and step != stride):
                break
            stride, count = step, count + 1
        runs[found, 0], runs[found, 1], runs[found, 2], runs[found, 3] = (
            start,
            length,
            stride,
            count,
        )
        found, row = found + 1, row + count
    return found


@kernel
def select(table: Array, firsts: Array, blocks: int, indices: Array, out: Array) -> bool:
    return select_of(table, firsts, blocks, indices, out)


@inline
def select_of(table: Array, firsts: Array, blocks: int, indices: Array, out: Array) -> bool:
    """Writes the chosen blocks to `out`, unless an index is negative or too large.

    For a table of runs, `firsts` has the number of each one's first block, and then `blocks`.
    """
    runs_per_block, last = len(table) / max(blocks, 1), len(indices) - 1
    for position in range(len(indices)):
        index = int(indices[position])
        if not 0 <= index < blocks:
            return False
        if table.shape[1] < 4:
            upcoming = int(indices[min(position + _ROWS_AHEAD, last)]) & 0xFFFF_FFFF
            prefetch(int(table.ctypes.data) + upcoming * table.strides[0])
            row, start = index, table[index, 0]
        else:
            row = min(int(index * runs_per_block), len(table) - 1)  # runs are often alike
            if not firsts[row] <= index < firsts[row + 1]:
                row = _last_at_most(firsts, index)
            start = table[row, 0] + (index - firsts[row]) * table[row, 2]
        out[position, 0] = start
        if out.shape[1] == 2:
            out[position, 1] = table[row, 1]
    return True


@gil_kernel
def first_outside(table: Array, common: int, unit: int, starts: Array, reaches: Array) -> int:
    return first_outside_of(table, common, unit, starts, reaches)


@inline
def first_outside_of(table: Array, common: int, unit: int, starts: Array, reaches: Array) -> int:
    """The start of the first block that lies in no single range.

    Ranges are sorted by `starts`, and `reaches` has the furthest end among those so far.
    """
    for row in range(len(table)):
        start, length, stride, count = run_at(table, row, common)
        start, length, stride = start * unit, length * unit, stride * unit
        while count > 0:
            nearest = _last_at_most(starts, start)
            room = reaches[nearest] - start - length
            if start < starts[nearest] or room < 0:
                return start
            inside = room // stride + 1 if count > 1 and stride else count
            start, count = start + inside * stride, count - inside
    return ALL_GOOD


@inline
def _take_starts(words: Array, width: int, second: int, last: int, starts: Array) -> int:
    differences = 0
    for row in range(len(starts)):
        starts[row] = words[width * row]
        differences |= (words[width * row + 1] ^ second) | (words[width * row + width - 1] ^ last)
    return differences


@kernel
def take_starts(words: Array, second: int, last: int, starts: Array) -> bool:
    """Copies the first of two or three columns. True if the others hold only these values."""
    if len(words) == 2 * len(starts):  # a constant width lets the loop be vectorised
        return _take_starts(words, 2, second, last, starts) == 0
    return _take_starts(words, 3, second, last, starts) == 0


@gil_kernel
def read_integers(items: int, int_type: int, out: Array) -> bool:
    """Fills `out` from a list of plain `int`s, or says that it is something else."""
    if list_size(items) != len(out):
        return False
    for position in range(len(out)):
        prefetch(list_item(items, min(position + _OBJECTS_AHEAD, len(out) - 1)))
        is_plain, out[position] = integer_of(list_item(items, position), int_type)
        if not is_plain:
            return False
    return True


@gil_kernel
def read_tuples(
    items: int, width: int, tuple_type: int, int_type: int, out: Array
) -> tuple[bool, bool]:
    """Fills `out` from a list of tuples of `width` that begin with plain `int`s of no sign.

    Returns whether it is such a list, and whether all tuples end in the same object.
    """
    if list_size(items) != len(out):
        return False, False
    previous, end_alike = 0, True
    for row in range(len(out)):
        prefetch(list_item(items, min(row + _OBJECTS_AHEAD, len(out) - 1)))
        item = list_item(items, row)
        if type_of(item) != tuple_type or tuple_size(item) != width:
            return False, False
        for column in range(out.shape[1]):
            number = tuple_item(item, column)
            if row and number == tuple_item(previous, column):
                out[row, column] = out[row - 1, column]
            else:
                is_plain, out[row, column] = integer_of(number, int_type)
                if not is_plain or out[row, column] < 0:
                    return False, False
        if row:
            end_alike &= tuple_item(item, width - 1) == tuple_item(previous, width - 1)
        previous = item
    return True, end_alike
