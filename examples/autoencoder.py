"""A sparse autoencoder on a language model's activations, from shards that grow between epochs.

    pip install transformers
    python examples/autoencoder.py /tmp/sae --epochs 4
    python examples/autoencoder.py /tmp/sae --epochs 6

Before each epoch, DistilGPT2 reads more of the manual that Python ships with, and its activations
become a new shard. Rows come straight from the shards, so there is no second copy. The second run
resumes the first.
"""

import argparse
import os
import pydoc_data.topics
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

import rowlane as rl

MODEL, LAYER = "distilbert/distilgpt2", 3
CONTEXT, CONTEXTS_A_SHARD, BATCH_SIZE = 128, 32, 256


def language_model() -> Callable[[int], torch.Tensor]:
    """A function that gives a shard's activations, with a row for each token."""
    from transformers import AutoModel, AutoTokenizer

    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", verbose=False)
    contexts = tokens.input_ids[0].unfold(0, CONTEXT, CONTEXT)
    contexts = contexts[torch.randperm(len(contexts), generator=torch.Generator().manual_seed(0))]
    model = AutoModel.from_pretrained(MODEL)
    model.h, model.ln_f = model.h[:LAYER], nn.Identity()

    @torch.no_grad()
    def activations(shard: int) -> torch.Tensor:
        some = torch.arange(shard * CONTEXTS_A_SHARD, (shard + 1) * CONTEXTS_A_SHARD)
        stream = model(contexts[some % len(contexts)]).last_hidden_state
        return stream[:, 1:].flatten(0, 1)  # a first token's are unlike all others

    return activations


class Autoencoder(nn.Module):
    """It rebuilds a row from the strongest few of many learned directions."""

    def __init__(self, width: int, latents: int = 2048, active: int = 32) -> None:
        super().__init__()
        directions = nn.functional.normalize(torch.randn(latents, width))
        self.encoder, self.centre = nn.Linear(width, latents), nn.Parameter(torch.zeros(width))
        self.decoder = nn.EmbeddingBag.from_pretrained(directions, freeze=False, mode="sum")
        self.encoder.weight.data, self.active = directions.clone(), active

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        strengths, chosen = self.encoder(rows - self.centre).topk(self.active)
        return self.decoder(chosen, per_sample_weights=strengths.relu()) + self.centre


def unexplained(model: Autoencoder, rows: torch.Tensor) -> torch.Tensor:
    """The share of the variance that the model misses."""
    rows = nn.functional.normalize(rows.float())
    return (model(rows) - rows).square().sum() / (rows - rows.mean(0)).square().sum()


def train(folder: Path, epochs: int, activations: Callable[[int], torch.Tensor]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    held_out, checkpoint = activations(-1), folder / "checkpoint.pt"
    model, state = Autoencoder(held_out.shape[1]), None
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    if checkpoint.exists():
        weights, moments, state = torch.load(checkpoint)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)

    for epoch in range(state["epoch"] if state else 0, epochs):
        # Another process could write these, since the glob sees only whole ones.
        save_file({"x": activations(epoch).bfloat16()}, folder / "draft")
        os.replace(folder / "draft", folder / f"{epoch:05}.safetensors")

        with rl.open(folder / "*.safetensors").in_place(["x"]) as rows:
            loader = rl.Loader(rows, BATCH_SIZE, device="cpu")
            if state:
                loader.load_state_dict(state)
            for batch in loader:  # bfloat16, as it was stored
                optimizer.zero_grad()
                unexplained(model, batch["x"]).backward()
                optimizer.step()
            state = loader.state_dict()

        torch.save((model.state_dict(), optimizer.state_dict(), state), folder / "draft")
        os.replace(folder / "draft", checkpoint)
        with torch.no_grad():
            explained = 1 - unexplained(model, held_out)
        print(f"Epoch {epoch}: {len(rows):,} rows. It explains {explained:.1%} of unseen ones.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="for the shards and the checkpoint")
    parser.add_argument("--epochs", type=int, default=4)
    options = parser.parse_args()
    train(options.folder, options.epochs, language_model())
