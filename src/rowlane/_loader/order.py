"""The order of an epoch's rows. Checkpoints depend on it, so it can never change."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rowlane._loader import cpu
from rowlane._native.memory import Array

BLOCK_ROWS = 4096
WINDOW_BLOCKS = 256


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
    """Shuffles blocks, and then the rows within each window of blocks.

    Blocks begin at a different row in every epoch, and the one short block joins the last window.
    """
    whole_blocks = count // BLOCK_ROWS
    windows = max(1, -(-whole_blocks // WINDOW_BLOCKS))
    blocks = Permutation(whole_blocks, "blocks", seed, epoch)
    rotation = int.from_bytes(_digest(count, "rotation", seed, epoch), "little") % max(count, 1)

    def first_block(window: int) -> int:
        return window * whole_blocks // windows  # so that windows are of nearly one size

    def rows(start: int, stop: int) -> Array:
        pieces = [np.empty(0, np.int64)]
        while start < stop:
            window = min(
                ((start // BLOCK_ROWS + 1) * windows - 1) // max(whole_blocks, 1), windows - 1
            )
            low, high = first_block(window), first_block(window + 1)
            first, last = low * BLOCK_ROWS, count if window == windows - 1 else high * BLOCK_ROWS
            within = Permutation(last - first, "window", seed, epoch, window)
            slots, offsets = np.divmod(within(start - first, min(stop, last) - first), BLOCK_ROWS)
            members = np.append(blocks(low, high), whole_blocks)
            pieces.append((members[slots] * BLOCK_ROWS + offsets + rotation) % count)
            start = min(stop, last)
        return np.concatenate(pieces)

    return Order(count, rows)
