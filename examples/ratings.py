"""What the training examples share: generated ratings, a small model, and their options."""

import argparse
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from filelock import FileLock
from torch import nn

import rowlane as rl

DAYS, ROWS_A_DAY, USERS, MOVIES = 4, 10_000, 200, 100
FEATURES = {
    "user": rl.vocab("user"),
    "movie": rl.vocab("movie"),
    "liked": rl.column("liked", dtype="float32"),
    "row": rl.row_index(),
}


def write(folder: Path) -> Path:
    """A Parquet file for each day, unless they are there. Any number of ranks may call it."""
    files = folder / "ratings"
    files.mkdir(parents=True, exist_ok=True)
    tastes = np.random.default_rng(0).normal(0, 2, USERS + MOVIES)
    for day in range(DAYS):
        rng = np.random.default_rng([1, day])
        users, movies = rng.integers([[USERS], [MOVIES]], size=(2, ROWS_A_DAY))
        liked = tastes[users] + tastes[USERS + movies] + rng.logistic(size=ROWS_A_DAY) > 0
        table = pa.table({"user": users, "movie": [f"movie {n}" for n in movies], "liked": liked})
        with FileLock(files / ".lock"):
            if not (files / f"{day}.parquet").exists():
                pq.write_table(table, files / ".draft")
                (files / ".draft").rename(files / f"{day}.parquet")
    return files


class Model(nn.Module):
    """How easily each user is pleased, and how well each movie pleases."""

    def __init__(self, features: rl.Features) -> None:
        super().__init__()
        self.users = nn.Parameter(torch.zeros(features["user"].size))
        self.movies = nn.Parameter(torch.zeros(features["movie"].size))

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.users[batch["user"]] + self.movies[batch["movie"]]


def log_loss(model: nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    return nn.functional.binary_cross_entropy_with_logits(model(batch), batch["liked"])


def parser(description: str) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.formatter_class = argparse.RawDescriptionHelpFormatter
    options.add_argument("folder", type=Path, help="for the data and the checkpoints")
    options.add_argument("--epochs", type=int, default=3)
    return options


def note_rows(folder: Path, step: int, batch: dict[str, torch.Tensor]) -> None:
    """Appends a line of the step and its rows to this rank's journal, to check a resume with."""
    with open(folder / f"rows.{os.environ.get('RANK', 0)}.txt", "a") as journal:
        journal.write(f"{step} {' '.join(map(str, batch['row'].tolist()))}\n")
