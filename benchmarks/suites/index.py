"""`scatter_add` and `gather` on float32 tensors, over counts, widths and kinds of indices."""

import contextlib
import itertools
import statistics
import timeit
from typing import NamedTuple

import numpy as np
import torch

import rowlane as rl
from benchmarks.results import Result, duration, fastest, ratio
from rowlane._bench.clicks import ZIPF_EXPONENT
from rowlane._bench.timing import take_turns

COUNTS, WIDTHS, KINDS = (64, 4096, 262_144), (1, 16, 128, 1024), ("unique", "zipf", "equal")
BETWEEN_COUNTS, BETWEEN_WIDTHS = (500, 30_000), (3, 40, 300)
MAX_BYTES, MIN_ROWS = 256 << 20, 50_000
TURN_SECONDS, ROUNDS = 0.005, 7


class Cell(NamedTuple):
    count: int
    width: int
    kind: str

    def __str__(self) -> str:
        return f"{self.count}x{self.width}.{self.kind}"


GRID = [Cell(*cell) for cell in itertools.product(COUNTS, WIDTHS, KINDS)]
BETWEEN = [Cell(*cell) for cell in itertools.product(BETWEEN_COUNTS, BETWEEN_WIDTHS, KINDS)]


def draw_indices(kind: str, count: int, rows: int) -> torch.Tensor:
    """Zipf's hot rows are scattered over the table."""
    rng = np.random.default_rng(0)
    ranks = np.arange(count) if kind == "unique" else np.zeros(count, np.int64)
    if kind == "zipf":
        odds = np.arange(1, rows + 1) ** -ZIPF_EXPONENT
        ranks = rng.choice(rows, count, p=odds / odds.sum())
    return torch.from_numpy(rng.permutation(rows)[ranks])


def random_rows(rows: int, *row_shape: int) -> torch.Tensor:
    """Small whole numbers, whose sums are exact in any order."""
    return torch.empty(rows, *row_shape).copy_(
        torch.randint(-4, 5, (rows, *row_shape), dtype=torch.int8)
    )


def operands(cell: Cell):
    """A table with twice as many rows as indices, where that fits. Width 1 has one dimension,
    because torch is fastest so."""
    most, row = MAX_BYTES // (4 * cell.width), (cell.width,) * (cell.width > 1)
    count, rows = min(cell.count, most), min(max(2 * cell.count, MIN_ROWS), most)
    return random_rows(rows, *row), draw_indices(cell.kind, count, rows), random_rows(count, *row)


def seconds_a_call(calls: dict, *, within: dict | None = None) -> dict[str, list[float]]:
    """Takes turns, each of as many calls as make it long enough to time.

    `within` has a context manager for the turns of some contenders.
    """
    repeats = {
        name: 1 + int(TURN_SECONDS / min(timeit.repeat(call, number=1, repeat=2)))
        for name, call in calls.items()
    }

    def turn(name):
        call = calls[name]
        with (within or {}).get(name, contextlib.nullcontext)():
            for _ in range(repeats[name]):
                call()

    seconds = take_turns({name: lambda name=name: turn(name) for name in calls}, ROUNDS)
    return {name: [one / repeats[name] for one in times] for name, times in seconds.items()}


def time_scatter_add(cell: Cell, table, indices, values):
    spread = indices.view(-1, *[1] * (table.ndim - 1)).expand_as(values)
    expected = table.clone().index_add_(0, indices, values)
    rl.scatter_add(table, indices, values)
    assert torch.equal(table, expected)
    peers = {
        "index_put": lambda: table.index_put_((indices,), values, accumulate=True),
        "index_add": lambda: table.index_add_(0, indices, values),
        "scatter_add": lambda: table.scatter_add_(0, spread, values),
    }
    seconds = seconds_a_call({"rowlane": lambda: rl.scatter_add(table, indices, values), **peers})
    ours, name = seconds["rowlane"], f"index.scatter_add.{cell}"
    yield ratio(f"{name}.against_index_put", seconds["index_put"], ours)
    yield ratio(f"{name}.against_best", fastest(seconds, peers), ours)
    yield duration(f"{name}.rowlane", ours, "us")


def time_gather(cell: Cell, table, indices, out):
    array, listed, out_array = table.numpy(), indices.numpy(), out.numpy()
    assert torch.equal(rl.gather(table, indices), table[indices])
    assert torch.equal(rl.gather(table, indices, out=out), table[indices])
    ways = {
        "gather": {
            "rowlane": lambda: rl.gather(table, indices),
            "take": lambda: array.take(listed, 0),
            "index_select": lambda: torch.index_select(table, 0, indices),
        },
        "gather_arrays": {
            "rowlane": lambda: rl.gather(array, listed),
            "take": lambda: array.take(listed, 0),
            "index_select": lambda: torch.index_select(table, 0, indices),
        },
        "gather_into": {
            "rowlane": lambda: rl.gather(table, indices, out=out),
            "take": lambda: array.take(listed, 0, out_array, "clip"),  # or it buffers `out`
            "index_select": lambda: torch.index_select(table, 0, indices, out=out),
        },
    }
    for way, calls in ways.items():
        seconds = seconds_a_call(calls)
        best = fastest(seconds, ["take", "index_select"])
        yield ratio(f"index.{way}.{cell}.against_best", best, seconds["rowlane"])


def summarise(results: dict[str, Result], label: str, cells: list[Cell]):
    def over(cells, call, peer="best"):
        return [results[f"index.{call}.{cell}.against_{peer}"].value for cell in cells]

    mean, fewest = statistics.geometric_mean, min(cell.count for cell in cells)
    small = [cell for cell in cells if cell.count == fewest]
    large = [cell for cell in cells if cell.count > fewest]
    figures = {
        "scatter_add.against_index_put": mean(over(cells, "scatter_add", "index_put")),
        "scatter_add.against_best": mean(over(cells, "scatter_add")),
        "scatter_add.small_sets": mean(over(small, "scatter_add")),
        "scatter_add.worst_of_the_rest": min(over(large, "scatter_add")),
        "gather.against_best": mean(over(cells, "gather")),
        "gather_arrays.against_best": mean(over(cells, "gather_arrays")),
        "gather_into.against_best": mean(over(cells, "gather_into")),
    }
    return [Result(f"index.{label}.{name}", value, "x") for name, value in figures.items()]


def run(preset):
    torch.manual_seed(0)
    results = {}
    for cell in GRID + BETWEEN:
        given = operands(cell)
        for result in (*time_scatter_add(cell, *given), *time_gather(cell, *given)):
            results[result.name] = result
            yield result
    yield from summarise(results, "grid", GRID)
    yield from summarise(results, "between", BETWEEN)
