"""From a caller's arguments to a transfer of rows or bytes, with the checks that need no owner."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np

from rowlane._errors import ArgumentError, ArgumentTypeError, RowIndexError
from rowlane._system.memory import Array
from rowlane._torch.tensors import row_indices
from rowlane._transfer.buffers import CallerBuffer
from rowlane._transfer.limits import MAX_REGIONS
from rowlane._transfer.lists.blocks import Blocks
from rowlane._transfer.lists.descriptors import blocks_of
from rowlane._transfer.lists.parse import integers
from rowlane._transfer.regions import checked_name
from rowlane._transfer.shortcut.ways import Shortcut
from rowlane._transfer.strided import StridedBytes, StridedRows
from rowlane._transfer.transfer import Buffers, Transfer

Listed = TypeVar("Listed", Array, Blocks)


@dataclass(frozen=True, slots=True)
class Move(Generic[Listed]):
    """What sets one of a peer's verbs apart. Its `transfer` copies the lists that it keeps."""

    verb: str
    is_write: bool
    remote_list: Callable[[object], Listed]
    local_list: Callable[[object], Listed]
    take_shortcut: Callable[[Shortcut, bool, Listed, object, Listed | None, object], int]
    transfer: Callable[[object, Listed, object, Listed | None, bool], Transfer]


def _positions(at: object) -> Array:
    return integers(at, "positions in `at`")


def _of_rows(
    named: object, indices: Array, given: object, at: Array | None, is_write: bool
) -> Transfer:
    role = "values" if is_write else "out"
    names, arrays = (named, given) if isinstance(named, list | tuple) else ([named], [given])
    is_scalar = getattr(arrays, "ndim", None) == 0
    if is_scalar or not isinstance(arrays, Collection) or len(arrays) != len(names):
        raise ArgumentTypeError(f"with {len(names)} names, {role} must be as many buffers")
    if not 0 < len(names) <= MAX_REGIONS:
        raise ArgumentError(f"a transfer takes 1 to {MAX_REGIONS:,} regions, not {len(names):,}")
    buffers = [CallerBuffer(one, role, is_written=not is_write, in_place=False) for one in arrays]
    chosen, sizes = indices.astype(np.int64), {one.rows for one in buffers}
    if at is None:
        local = Blocks.end_to_end(len(chosen))
        if wrong := sizes - {len(chosen)}:
            raise ArgumentError(f"{role} has {wrong.pop()} rows for {len(chosen)} indices")
    else:
        if len(at) != len(chosen):
            raise ArgumentError(f"there are {len(at)} positions in `at` for {len(chosen)} indices")
        if len(sizes) > 1 and (at < 0).any():
            raise ArgumentError("negative positions need buffers with equal numbers of rows")
        at = row_indices(at, min(sizes))
        local = Blocks(at[:, None], 1).compressed()
    regions = [checked_name(name) for name in names]
    if not all(buffer.is_contiguous for buffer in buffers):
        return Transfer(is_write, regions, _rows(chosen), StridedRows(buffers, at))
    return Transfer(is_write, regions, _rows(chosen), Buffers(buffers, local, in_rows=True))


def _rows(indices: Array) -> Blocks | Array:
    try:
        return Blocks(indices[:, None], 1).compressed()
    except ArgumentError:  # some count from the end, or are beyond any region
        return indices


def _of_bytes(
    name: object, remote: Blocks, array: object, at: Blocks | None, is_write: bool
) -> Transfer:
    role = "source" if is_write else "out"
    buffer = CallerBuffer(array, role, is_written=not is_write, in_place=False)
    local = Blocks.end_to_end(remote.total) if at is None else at
    if local.total != remote.total:
        raise ArgumentError(f"`at` covers {local.total} bytes, and the descriptors {remote.total}")
    if local.high > buffer.nbytes:
        kind = ArgumentError if at is None else RowIndexError
        raise kind(f"{role} has {buffer.nbytes} bytes, and the transfer needs {local.high}")
    if not buffer.is_contiguous:
        return Transfer(is_write, [checked_name(name)], remote, StridedBytes(buffer, local))
    return Transfer(is_write, [checked_name(name)], remote, Buffers([buffer], local, in_rows=False))


GATHER = Move("gather", False, integers, _positions, Shortcut.move_rows, _of_rows)
SCATTER = replace(GATHER, verb="scatter", is_write=True)
READ = Move("read", False, blocks_of, blocks_of, Shortcut.move_bytes, _of_bytes)
WRITE = replace(READ, verb="write", is_write=True)
