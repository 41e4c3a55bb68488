"""Processes that share out one job. The plain kind is this process alone."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

from rowlane._queue.parallel import Steps, run_parts

Value = TypeVar("Value")


class Ranks:
    """Every rank must make the same exchanges, in the same order.

    Values are made of lists, dicts, numbers, strings, bytes, and flat NumPy and Arrow arrays. A
    tuple may arrive as a list.
    """

    rank = 0
    size = 1

    def exchange(self, values: Sequence[Value]) -> list[Value]:
        """Gives each rank its own of `values`, and returns what each has for this one."""
        return list(values)

    def check(self) -> None:
        """Raises if a rank has failed."""

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, by rank."""
        return self.exchange([value] * self.size)

    def others(self, value: Value) -> list[Value]:
        """As `gather`, without this rank's own."""
        return [one for rank, one in enumerate(self.gather(value)) if rank != self.rank]

    def join(self, results: Sequence[Value], own: range) -> list[Value]:
        """A result for every part, where each rank has filled in those of its own."""
        return [one for theirs in self.gather(results[own.start : own.stop]) for one in theirs]

    def barrier(self) -> None:
        self.gather(None)

    def shares(self, sizes: Sequence[int]) -> list[range]:
        """Each rank's parts: neighbours, of about the same total size."""
        starts = [0, *itertools.accumulate(sizes)]
        middles = [(start + stop) * self.size for start, stop in itertools.pairwise(starts)]
        cuts = [bisect.bisect_left(middles, 2 * starts[-1] * rank) for rank in range(self.size)]
        return [range(*pair) for pair in itertools.pairwise([*cuts, len(sizes)])]

    def run(self, work: Callable[[int], Steps], sizes: Sequence[int], *, label: str) -> range:
        """Runs `work(number)` for each of this rank's parts, and returns their numbers."""

        def checked(number: int) -> Steps:
            for amount in work(number):
                self.check()
                yield amount

        checked.__name__ = work.__name__  # as a trace shows it
        own = self.shares(sizes)[self.rank]
        total = sum(sizes[own.start : own.stop])
        # Ranks share a terminal, where several bars would garble each other.
        run_parts(checked, own, label=label if self.rank == 0 else None, total=total)
        return own


ALONE = Ranks()
