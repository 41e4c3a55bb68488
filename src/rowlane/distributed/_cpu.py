"""Kernels that find runs of records among the ranks' shards."""

from __future__ import annotations

import numpy as np

from rowlane._compile.kernel import kernel
from rowlane._system.memory import Array

SHARD = np.dtype([("first", "i8"), ("stop", "i8"), ("address", "i8"), ("is_remote", "i8")])
"""A rank's records. The address of a remote shard is 0, so what is added to it is an offset."""
SHARE = np.dtype([("runs", "i8"), ("bytes", "i8")])
"""What one take needs of a shard."""


@kernel
def locate(
    starts: Array,
    size: int,
    shards: Array,
    guide: Array,
    shift: int,
    owners: Array,
    addresses: Array,
) -> None:
    """The shard of each start, and its address there. The last shard takes what lies beyond.

    `guide` names the shard of every `2**shift`-th record, so the search seldom takes a step.
    """
    last = np.uint64(len(shards) - 1)
    for row in range(len(starts)):
        start = starts[row]
        owner = np.uint64(guide[np.uint64(start >> shift)])
        while start >= shards[owner].stop and owner < last:
            owner += np.uint64(1)
        shard = shards[owner]
        owners[row], addresses[row] = owner, shard.address + (start - shard.first) * size


@kernel
def tally(owners: Array, sizes: Array, shares: Array) -> None:
    for row in range(len(owners)):
        share = shares[owners[row]]
        share.runs += 1
        share.bytes += sizes[row]


@kernel
def stage_remote(
    owners: Array, sizes: Array, shards: Array, cursors: Array, addresses: Array, wanted: Array
) -> None:
    """Lists each run's (offset, size) by shard, and points the remote ones to where they will land.

    For each shard, `cursors` holds its next row of `wanted` and its next address to land at.
    """
    for row in range(len(owners)):
        owner, size, address = owners[row], sizes[row], addresses[row]
        cursor = cursors[owner]
        slot, landing = np.uint64(cursor.runs), cursor.bytes
        wanted[slot, 0], wanted[slot, 1] = address, size
        addresses[row] = address + (landing - address) * shards[owner].is_remote
        cursor.runs, cursor.bytes = cursor.runs + 1, landing + size
