"""CPU kernels of the loader: the permutation, and the loop that fills a ring of batches."""

from __future__ import annotations

from typing import Any

import numpy as np

from rowlane._compile.intrinsics import (
    call_program,
    clock,
    compare_and_swap,
    load_acquire,
    sleep_microseconds,
    store_release,
    yield_core,
)
from rowlane._compile.kernel import inline, kernel
from rowlane._system.memory import Array

ROUNDS = 6
MIN_HALF_BITS = 6  # smaller halves do not mix well
TILE = 1024
BLOCK_BITS = 12

# The ring's counters, each on its own cache line. Those of its slots follow.
POSTED, CLAIMED, STOPPED, HURRIED, TRACED, FIRST_SLOT = range(0, 48, 8)
PLAN = np.dtype(
    [(name, np.int64) for name in ("program", "tables", "records", "run_rows", "count", "low_bits")]
    + [("keys", np.uint32, ROUNDS)]
)
LOG_ENTRY = np.dtype(
    [
        (name, np.int64)
        for name in ("run", "rows", "maker", "claimed", "ordered", "fetching", "made")
    ]
    + [(name, np.int64) for name in ("caller", "ready", "awaited", "delivered")]
)
"""While tracing: which threads made and awaited a run, and when. `run` counts from 1."""
AS_WORKER = -1
SPINS = 1 << 16  # some 30 microseconds, about the cost of sleeping and waking
HURRIED_YIELDS = 1 << 12  # while the caller outruns the ring, a sleep would be lost time
PATIENT_RUNS = 8  # the hurry is over when this many runs in a row were ready in time
MAX_SLEEP_MICROSECONDS, IDLE_MICROSECONDS = 2_000, 100_000


@inline
def _mix(half: Any, key: Any) -> Any:
    """32 random-looking bits. Numba widens every step, and the casts keep it to 32-bit lanes."""
    mixed = np.uint32((half ^ key) * np.uint32(0x9E3779B1))
    return np.uint32((mixed ^ (mixed >> np.uint32(15))) * np.uint32(0x85EBCA77))


@inline
def _two_rounds(high: Any, low: Any, keys: Any, highs: Any, mask: Any) -> tuple[Any, Any]:
    turn = np.uint32((np.uint64(_mix(low, keys[0])) * np.uint64(highs)) >> np.uint64(32))
    high = np.uint32(high + turn)
    high = min(high, np.uint32(high - highs))  # modulo `highs`
    mixed = _mix(high, keys[1])
    return high, np.uint32((low ^ mixed ^ (mixed >> np.uint32(16))) & mask)


@kernel
def permute(keys: Array, count: int, low_bits: int, first: int, out: Array) -> None:
    """`out[i]` becomes the image of `first + i` under a keyed permutation of `range(count)`.

    A Feistel network permutes pairs (high, low), where `low` has half of the bits and `high`
    counts just far enough. Almost no pair then lies past `count`. One that does is permuted again
    until it is back inside, which keeps the whole a permutation.
    """
    highs = np.uint32(max(((count - 1) >> low_bits) + 1, 1 << MIN_HALF_BITS))
    mask = np.uint32((1 << low_bits) - 1)
    high, low = np.empty(TILE, np.uint32), np.empty(TILE, np.uint32)
    for start in range(0, len(out), TILE):
        tile = out[start : start + TILE]
        for row in range(len(tile)):
            high[row], low[row] = (first + start + row) >> low_bits, (first + start + row) & mask
        for round_ in range(0, ROUNDS, 2):
            pair = keys[round_], keys[round_ + 1]
            for row in range(len(tile)):
                high[row], low[row] = _two_rounds(high[row], low[row], pair, highs, mask)
        greatest = 0
        for row in range(len(tile)):
            tile[row] = np.int64(high[row]) << low_bits | np.int64(low[row])
            greatest = max(greatest, tile[row])
        for row in range(len(tile) if greatest >= count else 0):
            while tile[row] >= count:
                for round_ in range(0, ROUNDS, 2):
                    pair = keys[round_], keys[round_ + 1]
                    high[row], low[row] = _two_rounds(high[row], low[row], pair, highs, mask)
                tile[row] = np.int64(high[row]) << low_bits | np.int64(low[row])


