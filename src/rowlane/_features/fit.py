"""Learns from data what features need: such as vocabularies, and the sizes of integer columns."""

from __future__ import annotations

import collections
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from rowlane._errors import ArgumentError, DataError
from rowlane._features.chunks import Part, Table, row_count, row_counts
from rowlane._features.columns import Columns
from rowlane._features.encode import encode, of_bounded_size
from rowlane._features.feed import Feed, feed_all, feed_for
from rowlane._features.kinds.base import Feature, Leaf
from rowlane._features.kinds.sparse import as_dense, as_sparse
from rowlane._features.learners import CodingLearner, Learner
from rowlane._features.recall import Recall
from rowlane._features.resolve import (
    LeafKey,
    NodeKey,
    keyed_leaves,
    nested_leaves,
    resolve,
    source_columns,
    with_changes,
    with_nodes,
)
from rowlane._features.sparse.column import is_sparse
from rowlane._queue import Steps, run_parts
from rowlane._queue.parallel import map_parts
from rowlane._queue.ranks import ALONE, Ranks
from rowlane._system.threads import thread_count

LEARNED_ROWS = 1 << 19  # each batch brings every column's table back into the cache
ROWS_A_THREAD = 1 << 18
FEW_VALUES, MANY_VALUES = 1 << 15, 1 << 21
_NO_IDS = -1, -1

_Group: TypeAlias = tuple[Learner, dict[NodeKey, Feed]]


def learn(
    features: Mapping[str, Feature], parts: Sequence[Part], columns: Columns, ranks: Ranks = ALONE
) -> dict[str, Feature]:
    """Fits the leaves that cannot give values yet, from their columns alone."""
    return _learn(features, _learners(features), parts, columns, ranks, Recall(()))


def learn_to_pack(
    features: Mapping[str, Feature], parts: Sequence[Part], columns: Columns, ranks: Ranks = ALONE
) -> tuple[dict[str, Feature], list[Part]]:
    """As `learn`. Also the same parts for just those features, which read fewer columns again."""
    leaves = [leaf for _, leaf in nested_leaves(features) if not leaf.children]
    names = [name for leaf in leaves for name in source_columns([leaf], columns)]
    sole = [name for name, readers in collections.Counter(names).items() if readers == 1]
    recall = Recall(sole if ranks.size == 1 else ())  # a rank sees only some of the parts
    return _learn(features, _learners(features), parts, columns, ranks, recall), recall.parts(parts)


def extend(features: Mapping[str, Feature], table: Table) -> dict[str, Feature]:
    """It needs only the columns of the features that can grow."""
    refuse_unfitted(features)
    sized = {key for key, leaf in keyed_leaves(features) if leaf.size and leaf.id_count is None}
    names = {name for (name, _), leaf in nested_leaves(features) if leaf.extender()}
    names |= {name for name, _ in sized}
    columns = table._names
    own = resolve({n: one for n, one in features.items() if n in names}, columns) if names else {}
    parts = table._parts(source_columns(own.values(), columns)) if own else []
    extenders = {key: one for key, leaf in nested_leaves(own) if (one := leaf.extender())}
    grown = _learn(own, extenders, parts, columns, ALONE, Recall(()))
    return {**features, **fit_sizes(grown, parts, columns, sized)}


def _learn(
    features: Mapping[str, Feature],
    learners: dict[NodeKey, Learner],
    parts: Sequence[Part],
    columns: Columns,
    ranks: Ranks,
    recall: Recall,
) -> dict[str, Feature]:
    """A leaf waits for a further pass only if it is fitted on the values of another that is."""
    features = dict(features)
    while learners:
        groups: dict[object, _Group] = {}
        for key, leaf in _ready(features, learners):
            feature, group = features[key[0]], _group_of(key, leaf)
            learner, feeds = groups.setdefault(group, (learners.pop(key), {}))
            feeds[key] = feed_for(feature, leaf, learner, columns, recall)
        features = _after_pass(features, groups, parts, columns, ranks)
    return features


def _learners(features: Mapping[str, Feature]) -> dict[NodeKey, Learner]:
    return {key: one for key, leaf in nested_leaves(features) if (one := leaf.learner())}


def _group_of(key: NodeKey, leaf: Leaf) -> object:
    return key if leaf.group is None else (leaf.kind, leaf.group)


def _ready(
    features: Mapping[str, Feature], waiting: Collection[NodeKey]
) -> list[tuple[NodeKey, Leaf]]:
    """Those within which none is waiting, nor within another of their group."""
    leaves = [(key, leaf) for key, leaf in nested_leaves(features) if key in waiting]
    held_up = {
        _group_of((name, place), leaf)
        for (name, place), leaf in leaves
        if any((name, place - back) in waiting for back in range(1, len(leaf.nodes())))
    }
    if not (ready := [one for one in leaves if _group_of(*one) not in held_up]):
        raise ArgumentError("a shared vocabulary cannot be fitted on its own ids")
    return ready


