"""Packs a table in streaming passes: a plan, and the records."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Protocol, TypeVar

from rowlane._features import fitted
from rowlane._features.chunks import row_counts
from rowlane._features.encode import encode
from rowlane._features.kinds.base import Feature
from rowlane._features.resolve import source_columns
from rowlane._queue import Steps, WorkerPool
from rowlane._records import layout
from rowlane._records.container import Draft
from rowlane._records.layout import RECORDS
from rowlane._records.pack import MisfitError, pack_records
from rowlane._system.memory import Array
from rowlane._writing.plan import PackInput, PackPlan
from rowlane.trace._spans import stage

SYNC_SECONDS = 0.1


class SectionWriter(Protocol):
    def write(self, data: Array) -> None: ...

    def flush(self) -> None: ...


class Destination(Protocol):
    """Where records go."""

    def stream(self, section: str, offset: int) -> SectionWriter:
        """For consecutive writes, from a byte of a section on."""


Filled = TypeVar("Filled", bound=Destination)


def write_pack(
    descriptor: int, features: Mapping[str, Feature], source: PackInput, key: str | None
) -> None:
    """Writes the whole file. The features lack only their sizes."""

    def begin(plan: PackPlan) -> Draft:
        os.ftruncate(descriptor, 0)
        return draft_for(plan, descriptor, key)

    with syncing(descriptor):
        plan, draft = write_records(features, source, begin)
        draft.seal(side_sections(plan))


@contextlib.contextmanager
def syncing(descriptor: int) -> Iterator[None]:
    """Lets the disk work during the block, which leaves the last `fsync` little to wait for."""
    is_over = threading.Event()

    def sync() -> None:
        while not is_over.wait(SYNC_SECONDS):
            os.fsync(descriptor)

    with WorkerPool("disk", workers=1) as queue:
        if os.fstat(descriptor).st_nlink:  # a file without a name need never reach the disk
            queue.submit(sync)
        try:
            yield
        finally:
            is_over.set()


def draft_for(plan: PackPlan, descriptor: int, key: str | None) -> Draft:
    fields, _ = layout.serialize(plan.sections)
    shapes = {name: (plan.firsts[name][-1], record.size) for name, record in plan.sections.items()}
    metadata = {"fields": fields} if key is None else {"key": key, "fields": fields}
    return Draft(descriptor, metadata, shapes)


def side_sections(plan: PackPlan) -> dict[str, bytes]:
    _, tables = layout.serialize(plan.sections)
    return {"tables": tables, "features": fitted.to_bytes(plan.fitted_features())}


def write_records(
    features: Mapping[str, Feature], source: PackInput, begin: Callable[[PackPlan], Filled]
) -> tuple[PackPlan, Filled]:
    """Plans, and writes this rank's parts to a destination. It may begin a second time."""
    while True:
        plan = PackPlan(features, source)
        destination, fits = begin(plan), True
        try:
            _write(destination, plan, source)
        except MisfitError:
            if not plan.claimed:
                raise
            fits = False
        if all(source.ranks.gather(fits)):
            return plan, destination
        # Writers have been known to get their statistics wrong.
        source = source._replace(bounds=lambda column: None)


def _write(destination: Destination, plan: PackPlan, source: PackInput) -> None:
    parts, columns = source.parts, source.columns
    heaps = {
        record.groups[0].feature: section
        for section, record in plan.sections.items()
        if section != RECORDS
    }
    wanted = source_columns(plan.features.values(), columns)

    def packed(section: str, values: Mapping[str, list[Array]], rows: int) -> Array:
        with stage("encode", lambda: {"rows": rows}):
            return pack_records(plan.sections[section], values, rows)

    def write(number: int) -> Steps:
        written = {section: firsts[number] for section, firsts in plan.firsts.items()}
        streams = {
            section: destination.stream(section, written[section] * record.size)
            for section, record in plan.sections.items()
        }
        for chunk in parts[number].read(wanted):
            values = {}
            for name, feature in plan.features.items():
                values[name], lengths = encode(feature, chunk, columns)
                plan.observe_claimed(name, values[name])
                if lengths is not None:
                    heap, items = heaps[name], len(values[name][0])
                    streams[heap].write(packed(heap, values, items))
                    values[name] = [written[heap] + lengths.cumsum() - lengths, lengths]
                    written[heap] += items
            streams[RECORDS].write(packed(RECORDS, values, len(chunk.positions)))
            yield len(chunk.positions)
        for name, heap in heaps.items():
            if written[heap] != plan.firsts[heap][number + 1]:
                raise MisfitError(name)
        for stream in streams.values():
            stream.flush()

    source.ranks.run(write, row_counts(parts), label="Packing")
