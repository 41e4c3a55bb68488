"""Keys and their counts, dealt out by hash to tables that threads can fill side by side."""

from __future__ import annotations

import collections

import numpy as np
import pyarrow as pa

from rowlane._features import arrow
from rowlane._features.vocabulary import cpu_table
from rowlane._features.vocabulary.cpu_sort import Counted
from rowlane._features.vocabulary.cpu_table import Hand, Numbering
from rowlane._features.vocabulary.cpu_words import Keys
from rowlane._features.vocabulary.tables import Shard
from rowlane._features.vocabulary.words import joined, joined_texts, read_only
from rowlane._system.memory import Array, frozen
from rowlane._system.recycling import pooled

SHARDS_A_THREAD = 4
MOST_SHARDS = 128
_ALL_ROWS = np.empty(0, np.int64)
_NO_WEIGHTS = frozen(np.empty(0, np.int64))


class Shards:
    def __init__(self, threads: float) -> None:
        """`threads` is how many are expected to add keys at a time, which may be less than one."""
        count = max(1, min(int(SHARDS_A_THREAD * threads), MOST_SHARDS))
        self._shards = [Shard(Numbering(1 + number, count)) for number in range(count)]

    @property
    def id_count(self) -> int:
        """Every provisional id so far is less."""
        return 1 + len(self._shards) * max(shard.size for shard in self._shards)

    def add(self, keys: Keys, wanted: Array | None, weights: Array | None = None) -> Array:
        """Counts the `wanted` keys, once each or by weight, and returns their provisional ids.

        Those are 0 for the keys that are not wanted.
        """
        size = len(keys.words)
        ids = np.empty(size, np.uint32) if wanted is None else np.zeros(size, np.uint32)
        total = size if weights is None else int(weights.sum())
        weights = _NO_WEIGHTS if weights is None else frozen(weights)
        waiting = collections.deque(self._dealt(keys.words, wanted))
        while waiting:
            for _ in range(len(waiting)):
                if not waiting[0][0].is_busy:
                    break
                waiting.rotate(-1)
            shard, rows = waiting.popleft()
            shard.add(Hand(keys, rows, weights, ids), total)
        return ids

    def _dealt(self, words: Array, wanted: Array | None) -> list[tuple[Shard, Array]]:
        """The shards that get any keys, and their rows."""
        count = len(self._shards)
        if count > 1:
            picks = np.empty(len(words), np.uint8)
            cpu_table.pick_shards(words, count, picks)
            if wanted is not None:
                picks = (picks - count) * wanted + count
            sizes = np.zeros((cpu_table.LANES, count + 1), np.int64)
            cpu_table.count_codes(frozen(picks), sizes)
            starts = np.cumsum([0, *sizes.sum(axis=0)[:-1]])
            grouped = pooled((len(words),), np.dtype(np.int64))
            cpu_table.group_rows(picks, 0, starts, grouped)
            hands = np.split(grouped, starts[1:])
        elif wanted is None:
            return [(self._shards[0], _ALL_ROWS)]
        else:
            hands = [np.flatnonzero(wanted)]
        return [pair for pair in zip(self._shards, hands, strict=False) if len(pair[1])]

    def close(self, kind: pa.DataType) -> Counted:
        """Gives up the keys of all shards, one after another."""
        each, counts = map(list, zip(*(shard.close() for shard in self._shards), strict=True))
        texts, all_words = joined_texts(each), [keys.words for keys in each]
        del each
        is_signed = not arrow.is_text(kind) and arrow.numpy_type(kind).kind == "i"
        keys = read_only(Keys(joined(all_words), *texts))
        return Counted(keys, joined(counts), np.uint64(is_signed << 63))

    def by_id(self, values: Array, unwanted: int) -> Array:
        """Values for the keys that `close` gave, by their provisional ids."""
        table, first = np.full(self.id_count, unwanted, values.dtype), 0
        for number, shard in enumerate(self._shards):
            own = values[first : (first := first + shard.size)]
            table[1 + number :: len(self._shards)][: len(own)] = own
        return table
