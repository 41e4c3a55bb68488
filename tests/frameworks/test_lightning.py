"""Lightning's combined loaders, through checkpoints from all parts of an epoch."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from loading import epoch
from recipes import run_recipe
from support import numbered, refused

import rowlane as rl

pytestmark = pytest.mark.filterwarnings(
    "ignore:Checkpoint directory",
    "ignore:The dirpath has changed",
    "ignore:.*LeafSpec",
    "ignore:GPU available",
)
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Noting(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.steps = torch.nn.Parameter(torch.zeros(())), []

    def training_step(self, batch):
        self.steps.append({name: one["i"].tolist() for name, one in batch.items() if one})
        return self.weight**2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(loaders, folder, checkpoint=None, callbacks=(), saving_to=None, **when):
    """The steps of three epochs. A first run leaves a checkpoint in `folder` after each."""
    when = when or {"every_n_train_steps": 1}
    saving_to = saving_to or (folder / "resumed" if checkpoint else folder)
    saving = ModelCheckpoint(
        saving_to, "{step}", save_top_k=-1, enable_version_counter=False, **when
    )
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=3, callbacks=[saving, *callbacks], **QUIET
    )
    path = checkpoint and folder / f"step={checkpoint}.ckpt"
    trainer.fit(model := Noting(), loaders, ckpt_path=path)
    return model.steps


def rows_of(steps, name):
    return [row for step in steps for row in step.get(name, [])]


@pytest.fixture(scope="module")
def recipes():
    return run_recipe("Lightning")


@pytest.fixture
def recipe(recipes):
    return recipes["train_dataloader"]


def test_a_short_loader_has_a_new_order_in_each_cycle_and_every_checkpoint_continues(
    recipe, tmp_path
):
    steps = fit(recipe(), tmp_path)
    assert rows_of(steps, "long") == epoch(0, 100) + epoch(1, 100) + epoch(2, 100)
    short = rows_of(steps, "short")
    cycles = {tuple(short[first : first + 14]) for first in range(0, len(short), 14)}
    assert [sorted(cycle) for cycle in cycles] == [list(range(14))] * 6
    for checkpoint in 1, 3, 6, 7, 8, 13, 14, 20:
        assert fit(recipe(), tmp_path, checkpoint) == steps[checkpoint:]


def test_a_checkpoint_that_follows_an_epoch_continues_the_cycles(recipe, tmp_path):
    steps = fit(recipe(), tmp_path, every_n_epochs=1)
    assert fit(recipe(), tmp_path, 7, every_n_epochs=1) == steps[7:]


@pytest.mark.parametrize(("mode", "long_rows"), [("min_size", 64), ("max_size", 100)])
def test_modes_that_cycle_nothing_take_plain_loaders(mode, long_rows, tmp_path):
    def loaders():
        both = {"long": rl.Loader(numbered(100), 16), "short": rl.Loader(numbered(14), 4)}
        return CombinedLoader(both, mode)

    steps = fit(loaders(), tmp_path)
    assert rows_of(steps, "short") == epoch(0, 14) + epoch(1, 14) + epoch(2, 14)
    assert rows_of(steps, "long") == [row for n in range(3) for row in epoch(n, 100)[:long_rows]]
    for checkpoint in range(1, 10):
        assert fit(loaders(), tmp_path, checkpoint) == steps[checkpoint:], checkpoint


def test_a_callback_keeps_the_place_in_a_run_that_began_at_a_last_batch(recipes, tmp_path):
    def run(checkpoint):
        loader = rl.Loader(numbered(16), 4)
        keep = recipes["KeepPlace"](loader)
        return fit({"a": loader}, tmp_path, checkpoint, [keep], tmp_path)

    steps = run(None)
    assert run(4) == steps[4:]
    assert run(5) == steps[5:]


def test_a_mixture_takes_a_new_length_only_after_an_epoch(recipes, tmp_path):
    def run(length, folder, checkpoint=None, **when):
        loader = rl.Loader(rl.mix({"a": numbered(14)}, length=length), 4)
        keep = recipes["KeepPlace"](loader)
        return rows_of(fit({"a": loader}, tmp_path / folder, checkpoint, [keep], **when), "a")

    rows = run(28, "steps")
    with refused(ValueError, "length=28"):
        run(40, "steps", 3)
    assert run(28, "epochs", every_n_epochs=1) == rows
    later = run(40, "epochs", 7, every_n_epochs=1)
    assert (len(later), later[:56]) == (80, rows[28:])


def test_only_a_checkpoint_that_follows_an_epoch_resumes_over_more_rows(tmp_path):
    fit({"all": rl.Loader(numbered(10), 4)}, tmp_path)
    with refused(ValueError, "within an epoch"):  # Lightning would cut the next one short
        fit({"all": rl.Loader(numbered(25), 4)}, tmp_path, 3)
    fit({"all": rl.Loader(numbered(10), 4)}, tmp_path, every_n_epochs=1)
    steps = fit({"all": rl.Loader(numbered(25), 4)}, tmp_path, 3, every_n_epochs=1)
    assert rows_of(steps, "all") == epoch(1, 25) + epoch(2, 25)
