"""What each run of a pass is to hold.

Making a run empties the processor's caches, after which Python is several times slower. So all that
can be worked out beforehand is, for many runs at a time.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rowlane._loader.orders.order import Order
from rowlane._loader.schedule import Schedule
from rowlane._system.memory import address

FIRST_RUNS, PLANNED_BATCHES = 8, 64


class Plan(NamedTuple):
    steps: range
    shares: list[tuple[int, int]]
    """This rank's ranges of positions in them."""
    sizes: list[int]
    rows: int
    ends: list[int]
    """The position after each step."""
    address: int
    """Of a `cpu.PLAN`, and then the shares. It is 0 if the host does not order the rows."""
    kept: object


def plans_of(order: Order | None, schedule: Schedule, steps: range, batches: int) -> Iterator[Plan]:
    """For runs of so many `batches`."""
    runs = max(1, PLANNED_BATCHES // batches)
    firsts = range(min(runs, FIRST_RUNS) * batches, len(steps), runs * batches)
    stretches = (steps[a:b] for a, b in itertools.pairwise([0, *firsts, len(steps)]))
    return itertools.chain.from_iterable(_plans(order, schedule, one, batches) for one in stretches)


def _plans(order: Order | None, schedule: Schedule, steps: range, batches: int) -> list[Plan]:
    runs = [steps[first : first + batches] for first in range(0, len(steps), batches)]
    shared_out, words, places, natives = list(map(schedule.shares, runs)), list[int](), [], []
    for shares, _ in shared_out:
        if order is None:
            break
        natives.append(native := order.native(shares[0][0], shares[-1][1]))
        places.append(8 * len(words))
        words += native.function, native.context, len(shares), *itertools.chain(*shares)
    table = np.array(words, np.int64)
    origin, kept = address(table), (table, natives)
    addresses = [origin + place for place in places] or [0] * len(runs)
    return [
        Plan(run, shares, sizes, sum(sizes), schedule.ends(run), at, kept)
        for run, (shares, sizes), at in zip(runs, shared_out, addresses, strict=True)
    ]
