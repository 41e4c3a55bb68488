"""Training with Accelerate. The Loader shares rows between ranks itself, so it is not prepared.

    torchrun --standalone --nproc-per-node 2 examples/with_accelerate.py /tmp/run --steps 50
    torchrun --standalone --nproc-per-node 2 examples/with_accelerate.py /tmp/run

The second run goes on in mid-epoch. `accelerate launch` and plain `python` work as well.
"""

from pathlib import Path

import ratings
import torch
from accelerate import Accelerator

import rowlane as rl

BATCH_SIZE = 256


def train(accelerator: Accelerator, folder: Path, epochs: int, steps: int | None) -> None:
    rows = rl.distributed.pack(rl.open(ratings.write(folder)), ratings.FEATURES)
    model = ratings.Model(rows.features)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=20))
    loader = rl.Loader(rows, BATCH_SIZE, device=accelerator.device)
    accelerator.register_for_checkpointing(loader)
    if (checkpoint := folder / "checkpoint").exists():
        accelerator.load_state(checkpoint)
    step = 0
    for epoch in range(loader.state_dict()["epoch"], epochs):
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(ratings.log_loss(model, batch))
            optimizer.step()
            ratings.note_rows(folder, step := step + 1, batch)
            if step == steps:
                accelerator.save_state(checkpoint)
                return
        with torch.no_grad():
            loss = ratings.log_loss(model, rows.take(range(10_000), device=accelerator.device))
        accelerator.print(f"Epoch {epoch}: log loss {loss:.3f}")


if __name__ == "__main__":
    parser = ratings.parser(__doc__)
    parser.add_argument("--steps", type=int, help="save and stop after this many")
    options = parser.parse_args()
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    train(accelerator, options.folder, options.epochs, options.steps)
    accelerator.end_training()
