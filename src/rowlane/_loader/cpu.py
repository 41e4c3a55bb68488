"""A keyed permutation of `range(count)`, computed for any positions in constant memory.

A Feistel network permutes pairs (high, low), where `low` has half of the bits and `high` counts
just far enough. Almost no pair then lies past `count`; one that does is permuted again until it is
back inside, which keeps the whole a permutation.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from rowlane._native.kernel import inline, kernel
from rowlane._native.memory import Array

ROUNDS = 8
MIN_HALF_BITS = 6  # smaller halves do not mix well
TILE = 1024


@inline
def _mix(half: Any, key: Any) -> Any:
    """32 random-looking bits. Numba widens every step, and the casts keep it to 32-bit lanes."""
    mixed = np.uint32((half ^ key) * np.uint32(0x9E3779B1))
    mixed = np.uint32((mixed ^ (mixed >> np.uint32(15))) * np.uint32(0x85EBCA77))
    return mixed


@inline
def _two_rounds(high: Any, low: Any, keys: Any, highs: Any, low_bits: Any) -> tuple[Any, Any]:
    turn = np.uint32((np.uint64(_mix(low, keys[0])) * np.uint64(highs)) >> np.uint64(32))
    high = np.uint32(high + turn)
    high = min(high, np.uint32(high - highs))  # modulo `highs`
    return high, np.uint32(low ^ (_mix(high, keys[1]) >> np.uint32(32 - low_bits)))


@kernel
def permute(keys: Array, count: int, low_bits: int, first: int, out: Array) -> None:
    """`out[i]` becomes the image of `first + i`."""
    highs = np.uint32(max(((count - 1) >> low_bits) + 1, 1 << MIN_HALF_BITS))
    mask = (1 << low_bits) - 1
    high, low = np.empty(TILE, np.uint32), np.empty(TILE, np.uint32)
    for start in range(0, len(out), TILE):
        tile = out[start : start + TILE]
        for row in range(len(tile)):
            high[row], low[row] = (first + start + row) >> low_bits, (first + start + row) & mask
        for round_ in range(0, ROUNDS, 2):
            pair = keys[round_], keys[round_ + 1]
            for row in range(len(tile)):
                high[row], low[row] = _two_rounds(high[row], low[row], pair, highs, low_bits)
        greatest = 0
        for row in range(len(tile)):
            tile[row] = np.int64(high[row]) << low_bits | np.int64(low[row])
            greatest = max(greatest, tile[row])
        for row in range(len(tile) if greatest >= count else 0):
            while tile[row] >= count:
                for round_ in range(0, ROUNDS, 2):
                    pair = keys[round_], keys[round_ + 1]
                    high[row], low[row] = _two_rounds(high[row], low[row], pair, highs, low_bits)
                tile[row] = np.int64(high[row]) << low_bits | np.int64(low[row])