def _after_pass(
    features: Mapping[str, Feature],
    groups: Mapping[object, _Group],
    parts: Sequence[Part],
    columns: Columns,
    ranks: Ranks,
) -> dict[str, Feature]:
    every = [feed for _, feeds in groups.values() for feed in feeds.values()]
    threads = min(thread_count(), row_count(parts) // ROWS_A_THREAD)
    for learner, feeds in groups.values():
        if threads > 1 and isinstance(learner, CodingLearner):
            learner.expect_threads(threads * len(feeds) / len(every))
    wanted = source_columns((feed.leaf for feed in every), columns)
    expanded = [name for feed in every if feed.expands for name in feed.leaf.sources]
    expands = any(is_sparse(columns.type(name)) for name in expanded)

    def add(number: int) -> Steps:
        for chunk in parts[number].read(wanted, batch_rows=LEARNED_ROWS, expands=expands):
            yield from feed_all(every, chunk)

    ranks.run(add, row_counts(parts), label="Fitting")
    changes = _fitted_leaves(list(groups.values()), ranks)
    # Again, since only now is it known whether the ids fit their stack.
    changed = with_nodes(features, changes)
    return changed | {
        name: changed[name].resolve(columns) for name in {name for name, _ in changes}
    }


def _fitted_leaves(groups: list[_Group], ranks: Ranks) -> dict[NodeKey, Leaf]:
    def finish(group: _Group) -> dict[NodeKey, Leaf]:
        learner, feeds = group
        for feed in feeds.values():
            feed.end()
        return {key: learner.fitted(feed.leaf, ranks) for key, feed in feeds.items()}

    def size(group: _Group) -> int:
        return group[0].value_count if isinstance(group[0], CodingLearner) else 0

    alone = len(groups)  # ranks must make their exchanges in one order
    # Few values take mostly Python, in which threads would only take turns.
    if ranks.size == 1 and sum(map(size, groups)) > FEW_VALUES:
        # A large one fills the cores by itself, and on this thread Ctrl-C can stop it.
        groups = sorted(groups, key=size, reverse=True)
        alone = sum(size(group) >= MANY_VALUES for group in groups)
    finished = [*map(finish, groups[:alone]), *map_parts(finish, groups[alone:])]
    return {key: leaf for leaves in finished for key, leaf in leaves.items()}


def fit_sizes(
    features: Mapping[str, Feature],
    parts: Sequence[Part],
    columns: Columns,
    again: Collection[LeafKey] = (),
) -> dict[str, Feature]:
    """Finds the maximum of each integer column, in one pass over those columns alone."""
    leaves = {key: one for key, one in keyed_leaves(features) if one.needs_range or key in again}
    names = {name for name, _ in leaves}
    features = {**features, **{name: as_sparse(features[name], parts, columns) for name in names}}
    measured = {
        key: features[key[0]] if features[key[0]].is_ragged else leaf
        for key, leaf in leaves.items()
    }
    wanted = source_columns(measured.values(), columns)
    lists = [one for one in measured.values() if one.is_ragged]
    ranges: dict[LeafKey, tuple[int, int]] = {}
    lock = threading.Lock()

    def measure(part: Part) -> Steps:
        whole = part.read(wanted, expands=False)
        for chunk in (one for own in whole for one in of_bounded_size(own, lists, columns)):
            for key, feature in measured.items():
                (values,) = encode(feature, chunk, columns).columns
                if values.size:
                    low, high = int(values.min()), int(values.max())
                    with lock:
                        old_low, old_high = ranges.get(key, (low, high))
                        ranges[key] = min(low, old_low), max(high, old_high)
            yield len(chunk.positions)

    if measured:
        run_parts(measure, parts, label="Fitting sizes", total=row_count(parts))
    return {name: as_dense(one) for name, one in with_sizes(features, ranges).items()}


def with_sizes(
    features: Mapping[str, Feature], ranges: Mapping[LeafKey, tuple[int, int]]
) -> dict[str, Feature]:
    """Finishes fitting, given the least and greatest value of the integer leaves that have any."""
    changes = {
        key: leaf.with_range(ranges.get(key) if "int" in str(features[key[0]].dtype) else _NO_IDS)
        for key, leaf in keyed_leaves(features)
    }
    return with_changes(features, changes)


def refuse_unfitted(features: Mapping[str, Feature]) -> None:
    for (name, _), leaf in nested_leaves(features):
        if leaf.learner() is not None:
            raise DataError(
                f"feature {name!r} has a {'statistic' if leaf.learned else 'vocabulary'} that is "
                "not fitted. Pass dataset.fit(features), or the features of a pack."
            )


def refuse_second_fit(resolved: Mapping[str, Feature], fitted: Mapping[str, Feature]) -> None:
    """Otherwise packing training and validation data with one dict would swap their ids."""
    for name, given, result in _pairs(resolved, fitted):
        if given.first_fit and result.meaning not in given.first_fit:
            raise DataError(
                f"feature {name!r} was fitted on other data before. This data would give "
                "it other ids, statistics, columns or units, so the two would not match. Pass the "
                "fitted features, as in dataset.pack(rows.features). To fit anew on purpose, use "
                "dataset.pack(dataset.fit(features))."
            )


def note_fit(resolved: Mapping[str, Feature], fitted: Mapping[str, Feature]) -> None:
    """Tells the user's objects of their first fit."""
    for _, given, result in [one for one in _pairs(resolved, fitted) if not one[1].first_fit]:
        given.first_fit.add(result.meaning)


def detached(feature: Feature) -> Feature:
    """A copy that is no longer the user's object."""
    return feature.mapped(lambda node: replace(node, first_fit=set()))


def _pairs(
    resolved: Mapping[str, Feature], fitted: Mapping[str, Feature]
) -> Iterator[tuple[str, Feature, Feature]]:
    for name, given in resolved.items():
        for one, result in zip(given.nodes(), fitted[name].nodes(), strict=True):
            yield name, one, result
