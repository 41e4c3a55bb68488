"""Predicts the next item from a user's history, with sampled negatives.

Histories and targets share one vocabulary, and so one embedding table. The sessions are generated:
each stays mostly within one genre.
"""

import numpy as np
import pyarrow as pa
import torch
from torch import nn

import rowlane as rl

SESSIONS, GENRES, ITEMS_A_GENRE, NEGATIVES, WIDTH, EPOCHS = 20_000, 50, 20, 20, 16, 2
FEATURES = {
    "history": rl.ragged(rl.vocab("seen", shared="items"), max_len=20, keep="last"),
    "target": rl.vocab("next", shared="items"),
}


def sessions() -> pa.Table:
    rng = np.random.default_rng(0)
    genres, lengths = rng.integers(GENRES, size=SESSIONS), rng.geometric(1 / 8, SESSIONS)

    def items_of(wanted: np.ndarray) -> pa.Array:
        strays = rng.random(len(wanted)) < 0.1
        actual = np.where(strays, rng.integers(GENRES, size=len(wanted)), wanted)
        numbers = actual * ITEMS_A_GENRE + rng.integers(ITEMS_A_GENRE, size=len(wanted))
        return pa.array(numbers).cast(pa.string())

    offsets = np.append(0, lengths.cumsum())
    seen = pa.LargeListArray.from_arrays(offsets, items_of(genres.repeat(lengths)))
    return pa.table({"seen": seen, "next": items_of(genres)})


def main() -> None:
    training, validation = rl.open(sessions()).split([0.9, 0.1])
    rows = training.pack(FEATURES)
    size = rows.features["target"].size

    def add_negatives(batch: dict, rng: np.random.Generator) -> dict:
        """This runs during prefetch, and draws the same again after a resume."""
        negatives = rng.integers(2, size, (len(batch["target"]), NEGATIVES))  # 0 and 1 are reserved
        candidates = torch.cat([batch["target"][:, None], torch.from_numpy(negatives)], 1)
        return batch | {"candidates": candidates}

    torch.manual_seed(0)
    items = rl.nn.EmbeddingBag(size, WIDTH, mode="mean")
    nn.init.normal_(items.weight, std=0.1)
    optimizer = torch.optim.Adam(items.parameters(), lr=0.03)
    loader = rl.Loader(rows, 256, transform=add_negatives, device="cpu")
    for _ in range(EPOCHS):
        for batch in loader:
            optimizer.zero_grad()
            candidates = rl.nn.index(items.weight, batch["candidates"])
            scores = (candidates @ items(batch["history"])[:, :, None])[:, :, 0]
            (-scores.log_softmax(1)[:, 0].mean()).backward()
            optimizer.step()

    batch = validation.read(rows.features, device="cpu")
    best = (items(batch["history"]) @ items.weight.T).topk(ITEMS_A_GENRE).indices
    hits = (best == batch["target"][:, None]).any(1).float().mean()
    chance = ITEMS_A_GENRE / size
    print(
        f"The next item is among the top {ITEMS_A_GENRE}: {hits:.0%}, and by chance {chance:.0%}."
    )


if __name__ == "__main__":
    main()
