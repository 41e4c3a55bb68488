"""The two lists of a transfer, chosen or counted in one call that holds the GIL."""

from __future__ import annotations

import numpy as np

from rowlane._compile import cpython
from rowlane._compile.addresses import on_stack, stack_words, words_at
from rowlane._compile.cpython import Builtins, address_of, object_at, type_of
from rowlane._compile.heap import array_at
from rowlane._compile.kernel import gil_kernel, inline
from rowlane._compile.matrices import matrix_at
from rowlane._compile.records import Record
from rowlane._system.memory import Array
from rowlane._torch.objects import SIGNED, copy_as_words, dense, is_special, new_like
from rowlane._transfer.lists.cpu import run_at, select_of
from rowlane._transfer.shortcut.cpu import MAX_BLOCKS


class Prepared(Record):
    """`Blocks`."""

    builtins: Builtins
    known_types: int
    table: int
    """The array as an object."""
    firsts: int
    count: int
    columns: int
    """Of a table that is chosen from it: the starts, and the lengths if they vary."""


@inline
def _count_of(prepared: Prepared, indices: int) -> int:
    """Or 0, unless they are a list or a flat array of signed integers."""
    if type_of(indices) == prepared.builtins.list_type:
        return cpython.list_size(indices)
    if is_special(indices, prepared.known_types):
        return 0
    view = dense(indices, prepared.known_types)
    is_plain = view.size > 0 and view.rank == 1 and view.family == SIGNED and view.item_size >= 4
    return words_at(view.shape)[0] if is_plain else 0


@inline
def _copy_indices(prepared: Prepared, indices: int, count: int, to: int) -> None:
    if type_of(indices) == prepared.builtins.list_type:
        for position in range(count):
            item = cpython.list_item(indices, position)
            is_plain, index = cpython.integer_of(item, prepared.builtins.int_type)
            words_at(to)[position] = index if is_plain else -1
    else:
        copy_as_words(dense(indices, prepared.known_types), count, to)


@inline
def _chosen(prepared: Prepared, indices: int, count: int) -> tuple[int, int]:
    """A new table, and its memory. Zeros unless there are `count` indices, all in range."""
    whole, shape = dense(prepared.table, prepared.known_types), on_stack((count, prepared.columns))
    chosen, start = new_like(prepared.table, whole, 2, shape, prepared.known_types)
    if not chosen:
        return 0, 0
    rows, width = words_at(whole.shape)[0], words_at(whole.shape)[1]
    table = matrix_at(whole.start, rows, width)
    firsts = array_at(prepared.firsts, rows + 1 if width == 4 else 1, np.int64)
    if _count_of(prepared, indices) == count:
        places, out = stack_words(MAX_BLOCKS), matrix_at(start, count, prepared.columns)
        _copy_indices(prepared, indices, count, places)
        if select_of(table, firsts, prepared.count, array_at(places, count, np.int64), out):
            return chosen, start
    cpython.drop_reference(chosen)
    return 0, 0


@inline
def _lengths_agree(near: int, far: int, count: int) -> bool:
    is_same = True
    for row in range(count):
        is_same &= words_at(near)[2 * row + 1] == words_at(far)[2 * row + 1]
    return is_same


def choose(near: int, far: int, local_indices: object, remote_indices: object) -> object:
    """The two tables. None leaves it to `Blocks.select`, also to word an error."""
    ours, theirs = Prepared(near), Prepared(far)
    count = _count_of(ours, address_of(local_indices))
    if 0 < count <= MAX_BLOCKS:
        local, local_rows = _chosen(ours, address_of(local_indices), count)
        remote, remote_rows = _chosen(theirs, address_of(remote_indices), count)
        pair = 0
        if (
            local
            and remote
            and (ours.columns == 1 or _lengths_agree(local_rows, remote_rows, count))
        ):
            pair = cpython.new_tuple(2)
        if pair:
            cpython.set_tuple_item(pair, 0, local)
            cpython.set_tuple_item(pair, 1, remote)
            return object_at(pair)
        cpython.clear_error()
        cpython.drop_reference(local)
        cpython.drop_reference(remote)
    cpython.add_reference(ours.builtins.none)
    return object_at(ours.builtins.none)


@gil_kernel
def tally(near: Array, far: Array, common: int, merges: bool) -> tuple[int, int]:
    """The bytes and descriptors of two tables whose blocks pair up.

    If it `merges`, a pair that goes on where the last ended, on both sides, is no new descriptor.
    """
    nbytes = descriptors = far_row = far_start = far_stride = far_left = 0
    near_end = far_end = -1
    for near_row in range(len(near)):
        near_start, length, near_stride, count = run_at(near, near_row, common)
        for _ in range(count):
            while far_left == 0:
                far_start, _, far_stride, far_left = run_at(far, far_row, common)
                far_row += 1
            goes_on = near_start == near_end and far_start == far_end
            nbytes, descriptors = nbytes + length, descriptors + (0 if merges and goes_on else 1)
            near_end, far_end = near_start + length, far_start + length
            near_start, far_start = near_start + near_stride, far_start + far_stride
            far_left -= 1
    return nbytes, descriptors
