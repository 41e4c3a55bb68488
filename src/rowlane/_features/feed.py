"""Brings a column's values to its learner, in slices that threads can share, and still encoded."""

from __future__ import annotations

import bisect
import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa

from rowlane._decode import plan, run
from rowlane._decode.batch import PlannedBatch
from rowlane._decode.columns import TEXTS, Coded, Numbers, Planned
from rowlane._decode.plan import DecodePlan, DecodeStep
from rowlane._decode.run import ChunkPlan, OutputColumn, RowNumbers
from rowlane._errors import DataError
from rowlane._features import arrow
from rowlane._features.chunks import Chunk
from rowlane._features.columns import Columns
from rowlane._features.encode import of_bounded_size
from rowlane._features.kinds import sparse
from rowlane._features.kinds.base import Feature, Leaf
from rowlane._features.kinds.nested import Nested
from rowlane._features.learners import CodingLearner, Learner
from rowlane._features.recall import Recall
from rowlane._features.statistics.moments import Moments
from rowlane._features.statistics.statistic import StatisticLearner
from rowlane._queue import Steps, run_parts
from rowlane._queue.parallel import idle_threads

SLICE_ROWS = 1 << 17
"""Of values that have no dictionary."""
CODES_A_VALUE = 16
"""So many codes of a dictionary are counted in the time that one value takes."""


class Task(NamedTuple):
    run: Callable[[], None]
    cost: int
    """In values."""


