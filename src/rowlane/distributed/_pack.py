"""`rl.distributed.pack`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from rowlane._dataset.dataset import Dataset
from rowlane._errors import ArgumentError, ArgumentTypeError
from rowlane._features.fit import note_fit, refuse_second_fit
from rowlane._features.resolve import FeatureSpecs, resolve
from rowlane._features.summary import warn_of_unknowns
from rowlane._stores.rows import Rows
from rowlane.distributed._agreement import agree, agree_on_contents
from rowlane.distributed._local import pack_locally
from rowlane.distributed._meeting import group_size, meet
from rowlane.distributed._sharded import pack_sharded
from rowlane.trace._spans import stage

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def pack(
    dataset: Dataset,
    features: FeatureSpecs,
    *,
    group: ProcessGroup | None = None,
    placement: Literal["local", "sharded"] = "local",
) -> Rows:
    """As `dataset.pack(features)`, with the work shared out. Every rank can then read all rows.

    Args:
        dataset: The same rows on every rank, wherever their files lie.
        features: The same on every rank.
        group: The ranks that call this; by default all. Without a group, one process packs.
        placement: With "local" each host keeps one whole pack in its cache. With "sharded" each
            rank keeps its share in memory, and serves it until all have closed their rows.

    Example:
        >>> len(rl.distributed.pack(rl.open({"x": np.arange(9)}), ["x"]))
        9
    """
    if group_size(group) == 1:
        _check(dataset, placement)
        return dataset.pack(features)
    with stage("pack", lambda: {"placement": str(placement)}):
        team = meet(group)
        try:  # a mistake on one rank must reach the others, so even the checks come after meeting
            _check(dataset, placement)
            resolved = resolve(features, dataset._names)
            agree(team, dataset, resolved, placement)
            if placement == "sharded":
                agree_on_contents(team, dataset, resolved)
                rows: Rows = pack_sharded(team, dataset, resolved)
            else:
                rows = pack_locally(team, dataset, resolved)
            refuse_second_fit(resolved, rows.features)  # it may come from the cache
        except BaseException as error:
            team.abandon(error)
            raise
        if placement == "local":
            team.close()
        note_fit(resolved, rows.features)
        rows._store.is_split_by_position = dataset._is_split_by_position
        if team.rank == 0:
            warn_of_unknowns(resolved, rows)
        return rows


def _check(dataset: object, placement: object) -> None:
    if not isinstance(dataset, Dataset):
        raise ArgumentTypeError(
            f"rl.distributed.pack takes a dataset from rl.open, not a {type(dataset).__name__}"
        )
    if not (isinstance(placement, str) and placement in ("local", "sharded")):
        raise ArgumentError(f"placement must be 'local' or 'sharded', not {placement!r}")
