"""Decides how a table will be packed, and holds what it had to decode for that."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rowlane._features.cast import is_float
from rowlane._features.chunks import Part, row_count, row_counts
from rowlane._features.columns import Columns
from rowlane._features.fit import with_sizes
from rowlane._features.kinds.base import Feature
from rowlane._features.kinds.sparse import has_sparse
from rowlane._features.resolve import LeafKey
from rowlane._progress import progress
from rowlane._queue import Steps
from rowlane._queue.parallel import map_parts
from rowlane._queue.ranks import ALONE, Ranks
from rowlane._records import layout
from rowlane._records.codecs.field import Field
from rowlane._records.codecs.raw import Raw
from rowlane._records.codecs.tallies import Extremes
from rowlane._records.layout import RECORDS, FieldGroup, Record
from rowlane._records.survey import Survey, field_for_ids
from rowlane._records.surveyor import Surveyor
from rowlane._system.cgroups import memory_limit
from rowlane._system.memory import Array
from rowlane._writing import held, sampling
from rowlane._writing.columns import ColumnReader, NarrowChunk, PackedLeaf, packed_leaves
from rowlane._writing.held import HeldChunk, Holder
from rowlane._writing.sampling import Sampled
from rowlane.trace._spans import stage

SMALL_TABLE_BYTES = 512 << 20
"""Decoded. Up to here a table is held whole, which costs less than reading its sample twice."""


class PackInput(NamedTuple):
    parts: Sequence[Part]
    columns: Columns
    ranks: Ranks = ALONE
    """Each rank reads its share of the parts, and all come to the same plan."""
    spill_folder: Path | None = None
    """Without one, what does not fit in memory is read again."""


class PackPlan:
    """The layout of every section, and where each part's records go in it."""

    def __init__(self, features: Mapping[str, Feature], source: PackInput) -> None:
        self.features, self.source = features, source
        self._ranks, self._part_rows = source.ranks, row_counts(source.parts)
        self.own_parts = source.ranks.shares(self._part_rows)[source.ranks.rank]
        self.leaves, self._groups = packed_leaves(features), layout.groups_of(features)
        self._widths = {
            section: sum(math.prod(group.shape) for group in groups)
            for section, groups in self._groups.items()
        }
        self._surveys: dict[LeafKey, list[Survey]] = {}
        self._surveyors: dict[str, Surveyor] = {}
        self.held: dict[int, list[HeldChunk]] = {}
        """The chunks of the parts that there was room for."""
        self.unread: list[PackedLeaf] = []
        """The leaves whose fields need no survey, and which the held chunks lack."""
        heaps = [section for section in self._groups if section != RECORDS]
        self._counts = {RECORDS: self._part_rows} | {h: [0] * len(source.parts) for h in heaps}
        self._longest = {heap: [0] * len(source.parts) for heap in heaps}

        size = row_count(source.parts) * sum(one.row_bytes for one in self.leaves)
        has_arrays = bool(heaps) or any(one.may_be_copied for one in self.leaves)
        self._is_small = size <= SMALL_TABLE_BYTES and not has_arrays
        memory = math.inf if self._is_small else min(held.MEMORY_BYTES, memory_limit() // 16)
        if has_sparse(features):
            memory = 0  # entries are about as quick to read again
        self.holder = Holder(memory, source.spill_folder, size)

    def decide(self) -> None:
        """A sample proposes each field's codec, and a survey of all values chooses it."""
        leaves = [one for one in self.leaves if _known_field(one) is None]
        if self._is_small:
            self._propose(self._read_and_sample(leaves))
            map_parts(self._survey, [one.chunk for own in self.held.values() for one in own])
        else:
            self._propose(self._sample_ahead(leaves))
            self.unread = list(filter(self._needs_no_survey, self.leaves))
            surveyed = [one for one in self.leaves if not self._needs_no_survey(one)]
            self._read(surveyed, lambda part, chunk: self._survey(chunk))
        for surveyor in self._surveyors.values():
            surveyor.finish(is_all_seen=self._ranks.size == 1)
        unread = {one.key for one in self.unread}
        self._merge([key for key in self._surveys if key not in unread])
        for by_part in (*list(self._counts.values())[1:], *self._longest.values()):
            by_part[:] = self._ranks.join(by_part, self.own_parts)
        self.firsts = {name: [0, *itertools.accumulate(n)] for name, n in self._counts.items()}
        """For each section, the first record of each part, and then the number of records."""
        self.sections = self._lay_out()

    def member_firsts(self, section: str) -> list[int]:
        """The first record that each rank writes, and then the number of records."""
        firsts = self.firsts[section]
        return [*(firsts[own.start] for own in self._ranks.shares(self._part_rows)), firsts[-1]]

    def observe_copied(self, copied: Mapping[str, Array]) -> None:
        """Integers need their sizes, even if they needed no survey."""
        for name, values in copied.items():
            if not is_float(str(self.features[name].dtype)):
                self._surveys[name, 0][0].seen.add(values.size, Extremes.of(values.reshape(-1)))

    def fitted_features(self) -> dict[str, Feature]:
        """Once every row has been observed."""
        self._merge([one.key for one in self.unread if one.key in self._surveys])
        ranges = {
            key: (min(low for low, _ in seen), max(high for _, high in seen))
            for key, surveys in self._surveys.items()
            if (seen := [one.seen.extremes for one in surveys if one.seen.count])
        }
        return with_sizes(self.features, ranges)

    def is_copied(self, leaf: PackedLeaf) -> bool:
        """Of an unread leaf."""
        return leaf.may_be_copied and leaf.key in self._surveys

    def _needs_no_survey(self, leaf: PackedLeaf) -> bool:
        if leaf.section != RECORDS or leaf.key not in self._surveys:
            return leaf.section == RECORDS
        first, *others = self._surveys[leaf.key]
        has_no_size = is_float(str(leaf.feature.dtype))
        return first.is_settled and not others and (leaf.may_be_copied or has_no_size)

    def _read_and_sample(self, leaves: Sequence[PackedLeaf]) -> list[Sampled]:
        """Reads all leaves, and samples these."""
        own, starts = self.own_parts, [0, *itertools.accumulate(self._part_rows)]
        rows = range(starts[own.start], starts[own.stop])
        sample = sampling.SpreadSample(rows, starts[-1], self._widths[RECORDS])
        self._read(self.leaves, lambda part, chunk: sample.add(part.start, chunk.pieces[RECORDS]))
        found = self._gathered(leaves, [[sample.of(one.columns) for one in leaves]])
        if self._ranks.size > 1 or not rows:
            return found
        _, lows, highs = sample.seen.united()
        return [
            Sampled(
                leaf,
                values,
                width,
                Extremes(lows[leaf.columns[0]], highs[leaf.columns[0]]) if width == 1 else None,
            )
            for leaf, values, width, _ in found
        ]

    def _sample_ahead(self, leaves: Sequence[PackedLeaf]) -> list[Sampled]:
        parts = self.source.parts
        numbers = sampling.sampled_parts(len(parts)) if leaves else []

        def sample(number: int) -> list[Array]:
            rows = sampling.SAMPLE_VALUES // len(numbers)
            return sampling.read_sample(parts[number], leaves, self.source.columns, rows)

        return self._gathered(
            leaves, map_parts(sample, [n for n in numbers if n in self.own_parts])
        )

    def _gathered(self, leaves: Sequence[PackedLeaf], own: list[list[Array]]) -> list[Sampled]:
        """Each leaf's sample, of which this rank has some pieces."""
        pieces = [one for theirs in self._ranks.gather(own) for one in theirs]
        joined = (
            pieces[0]
            if len(pieces) == 1
            else [
                np.concatenate([np.empty(0, np.int64), *(one[at] for one in pieces)])
                for at in range(len(leaves))
            ]
        )
        return [
            Sampled(leaf, one, len(leaf.columns)) for leaf, one in zip(leaves, joined, strict=True)
        ]

    def _propose(self, samples: Sequence[Sampled]) -> None:
        leaves = [one.leaf for one in samples]
        with progress("Sampling" if self._ranks.rank == 0 else None, len(leaves)) as advance:
            for leaf, surveys in zip(leaves, sampling.start_surveys(samples), strict=True):
                self._surveys[leaf.key] = surveys
                advance(1)
        tiled = [RECORDS, *(one.section for one in self.leaves if not one.is_strings)]
        watched: dict[str, list[tuple[range, Survey]]] = {section: [] for section in tiled}
        for leaf in leaves:
            first, *others = surveys = self._surveys[leaf.key]
            each = [leaf.columns[at : at + 1] for at in range(len(surveys))]
            watched[leaf.section] += (
                zip(each, surveys, strict=True) if others else [(leaf.columns, first)]
            )
        self._surveyors = {name: Surveyor(own, self._widths[name]) for name, own in watched.items()}

    def _read(
        self, leaves: Sequence[PackedLeaf], inspect: Callable[[Part, NarrowChunk], None]
    ) -> None:
        reader = ColumnReader(leaves, self.source.columns)

        def read(number: int) -> Steps:
            part, chunks = self.source.parts[number], list[HeldChunk | None]()
            for chunk in reader.read(part, is_kept=self.holder.has_memory):
                inspect(part, chunk)
                for heap, longest in chunk.longest.items():
                    self._counts[heap][number] = chunk.records[heap].stop
                    self._longest[heap][number] = max(self._longest[heap][number], longest)
                chunks.append(None if None in chunks[-1:] else self.holder.hold(chunk))
                yield len(chunk.records[RECORDS])
            if chunks[-1] is not None:
                self.held[number] = [one for one in chunks if one is not None]

        if leaves:
            self._ranks.run(read, self._part_rows, label="Reading")

    def _survey(self, chunk: NarrowChunk) -> None:
        for section, surveyor in self._surveyors.items():
            with stage("survey"):
                surveyor.add(chunk.pieces[section])

    def _merge(self, keys: Sequence[LeafKey]) -> None:
        if self._ranks.size > 1:
            tallies = [tally for key in keys for one in self._surveys[key] for tally in one.tallies]
            for theirs in self._ranks.others([tally.findings() for tally in tallies]):
                for tally, findings in zip(tallies, theirs, strict=True):
                    tally.absorb(findings)

    def _lay_out(self) -> dict[str, Record]:
        fields: dict[tuple[str, str], list[Field]] = {}
        for leaf in self.leaves:
            name, known = leaf.key[0], _known_field(leaf)
            own = map(Survey.choose, self._surveys[leaf.key]) if known is None else [known]
            fields.setdefault((leaf.section, name), []).extend(own)
            if leaf.section != RECORDS:
                greatest = (
                    self.firsts[leaf.section][-1],
                    max(self._longest[leaf.section], default=0),
                )
                fields[RECORDS, name] = [field_for_ids(one + 1) for one in greatest]
        return {
            section: Record([_filled(one, fields[section, one.feature]) for one in groups])
            for section, groups in self._groups.items()
        }


def _known_field(leaf: PackedLeaf) -> Field | None:
    """If no values could change it."""
    if leaf.is_strings:
        return Raw(8)
    ids = leaf.feature.leaves[0].id_count if leaf.feature.dtype == "int64" else None
    return None if ids is None else field_for_ids(ids)


def _filled(group: FieldGroup, fields: Sequence[Field]) -> FieldGroup:
    if len(fields) > group.field_count:
        return group.with_columns(tuple(fields))
    return group._replace(fields=tuple(fields))
