"""The order of an epoch's rows. Checkpoints depend on it, so it can never change."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rowlane._loader import cpu
from rowlane._system.memory import Array

BLOCK_ROWS = 1 << cpu.BLOCK_BITS
WINDOW_BLOCKS = 256
STRIPE_BLOCKS = 128


class Order(NamedTuple):
    length: int
    rows: Callable[[int, int], Array]
    """The contiguous int64 row indices from one position to another."""


class Permutation:
    """A permutation of `range(count)`, named by a few integers. `count` is below 2**62."""

    def __init__(self, count: int, *name: object) -> None:
        self.count = count
        self.keys = np.frombuffer(_digest(count, *name), "<u4", cpu.ROUNDS).copy()
        self.low_bits = max(cpu.MIN_HALF_BITS, ((count - 1).bit_length() + 1) // 2)

    def __call__(self, start: int, stop: int) -> Array:
        out = np.empty(stop - start, np.int64)
        cpu.permute(self.keys, self.count, self.low_bits, start, out)
        return out


def _digest(*name: object) -> bytes:
    return hashlib.sha256(" ".join(map(str, name)).encode()).digest()


def in_sequence(start: int, stop: int) -> Array:
    return np.arange(start, stop, dtype=np.int64)


def sequential(count: int) -> Order:
    return Order(count, in_sequence)


def given(indices: Array) -> Order:
    return Order(len(indices), lambda start, stop: indices[start:stop])


def shuffled(count: int, seed: int, epoch: int) -> Order:
    return Order(count, Permutation(count, "rows", seed, epoch))


def block_shuffled(count: int, seed: int, epoch: int) -> Order:
    return Order(count, Windows(count, seed, epoch))


class Window(NamedTuple):
    positions: range
    starts: Array
    """The first row of each block. Rows count on from 0 after the last one."""
    within: Permutation


class Windows:
    """Shuffles the rows within each window of blocks, which come from all over the table.

    Adjacent blocks make a stripe, and the shuffled stripes make groups. A window takes one block
    from each stripe of a group, and the next window the block after it. So a block may be small,
    which keeps windows small, while the disk is read in long runs. Stripes begin at a different
    row in every epoch, and the rows that are left over join the last window.
    """

    def __init__(self, count: int, seed: int, epoch: int) -> None:
        self._count, self._name = count, (seed, epoch)
        blocks = count // BLOCK_ROWS
        self._depth = max(1, min(STRIPE_BLOCKS, -(-blocks // WINDOW_BLOCKS)))
        self._stripes = Permutation(blocks // self._depth, "stripes", seed, epoch)
        self._phases = Permutation(blocks // self._depth, "phases", seed, epoch)
        self._groups = max(1, -(-self._stripes.count // WINDOW_BLOCKS))
        rotation = int.from_bytes(_digest(count, "rotation", seed, epoch), "little")
        self._rotation = rotation % max(count, 1)
        self._latest = self[0]

    def __len__(self) -> int:
        return self._groups * self._depth

    def _members(self, group: int) -> range:
        """Groups are of nearly one size."""
        stripes = self._stripes.count
        return range(group * stripes // self._groups, (group + 1) * stripes // self._groups)

    def number_at(self, position: int) -> int:
        block, stripes = position // BLOCK_ROWS, self._stripes.count
        if block >= stripes * self._depth:
            return len(self) - 1
        group = ((block // self._depth + 1) * self._groups - 1) // stripes
        members = self._members(group)
        return group * self._depth + (block - members.start * self._depth) // len(members)

    def __getitem__(self, number: int) -> Window:
        group, turn = divmod(number, self._depth)
        members, depth = self._members(group), self._depth
        # Each stripe begins at a block of its own, in case the data repeats with their period.
        turns = (turn + self._phases(members.start, members.stop)) % depth
        starts = (self._stripes(members.start, members.stop) * depth + turns) * BLOCK_ROWS
        first = (members.start * depth + turn * len(members)) * BLOCK_ROWS
        stop = first + len(members) * BLOCK_ROWS
        if number == len(self) - 1:
            starts, stop = np.append(starts, np.arange(stop, self._count, BLOCK_ROWS)), self._count
        within = Permutation(stop - first, "window", *self._name, number)
        return Window(range(first, stop), (starts + self._rotation) % max(self._count, 1), within)

    def ranges(self, number: int) -> Array:
        """The (start, stop) of each range of rows in a window."""
        positions, starts, _ = self[number]
        stops = starts + np.minimum(
            len(positions) - np.arange(len(starts)) * BLOCK_ROWS, BLOCK_ROWS
        )
        wrapped = [(0, stop - self._count) for stop in stops[stops > self._count]]
        return np.array([*zip(starts, np.minimum(stops, self._count), strict=True), *wrapped])

    def __call__(self, start: int, stop: int) -> Array:
        out, done = np.empty(stop - start, np.int64), start
        while done < stop:
            if done not in (window := self._latest).positions:
                window = self._latest = self[self.number_at(done)]
            positions, starts, within = window
            part = out[done - start : positions.stop - start]
            cpu.permute(within.keys, within.count, within.low_bits, done - positions.start, part)
            cpu.place_in_blocks(part, starts, self._count)
            done += len(part)
        return out
