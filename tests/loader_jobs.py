"""What runs on the ranks in the tests of the Loaders' agreement."""

import datetime
import itertools
import time
import warnings

import numpy as np
import torch.distributed as dist
from support import numbered, refused

import rowlane as rl
from benchmarks.launcher import join_group
from rowlane._loader import agreement


def drain(batches, steps=None):
    return [batch["i"].tolist() for batch in itertools.islice(batches, steps)]


def packed(values):
    return rl.open({"i": values}).pack(["i"])


def differ_in_turn():
    """Each difference is an error before the epoch's last batch. The ranks then carry on."""
    rank, rows, numbers = join_group(), numbered(40), np.arange(50_000)
    agreement.DIFFERENCE_SECONDS = 0.1
    later = rl.Loader(rows, 4)
    later.set_epoch(rank)
    resumed = rl.Loader(rows, 4)
    resumed.load_state_dict(resumed.state_dict() | {"epoch": 5, "position": 8 * rank})
    for message, loader in {
        "seed is [01] and [01]": rl.Loader(rows, 4, seed=rank),
        "rows is 4[01] and 4[01]": rl.Loader(numbered(40 + rank), 4),
        "differ in content": rl.Loader(packed(np.arange(40) + rank), 4),
        "content or sequence": rl.Loader(packed(numbers + rank * (numbers == 25_001)), 5000),
        "seeded with the epoch": rl.Loader(rows, 4, order=lambda _: np.roll(np.arange(40), rank)),
        "batch_size is [45] and [45]": rl.Loader(rows, 4 + rank),
        "shuffle is": rl.Loader(rows, 4, shuffle=bool(rank), seed=7),
        "epoch is [01] and [01]": later,
        "position is [08] and [08]": resumed,
    }.items():
        batches = []
        with refused(ValueError, f"{message}.*world_size=1.*subgroup"):
            batches.extend(loader)
        assert len(batches) < len(loader)
        dist.barrier()
        drain(rl.Loader(rows, 4, seed=99))
        dist.barrier()


def differ_and_never_finish():
    rank = join_group()
    agreement.DIFFERENCE_SECONDS = 0.1
    with refused(ValueError, "seed is"):
        for _ in itertools.islice(rl.Loader(numbered(100_000), 1, seed=rank), 3000):
            time.sleep(0.01)
    dist.barrier()


def differ_and_always_break_soon():
    loader = rl.Loader(numbered(1000), 1, seed=join_group())
    for _ in range(2):
        drain(loader, 5)
    dist.barrier()
    with refused(ValueError, "seed is"):
        drain(loader, 5)
    dist.barrier()


def break_off_other_packs_of_equal_rows():
    rank, numbers = join_group(), np.arange(60)
    agreement.DIFFERENCE_SECONDS = 0.05
    rows = rl.concat([packed(numbers[:9]), packed(numbers[9:])]) if rank else packed(numbers)
    loader = rl.Loader(rows, 2)
    if rank == 1:
        dist.barrier()
    for _ in itertools.islice(loader, 10):
        time.sleep(0.04 * rank)
    if rank == 0:
        dist.barrier()
    return len(drain(loader))


def agree():
    """Peeks on one rank, other packs of the same rows, nested passes and breaks."""
    rank, numbers = join_group(), np.arange(60)
    rows = rl.concat([packed(numbers[:9]), packed(numbers[9:])]) if rank else packed(numbers)
    seeds = (1, 2) if rank else (2, 1)
    loaders = {seed: rl.Loader(rows, 2, seed=seed) for seed in seeds}
    for _ in range(rank):
        next(iter(loaders[1]))
    if rank == 0:
        assert len(drain(rl.Loader(rows, 2, world_size=1))) == 30
    seen = [drain(loaders[1], 3), drain(loaders[1], 3), []]
    for step, batch in enumerate(loaders[1]):
        seen[-1].append(batch["i"].tolist())
        if step % 4 == 2:
            assert len(drain(loaders[2])) == len(drain(rl.Loader(rows, 2))) == 10
    return seen


def evaluate_on_rank_0():
    rank = join_group()
    dist.barrier()
    if rank == 0:
        backend = dist.group.WORLD._get_backend(dist.group.WORLD._device_types[0])
        backend.options._timeout = datetime.timedelta(seconds=0.5)
        agreement.WARN_SECONDS = 0.1
        late = refused(TimeoutError, r"ranks \[1, 2\] have not begun.*world_size=1")
        with warnings.catch_warnings(record=True) as warned, late:
            drain(rl.Loader(numbered(40), 4))
        assert ["ranks [1, 2]" in str(one.message) for one in warned] == [True]
    dist.barrier()


def finish_apart():
    """Rank 0 waits for a late rank, and keeps its store up until that one has read it."""
    rank, rows = join_group(), numbered(40)
    agreement.DIFFERENCE_SECONDS = 0.01
    for step, _ in enumerate(rl.Loader(rows, 4)):
        time.sleep(0.3 * (step == (1 if rank else 0)) * (1 + rank))
    time.sleep(0.3 * rank)
    return len(drain(rl.Loader(rows, 4)))


def build_before_the_group():
    loader = rl.Loader(numbered(50), 5)
    assert len(loader) == 10
    join_group()
    assert len(loader) == 5
    return drain(loader)


def mix_and_differ():
    """Ranks may list their sources in any order, unless that gives other labels."""
    rank, sources = join_group(), {"a": numbered(30), "b": packed(np.arange(100, 110))}
    agreement.DIFFERENCE_SECONDS = 0.1
    listed = dict(reversed(sources.items())) if rank else sources
    resumed = rl.Loader(rl.mix(sources), 4)
    state = resumed.state_dict()
    state["sources"]["b"]["place"] = rank
    resumed.load_state_dict(state)
    for message, loader in {
        "share of 'a' is": rl.Loader(rl.mix(sources, weights={"a": 1 + rank, "b": 1}), 4),
        "length is 4[01] and 4[01]": rl.Loader(rl.mix(sources, length=40 + rank), 4),
        "label of 'a' is [01] and [01]": rl.Loader(rl.mix(listed, label="from"), 4),
        "place of 'b' is [01] and [01]": resumed,
        "differ in content": rl.Loader(rl.mix(sources | {"c": packed([rank])}), 4),
    }.items():
        with refused(ValueError, message):
            drain(loader)
        dist.barrier()
        drain(rl.Loader(sources["a"], 4, seed=99))
        dist.barrier()
    return drain(rl.Loader(rl.mix(listed), 4))


def list_growing_shards(folder):
    """Rank 1 lists them too early once, which is an error. Then both go on from their state."""
    rank = join_group()
    agreement.DIFFERENCE_SECONDS = 0.1

    def loader_over(*names):
        return rl.Loader(rl.open([f"{folder}/{n}.npy" for n in names]).in_place({"i": "values"}), 4)

    before = drain(first := loader_over(9))
    with refused(ValueError, "rows is"):
        drain(loader_over(9) if rank else loader_over(10, 9))
    dist.barrier()
    (grown := loader_over(10, 9)).load_state_dict(first.state_dict())
    return before, drain(grown)
