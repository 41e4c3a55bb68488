"""Packs a table in streaming passes: vocabularies, a plan, and the records."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from rowlane._features import fitted
from rowlane._features.arrow import Columns
from rowlane._features.encode import Part, encode, source_columns
from rowlane._features.fit import fit_vocabularies, row_count
from rowlane._features.specs import Feature
from rowlane._packed import layout
from rowlane._packed.container import Draft
from rowlane._packed.layout import RECORDS
from rowlane._packed.pack import MisfitError, Packer
from rowlane._packed.plan import Plan, Source
from rowlane._queue import Steps, run_parts


def write_pack(
    descriptor: int, features: Mapping[str, Feature], source: Source, key: str | None
) -> None:
    """Fits what is unfitted of resolved features, and writes the whole file."""
    features = fit_vocabularies(features, source.parts, source.columns)
    plan = Plan(features, source)
    try:
        _write(descriptor, plan, source, key)
    except MisfitError:
        if not plan.claimed:
            raise
        # Writers have been known to get their statistics wrong.
        os.ftruncate(descriptor, 0)
        _write(descriptor, Plan(features, source._replace(bounds=lambda column: None)), source, key)


def _write(descriptor: int, plan: Plan, source: Source, key: str | None) -> None:
    fields, tables = layout.serialize(plan.sections)
    shapes = {name: (plan.firsts[name][-1], record.size) for name, record in plan.sections.items()}
    metadata = {"fields": fields} if key is None else {"key": key, "fields": fields}
    draft = Draft(descriptor, metadata, shapes)
    _write_records(draft, plan, source.parts, source.columns)
    draft.seal({"tables": tables, "features": fitted.to_bytes(plan.fitted_features())})


def _write_records(draft: Draft, plan: Plan, parts: Sequence[Part], columns: Columns) -> None:
    packers = {section: Packer(record) for section, record in plan.sections.items()}
    heaps = {
        record.groups[0].feature: section
        for section, record in plan.sections.items()
        if section != RECORDS
    }
    wanted = source_columns(plan.features, columns)

    def write(number: int) -> Steps:
        written = {section: firsts[number] for section, firsts in plan.firsts.items()}
        streams = {
            section: draft.stream(section, written[section] * record.size)
            for section, record in plan.sections.items()
        }
        for chunk in parts[number].read(wanted):
            values = {}
            for name, feature in plan.features.items():
                values[name], lengths = encode(feature, chunk, columns)
                plan.observe_claimed(name, values[name])
                if lengths is not None:
                    heap, items = heaps[name], len(values[name][0])
                    streams[heap].write(packers[heap].pack(values, items))
                    values[name] = [written[heap] + lengths.cumsum() - lengths, lengths]
                    written[heap] += items
            streams[RECORDS].write(packers[RECORDS].pack(values, len(chunk.positions)))
            yield len(chunk.positions)
        for name, heap in heaps.items():
            if written[heap] != plan.firsts[heap][number + 1]:
                raise MisfitError(name)
        for stream in streams.values():
            stream.flush()

    run_parts(write, range(len(parts)), label="Packing", total=row_count(parts))
