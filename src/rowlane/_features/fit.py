"""Learns from data what features need: vocabularies, and the sizes of integer columns."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from rowlane._errors import DataError
from rowlane._features import arrow
from rowlane._features.arrow import Columns
from rowlane._features.encode import Chunk, Part, encode, list_items, source_columns
from rowlane._features.keys import Vocabulary, hash_keys, key_family
from rowlane._features.specs import Column, Feature, Lists, RowIndex, Vocab, leaves, with_leaves
from rowlane._features.widen import widen
from rowlane._queue import Steps, run_parts
from rowlane._queue.ranks import ALONE, Ranks
from rowlane._system.memory import Array

MIN_MERGE_KEYS = 1 << 18
_RANKING = [("count", "descending"), ("key", "ascending")]

Place: TypeAlias = tuple[str, int]
"""A leaf: its feature's name, and its number there."""


class _Counts:
    """How often each key occurs. Memory follows the distinct keys, not the rows."""

    def __init__(self) -> None:
        self.type = pa.null()
        self._pending: list[tuple[pa.Array, Array]] = []
        self._pending_keys = self._merged_keys = 0
        self._lock = threading.Lock()

    def expect(self, kind: pa.DataType, leaf: Vocab) -> None:
        families = {key_family(one, leaf.column) for one in (kind, self.type)} - {""}
        common = widen(self.type, kind) if len(families) < 2 else None
        if common is None:
            raise DataError(
                f"column {leaf.column!r} is {kind}, but the vocabulary {leaf.shared!r} that it "
                f"shares also holds {self.type}. Cast the columns to one type."
            )
        self.type = common

    def add(self, keys: pa.Array) -> None:
        if keys.null_count == len(keys):
            return
        counted = keys.value_counts()
        distinct, counts = arrow.decoded(counted.field("values")), counted.field("counts")
        present = distinct.is_valid()
        entry = self._roomy(distinct.filter(present)), arrow.numbers(counts.filter(present))
        with self._lock:
            self._pending.append(entry)
            self._pending_keys += len(entry[1])
            # Merging only when the backlog has doubled keeps the total time linear.
            if self._pending_keys > max(MIN_MERGE_KEYS, 2 * self._merged_keys):
                self._merge()

    def _roomy(self, keys: pa.Array) -> pa.Array:
        try:
            return keys.cast(pa.large_binary() if arrow.is_text(self.type) else self.type)
        except pa.ArrowInvalid as error:
            raise DataError(
                f"a shared vocabulary of {self.type} cannot hold a key: {error}"
            ) from error

    def _backlog(self) -> tuple[pa.Array, Array]:
        """All keys and their counts, with a key as often as it is pending."""
        keys, counts = zip(*self._pending, strict=True) if self._pending else ((), ())
        return (
            pa.concat_arrays([self._roomy(pa.nulls(0, self.type)), *keys]),
            np.concatenate([np.empty(0, np.int64), *counts]),
        )

    def _merge(self) -> None:
        keys, counts = self._backlog()
        keys = keys.dictionary_encode()
        totals = np.zeros(len(keys.dictionary), np.int64)
        np.add.at(totals, arrow.numbers(keys.indices), counts)
        self._pending = [(keys.dictionary, totals)]
        self._pending_keys = self._merged_keys = len(totals)

    def _deal_out(self, ranks: Ranks) -> None:
        """Each member takes all counts of some keys, so that none has to hold every key."""
        keys, counts = self._backlog()
        owners = (hash_keys(keys) % ranks.size).astype(np.min_scalar_type(ranks.size))
        order = np.argsort(owners, kind="stable")
        hands = np.split(order, np.bincount(owners, minlength=ranks.size).cumsum()[:-1])
        self._pending = ranks.exchange(
            [(keys.take(arrow.from_numpy(hand)), counts[hand]) for hand in hands]
        )

    def vocabulary(self, leaf: Vocab, ranks: Ranks) -> Vocabulary:
        """The keys that all ranks have seen, by falling count, with ties in order of value."""
        if not any(ranks.gather(bool(self._pending))):
            return Vocabulary(pa.nulls(0, self.type))
        if ranks.size > 1:
            self._deal_out(ranks)
        self._merge()
        keys, counts = self._pending[0]
        table = pa.record_batch({"key": keys, "count": arrow.from_numpy(counts)})
        table = table.filter(arrow.from_numpy(counts >= leaf.min_count))
        if ranks.size > 1:
            best = table if leaf.max_size is None else table.sort_by(_RANKING)[: leaf.max_size]
            table = pa.concat_batches(
                [pa.record_batch(one, table.schema.names) for one in ranks.gather(best.columns)]
            )
        ranked = pa.concat_arrays([table.sort_by(_RANKING).column("key")[: leaf.max_size]])
        if ranked.nbytes >= 2**31 and self.type in (pa.string(), pa.binary()):
            return Vocabulary(ranked.cast(widen(self.type, pa.large_string())))
        return Vocabulary(ranked.cast(self.type))


