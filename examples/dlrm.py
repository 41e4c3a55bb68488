"""Trains a DLRM-style model on a generated click log, with rowlane's embeddings and with torch's.

The model follows Naumov et al. (2019): a network for the counts, a table for each kind of id, and
the dot products of all their vectors. The log's labels are random, so this shows the time of a step
and that runs repeat exactly, not accuracy.
"""

import argparse
import statistics
import time

import numpy as np
import pyarrow as pa
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits as log_loss

import rowlane as rl
from rowlane._bench.clicks import clicks

WIDTH, BATCH_SIZE, COUNTS, KINDS_OF_ID, MEAN_HISTORY = 32, 4096, 13, 26, 40
FEATURES = {
    "counts": rl.stack("i*", dtype="float32", fill=0),
    "ids": rl.stack([rl.vocab(f"c{number}", min_count=2) for number in range(KINDS_OF_ID)]),
    "history": rl.ragged(rl.vocab("history", min_count=2)),
    "label": rl.column("label", dtype="float32"),
}


def click_log(rows: int) -> pa.Table:
    """Each row also gets a list of the items that its user has seen."""
    log, rng = clicks(rows), np.random.default_rng(0)
    offsets = np.append(0, rng.poisson(MEAN_HISTORY, rows).cumsum())
    items = rng.choice(log["c20"].to_numpy(), offsets[-1])
    return log.append_column("history", pa.LargeListArray.from_arrays(offsets, items))


class Model(nn.Module):
    def __init__(self, features: rl.Features, layers) -> None:
        """`layers` is `rl.nn` or `torch.nn`."""
        super().__init__()
        # All kinds of id share one table, each from its own first row, and so need one look-up.
        sizes = torch.tensor(features["ids"].sizes)
        self.register_buffer("first_rows", sizes.cumsum(0) - sizes)
        self.ids = layers.Embedding(int(sizes.sum()), WIDTH, sparse=True)
        self.history = layers.EmbeddingBag(
            features["history"].size, WIDTH, sparse=True, include_last_offset=True
        )
        for table in self.ids, self.history:
            nn.init.normal_(table.weight, std=0.05)
        self.bottom = nn.Sequential(nn.Linear(COUNTS, 64), nn.ReLU(), nn.Linear(64, WIDTH))
        vectors = KINDS_OF_ID + 2
        self.top = nn.Sequential(nn.Linear(WIDTH + vectors**2, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, batch: dict) -> torch.Tensor:
        counts = self.bottom(batch["counts"].log1p())
        history = self.history(*batch["history"])  # rowlane's would also take the Ragged itself
        ids = self.ids(batch["ids"] + self.first_rows)
        vectors = torch.cat([counts[:, None], history[:, None], ids], 1)
        return self.top(torch.cat([counts, (vectors @ vectors.mT).flatten(1)], 1))[:, 0]


class Training:
    def __init__(self, rows, layers) -> None:
        torch.manual_seed(0)
        self.model = Model(rows.features, layers)
        self.optimizer = torch.optim.Adagrad(self.model.parameters(), lr=0.01)
        self.batches = iter(rl.Loader(rows, BATCH_SIZE, device="cpu", drop_last=True))
        self.seconds, self.loss = [], None

    def step(self) -> None:
        start, batch = time.perf_counter(), next(self.batches)
        self.optimizer.zero_grad()
        loss = log_loss(self.model(batch), batch["label"])
        loss.backward()
        self.optimizer.step()
        self.loss = loss.item()
        self.seconds.append(time.perf_counter() - start)


def main(steps: int) -> None:
    torch.sparse.check_sparse_tensor_invariants.disable()  # the default, but Adagrad asks
    rows = rl.open(click_log(steps * BATCH_SIZE)).pack(FEATURES)
    runs = {
        "torch.nn": Training(rows, nn),
        "rl.nn": Training(rows, rl.nn),
        "rl.nn again": Training(rows, rl.nn),
    }
    for _ in range(steps):  # in turns, so that all meet the same machine
        for run in runs.values():
            run.step()
    for name, run in runs.items():
        milliseconds = 1000 * statistics.median(run.seconds)
        print(f"{name:12} {milliseconds:6.1f} ms a step, last log loss {run.loss:.5f}")
    weights = [runs[name].model.parameters() for name in ("rl.nn", "rl.nn again")]
    are_equal = all(map(torch.equal, *weights))
    print(f"The two runs' weights are {'the same, bit for bit' if are_equal else 'DIFFERENT'}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    main(parser.parse_args().steps)
