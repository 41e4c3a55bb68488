"""Counts keys, on all threads and ranks."""

from __future__ import annotations

import threading

import numpy as np
import pyarrow as pa

from rowlane._errors import DataError
from rowlane._features import arrow
from rowlane._features.keys import hash_keys, key_family
from rowlane._features.widen import widen
from rowlane._queue.ranks import Ranks
from rowlane._system.memory import Array

MIN_MERGE_KEYS = 1 << 18
_RANKING = [("count", "descending"), ("key", "ascending")]


class KeyCounts:
    """How often each key occurs. Memory follows the distinct keys, not the rows."""

    def __init__(self) -> None:
        self.type = pa.null()
        self._pending: list[tuple[pa.Array, Array]] = []
        self._pending_keys = self._merged_keys = 0
        self._lock = threading.Lock()

    def admit(self, kind: pa.DataType, column: str) -> bool:
        """Widens the type to hold keys of `kind` too, if any does."""
        families = {key_family(one, column) for one in (kind, self.type)} - {""}
        common = widen(self.type, kind) if len(families) < 2 else None
        self.type = self.type if common is None else common
        return common is not None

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

    def ranked(self, min_count: int, max_size: int | None, ranks: Ranks) -> pa.Array:
        """The keys that all ranks have seen, by falling count, with ties in order of value."""
        if not any(ranks.gather(bool(self._pending))):
            return pa.nulls(0, self.type)
        if ranks.size > 1:
            self._deal_out(ranks)
        self._merge()
        keys, counts = self._pending[0]
        table = pa.record_batch({"key": keys, "count": arrow.from_numpy(counts)})
        table = table.filter(arrow.from_numpy(counts >= min_count))
        if ranks.size > 1:
            best = table if max_size is None else table.sort_by(_RANKING)[:max_size]
            table = pa.concat_batches(
                [pa.record_batch(one, table.schema.names) for one in ranks.gather(best.columns)]
            )
        ranked = pa.concat_arrays([table.sort_by(_RANKING).column("key")[:max_size]])
        if ranked.nbytes >= 2**31 and self.type in (pa.string(), pa.binary()):
            return ranked.cast(widen(self.type, pa.large_string()))
        return ranked.cast(self.type)
