"""The backward pass of indexing, and `scatter_add`, against `index_put_` on a GPU.

ROWLANE_TEST_DEVICE names the GPU. With "cpu", ROWLANE_KERNELS=triton and TRITON_INTERPRET=1, a tiny
form runs in Triton's interpreter, whose times mean nothing.
"""

import contextlib
import itertools
import os
import statistics
import time

import torch

import rowlane as rl
from benchmarks.results import Result, duration, ratio
from benchmarks.suites.index import GRID, ROUNDS, TURN_SECONDS, WIDTHS, Cell, operands
from rowlane._bench.timing import take_turns

SMALL_SETS = [Cell(*cell, "unique") for cell in itertools.product((64, 512, 4096), WIDTHS)]
TINY = [Cell(16, 4, "unique")], [Cell(16, 1, "zipf"), Cell(4100, 2, "equal")]


def seconds_a_call(calls: dict, device, *, within: dict | None = None) -> dict[str, list[float]]:
    """By the host's clock, until the device is idle: small calls are bound by their launches."""

    def turn(name, repeats):
        with (within or {}).get(name, contextlib.nullcontext)():
            start = time.perf_counter()
            for _ in range(repeats):
                calls[name]()
            torch.get_device_module(device).synchronize(device)
            seconds[name].append((time.perf_counter() - start) / repeats)

    seconds = {name: [] for name in calls}
    for name in [*calls, *calls]:  # the first may compile
        turn(name, 1)
    repeats = {name: 1 + int(TURN_SECONDS / min(times)) for name, times in seconds.items()}
    take_turns({name: lambda name=name: turn(name, repeats[name]) for name in calls}, ROUNDS)
    return {name: times[-ROUNDS:] for name, times in seconds.items()}


def time_backward(cell: Cell, table, indices, gradient):
    """Each side makes the table's gradient from nothing, so each also fills it with zeros."""
    x = table.requires_grad_()
    ours, theirs = rl.nn.index(x, indices), x[indices]
    calls = {
        "rowlane": lambda: torch.ops.rowlane.index_gradient.default(gradient, indices, 0, len(x)),
        "index_put": lambda: gradient.new_zeros(x.shape).index_put_((indices,), gradient, True),
        "rowlane_pass": lambda: torch.autograd.grad(ours, x, gradient, retain_graph=True)[0],
        "torch_pass": lambda: torch.autograd.grad(theirs, x, gradient, retain_graph=True)[0],
    }
    expected = calls["index_put"]()
    assert all(torch.equal(call(), expected) for call in calls.values())
    seconds, name = seconds_a_call(calls, x.device), f"gpu_index.backward.{cell}"
    yield ratio(f"{name}.against_index_put", seconds["index_put"], seconds["rowlane"])
    yield ratio(f"{name}.with_autograd", seconds["torch_pass"], seconds["rowlane_pass"])
    yield duration(f"{name}.rowlane", seconds["rowlane"], "us")


def time_scatter_add(cell: Cell, table, indices, values):
    """`rl.scatter_add` synchronises to check its indices. Both others assert on the device."""

    def index_put():
        table.index_put_((indices,), values, accumulate=True)

    expected = table.clone().index_add_(0, indices, values, alpha=2)
    rl.scatter_add(table, indices, values)
    with rl.nn.accelerate():
        index_put()
    assert torch.equal(table, expected)
    calls = {"index_put": index_put, "accelerated": index_put}
    calls["rowlane"] = lambda: rl.scatter_add(table, indices, values)
    seconds = seconds_a_call(calls, table.device, within={"accelerated": rl.nn.accelerate})
    name = f"gpu_index.scatter_add.{cell}"
    yield ratio(f"{name}.against_index_put", seconds["index_put"], seconds["rowlane"])
    yield ratio(f"{name}.accelerated", seconds["index_put"], seconds["accelerated"])
    yield duration(f"{name}.rowlane", seconds["rowlane"], "us")


def run(preset):
    device = torch.device(os.environ.get("ROWLANE_TEST_DEVICE", "cuda"))
    small_sets, grid = TINY if device.type == "cpu" else (SMALL_SETS, GRID)
    torch.manual_seed(0)
    for label, measure, cells in [
        ("backward", time_backward, small_sets),
        ("scatter_add", time_scatter_add, grid),
    ]:
        ratios = {}
        for cell in cells:
            for result in measure(cell, *(one.to(device) for one in operands(cell))):
                yield result
                if result.kind == "ratio":
                    ratios.setdefault(result.name.rpartition(".")[2], []).append(result.value)
        for peer, values in ratios.items():
            yield Result(f"gpu_index.{label}.{peer}", statistics.geometric_mean(values), "x")
            yield Result(f"gpu_index.{label}.{peer}.worst", min(values), "x")
