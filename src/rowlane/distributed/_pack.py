"""`rl.distributed.pack`."""

from __future__ import annotations

from typing import Any, Literal

from rowlane._dataset.dataset import Dataset
from rowlane._errors import ArgumentError, ArgumentTypeError
from rowlane._features.resolve import resolve
from rowlane._stores.rows import Rows
from rowlane.distributed._agreement import agree
from rowlane.distributed._local import pack_locally
from rowlane.distributed._meeting import group_size, meet
from rowlane.distributed._sharded import pack_sharded
from rowlane.trace._spans import stage


def pack(
    dataset: Dataset,
    features: Any,
    *,
    group: Any = None,
    placement: Literal["local", "sharded"] = "local",
) -> Rows[Any]:
    """As `dataset.pack(features)`, with the work shared out between the ranks of `group`.

    Every rank calls it with the same dataset and features, and can then read all rows. With
    "local" each host keeps one whole pack in its cache. With "sharded" each rank keeps its share
    in memory, and serves it to the others until all have closed their rows.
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
                return pack_sharded(team, dataset, resolved)
            rows = pack_locally(team, dataset, resolved)
        except BaseException as error:
            team.abandon(error)
            raise
        team.close()
        return rows


def _check(dataset: object, placement: object) -> None:
    if not isinstance(dataset, Dataset):
        raise ArgumentTypeError(
            f"rl.distributed.pack takes a dataset from rl.open, not a {type(dataset).__name__}"
        )
    if not (isinstance(placement, str) and placement in ("local", "sharded")):
        raise ArgumentError(f"placement must be 'local' or 'sharded', not {placement!r}")
