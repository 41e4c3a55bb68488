"""Packs a table: a plan, and then the records."""

from __future__ import annotations

import bisect
import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

from rowlane._decode.narrow import Narrow
from rowlane._features import fitted
from rowlane._features.kinds.base import Feature
from rowlane._features.saved import Saved
from rowlane._queue import Steps, run_parts
from rowlane._queue.parallel import idle_threads, map_parts
from rowlane._records import layout
from rowlane._records.layout import RECORDS
from rowlane._records.pack import Encoder, MisfitError
from rowlane._system.memory import HUGE_PAGE, Array
from rowlane._writing.columns import ColumnReader, NarrowChunk
from rowlane._writing.draft import Draft, syncing
from rowlane._writing.held import HeldChunk
from rowlane._writing.plan import PackInput, PackPlan
from rowlane.trace._spans import stage

WRITE_BYTES = 3 * HUGE_PAGE
"""Records stay in the cache until they are checksummed and written."""


class Destination(Protocol):
    """Where records go."""

    def start_of(self, section: str) -> int:
        """Writes are fastest if they begin and end on huge pages, counted from this offset."""

    def write(self, section: str, offset: int, data: Array) -> None:
        """Flat bytes, in any order and from any thread. They must not change before `flush`."""

    def flush(self) -> None: ...


Filled = TypeVar("Filled", bound=Destination)


def write_pack(
    descriptor: int, features: Mapping[str, Feature], source: PackInput, key: str | None
) -> fitted.Features:
    """Writes the whole file, and returns its features. Those given lack only their sizes."""
    with syncing(descriptor):
        plan, draft = write_records(features, source, lambda plan: draft_for(plan, descriptor, key))
        saved = Saved(plan.fitted_features())
        draft.seal(side_sections(plan, saved))
    return fitted.Features(saved.restored())


def draft_for(plan: PackPlan, descriptor: int, key: str | None) -> Draft:
    fields = layout.fields_text(plan.sections)
    shapes = {name: (plan.firsts[name][-1], record.size) for name, record in plan.sections.items()}
    metadata = {"version": str(layout.version_for(plan.sections, plan.features))}
    return Draft(
        descriptor, metadata | ({} if key is None else {"key": key}) | {"fields": fields}, shapes
    )


def side_sections(plan: PackPlan, features: Saved) -> dict[str, bytes]:
    return {"tables": layout.tables_of(plan.sections), "features": features.to_bytes()}


def write_records(
    features: Mapping[str, Feature], source: PackInput, begin: Callable[[PackPlan], Filled]
) -> tuple[PackPlan, Filled]:
    """Plans, and writes this rank's parts to the destination that `begin` makes for the plan."""
    plan = PackPlan(features, source)
    with contextlib.closing(plan.holder):
        plan.decide()
        destination = begin(plan)
        _RecordWriter(plan, destination).run()
    destination.flush()
    source.ranks.barrier()
    return plan, destination


class _Span(NamedTuple):
    """Some of a section's bytes, and the records that have a part in them."""

    rows: range
    bytes: range


