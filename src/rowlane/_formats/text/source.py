"""A text file: what a pass learnt of it, which is remembered, and its rows once they are needed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import pyarrow as pa

from rowlane._errors import FileError, FormatError
from rowlane._formats import remembered
from rowlane._formats.source_file import SourceFile
from rowlane._formats.text.evidence import Evidence, Example, or_null
from rowlane._formats.text.options import Format
from rowlane._lazy import cached_property

if TYPE_CHECKING:
    from rowlane._formats.text.cells import Rules
    from rowlane._formats.text.pieces import Piece

CSV, TSV, JSON_LINES = "CSV", "TSV", "JSON Lines"
RULES = 1
"""It rises whenever the same text gives other values, or is cut into other blocks."""
_FORMATS = {"csv": CSV, "tsv": TSV, "jsonl": JSON_LINES, "ndjson": JSON_LINES, "json": JSON_LINES}
_COMPRESSIONS = "gz", "gzip", "zst", "zstd", "bz2", "xz", "zip"


def format_by_name(name: str) -> str | None:
    stem, _, suffix = name.lower().rpartition(".")
    if suffix in _COMPRESSIONS:
        stem, _, suffix = stem.rpartition(".")
    return _FORMATS.get(suffix) if stem else None


class NoHeaderError(FormatError):
    """A file's first line is like its rows, and nobody has said which it is."""


class Summary(NamedTuple):
    names: list[str]
    unnamed: list[str]
    columns: dict[str, Evidence]
    piece_rows: list[int]

    def layout(self) -> object:
        """All that types and parts depend on, without what only messages use."""
        facts = {name: (one.kind, one.readings, one.marks) for name, one in self.columns.items()}
        return self.names, self.unnamed, facts, self.piece_rows


class Parsed(NamedTuple):
    summary: Summary
    pieces: list[Piece]
    rules: Rules


class TextFile:
    def __init__(self, file: SourceFile, format: str, options: Format) -> None:
        self.file, self.format, self.options = file, format, options
        self.summary: Summary | None = None
        self.parsed: Parsed | None = None

    @cached_property
    def key(self) -> str | None:
        if (identity := self.file.identity()) is None:
            return None
        return remembered.key_of("text", RULES, self.format, self.options._key(), identity)

    def recall(self) -> None:
        if self.summary is None and self.key and (known := remembered.recall(self.key)):
            self.summary = _summary_from(known)

    def learn(self, parsed: Parsed) -> None:
        known, self.summary = self.summary, self.summary or parsed.summary
        if known != parsed.summary and self.key:
            remembered.remember(self.key, _to_remember(parsed.summary))
        if known is not None and known.layout() != parsed.summary.layout():
            raise FileError(
                f"{self.file.name!r} is no longer as it was remembered in the cache. Open it again."
            )
        self.parsed = parsed


def summarise(sources: Sequence[TextFile]) -> list[Summary]:
    for source in sources:
        source.recall()
    load([source for source in sources if source.summary is None])
    return [source.summary for source in sources if source.summary is not None]


def load(sources: Sequence[TextFile]) -> None:
    if new := [source for source in sources if source.parsed is None]:
        from rowlane._formats.text.parsing import parse

        for source, parsed in zip(new, parse(new), strict=True):
            source.learn(parsed)


def _to_remember(summary: Summary) -> remembered.Remembered:
    kinds = {name: or_null(one.kind) for name, one in summary.columns.items()}
    facts = [
        [kind is not None, None if readings is None else sorted(readings), sorted(marks), *rest]
        for kind, readings, marks, *rest in summary.columns.values()
    ]
    notes = [summary.names, summary.unnamed, facts]
    return remembered.Remembered(pa.schema(kinds), summary.piece_rows, notes)


def _summary_from(known: remembered.Remembered) -> Summary:
    assert isinstance(known.notes, list)
    names, unnamed, facts = known.notes
    columns = {
        field.name: Evidence(
            field.type if has_type else None,
            None if readings is None else frozenset(readings),
            frozenset(marks),
            example and Example(*example),
            is_mixed,
        )
        for field, (has_type, readings, marks, example, is_mixed) in zip(
            known.schema, facts, strict=True
        )
    }
    return Summary(names, unnamed, columns, known.part_rows)
