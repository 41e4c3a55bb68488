"""Decides how a table will be packed, from a sample and a pass over the columns in doubt."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rowlane._features.arrow import Columns
from rowlane._features.cast import is_float
from rowlane._features.chunks import Chunk, Part, row_counts
from rowlane._features.encode import encode
from rowlane._features.fills import bits_of
from rowlane._features.fit import with_sizes
from rowlane._features.kinds.base import Feature
from rowlane._features.resolve import LeafKey, keyed_leaves, source_columns
from rowlane._queue import Steps, run_parts
from rowlane._queue.ranks import ALONE, Ranks
from rowlane._records import layout
from rowlane._records.codecs.field import Field, Sample
from rowlane._records.layout import RECORDS, FieldGroup, Record
from rowlane._records.survey import Survey, field_for_ids
from rowlane._system.memory import Array
from rowlane._torch.tensors import storage_dtype
from rowlane.trace._spans import stage

SAMPLED_PARTS = 4
SAMPLE_VALUES = 1 << 14


class PackInput(NamedTuple):
    parts: Sequence[Part]
    columns: Columns
    bounds: Callable[[str], tuple[int, int] | None]
    """What the files claim of an integer column's range."""
    ranks: Ranks = ALONE
    """Each rank reads its share of the parts, and all come to the same plan."""