class _RecordWriter:
    def __init__(self, plan: PackPlan, destination: Destination) -> None:
        self._plan, self._destination, names = plan, destination, plan.source.columns
        copied = list(filter(plan.is_copied, plan.unread))
        keys = {one.key for one in copied}
        self._unread, self._everything = (
            ColumnReader([one for one in leaves if one.key not in keys], names, copied)
            for leaves in (plan.unread, plan.leaves)
        )
        firsts = plan.firsts[RECORDS]
        self._own_rows = range(firsts[plan.own_parts.start], firsts[plan.own_parts.stop])
        self._lists = [one for one in plan.leaves if one.list_columns]
        self._encoders = {
            section: Encoder(record, {name for name, _ in keys})
            for section, record in plan.sections.items()
        }

    def run(self) -> None:
        """Chunks that are held whole are written apart, so that even one part fills all cores."""
        plan, tasks = self._plan, list[Callable[[], Steps]]()
        held = {number: plan.held.pop(number, []) for number in plan.own_parts}
        if not (plan.unread or self._lists) and all(map(_is_in_memory, held.values())):
            tasks = self._tasks_across(held)
        else:
            for number, own in held.items():
                apart = [[one] for one in own] if own and not plan.unread else [own]
                tasks += [functools.partial(self._write, number, chunks) for chunks in apart]
        held.clear()

        def write(task: Callable[[], Steps]) -> Steps:
            for rows in task():
                plan.source.ranks.check()
                yield rows

        label = "Packing" if plan.source.ranks.rank == 0 else None
        run_parts(write, tasks, label=label, total=len(self._own_rows))

    def _tasks_across(self, held: Mapping[int, list[HeldChunk]]) -> list[Callable[[], Steps]]:
        """Where all is at hand, the file's pages are shared out, whichever chunks fill them."""
        firsts = self._plan.firsts[RECORDS]
        chunks = [(firsts[number], one.chunk) for number, own in held.items() for one in own]
        starts = [first + chunk.records[RECORDS].start for first, chunk in chunks]

        def write_span(span: _Span) -> Steps:
            low, high = (bisect.bisect(starts, row) for row in (span.rows[0], span.rows[-1]))
            own = chunks[low - 1 : high]
            pieces = [one.moved(first) for first, chunk in own for one in chunk.pieces[RECORDS]]
            self._put_span(RECORDS, span, pieces, {})
            yield len(span.rows)

        return [functools.partial(write_span, one) for one in self._spans(RECORDS, self._own_rows)]

    def _write(self, part: int, held: list[HeldChunk]) -> Iterator[int]:
        """Empties `held`, which frees its memory."""
        plan = self._plan
        if held and not plan.unread:
            chunk = self._with_heaps_written(part, plan.holder.fetch(held.pop()))
            yield self._put(RECORDS, part, chunk.records[RECORDS], chunk.pieces[RECORDS], {})
            return
        is_read_whole, beside = not held, collections.deque[NarrowChunk]()
        for chunk in (self._everything if is_read_whole else self._unread).read(
            plan.source.parts[part]
        ):
            rows = chunk.records[RECORDS]
            if is_read_whole:
                self._with_heaps_written(part, chunk)
            while beside and beside[0].records[RECORDS].stop <= rows.start:
                beside.popleft()
            while held and held[0].chunk.records[RECORDS].start < rows.stop:
                beside.append(self._with_heaps_written(part, plan.holder.fetch(held.pop(0))))
            plan.observe_copied(chunk.copied)
            pieces = [piece for one in (*beside, chunk) for piece in one.pieces[RECORDS]]
            yield self._put(RECORDS, part, rows, pieces, chunk.copied)
        for leaf in self._lists if is_read_whole else ():
            firsts = plan.firsts[leaf.section]
            if chunk.records[leaf.section].stop != firsts[part + 1] - firsts[part]:
                raise MisfitError(leaf.key[0])

    def _with_heaps_written(self, part: int, chunk: NarrowChunk) -> NarrowChunk:
        """It also makes the starts of its lists count from their heap's first item."""
        for leaf in self._lists:
            assert leaf.list_columns is not None
            (first, stop), items = (
                self._plan.firsts[leaf.section][part : part + 2],
                chunk.records[leaf.section],
            )
            if first + items.stop > stop:
                raise MisfitError(leaf.key[0])
            if leaf.is_strings:
                self._put_bytes(
                    leaf.section, first + items.start, chunk.pieces[leaf.section][0].data
                )
            else:
                self._put(leaf.section, part, items, chunk.pieces[leaf.section], {})
            for tiles, _, _ in chunk.pieces[RECORDS]:
                is_start = tiles["column"] == leaf.list_columns.start
                for name in "low", "high", "base":
                    tiles[name][is_start] += first
        return chunk

    def _put(
        self,
        section: str,
        part: int,
        rows: range,
        pieces: Sequence[Narrow],
        copied: Mapping[str, Array],
    ) -> int:
        """The `rows` and pieces count from the part's first record."""
        first = self._plan.firsts[section][part]
        moved, start = [one.moved(first) for one in pieces], first + rows.start

        def write_records(span: _Span) -> None:
            cut = slice(span.rows.start - start, span.rows.stop - start)
            self._put_span(section, span, moved, {name: one[cut] for name, one in copied.items()})

        map_parts(write_records, self._spans(section, range(start, start + len(rows))))
        return len(rows)

    def _put_bytes(self, section: str, start: int, data: Array) -> None:
        def write_bytes(span: _Span) -> None:
            own = data[span.bytes.start - start : span.bytes.stop - start]
            self._destination.write(section, span.bytes.start, own)

        map_parts(write_bytes, self._spans(section, range(start, start + len(data))))

    def _spans(self, section: str, rows: range) -> list[_Span]:
        """A record that lies across a cut is encoded twice, so that no page is copied."""
        size, origin = self._plan.sections[section].size, self._destination.start_of(section)
        if size == 0:  # there is nothing to write, but the values must still be the fields' own
            return [_Span(rows, range(0))] if rows else []
        spans, start, stop, helpers = [], rows.start * size, rows.stop * size, idle_threads()
        while start < stop:
            # Towards the end they shrink, so that the threads finish together.
            share = (stop - start) // (2 + 2 * helpers) if helpers else WRITE_BYTES
            end = start + max(1, min(share, WRITE_BYTES) - HUGE_PAGE + 1)
            end = min(stop, end + -(origin + end) % HUGE_PAGE)
            spans.append(_Span(range(start // size, -(-end // size)), range(start, start := end)))
        return spans

    def _put_span(
        self, section: str, span: _Span, pieces: Sequence[Narrow], copied: Mapping[str, Array]
    ) -> None:
        with stage("encode", lambda: {"rows": len(span.rows)}):
            records = self._encoders[section].encode(pieces, span.rows, copied)
        if span.bytes:
            skipped = span.bytes.start % records.shape[1]
            data = records.reshape(-1)[skipped : skipped + len(span.bytes)]
            self._destination.write(section, span.bytes.start, data)


def _is_in_memory(chunks: Sequence[HeldChunk]) -> bool:
    return bool(chunks) and all(one.places is None for one in chunks)
