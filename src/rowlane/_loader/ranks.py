"""Which rank a Loader is, and of how many."""

from __future__ import annotations

import os
import sys
from typing import NamedTuple

from rowlane._errors import ArgumentError

_has_seen_a_group = False


class Membership(NamedTuple):
    rank: int
    world_size: int
    from_group: bool = False
    """Then the ranks must confirm that they agree."""
    lacks_group: bool = False
    """A launcher started several processes, and they cannot yet tell one another apart."""

    @property
    def has_others(self) -> bool:
        return self.world_size > 1 or self.lacks_group


def membership(rank: int | None, world_size: int | None) -> Membership:
    """Completes the Loader's arguments from `torch.distributed`."""
    global _has_seen_a_group
    dist, from_group, lacks_group = sys.modules.get("torch.distributed"), False, False
    if dist and dist.is_available() and dist.is_initialized():
        _has_seen_a_group, size = True, dist.get_world_size()
        from_group = size > 1 and (world_size is None or (rank is None and world_size == size))
        if world_size != 1:
            rank, world_size = dist.get_rank() if rank is None else rank, world_size or size
    elif world_size is None and not _has_seen_a_group:
        launched = os.environ.get("WORLD_SIZE", "").strip()
        lacks_group = launched.isdecimal() and int(launched) > 1
    world_size = world_size or 1
    if (rank is None and world_size > 1) or (rank or 0) >= world_size:
        raise ArgumentError(
            f"rank={rank} does not fit world_size={world_size}. Pass both, or call "
            "torch.distributed.init_process_group first."
        )
    return Membership(rank or 0, world_size, from_group, lacks_group)


class MissingGroup:
    """Stands in for the ranks' agreement in a pass that may only be a peek."""

    def check(self, is_last: bool) -> None:
        raise ArgumentError(
            f"WORLD_SIZE is {os.environ.get('WORLD_SIZE')}, but this pass began with no process "
            "group, so every process would get the same rows. Call "
            "torch.distributed.init_process_group first, or give the Loader rank= and "
            "world_size=. To load all rows in each process, pass world_size=1."
        )

    def close(self) -> None:
        """It holds nothing."""


def refuse_dataloader_worker() -> None:
    data = sys.modules.get("torch.utils.data")
    if data and data.get_worker_info() is not None:
        raise ArgumentError(
            "a Loader cannot run in a worker of torch's DataLoader, where every worker would get "
            "the same rows in every epoch. It prefetches on all cores by itself: iterate over it "
            "directly, or pass num_workers=0. Work for each batch can go in transform=."
        )