@kernel
def place_in_blocks(rows: Array, starts: Array, count: int) -> None:
    """Turns rows of a window, whose blocks begin at `starts`, into rows of a table of `count`."""
    for at in range(len(rows)):
        row = starts[np.uint64(rows[at] >> BLOCK_BITS)] + (rows[at] & (1 << BLOCK_BITS) - 1)
        rows[at] = row - count if row >= count else row


@inline
def _is_made(counters: Array, slots: int, run: int) -> bool:
    return load_acquire(counters, FIRST_SLOT + run % slots) == run


@inline
def _make(
    plan: Any, shares: Array, outputs: Array, indices: Array, entry: Any, is_traced: int
) -> None:
    rows = 0
    for share in range(len(shares)):
        first, size = shares[share, 0], shares[share, 1] - shares[share, 0]
        if plan["count"]:
            permute(plan["keys"], plan["count"], plan["low_bits"], first, indices[rows:][:size])
        rows += size
    ordered = clock() if is_traced else 0
    where = np.int64(indices.ctypes.data), rows, np.int64(outputs.ctypes.data)
    fetching = call_program(plan["program"], (plan["records"], plan["tables"], *where, is_traced))
    if is_traced:
        entry["rows"], entry["ordered"], entry["fetching"], entry["made"] = (
            rows,
            ordered,
            fetching,
            clock(),
        )


@kernel
def serve(
    plans: Array,
    counters: Array,
    shares: Array,
    outputs: Array,
    given: Array,
    log: Array,
    thread: int,
    posted: int,
    awaited: int,
) -> None:
    """Makes posted runs, until run `awaited` is made or, AS_WORKER, until none come for a while.

    Run n has slot `n % len(shares)`. There `shares` holds the ranges of its positions, and
    `outputs` the addresses of its arrays. If the plan has no permutation, `given` holds its rows.
    """
    plan, slots, is_worker = plans[0], len(shares), awaited == AS_WORKER
    waiting, traces_wait = log[awaited % len(log)], counters[TRACED] and not is_worker
    if traces_wait:
        waiting["caller"], waiting["awaited"], waiting["ready"] = thread, clock(), 0
        for run in range(awaited, posted):
            waiting["ready"] += _is_made(counters, slots, run)
    if not is_worker:
        store_release(counters, POSTED, posted)
        is_late = not _is_made(counters, slots, awaited)
        store_release(counters, HURRIED, PATIENT_RUNS if is_late else max(counters[HURRIED] - 1, 0))
    indices = np.empty(plan["run_rows"], np.int64)
    spins = slept = 0
    while is_worker or not _is_made(counters, slots, awaited):
        if is_worker and (load_acquire(counters, STOPPED) or slept > IDLE_MICROSECONDS):
            return
        run = load_acquire(counters, CLAIMED)
        if run >= load_acquire(counters, POSTED):
            spins += 1
            if spins <= SPINS:
                continue
            if spins < SPINS + HURRIED_YIELDS and load_acquire(counters, HURRIED):
                yield_core()
            else:
                nap = min(20 + slept // 4, MAX_SLEEP_MICROSECONDS)
                sleep_microseconds(np.uint32(nap))
                slept += nap
        elif compare_and_swap(counters, CLAIMED, run, run + 1):
            slot, entry, is_traced = (
                run % slots,
                log[run % len(log)],
                load_acquire(counters, TRACED),
            )
            if is_traced:
                entry["run"], entry["maker"], entry["claimed"] = run + 1, thread, clock()
            rows = indices if plan["count"] else given[slot]
            _make(plan, shares[slot], outputs[slot], rows, entry, is_traced)
            store_release(counters, FIRST_SLOT + slot, run)
            spins = slept = 0
    if traces_wait:
        waiting["delivered"] = clock()
