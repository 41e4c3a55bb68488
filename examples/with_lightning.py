"""Training with Lightning, which keeps the Loader's state in its own checkpoints.

    torchrun --standalone --nproc-per-node 2 examples/with_lightning.py /tmp/run --steps 50
    torchrun --standalone --nproc-per-node 2 examples/with_lightning.py /tmp/run

The second run goes on in mid-epoch. Plain `python` works as well.
"""

import os
from pathlib import Path

import lightning
import ratings
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import rowlane as rl

BATCH_SIZE, CHECKPOINT_STEPS = 256, 10


class Ratings(lightning.LightningDataModule):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder

    def setup(self, stage: str) -> None:
        """Lightning has made the process group by now, so the ranks can pack together."""
        training, validation = rl.open(ratings.write(self.folder)).split([0.9, 0.1])
        self.training = rl.distributed.pack(training, ratings.FEATURES)
        self.validation = rl.distributed.pack(validation, self.training.features)

    def train_dataloader(self) -> rl.Loader:
        return rl.Loader(self.training, BATCH_SIZE, device="cpu")

    def val_dataloader(self) -> rl.Loader:
        return rl.Loader(self.validation, BATCH_SIZE, shuffle=False, device="cpu")


class Recommender(lightning.LightningModule):
    def setup(self, stage: str) -> None:
        """The vocabularies' sizes are known once the data is packed."""
        self.model = ratings.Model(self.trainer.datamodule.training.features)

    def training_step(self, batch: dict) -> torch.Tensor:
        ratings.note_rows(self.trainer.datamodule.folder, self.global_step + 1, batch)
        return ratings.log_loss(self.model, batch)

    def validation_step(self, batch: dict) -> None:
        loss = ratings.log_loss(self.model, batch)
        self.log("loss", loss, batch_size=len(batch["liked"]), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=20)


if __name__ == "__main__":
    parser = ratings.parser(__doc__)
    parser.add_argument("--steps", type=int, default=-1, help="stop after this many in all")
    parser.add_argument("--batches", type=int, help="cut each epoch short after this many")
    options = parser.parse_args()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        max_epochs=options.epochs,
        max_steps=options.steps,
        limit_train_batches=options.batches,
        num_sanity_val_steps=2,
        callbacks=ModelCheckpoint(options.folder, every_n_train_steps=CHECKPOINT_STEPS),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    checkpoint = max(options.folder.glob("*.ckpt"), key=os.path.getmtime, default=None)
    trainer.fit(Recommender(), datamodule=Ratings(options.folder), ckpt_path=checkpoint)
    if trainer.is_global_zero and "loss" in trainer.callback_metrics:
        print(f"Validation log loss {trainer.callback_metrics['loss']:.3f}")
