"""Means and deviations from exact sums, to which the order of the values makes no difference."""

from __future__ import annotations

import math
import threading

import numpy as np

from rowlane._compile.hashing import high_product
from rowlane._compile.kernel import kernel
from rowlane._errors import DataError
from rowlane._features.statistics.scattered import SPECIAL, ScatteredSums
from rowlane._features.statistics.statistic import Statistic
from rowlane._queue.ranks import Ranks
from rowlane._system.memory import Array, frozen

VALUES_A_CALL = 1 << 21
"""The high part of a square has 42 bits, and the sum of so many still fits a word."""
MANY_COLUMNS, FEW_ROWS = 256, 2048
"""Python takes longer over each column of such a matrix than it does to scatter the values."""
UNIT_BITS = 1075
"""A float is its significand, times 2 to the power of its exponent field less this."""
_SUMS = np.dtype(
    [(name, np.uint64) for name in ("count", "low", "high", "square_low", "square_mid", "square")]
)
_ONE, _HALF, _LOW = np.uint64(1), np.uint64(32), np.uint64(2**32 - 1)
_FRACTION_BITS, _FRACTION, _EXPONENT = np.uint64(52), np.uint64(2**52 - 1), np.uint64(SPECIAL)
_INFINITY = np.uint64(SPECIAL << 53)  # without its sign


@kernel
def _add_up(bits: Array, table: Array) -> bool:
    """Sums significands and their squares by sign and exponent. Says if a value is infinite."""
    for at in range(len(bits)):
        place = bits[at] >> _FRACTION_BITS
        significand = bits[at] & _FRACTION | min(place & _EXPONENT, _ONE) << _FRACTION_BITS
        sums, square = table[place], significand * significand
        sums.count += _ONE
        sums.low += significand & _LOW
        sums.high += significand >> _HALF
        sums.square_low += square & _LOW
        sums.square_mid += square >> _HALF
        sums.square += high_product(significand, significand)
    has_infinity = False
    for at in range(len(bits)):
        has_infinity |= bits[at] << _ONE == _INFINITY
    return has_infinity


class Moments(Statistic):
    def __init__(self, width: int, label: str) -> None:
        self._sums, self._label = [[0, 0, 0] for _ in range(width)], label
        """For each column: the count, and the sums of the values and their squares in units."""
        self._lock = threading.Lock()
        self._scattered: ScatteredSums | None = None

    def add(self, values: Array, rows: range, lengths: Array | None) -> None:
        count, width = values.shape
        if width >= MANY_COLUMNS and count < FEW_ROWS:
            self.add_at(values.reshape(-1), np.tile(np.arange(width), count))
            return
        table = np.zeros(2 * (SPECIAL + 1), _SUMS)
        for first in range(0, len(values), VALUES_A_CALL):
            columns = frozen(values[first : first + VALUES_A_CALL].T).view(np.uint64)
            self._absorb([self._sums_of(column, table) for column in columns])

    def add_at(self, values: Array, columns: Array, repeats: Array | None = None) -> None:
        """Single values, each of which counts once or so many times. The columns must exist."""
        with self._lock:
            self._scattered = self._scattered or ScatteredSums(len(self._sums))
            if self._scattered.add(values, columns, repeats):
                raise self._infinite()

    def _infinite(self) -> DataError:
        return DataError(
            f"{self._label} has an infinite value, and so no mean. Bound it with rl.clip."
        )

    def _sums_of(self, bits: Array, table: Array) -> list[int]:
        if _add_up(bits, table):
            raise self._infinite()
        places, count, total, squares = np.flatnonzero(table["count"]), 0, 0, 0
        for place, sums in zip(places.tolist(), table[places].tolist(), strict=True):
            if (exponent := max(place & SPECIAL, 1)) != SPECIAL:
                own, low, high, square_low, square_mid, square = sums
                count += own
                total += (-1 if place > SPECIAL else 1) * (low + (high << 32)) << exponent
                squares += square_low + (square_mid << 32) + (square << 64) << 2 * exponent
        table[places] = 0
        return [count, total, squares]

    def _absorb(self, sums: list[list[int]]) -> None:
        with self._lock:
            pairs = zip(self._sums, sums, strict=True)
            self._sums = [[a + b for a, b in zip(*pair, strict=True)] for pair in pairs]

    def unite(self, ranks: Ranks) -> None:
        if self._scattered is not None:
            self._absorb(self._scattered.sums())
            self._scattered = None
        for theirs in ranks.others(self._sums):
            self._absorb(theirs)

    def means(self) -> list[float]:
        """0 for a column without values."""
        return [total / (max(count, 1) << UNIT_BITS) for count, total, _ in self._sums]

    def deviations(self) -> list[float]:
        """The population's."""
        return [
            math.isqrt(count * squares - total**2 << 128) / (max(count, 1) << UNIT_BITS + 64)
            for count, total, squares in self._sums
        ]