class PackPlan:
    """The layout of every section, and where each part's records go in it."""

    def __init__(self, features: Mapping[str, Feature], source: PackInput) -> None:
        self.features, self._parts, self._columns = features, source.parts, source.columns
        self._ranks, self._part_rows = source.ranks, row_counts(source.parts)
        self._fields: dict[LeafKey, Field] = {}
        self._sources: dict[LeafKey, Feature] = {}
        """A feature of just that leaf, for each leaf whose values must be seen."""
        for key, leaf in keyed_leaves(features):
            feature = features[key[0]]
            if leaf.id_count is not None and feature.dtype == "int64":
                self._fields[key] = field_for_ids(leaf.id_count)
            if key not in self._fields or feature.is_ragged:
                self._sources[key] = feature.with_leaves([leaf])
        lists = [name for name, feature in features.items() if feature.is_ragged]
        self._list_items = {name: [0] * len(self._parts) for name in lists}
        self._list_longest = {name: [0] * len(self._parts) for name in lists}

        self._surveys = self._propose()
        self.claimed = self._claim(source)
        """The leaves whose fields rest on the files' statistics, and which the survey skips."""
        in_doubt = {key: one for key, one in self._surveys.items() if key not in self._fields}
        self._survey(in_doubt)
        self._fields |= {key: survey.choose() for key, survey in in_doubt.items()}

        self.sections: dict[str, Record] = {}
        self.firsts: dict[str, list[int]] = {}
        """For each section, the first record of each part, and then the number of records."""
        for section, groups in layout.groups_of(features).items():
            self.sections[section] = Record([self._with_fields(section, group) for group in groups])
            counts = self._part_rows if section == RECORDS else self._list_items[groups[0].feature]
            self.firsts[section] = [0, *itertools.accumulate(counts)]

    def member_firsts(self, section: str) -> list[int]:
        """The first record that each rank writes, and then the number of records."""
        firsts = self.firsts[section]
        return [*(firsts[own.start] for own in self._ranks.shares(self._part_rows)), firsts[-1]]

    def _claim(self, source: PackInput) -> dict[str, list[int]]:
        claimed: dict[str, list[int]] = {}
        for (name, number), survey in self._surveys.items():
            feature = self.features[name]
            leaf = feature.leaves[number]
            if leaf.copied_column and survey.is_plain and leaf.dtype == feature.dtype:
                bounds = source.bounds(leaf.copied_column)
                fill = None if leaf.null_value is None else int(leaf.null_value)
                if bounds and (field := survey.field_within(*bounds, fill)):
                    self._fields[name, number] = field
                    claimed.setdefault(name, []).append(number)
        return claimed

    def _with_fields(self, section: str, group: FieldGroup) -> FieldGroup:
        name = group.feature
        if section == RECORDS and name in self._list_items:
            greatest = sum(self._list_items[name]), max(self._list_longest[name], default=0)
            return group._replace(fields=tuple(field_for_ids(n + 1) for n in greatest))
        return group._replace(
            fields=tuple(self._fields[name, at] for at in range(group.field_count))
        )

    def observe_claimed(self, feature: str, columns: list[Array]) -> None:
        """Sizes come from the rows that are packed, never from statistics."""
        for number in self.claimed.get(feature, ()):
            self._surveys[feature, number].observe(columns[number], range_only=True)

    def fitted_features(self) -> dict[str, Feature]:
        """Once every row has been observed."""
        self._merge([(name, at) for name, numbers in self.claimed.items() for at in numbers])
        ranges = {at: one.seen.extremes for at, one in self._surveys.items() if one.seen.count}
        return with_sizes(self.features, ranges)

    def _merge(self, keys: Sequence[LeafKey]) -> None:
        if self._ranks.size > 1:
            tallies = [one for key in sorted(keys) for one in self._surveys[key].tallies]
            for theirs in self._ranks.others([tally.findings() for tally in tallies]):
                for tally, findings in zip(tallies, theirs, strict=True):
                    tally.absorb(findings)

    def _chunks(self, part: Part, keys: Sequence[LeafKey], **hints: int) -> Iterator[Chunk]:
        wanted = source_columns((self._sources[key] for key in keys), self._columns)
        return part.read(wanted, **hints)

    def _propose(self) -> dict[LeafKey, Survey]:
        """Starts a survey for each field, from the first rows of a few evenly spaced parts."""
        keys = [key for key in self._sources if key not in self._fields]
        count = min(SAMPLED_PARTS, len(self._parts)) if keys else 0
        samples: list[list[Array]] = [[] for _ in range(count)]

        def sample(number: int) -> Steps:
            part, rows = self._parts[number * len(self._parts) // count], SAMPLE_VALUES // count
            chunk = next(self._chunks(part, keys, batch_rows=rows))
            chunk = chunk.cut(slice(rows))
            for key in keys:
                values = encode(self._sources[key], chunk, self._columns).columns[0].reshape(-1)
                # An odd stride reaches every position of the usual, even-sized rows.
                samples[number].append(values[:: len(values) // rows | 1].copy())
            yield 1

        surveys: dict[LeafKey, Survey] = {}

        def start(at: int) -> Steps:
            source = self._sources[keys[at]]
            dtype = storage_dtype(str(source.dtype))
            values = np.concatenate([np.empty(0, dtype), *(one[at] for one in samples)])
            surveys[keys[at]] = Survey(
                Sample(values, _fill_bits(source)), math.prod(source.shape or ())
            )
            yield 1

        own = self._ranks.run(sample, [1] * count, label="Sampling")
        samples = self._ranks.join(samples, own)
        label = "Sampling" if self._ranks.rank == 0 else None
        run_parts(start, range(len(keys)), label=label, total=len(keys))
        return surveys

    def _survey(self, surveys: Mapping[LeafKey, Survey]) -> None:
        """One pass over the columns that the sample left open."""
        keys = [
            key
            for key, source in self._sources.items()
            if source.is_ragged or (key in surveys and _needs_survey(source, surveys[key]))
        ]

        def observe(number: int) -> Steps:
            for chunk in self._chunks(self._parts[number], keys):
                for key in keys:
                    (values,), lengths = encode(self._sources[key], chunk, self._columns)
                    if key in surveys:
                        with stage("survey"):
                            surveys[key].observe(values.reshape(-1))
                    if lengths is not None:
                        self._list_items[key[0]][number] += len(values)
                        longest = self._list_longest[key[0]]
                        longest[number] = max(longest[number], int(lengths.max()))
                yield len(chunk.positions)

        if keys:
            own = self._ranks.run(observe, self._part_rows, label="Surveying")
            self._merge(list(surveys))
            for by_feature in self._list_items, self._list_longest:
                for name, by_part in by_feature.items():
                    by_feature[name] = self._ranks.join(by_part, own)


def _needs_survey(source: Feature, survey: Survey) -> bool:
    """Integers are read even if their codec is settled, since they need their sizes."""
    return not survey.is_settled or not is_float(str(source.dtype))


def _fill_bits(source: Feature) -> int | None:
    """What a null becomes. The sample may have none, though later rows have many."""
    (leaf,) = source.leaves
    return bits_of(leaf.null_value, str(leaf.dtype)) if leaf.dtype == source.dtype else None
