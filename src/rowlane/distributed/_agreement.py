"""Checks that all ranks mean the same rows. Otherwise their shares would not make one table."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping

from rowlane._dataset.dataset import Dataset
from rowlane._dataset.union import Union
from rowlane._errors import ArgumentError
from rowlane._features.fitted import describe
from rowlane._features.kinds.base import Feature
from rowlane._formats import FileReader
from rowlane._formats.reader import Request
from rowlane._records import container
from rowlane.distributed._team import Team

SAMPLED_PIECES = 64
SAMPLED_ROWS = 16


def agree(team: Team, dataset: Dataset, features: Mapping[str, Feature], placement: str) -> None:
    union, steps = dataset._union, [step.key for step in dataset._steps]
    rows = sum(piece.rows for piece in union.pieces)
    # What they would differ in, and how an error shows this rank's side.
    facts = {
        "release of rowlane": f"pack format {container.VERSION}",
        "placement": repr(placement),
        "data": f"{rows:,} rows {_digest(_contents(union))}",
        "filters and splits": f"{len(steps)} of them {_digest(steps)}",
        "features": f"{str(list(features))[:200]} {_digest(describe(features))}",
    }
    first, *rest = team.gather(facts)
    for fact in facts:
        for member, theirs in zip(team.members[1:], rest, strict=True):
            if theirs.get(fact) != first.get(fact):
                raise ArgumentError(
                    f"the ranks differ in their {fact}: {team.members[0].name} has "
                    f"{first.get(fact)}, and {member.name} has {theirs.get(fact)}. Every rank "
                    "must pass the same whole dataset, features and placement."
                )


def _contents(union: Union) -> list[object]:
    """Not paths or times: each host may have its own copy of the files."""
    contents: list[object] = [str(union.schema.remove_metadata())]
    contents += [(piece.rows, piece.constants) for piece in union.pieces]
    files = [reader.file for reader in union.readers if isinstance(reader, FileReader)]
    if files:
        return contents + [(file.size, file.footer_digest) for file in files]
    request = Request(union.schema.names, batch_rows=SAMPLED_ROWS)
    for piece in union.pieces[:: len(union.pieces) // SAMPLED_PIECES + 1]:
        batch = next(union.read(piece, request))
        contents += [batch.column(name).to_string(window=SAMPLED_ROWS) for name in request.columns]
    return contents


def _digest(facts: object) -> str:
    return f"(#{hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]})"
