import numpy as np
from support import numbered

import rowlane as rl
from rowlane._loader.orders.shuffled import Shuffled
from rowlane._stores.rows import Rows
from rowlane._stores.store import Store

ROWS, RANKS, BATCH_SIZE = 2**32 + 2**30 + 17, 64, 4096


class Indices(Store):
    """Any number of rows without their data: each holds its own index."""

    def __init__(self):
        super().__init__(numbered(1).features, ROWS, 0, {})

    def fill(self, indices, outputs):
        outputs.arrays["i"][:] = indices


def test_64_ranks_finish_an_epoch_of_over_2_to_the_32_rows():
    rows, start, batches = Rows(Indices()), ROWS - 4 * RANKS * BATCH_SIZE + 1000, []
    for rank in range(RANKS):
        loader = rl.Loader(rows, BATCH_SIZE, rank=rank, world_size=RANKS)
        assert len(loader) == 20_481
        loader.load_state_dict(loader.state_dict() | {"position": start})
        batches.append([batch["i"] for batch in loader])
        assert (loader.state_dict()["epoch"], loader.state_dict()["position"]) == (1, 0)
    seen = np.concatenate([batch for step in zip(*batches, strict=True) for batch in step])
    np.testing.assert_array_equal(seen, Shuffled(ROWS, 0, 0).rows(start, ROWS))
    assert np.diff(np.sort(seen)).min() > 0
    by_shard = np.bincount(seen * RANKS // ROWS)
    assert len(by_shard) == RANKS
    assert np.abs(by_shard / by_shard.mean() - 1).max() < 0.04  # five standard deviations