class Feed:
    """From one leaf's column."""

    expands = True
    """Whether it makes dense values of sparse columns."""

    def __init__(
        self, feature: Feature, leaf: Leaf, learner: Learner, columns: Columns, recall: Recall
    ) -> None:
        self.leaf, self._learner, self._feature, self._columns = leaf, learner, feature, columns
        self._name, *inner = columns.path(leaf.sources[0]) if leaf.sources else ("",)
        self._is_flat, self._recall = not (inner or leaf.shape or feature.is_ragged), recall
        is_kept = self._is_flat and self._name in recall
        self._coder = learner if is_kept and isinstance(learner, CodingLearner) else None
        self.users = 0
        """About how many threads are at it."""
        self._table: tuple[DecodePlan, pa.Array] | None = None

    def tasks(self, chunk: Chunk) -> Iterator[Task]:
        batch, covered = chunk.batch, 0
        column = batch.columns[self._name] if isinstance(batch, PlannedBatch) else None
        if isinstance(batch, PlannedBatch) and isinstance(column, Planned) and self._is_flat:
            for start, piece in column.pieces():
                stop = bisect.bisect_left(batch.rows, start + piece.length)
                if stop > covered and (entries := _dictionary_size(piece)) is not None:
                    add = functools.partial(
                        self._add_coded, chunk, slice(covered, stop), start, piece
                    )
                    yield Task(add, entries + (stop - covered) // CODES_A_VALUE)
                else:
                    yield from self._plain_tasks(chunk, covered, stop)
                covered = stop
        yield from self._plain_tasks(chunk, covered, len(chunk.positions))

    def _plain_tasks(self, chunk: Chunk, start: int, stop: int) -> Iterator[Task]:
        for first in range(start, stop, SLICE_ROWS):
            cut = slice(first, min(first + SLICE_ROWS, stop))
            yield Task(functools.partial(self._add, chunk, cut), cut.stop - first)

    def _add(self, chunk: Chunk, cut: slice) -> None:
        values = self._feature.source_values(self.leaf, chunk.cut(cut), self._columns)
        try:
            flat = arrow.elements(values, self.leaf.shape or ())
        except arrow.LengthError as error:
            raise DataError(f"column {self.leaf.label} has {error}. Filter it out.") from None
        self._hand_over(flat, chunk, cut)

    def _hand_over(self, values: pa.Array, chunk: Chunk, cut: slice) -> None:
        if self._coder is None:
            self._learner.add(values)
        else:
            self._recall.keep(
                self._name, int(chunk.positions[cut.start]), self._coder.add_coded(values)
            )

    def end(self) -> None:
        """Once all tasks are done."""
        if self._coder is not None:
            self._coder.fill_in(self._recall.books(self._name))

    def _add_coded(self, chunk: Chunk, cut: slice, start: int, piece: Planned) -> None:
        batch = chunk.batch
        assert isinstance(batch, PlannedBatch)
        with batch.blame(self._name):
            codes, dictionary = self._taken_apart(piece)
            indices = _indices(codes._replace(start=start), batch.rows[cut], len(dictionary))
        if indices is None:
            self._add(chunk, cut)  # the long way names what is wrong
        else:
            values = pa.DictionaryArray.from_arrays(indices, dictionary, safe=False)
            self._hand_over(values, chunk, cut)

    def _taken_apart(self, piece: Planned) -> tuple[ChunkPlan, pa.Array]:
        if isinstance(piece, Coded):
            return ChunkPlan(0, piece.codes, piece.valid), piece.dictionary.array
        assert isinstance(piece, Numbers)
        *steps, look_up = piece.values.steps
        assert look_up.table is not None
        if (table := self._table) is None or table[0] is not look_up.table:
            entries = Numbers(piece.type, piece.dtype, look_up.table)
            values = entries.to_arrow(range(entries.length))
            table = self._table = look_up.table, values
        codes = DecodePlan(piece.length, tuple(steps), piece.values.registers)
        return ChunkPlan(0, codes, piece.valid), table[1]


class NestedFeed(Feed):
    """From the features that a leaf is made of."""

    def tasks(self, chunk: Chunk) -> Iterator[Task]:
        return self._plain_tasks(chunk, 0, len(chunk.positions))

    def _add(self, chunk: Chunk, cut: slice) -> None:
        assert isinstance(self.leaf, Nested)
        self.leaf.teach(self._learner, self._feature.scope(chunk.cut(cut), self._columns))


class SparseFeed(NestedFeed):
    """For `Moments`, from entries alone. The blank counts once for each row that has none there."""

    expands = False

    def _add(self, chunk: Chunk, cut: slice) -> None:
        moments = cast(Moments, cast(StatisticLearner, self._learner).statistic)
        rows, columns = chunk.cut(cut), self._columns
        sample = rows.cut(slice(sparse.SAMPLED_ROWS))
        own = sparse.with_usual_blank(cast(Nested, self.leaf).inputs[0], [sample], columns)
        blanks = np.full(own.width, len(rows.positions))
        for piece in of_bounded_size(rows, [own], columns):
            _, positions, values = own.stored(piece, columns)
            moments.add_at(values.astype(np.float64, copy=False), positions)
            blanks -= np.bincount(positions, minlength=own.width)
        blank = np.full(own.width, own.blank_values, np.float64)
        moments.add_at(blank, np.arange(own.width), blanks)


def feed_for(
    feature: Feature, leaf: Leaf, learner: Learner, columns: Columns, recall: Recall
) -> Feed:
    """It tells the learner what to expect."""
    if leaf.sources:
        kind = (leaf if leaf.children else feature).source_type(leaf, columns)
        learner.expect(leaf, arrow.element_type(kind)[0])
    is_outermost = not leaf.children and any(one is leaf for one in feature.leaves)
    make = NestedFeed if leaf.children else Feed
    has_moments = isinstance(learner, StatisticLearner) and isinstance(learner.statistic, Moments)
    if has_moments and sparse.can_be_sparse(leaf.children[0], columns):
        make = SparseFeed
    return make(feature, leaf, learner, columns, recall if is_outermost else Recall(()))


def _dictionary_size(piece: Planned) -> int | None:
    if type(piece) is Numbers:
        last = piece.values.steps[-1]
        return last.table.length if last.op == plan.LOOKUP and last.table is not None else None
    return piece.dictionary.values.length if type(piece) is Coded and piece.type in TEXTS else None


def _indices(codes: ChunkPlan, rows: RowNumbers, entries: int) -> pa.Array | None:
    """As narrow as they can be. None if one lies beyond the entries."""
    (step, *more), narrow = codes.values.steps, np.min_scalar_type(entries)
    is_plain = step.op == plan.PLAIN and not (more or step.a or codes.valid)
    if is_plain and isinstance(step.data, pa.Buffer) and isinstance(rows, range):
        first = (step.start + rows.start - codes.start) * step.size
        stored = np.frombuffer(step.data, f"u{step.size}", len(rows), first)
        # A copy, which does not keep the other columns' memory.
        return arrow.from_numpy(stored.astype(narrow)) if stored.max() < entries else None
    out, check = np.empty(len(rows), narrow), DecodeStep(plan.CHECK, b=entries - 1)
    if not entries or not run.decode([OutputColumn([codes], (check,), entries)], rows, out):
        return None
    return arrow.from_numpy(out, None if codes.valid is None else out != entries)


def feed_all(feeds: Sequence[Feed], chunk: Chunk) -> Steps:
    """A thread keeps to a column, so that its table stays in the cache, and avoids the others'."""
    waiting = {feed: collections.deque(feed.tasks(chunk)) for feed in feeds}

    def take_turns(_: int) -> Steps:
        while left := [feed for feed, tasks in waiting.items() if tasks]:
            feed = min(reversed(left), key=lambda one: one.users)
            feed.users += 1
            while True:
                try:
                    task = waiting[feed].popleft()
                except IndexError:
                    break
                task.run()
                yield 0
            feed.users -= 1

    costs = [task.cost for tasks in waiting.values() for task in tasks]
    if sum(costs) > SLICE_ROWS and (threads := min(idle_threads(), len(costs) - 1)):
        run_parts(take_turns, range(1 + threads), label=None)
    else:
        yield from take_turns(0)
    yield len(chunk.positions)
