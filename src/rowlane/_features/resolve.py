"""Checks a user's features against a schema, and freezes their columns, types and shapes."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TypeAlias, cast

from rowlane._errors import ArgumentError, ArgumentTypeError, DataError
from rowlane._features.columns import Columns
from rowlane._features.kinds.base import Feature, Leaf
from rowlane._features.kinds.column import Column
from rowlane._features.strings import refuse_taken_names

FeatureSpecs: TypeAlias = Mapping[str, str | Feature] | Iterable[str]
"""A dict of features and column names, or a list of names."""
LeafKey: TypeAlias = tuple[str, int]
"""A feature's name, and a leaf's number in it."""
NodeKey: TypeAlias = tuple[str, int]
"""A feature's name, and a place among its `nodes`."""


def resolve(features: FeatureSpecs, columns: Columns) -> dict[str, Feature]:
    """Features that are already resolved stay as they are, if this schema can give them."""
    refuse_taken_names(named := by_name(features))
    if columns.nan_is_null:
        named = {name: feature.mapped(_marked) for name, feature in named.items()}
    groups = collections.defaultdict[tuple[type[Leaf], str], dict[NodeKey, Leaf]](dict)
    for key, leaf in nested_leaves(named):
        if leaf.group is not None:
            groups[type(leaf), leaf.group][key] = leaf
    for (kind, _), members in groups.items():
        agreed = kind.agree(list(members.values()))
        named = with_nodes(named, dict(zip(members, agreed, strict=True)))
    try:
        return {name: feature.resolve(columns) for name, feature in named.items()}
    except DataError as error:
        for name, remark in columns.remarks.items():
            if f"column {name!r}" in str(error):
                raise DataError(f"{error} {remark}") from None
        raise


def _marked(node: Feature) -> Feature:
    is_new = isinstance(node, Leaf) and node.sources and not (node.children or node.is_resolved)
    return replace(cast(Leaf, node), nan_is_null=True) if is_new else node


def keyed_leaves(features: Mapping[str, Feature]) -> Iterator[tuple[LeafKey, Leaf]]:
    for name, feature in features.items():
        for number, leaf in enumerate(feature.leaves):
            yield (name, number), leaf


def with_changes(
    features: Mapping[str, Feature], changes: Mapping[LeafKey, Leaf]
) -> dict[str, Feature]:
    changed = dict(features)
    for name in {name for name, _ in changes}:
        leaves = enumerate(features[name].leaves)
        changed[name] = features[name].with_leaves(changes.get((name, n), one) for n, one in leaves)
    return changed


def nested_leaves(features: Mapping[str, Feature]) -> Iterator[tuple[NodeKey, Leaf]]:
    """Also those within others."""
    for name, feature in features.items():
        for place, node in enumerate(feature.nodes()):
            if isinstance(node, Leaf):
                yield (name, place), node


def with_nodes(
    features: Mapping[str, Feature], changes: Mapping[NodeKey, Leaf]
) -> dict[str, Feature]:
    """A changed leaf keeps the children of the one that it replaces."""

    def changed(name: str) -> Feature:
        def change(node: Feature) -> Feature:
            new = changes.get((name, next(places)), node)
            return new.with_children(node.children) if node.children and new is not node else new

        places = itertools.count()
        return features[name].mapped(change)

    return {**features, **{name: changed(name) for name in {name for name, _ in changes}}}


def source_columns(features: Iterable[Feature], columns: Columns) -> list[str]:
    """The top-level columns that features read."""
    names = (name for feature in features for leaf in feature.leaves for name in leaf.sources)
    return list(dict.fromkeys(columns.path(name)[0] for name in names))


def by_name(features: FeatureSpecs) -> dict[str, Feature]:
    if isinstance(features, Mapping):
        pairs = list(features.items())
    elif isinstance(features, Iterable) and not isinstance(features, str | bytes):
        # A set's order changes from one process to the next.
        names = sorted(features, key=str) if isinstance(features, set | frozenset) else features
        pairs = [(name, name) for name in names]
    else:
        raise ArgumentTypeError(
            f"features must be a dict of features or a list of column names, not {features!r}"
        )
    if not pairs:
        raise ArgumentError("there are no features: name at least one column")
    for name, feature in pairs:
        if not isinstance(name, str):
            raise ArgumentTypeError(f"each feature needs a name, as in {{'x': {name!r}}}")
        if not isinstance(feature, str | Feature):
            raise ArgumentTypeError(
                f"feature {name!r} must be a column's name, or come from a function such as "
                f"rl.column, rl.stack or rl.vocab; not {feature!r}"
            )
    return {str(name): Column(str(one)) if isinstance(one, str) else one for name, one in pairs}
