"""Data-parallel training that survives a kill, and resumes on any number of ranks.

    torchrun --standalone --nproc-per-node 2 examples/ddp.py /tmp/run    # kill it at any time
    torchrun --standalone --nproc-per-node 3 examples/ddp.py /tmp/run

Over both runs, counted from the checkpoint, each epoch has every row exactly once.
"""

import os
from pathlib import Path

import ratings
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import rowlane as rl

BATCH_SIZE, CHECKPOINT_STEPS = 256, 10


def save(path: Path, step: int, parts: dict) -> None:
    """The loader's state is the same on all ranks, so one of them saves it."""
    if dist.get_rank() == 0:
        states = {name: part.state_dict() for name, part in parts.items()}
        torch.save((step, states), path.with_suffix(".draft"))
        os.replace(path.with_suffix(".draft"), path)  # so that a kill leaves a whole checkpoint


def load(path: Path, parts: dict) -> int:
    if not path.exists():
        return 0
    step, states = torch.load(path)
    for name, part in parts.items():
        part.load_state_dict(states[name])
    if dist.get_rank() == 0:
        print(
            "Resumed after step {}, at epoch {epoch}, row {position:,}.".format(
                step, **states["loader"]
            )
        )
    return step


def train(rows, folder: Path, epochs: int) -> None:
    model = DistributedDataParallel(ratings.Model(rows.features))
    optimizer = torch.optim.SGD(model.parameters(), lr=20)
    loader = rl.Loader(rows, BATCH_SIZE, device="cpu")
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    step = load(folder / "checkpoint.pt", parts)
    for epoch in range(loader.state_dict()["epoch"], epochs):
        for batch in loader:
            optimizer.zero_grad()
            loss = ratings.log_loss(model, batch)
            ratings.note_rows(folder, step := step + 1, batch)
            loss.backward()
            optimizer.step()
            if step % CHECKPOINT_STEPS == 0:
                save(folder / "checkpoint.pt", step, parts)
        if dist.get_rank() == 0:
            loss = ratings.log_loss(model.module, rows.take(range(10_000), device="cpu"))
            print(f"Epoch {epoch}: log loss {loss:.3f}")


if __name__ == "__main__":
    parser = ratings.parser(__doc__)
    parser.add_argument("--placement", choices=["local", "sharded"], default="local")
    options = parser.parse_args()
    dist.init_process_group("gloo")
    dataset = rl.open(ratings.write(options.folder))
    with rl.distributed.pack(dataset, ratings.FEATURES, placement=options.placement) as rows:
        train(rows, options.folder, options.epochs)
    dist.destroy_process_group()
