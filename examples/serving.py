"""Serves a model from two files, its weights and its fitted features, without the training data.

    python examples/serving.py train /tmp/model
    echo '[{"user": 7, "movie": "movie 3"}]' | python examples/serving.py serve /tmp/model

Each line of input is a list of requests, and gets a line of probabilities.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import ratings
import torch

import rowlane as rl

INPUTS = "user", "movie"


def train(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        rows = rl.open(ratings.write(Path(scratch))).pack(
            ratings.FEATURES, path=Path(scratch, "rows")
        )
    model = ratings.Model(rows.features)
    optimizer = torch.optim.SGD(model.parameters(), lr=20)
    for batch in rl.Loader(rows, 256, device="cpu"):
        optimizer.zero_grad()
        ratings.log_loss(model, batch).backward()
        optimizer.step()
    folder.mkdir(parents=True, exist_ok=True)
    rows.features.save(folder / "features.rowlane")
    torch.save(model.state_dict(), folder / "weights.pt")


@torch.inference_mode()
def serve(folder: Path) -> None:
    features = rl.Features.load(folder / "features.rowlane")
    model = ratings.Model(features)
    model.load_state_dict(torch.load(folder / "weights.pt"))
    inputs = {name: features[name] for name in INPUTS}  # a request has no label
    for line in sys.stdin:
        requests = json.loads(line)
        # A value that training never saw gets the id 1, and a missing one 0.
        table = pa.table({name: [one.get(name) for one in requests] for name in INPUTS})
        batch = rl.open(table).read(inputs, device="cpu")
        print(json.dumps(model(batch).sigmoid().tolist()), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("command", choices=["train", "serve"])
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    {"train": train, "serve": serve}[options.command](options.folder)
