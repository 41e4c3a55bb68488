"""Decides how a table will be packed, from a sample and a pass over the columns in doubt."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rowlane._features.arrow import Columns
from rowlane._features.cast import cast, is_float
from rowlane._features.encode import Chunk, Part, encode, source_columns
from rowlane._features.fit import Place, row_count, with_sizes
from rowlane._features.specs import Column, Feature, Hashed, Leaf, Lists, Stack, Vocab, leaves
from rowlane._native.memory import Array, bits
from rowlane._native.tensors import storage_dtype
from rowlane._packed import layout
from rowlane._packed.layout import MAX_WIDTH, RECORDS, Field, Record
from rowlane._packed.survey import Survey, width_for
from rowlane._queue import Steps, run_parts
from rowlane.trace._spans import stage

SAMPLED_PARTS = 4
SAMPLE_VALUES = 1 << 14


class Source(NamedTuple):
    parts: Sequence[Part]
    columns: Columns
    bounds: Callable[[str], tuple[int, int] | None]
    """What the files claim of an integer column's range."""


class Plan:
    """The layout of every section, and where each part's records go in it."""

    def __init__(self, features: Mapping[str, Feature], source: Source) -> None:
        parts = source.parts
        self.features, self._parts, self._columns = features, parts, source.columns
        self._fields: dict[Place, Field] = {}
        self._sources: dict[Place, Feature] = {}
        for name, feature in features.items():
            for number, leaf in enumerate(leaves(feature)):
                if (field := _known_field(feature, leaf)) is not None:
                    self._fields[name, number] = field
                if field is None or isinstance(feature, Lists):
                    is_stacked = isinstance(feature, Stack)
                    self._sources[name, number] = (
                        Stack((leaf,), feature.dtype) if is_stacked else feature
                    )
        self._list_items = {
            name: [0] * len(parts) for name, one in features.items() if isinstance(one, Lists)
        }
        self._list_longest = {name: [0] * len(parts) for name in self._list_items}

        self._surveys = self._propose()
        self.claimed: dict[str, list[int]] = {}
        """The leaves whose fields rest on the files' statistics, and which the survey skips."""
        for (name, number), survey in self._surveys.items():
            leaf = leaves(features[name])[number]
            if isinstance(leaf, Column) and survey.is_plain and leaf.dtype == features[name].dtype:
                bounds = source.bounds(leaf.column) if "int" in str(leaf.dtype) else None
                if bounds and (field := survey.settle(*bounds, leaf.fill)):
                    self._fields[name, number] = field
                    self.claimed.setdefault(name, []).append(number)
        open_surveys = {
            place: one for place, one in self._surveys.items() if place not in self._fields
        }
        self._survey(open_surveys)
        self._fields |= {place: survey.choose() for place, survey in open_surveys.items()}

        self.sections: dict[str, Record] = {}
        self.firsts = {RECORDS: [*(part.start for part in parts), row_count(parts)]}
        """For each section, the first record of each part, and then the number of records."""
        for section, groups in layout.groups_of(features).items():
            filled = []
            for group in groups:
                name = group.feature
                if section == RECORDS and name in self._list_items:
                    fields = self._span_fields(name)
                else:
                    fields = tuple(self._fields[name, at] for at in range(group.field_count))
                filled.append(group._replace(fields=fields))
            self.sections[section] = Record(filled)
            if section != RECORDS:
                self.firsts[section] = [
                    0,
                    *itertools.accumulate(self._list_items[groups[0].feature]),
                ]

    def observe_claimed(self, feature: str, columns: list[Array]) -> None:
        """Sizes come from the rows that are packed, never from statistics."""
        for number in self.claimed.get(feature, ()):
            self._surveys[feature, number].note_range(columns[number])

    def fitted_features(self) -> dict[str, Feature]:
        """Once every row has been observed."""
        ranges = {place: one.extremes for place, one in self._surveys.items() if one.extremes}
        return with_sizes(self.features, ranges)

    def _span_fields(self, name: str) -> tuple[Field, ...]:
        greatest = sum(self._list_items[name]), max(self._list_longest[name], default=0)
        return tuple(Field("for", width_for(value + 1)) for value in greatest)

    def _chunks(self, part: Part, places: Sequence[Place], **hints: int) -> Iterator[Chunk]:
        wanted = {str(place): self._sources[place] for place in places}
        return part.read(source_columns(wanted, self._columns), **hints)

    def _propose(self) -> dict[Place, Survey]:
        """Starts a survey for each field, from the first rows of a few evenly spaced parts."""
        places = [place for place in self._sources if place not in self._fields]
        count = min(SAMPLED_PARTS, len(self._parts)) if places else 0
        samples: list[dict[Place, Array]] = [{} for _ in range(count)]

        def sample(number: int) -> Steps:
            part, rows = self._parts[number * len(self._parts) // count], SAMPLE_VALUES // count
            chunk = next(self._chunks(part, places, batch_rows=rows))
            chunk = Chunk(chunk.batch[:rows], chunk.positions[:rows], chunk.origin)
            for place in places:
                values = encode(self._sources[place], chunk, self._columns).columns[0].reshape(-1)
                # An odd stride reaches every position of the usual, even-sized rows.
                samples[number][place] = values[:: len(values) // rows | 1].copy()
            yield 1

        surveys: dict[Place, Survey] = {}

        def start(place: Place) -> Steps:
            source = self._sources[place]
            dtype = storage_dtype(str(source.dtype))
            values = np.concatenate([np.empty(0, dtype), *(one[place] for one in samples)])
            surveys[place] = Survey(
                dtype, values, _fill_bits(source), math.prod(source.shape or ())
            )
            yield 1

        run_parts(sample, range(count), label="Sampling", total=count)
        run_parts(start, places, label="Sampling", total=len(places))
        return surveys

    def _survey(self, surveys: Mapping[Place, Survey]) -> None:
        """One pass over the columns that the sample left open. Integers also need their sizes."""
        places = [
            place
            for place, source in self._sources.items()
            if isinstance(source, Lists)
            or (
                place in surveys and not (surveys[place].is_settled and is_float(str(source.dtype)))
            )
        ]

        def observe(number: int) -> Steps:
            for chunk in self._chunks(self._parts[number], places):
                for place in places:
                    (values,), lengths = encode(self._sources[place], chunk, self._columns)
                    if place in surveys:
                        with stage("survey"):
                            surveys[place].observe(values.reshape(-1))
                    if lengths is not None:
                        self._list_items[place[0]][number] += len(values)
                        longest = self._list_longest[place[0]]
                        longest[number] = max(longest[number], int(lengths.max()))
                yield len(chunk.positions)

        if places:
            run_parts(
                observe, range(len(self._parts)), label="Surveying", total=row_count(self._parts)
            )


def _known_field(feature: Feature, leaf: Leaf) -> Field | None:
    """Ids fill a range that is known without reading them."""
    if isinstance(leaf, Vocab | Hashed) and feature.dtype == "int64":
        width = width_for(leaf.size)
        return Field("for", width) if width <= MAX_WIDTH else Field("raw", 64)
    return None


def _fill_bits(source: Feature) -> int | None:
    """What a null becomes. The sample may have none, though later rows have many."""
    (leaf,) = leaves(source)
    if not isinstance(leaf, Column) or leaf.dtype != source.dtype:
        return None
    if leaf.fill is None and not is_float(str(leaf.dtype)):
        return None
    fill = np.array([math.nan if leaf.fill is None else leaf.fill])
    return int(bits(cast(fill, str(leaf.dtype), "the fill"))[0])
