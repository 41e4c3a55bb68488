"""Features for a table whose owner has named none, as on the command line."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import pyarrow as pa

from rowlane._features import arrow
from rowlane._features.columns import Columns
from rowlane._features.kinds.base import Feature, Leaf
from rowlane._features.kinds.column import Column
from rowlane._features.kinds.hashed import Hashed
from rowlane._features.kinds.stack import Stack
from rowlane._features.kinds.vocab import Vocab
from rowlane._features.resolve import resolve

BUCKETS = 2**20


def guess_features(
    schema: pa.Schema, names: Sequence[str] | None, fill: float | None, *, hashes: bool
) -> tuple[dict[str, Feature], list[str]]:
    """A feature for each column: numbers as they are, and strings by hash or vocabulary.

    Also returns the columns that no feature supports. If such a one is named, that is an error.
    """
    columns, skipped = Columns(schema), []
    features: dict[str, Feature] = {}
    for name in names or [name for name in columns if not pa.types.is_struct(columns.type(name))]:
        kind = arrow.plain_type(columns.type(name))
        inner, _ = arrow.element_type(kind.value_type if arrow.is_variable_list(kind) else kind)
        is_float = arrow.is_floating(inner) or pa.types.is_decimal(inner)
        guess = (
            (Hashed(name, size=BUCKETS) if hashes else Vocab(name))
            if arrow.is_text(inner)
            else Column(name, fill=None if is_float else fill)
        )
        if names or arrow.is_text(inner) or arrow.is_number(inner):
            features |= resolve({name: guess}, columns)
        else:
            skipped.append(name)
    return features, skipped


def as_matrices(features: dict[str, Feature], *, keep_lists: bool) -> dict[str, Feature]:
    """Stacks the scalar features of each type, as a model takes them."""
    scalars: dict[str, list[Leaf]] = collections.defaultdict(list)
    arrays = {}
    for name, feature in features.items():
        if feature.shape == () and not feature.is_ragged:
            scalars[f"{feature.dtype} columns"].extend(feature.leaves)
        elif keep_lists or not feature.is_ragged:
            arrays[name] = feature
    return {**{name: Stack(tuple(leaves)) for name, leaves in scalars.items()}, **arrays}
