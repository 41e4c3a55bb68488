"""The backward pass of indexing, and `scatter_add`, against `index_put_` on a GPU."""

import contextlib
import itertools
import statistics
import time

import torch

import rowlane as rl
from benchmarks.gpu.devices import DEVICE, IS_GPU, synchronize
from benchmarks.gpu.figures import Figure, of_rounds
from benchmarks.suites.index import GRID, TURN_SECONDS, WIDTHS, Cell, operands
from rowlane._bench.timing import take_turns

SMALL_SETS = [Cell(*cell, "unique") for cell in itertools.product((64, 512, 4096), WIDTHS)]
SETS = {"small_sets": SMALL_SETS, "grid": GRID}
INTERPRETED_SETS = {"small_sets": [Cell(16, 4, "unique")], "grid": [Cell(16, 1, "zipf")]}


def seconds_a_call(calls: dict, rounds: int, within: dict) -> dict[str, list[float]]:
    """By the host's clock, until the device is idle: small calls are bound by their launches."""

    def turn(name, repeats):
        with within.get(name, contextlib.nullcontext)():
            synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                calls[name]()
            synchronize()
            seconds[name].append((time.perf_counter() - start) / repeats)

    seconds = {name: [] for name in calls}
    for name in calls:
        turn(name, 1)
    repeats = {name: 1 + int(TURN_SECONDS / times[0]) for name, times in seconds.items()}
    take_turns({name: lambda name=name: turn(name, repeats[name]) for name in calls}, rounds)
    return {name: times[-rounds:] for name, times in seconds.items()}


def backward_calls(table, indices, gradient) -> dict:
    """Each side makes the table's gradient from nothing, so each also fills it with zeros."""
    x = table.detach().requires_grad_()
    ours, theirs = rl.nn.index(x, indices), x[indices]
    calls = {
        "backward": lambda: torch.ops.rowlane.index_gradient.default(gradient, indices, 0, len(x)),
        "zeros, index_put_": lambda: torch.zeros_like(table).index_put_((indices,), gradient, True),
        "autograd": lambda: torch.autograd.grad(ours, x, gradient, retain_graph=True)[0],
        "torch's autograd": lambda: torch.autograd.grad(theirs, x, gradient, retain_graph=True)[0],
    }
    expected = torch.zeros_like(table).index_add_(0, indices, gradient)
    for name, call in calls.items():
        assert torch.equal(call(), expected), name
    return calls


def adding_calls(table, indices, values) -> dict:
    """`rl.scatter_add` synchronises to check its indices. Both others assert on the device."""

    def index_put():
        table.index_put_((indices,), values, accumulate=True)

    expected = table.clone().index_add_(0, indices, values, alpha=3)
    rl.scatter_add(table, indices, values)
    index_put()
    with rl.nn.accelerate():
        index_put()
    assert torch.equal(table, expected)
    return {
        "scatter_add": lambda: rl.scatter_add(table, indices, values),
        "accelerated": index_put,
        "index_put_": index_put,
    }


CONTESTS = {
    backward_calls: {"backward": "zeros, index_put_", "autograd": "torch's autograd"},
    adding_calls: {"scatter_add": "index_put_", "accelerated": "index_put_"},
}
"""Each of our calls, with its peer."""


def over_cells(label: str, cells: list[Cell], make_calls, rounds: int):
    peers = CONTESTS[make_calls]
    ratios = {ours: {} for ours in peers}
    for cell in cells:
        calls = make_calls(*(one.to(DEVICE) for one in operands(cell)))
        seconds = seconds_a_call(calls, rounds, {"accelerated": rl.nn.accelerate})
        for ours, peer in peers.items():
            note = f"{statistics.median(seconds[ours]) * 1e6:.1f} us"
            figure = of_rounds(f"index.{ours}.{cell}", seconds[peer], seconds[ours], note)
            ratios[ours][cell] = figure.value
            yield figure
    for ours, by_cell in ratios.items():
        worst, mean = min(by_cell, key=by_cell.get), statistics.geometric_mean(by_cell.values())
        note = f"geometric mean of {len(cells)}; worst {by_cell[worst]:.2f}x, at {worst}"
        yield Figure(f"index.{ours}.{label}", mean, note)


def measure(sizes):
    torch.manual_seed(0)
    sets = SETS if IS_GPU else INTERPRETED_SETS
    for label, cells in sets.items():
        yield from over_cells(label, cells, backward_calls, sizes.rounds)
    yield from over_cells("grid", sets["grid"], adding_calls, sizes.rounds)
