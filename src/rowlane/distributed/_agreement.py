"""Checks that all ranks mean the same rows. Otherwise their shares would not make one table."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping

from rowlane._dataset import cache
from rowlane._dataset.dataset import Dataset
from rowlane._dataset.union import Union
from rowlane._errors import ArgumentError
from rowlane._features.fitted import definitions_json
from rowlane._features.kinds.base import Feature
from rowlane._features.resolve import source_columns
from rowlane._records import container
from rowlane.distributed import _contents
from rowlane.distributed._team import Subteam, Team


def agree(team: Team, dataset: Dataset, features: Mapping[str, Feature], placement: str) -> None:
    union = dataset._union.holding(_columns(dataset, features))
    steps = [step.key for step in dataset._steps]
    rows = sum(piece.rows for piece in union.pieces)
    # What they would differ in, and how an error shows this rank's side.
    facts = {
        "release of rowlane": f"pack format {container.VERSION} and rules {cache.RULES}",
        "placement": repr(placement),
        "data": f"{rows:,} rows {_digest(_outline(union))}",
        "filters and splits": f"{len(steps)} of them {_digest(steps)}",
        "features": f"{str(list(features))[:200]} {_digest(definitions_json(features))}",
    }
    _compare(team, facts)


def agree_on_contents(team: Team, dataset: Dataset, features: Mapping[str, Feature]) -> None:
    """Reads every byte, unless all ranks have opened the very same files."""
    identity = dataset._union.identity()
    holders = Subteam(team, team.rank if identity is None else _digest(identity))
    if holders.size < team.size:
        columns = _columns(dataset, features)
        found = _contents.digests(dataset._union.holding(columns), columns, holders)
        _compare(team, {f"data, in {what}": f"#{digest}" for what, digest in found.items()})


def _columns(dataset: Dataset, features: Mapping[str, Feature]) -> list[str]:
    columns = dataset._with_steps(source_columns(features.values(), dataset._names))
    return list(dict.fromkeys(columns))


def _compare(team: Team, facts: dict[str, str]) -> None:
    first, *rest = team.gather(facts)
    for fact in facts:
        for member, theirs in zip(team.members[1:], rest, strict=True):
            if theirs.get(fact) != first.get(fact):
                raise ArgumentError(
                    f"the ranks differ in their {fact}: {team.members[0].name} has "
                    f"{first.get(fact)}, and {member.name} has {theirs.get(fact)}. Every rank "
                    "must pass the same whole dataset, features and placement."
                )


def _outline(union: Union) -> list[object]:
    """Not paths or times: each host may have its own copy of the files."""
    files = [file for reader in union.readers for file in reader.files]
    return [
        str(union.schema.remove_metadata()),
        [(piece.rows, piece.constants) for piece in union.pieces],
        [(file.size, file.footer_digest) for file in files],
    ]


def _digest(facts: object) -> str:
    return f"(#{hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]})"
