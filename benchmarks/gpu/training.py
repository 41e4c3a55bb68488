"""A small recommender's whole training step from host rows, against one batch on the device."""

import itertools
import statistics
import time

import torch
from torch import nn

import rowlane as rl
from benchmarks.gpu.devices import DEVICE, taking_turns
from benchmarks.gpu.figures import OURS, of_rounds
from benchmarks.gpu.rows import ClickLog

WIDTH, COUNTS, KINDS_OF_ID, MOST_BUCKETS = 16, 13, 26, 1 << 15


class Recommender(nn.Module):
    """After DLRM, in torch's own layers. No step waits for the device, which would hide a wait."""

    def __init__(self, buckets: int) -> None:
        super().__init__()
        self.buckets, self.ids = buckets, nn.Embedding(KINDS_OF_ID * buckets, WIDTH)
        nn.init.normal_(self.ids.weight, std=0.05)
        self.register_buffer("first_rows", torch.arange(KINDS_OF_ID) * buckets)
        self.bottom = nn.Sequential(nn.Linear(COUNTS, 64), nn.ReLU(), nn.Linear(64, WIDTH))
        products = (KINDS_OF_ID + 1) ** 2
        self.top = nn.Sequential(nn.Linear(WIDTH + products, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, batch: dict) -> torch.Tensor:
        counts = self.bottom(batch["dense"].log1p())
        ids = self.ids(batch["ids"] % self.buckets + self.first_rows)
        vectors = torch.cat([counts[:, None], ids], 1)
        logits = self.top(torch.cat([counts, (vectors @ vectors.mT).flatten(1)], 1))[:, 0]
        return nn.functional.binary_cross_entropy_with_logits(logits, batch["label"].float())


class Training:
    def __init__(self, batches, buckets: int) -> None:
        torch.manual_seed(0)
        self.model, self.batches = Recommender(buckets).to(DEVICE), batches
        self.waits: list[float] = []
        """For each turn, the seconds that the loop spent in `next`."""

    def steps(self, count: int):
        """Yields each batch once its step has been queued."""
        self.waits.append(0)
        parameters = list(self.model.parameters())
        for _ in range(count):
            start, batch = time.perf_counter(), next(self.batches)
            self.waits[-1] += time.perf_counter() - start
            gradients = torch.autograd.grad(self.model(batch), parameters)
            with torch.no_grad():
                torch._foreach_add_(parameters, gradients, alpha=-0.01)
            yield batch


def contest(name: str, log: ClickLog, size: int, sizes):
    """The Loader carries on from turn to turn, and from epoch to epoch."""
    loader = rl.Loader(log.rows, size, device=DEVICE, drop_last=True)
    steps, buckets = min(sizes.steps, len(loader)), min(MOST_BUCKETS, sizes.rows)
    one = {feature: values[:size].clone() for feature, values in log.shuffled.items()}
    runs = {
        OURS: Training(itertools.chain.from_iterable(itertools.repeat(loader)), buckets),
        "one batch": Training(itertools.repeat(one), buckets),
    }
    log.check(runs[OURS].steps(steps), steps * size)
    turns = {who: lambda run=run: all(run.steps(steps)) for who, run in runs.items()}
    seconds = taking_turns(turns, sizes.rounds)
    for run in runs.values():
        assert run.model(one) < 1, "the training has diverged"

    def a_step(times):
        return f"{statistics.median(times) / steps * 1e6:.0f}"

    note = ", ".join(f"{who} {a_step(times)}" for who, times in seconds.items())
    yield of_rounds(name, seconds["one batch"], seconds[OURS], f"us a step: {note}")
    waits = runs[OURS].waits[-sizes.rounds :]
    yield of_rounds(f"{name}.waited", waits, seconds[OURS], f"{a_step(waits)} us a step")


def measure(sizes):
    log = ClickLog(sizes.rows)
    for label, size in sizes.batches.items():
        yield from contest(f"training.{label}", log, size, sizes)
