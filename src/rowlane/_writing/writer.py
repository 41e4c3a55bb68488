"""Packs a table: a plan, and then the records."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol, TypeVar

from rowlane._decode.narrow import Narrow
from rowlane._features import fitted
from rowlane._features.kinds.base import Feature
from rowlane._queue import Steps, run_parts
from rowlane._queue.parallel import map_parts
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
        """Flat bytes, in any order and from any thread. It keeps no reference to them."""

    def flush(self) -> None: ...


Filled = TypeVar("Filled", bound=Destination)


def write_pack(
    descriptor: int, features: Mapping[str, Feature], source: PackInput, key: str | None
) -> None:
    """Writes the whole file. The features lack only their sizes."""
    with syncing(descriptor):
        plan, draft = write_records(features, source, lambda plan: draft_for(plan, descriptor, key))
        draft.seal(side_sections(plan))


def draft_for(plan: PackPlan, descriptor: int, key: str | None) -> Draft:
    fields, _ = layout.serialize(plan.sections)
    shapes = {name: (plan.firsts[name][-1], record.size) for name, record in plan.sections.items()}
    metadata = {"version": str(layout.version_for(plan.sections))}
    return Draft(
        descriptor, metadata | ({} if key is None else {"key": key}) | {"fields": fields}, shapes
    )


def side_sections(plan: PackPlan) -> dict[str, bytes]:
    _, tables = layout.serialize(plan.sections)
    return {"tables": tables, "features": fitted.to_bytes(plan.fitted_features())}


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


class _RecordWriter:
    def __init__(self, plan: PackPlan, destination: Destination) -> None:
        self._plan, self._destination, names = plan, destination, plan.source.columns
        copied = list(filter(plan.is_copied, plan.unread))
        keys = {one.key for one in copied}
        self._unread, self._everything = (
            ColumnReader([one for one in leaves if one.key not in keys], names, copied)
            for leaves in (plan.unread, plan.leaves)
        )
        self._lists = [one for one in plan.leaves if one.list_columns]
        self._encoders = {
            section: Encoder(record, {name for name, _ in keys})
            for section, record in plan.sections.items()
        }

    def run(self) -> None:
        """Chunks that are held whole are written apart, so that even one part fills all cores."""
        plan, tasks = self._plan, list[tuple[int, list[HeldChunk]]]()
        for number in plan.own_parts:
            held = plan.held.pop(number, [])
            tasks += (
                [(number, [one]) for one in held] if held and not plan.unread else [(number, held)]
            )

        def write(task: tuple[int, list[HeldChunk]]) -> Steps:
            for rows in self._write(*task):
                plan.source.ranks.check()
                yield rows

        rows = (
            plan.firsts[RECORDS][plan.own_parts.stop] - plan.firsts[RECORDS][plan.own_parts.start]
        )
        label = "Packing" if plan.source.ranks.rank == 0 else None
        run_parts(write, tasks, label=label, total=rows)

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
            self._put(leaf.section, part, items, chunk.pieces[leaf.section], {})
            for tiles, _ in chunk.pieces[RECORDS]:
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
        size, first = self._plan.sections[section].size, self._plan.firsts[section][part]
        if size == 0:  # there is nothing to write, but the values must still be the fields' own
            self._encoders[section].encode(pieces, rows, copied)
            return len(rows)
        start, stop = (first + rows.start) * size, (first + rows.stop) * size
        aligned = start + -(self._destination.start_of(section) + start) % HUGE_PAGE

        def write_records(span: tuple[int, int]) -> None:
            """A record that lies across a cut is encoded twice, so that no page is copied."""
            cut = slice((span[0] - start) // size, -((start - span[1]) // size))
            with stage("encode", lambda: {"rows": len(rows[cut])}):
                own = {name: values[cut] for name, values in copied.items()}
                records = self._encoders[section].encode(pieces, rows[cut], own).reshape(-1)
            self._destination.write(
                section, span[0], records[span[0] % size :][: span[1] - span[0]]
            )

        cuts = [start, *range(aligned + WRITE_BYTES, stop, WRITE_BYTES), stop]
        map_parts(write_records, list(itertools.pairwise(cuts)) if start < stop else [])
        return len(rows)
