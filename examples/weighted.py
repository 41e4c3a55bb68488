"""Draws a rare class as often as a common one, through the Loader's `order`.

`order` depends on the epoch alone, so the draws are the same on every rank and after a resume.
"""

import numpy as np

import rowlane as rl

ROWS, DRAWS_AN_EPOCH = 100_000, 20_000


def main() -> None:
    rng = np.random.default_rng(0)
    dataset = rl.open({"amount": rng.lognormal(3, 1, ROWS), "fraud": rng.random(ROWS) < 0.01})
    rows = dataset.pack(["amount", "fraud"])

    classes = dataset.read({"class": rl.column("fraud", dtype="int64")})["class"]
    weights = 1 / np.bincount(classes)[classes]

    def balanced(epoch: int) -> np.ndarray:
        return np.random.default_rng(epoch).choice(ROWS, DRAWS_AN_EPOCH, p=weights / weights.sum())

    for name, order in (("Shuffled", None), ("Weighted", balanced)):
        fraud = np.concatenate([batch["fraud"] for batch in rl.Loader(rows, 512, order=order)])
        print(f"{name}: {fraud.mean():.0%} of an epoch's {len(fraud):,} rows are fraud.")


if __name__ == "__main__":
    main()