def fit_vocabularies(
    features: Mapping[str, Feature], parts: Sequence[Part], columns: Columns, ranks: Ranks = ALONE
) -> dict[str, Feature]:
    """Fits the vocabularies that have no values, in one pass over their columns alone."""
    counters: dict[str | Place, _Counts] = {}
    unfitted: dict[Place, tuple[Vocab | Lists, Vocab, _Counts]] = {}
    for name, feature in features.items():
        for number, leaf in enumerate(leaves(feature)):
            if isinstance(leaf, Vocab) and leaf.vocabulary is None:
                group = (name, number) if leaf.shared is None else leaf.shared
                counts = counters.setdefault(group, _Counts())
                kind = arrow.plain_type(columns.type(leaf.column))
                if isinstance(feature, Lists):
                    kind = getattr(kind, "value_type", kind)
                counts.expect(arrow.element_type(kind)[0], leaf)
                unfitted[name, number] = (
                    feature if isinstance(feature, Lists) else leaf,
                    leaf,
                    counts,
                )
    if not unfitted:
        return dict(features)
    wanted = source_columns({str(place): leaf for place, (_, leaf, _) in unfitted.items()}, columns)

    def count(number: int) -> Steps:
        for chunk in parts[number].read(wanted):
            for source, leaf, counts in unfitted.values():
                counts.add(arrow.elements(_keys(source, chunk, columns), leaf.shape or ()))
            yield len(chunk.positions)

    ranks.run(count, row_counts(parts), label="Fitting vocabularies")
    rules = {counts: leaf for _, leaf, counts in unfitted.values()}
    fitted = {counts: counts.vocabulary(leaf, ranks) for counts, leaf in rules.items()}
    changes = {
        place: replace(leaf, vocabulary=fitted[counts])
        for place, (_, leaf, counts) in unfitted.items()
    }
    return _replace_leaves(features, changes)


def _keys(source: Vocab | Lists, chunk: Chunk, columns: Columns) -> pa.Array:
    if isinstance(source, Lists):
        return list_items(source, chunk, columns)[0]
    return columns.select(chunk.batch, source.column)


def fit_sizes(
    features: Mapping[str, Feature], parts: Sequence[Part], columns: Columns
) -> dict[str, Feature]:
    """Finds the maximum of each integer column, in one pass over those columns alone."""
    measured: dict[Place, Feature] = {}
    for name, feature in features.items():
        for number, leaf in enumerate(leaves(feature)):
            if isinstance(leaf, Column | RowIndex) and _wants_size(leaf):
                measured[name, number] = feature if isinstance(feature, Lists) else leaf
    wanted = source_columns({str(place): one for place, one in measured.items()}, columns)
    ranges: dict[Place, tuple[int, int]] = {}
    lock = threading.Lock()

    def measure(part: Part) -> Steps:
        for chunk in part.read(wanted):
            for place, feature in measured.items():
                (values,) = encode(feature, chunk, columns).columns
                if values.size:
                    low, high = int(values.min()), int(values.max())
                    with lock:
                        old_low, old_high = ranges.get(place, (low, high))
                        ranges[place] = min(low, old_low), max(high, old_high)
            yield len(chunk.positions)

    if measured:
        run_parts(measure, parts, label="Fitting sizes", total=row_count(parts))
    return with_sizes(features, ranges)


def _wants_size(leaf: Column | RowIndex) -> bool:
    return not leaf.fitted and "int" in str(leaf.dtype) and not getattr(leaf, "unit", "")


def with_sizes(
    features: Mapping[str, Feature], ranges: Mapping[Place, tuple[int, int]]
) -> dict[str, Feature]:
    """Finishes fitting, given the least and greatest value of the integer leaves that have any."""
    changes: dict[Place, Feature] = {}
    for name, feature in features.items():
        for number, leaf in enumerate(leaves(feature)):
            if isinstance(leaf, Column | RowIndex) and not leaf.fitted:
                low, high = ranges.get((name, number), (-1, -1))
                are_ids = (
                    _wants_size(leaf) and "int" in str(feature.dtype) and low >= 0 and high < 2**63
                )
                changes[name, number] = replace(
                    leaf, fitted=True, size=high + 1 if are_ids else None
                )
    return _replace_leaves(features, changes)


def _replace_leaves(
    features: Mapping[str, Feature], changes: Mapping[Place, Feature]
) -> dict[str, Feature]:
    return {
        name: with_leaves(
            feature, (changes.get((name, at), leaf) for at, leaf in enumerate(leaves(feature)))
        )
        for name, feature in features.items()
    }


def row_count(parts: Sequence[Part]) -> int:
    return parts[-1].stop if parts else 0


def row_counts(parts: Sequence[Part]) -> list[int]:
    return [part.stop - part.start for part in parts]
