"""Row groups that are ready to decode: their pages are listed, and their dictionaries read.

The parts of one row group share that work, and what features derive from its dictionaries.
"""

from __future__ import annotations

import collections
import os
import weakref
from collections.abc import Callable, Hashable, Iterator

import numpy as np

from rowlane._decode.columns import Dictionary
from rowlane._formats.parquet import assemble
from rowlane._formats.parquet.calls import Source, calling, share_out
from rowlane._formats.parquet.cpu import functions, headers, records
from rowlane._formats.parquet.cursors import BYTES_A_THREAD, Cursors, Output
from rowlane._formats.parquet.shapes import Leaf, as_records
from rowlane._lock import Lock
from rowlane._queue import Steps, run_parts
from rowlane._system.memory import Array, address


class _Share:
    """Some neighbouring leaves, which the first thread to get here prepares."""

    def __init__(self, leaves: slice) -> None:
        self.leaves, self.lock, self.is_claimed = leaves, Lock(), False
        self.kept: list[object] | None = None
        """Once it is ready: all that its indexes point to."""


class RowGroups:
    def __init__(self, leaves: list[Leaf], chunks: Array, costs: list[int], threads: int) -> None:
        """`chunks` has a row for each leaf. Up to that many `threads` may prepare them."""
        self.leaves, self._chunks = leaves, chunks
        self.indexes = np.zeros(len(leaves), records.INDEX)
        self.dictionaries: list[Dictionary | None] = [None] * len(leaves)
        count = min(sum(costs) // BYTES_A_THREAD, 4 * threads - 3)
        self._shares = list(map(_Share, share_out(costs, count)))

    def prepare(self, source: Source) -> None:
        """First takes the shares that no other thread has, and then waits for those."""

        def prepare_leaves(share: _Share) -> Steps:
            if not share.is_claimed:
                share.is_claimed = True
                self._prepare(share, source)
            yield 1

        run_parts(prepare_leaves, [one for one in self._shares if not one.is_claimed], label=None)
        for share in self._shares:
            self._prepare(share, source)

    def _prepare(self, share: _Share, source: Source) -> None:
        with share.lock:
            if share.kept is None:
                kept = self._index(share.leaves, source)
                share.kept = [*kept, *self._read_dictionaries(share.leaves, source)]

    def _index(self, some: slice, source: Source) -> list[object]:
        leaves, indexes = self.leaves[some], self.indexes[some]
        with calling(source, headers.LONGEST_HEADER) as worker:
            pages = headers.index_pages(worker, as_records(leaves), self._chunks[some], indexes)
        needs = zip(leaves, indexes["needs"].tolist(), strict=True)
        tables = [functions.table_for(leaf.form, leaf.is_nested, own) for leaf, own in needs]
        indexes["functions"] = [0 if table is None else address(table) for table in tables]
        return [pages, tables]

    def _read_dictionaries(self, some: slice, source: Source) -> Iterator[Output]:
        indexes = self.indexes[some]
        numbers = some.start + np.flatnonzero(
            (indexes["entries"] > 0) & (indexes["functions"] != 0)
        )
        if len(numbers) == 0:
            return
        indexes, outputs = self.indexes[numbers], []
        for number, entries, size in zip(
            numbers.tolist(),
            indexes["entries"].tolist(),
            indexes["entry_bytes"].tolist(),
            strict=True,
        ):
            leaf = self.leaves[number].in_dictionary()
            text_room = size if leaf.form == records.TEXT else 0
            outputs.append(Output(leaf, range(entries), False, leaf.size, entries, text_room))
        Cursors(source, [one.leaf for one in outputs], indexes, in_dictionaries=True).decode(
            outputs
        )
        self.indexes["dictionary"][numbers] = [one.block.address + one.values for one in outputs]
        self.indexes["dictionary_text"][numbers] = [
            0 if one.text is None else one.text.address for one in outputs
        ]
        for number, output in zip(numbers.tolist(), outputs, strict=True):
            self.dictionaries[number] = assemble.dictionary_of(output)
        yield from outputs


_in_use = weakref.WeakValueDictionary[Hashable, RowGroups]()
_awaited = collections.OrderedDict[Hashable, RowGroups]()
"""The latest few whose last part has not begun. They outlast the gaps between parts."""
_MOST_AWAITED = 4


def shared(key: Hashable, make: Callable[[], RowGroups], *, is_last: bool) -> RowGroups:
    groups = _in_use.get(key) or _in_use.setdefault(key, make())
    _awaited.pop(key, None)
    if not is_last:
        _awaited[key] = groups
        for old in list(_awaited)[:-_MOST_AWAITED]:
            _awaited.pop(old, None)
    return groups


def _forget() -> None:
    """Their locks may be held by threads that a forked child does not have."""
    _in_use.clear()
    _awaited.clear()


os.register_at_fork(after_in_child=_forget)
