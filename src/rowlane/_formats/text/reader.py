"""Text files as readers, with the types that all of a table's values allow."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa

from rowlane._decode import plan
from rowlane._decode.batch import AnyBatch, PlannedBatch
from rowlane._decode.columns import Numbers
from rowlane._errors import DataError, FormatError, unknown_name
from rowlane._features import arrow
from rowlane._formats.batches import as_type
from rowlane._formats.reader import BATCH_ROWS, FileReader, Request, batches_of, runs
from rowlane._formats.source_file import SourceFile
from rowlane._formats.text.evidence import AS_STORED, INTEGER, Verdict, merged, or_null, settle
from rowlane._formats.text.options import Format
from rowlane._formats.text.source import (
    CSV,
    JSON_LINES,
    TSV,
    Summary,
    TextFile,
    format_by_name,
    load,
    summarise,
)
from rowlane.trace._spans import stage

_PIECES_A_PART = 8
_PLANNED_TYPES = pa.int32(), pa.int64(), pa.float32(), pa.float64()
_SETTLED = "schema", "part_rows"


class TextReader(FileReader):
    """Opening one reads nothing, so that `together` can parse many at once."""

    def __init__(self, source: TextFile) -> None:
        super().__init__(source.file)
        self.source, self.format = source, source.format
        self._table = [source]

    def __getattr__(self, name: str) -> object:
        """One that is asked before it has joined a table is a table by itself."""
        if name not in _SETTLED:
            raise AttributeError(name)
        _settle([self])
        return getattr(self, name)

    def _adopt(
        self, table: list[TextFile], summary: Summary, verdicts: Mapping[str, Verdict]
    ) -> None:
        self._table = table
        names = [name for name in summary.names if name in verdicts]
        self._verdicts = own = {name: verdicts[name] for name in names}
        self.unavailable = {name: one.remark for name, one in own.items() if one.kind is None}
        self.remarks = {
            name: one.remark for name, one in own.items() if one.kind is not None and one.remark
        }
        self.integers = {
            name
            for name, one in summary.columns.items()
            if INTEGER in (one.readings or ()) or one.kind == pa.int64()
        }
        self.unstored = [name for name in summary.unnamed if name in names[:1]]
        rows = summary.piece_rows
        self._runs = runs([max(one, BATCH_ROWS // _PIECES_A_PART) for one in rows], BATCH_ROWS)
        self.part_rows = [sum(rows[run.start : run.stop]) for run in self._runs]
        self.schema = pa.schema([(name, or_null(own[name].kind)) for name in names])

    def identity(self) -> object:
        self.file.check_unchanged()
        readings = [[one.reading, str(one.kind)] for one in self._verdicts.values()]
        return self.source.key and [self.source.key, readings]

    def prepare(self) -> None:
        if self.source.parsed is None:
            load(self._table)

    def _decode(self, part: int, request: Request) -> Iterator[AnyBatch]:
        load([self.source])
        parsed = self.source.parsed
        assert parsed is not None
        verdicts = {name: self._verdicts[name] for name in request.columns}
        for number in self._runs[part]:
            with stage("decode"):
                try:
                    arrays = parsed.pieces[number].read(verdicts, parsed.rules)
                except pa.ArrowInvalid as error:
                    raise DataError(
                        f"{self.name!r} has an integer that would be rounded among the floats of "
                        f"its column: {error}. Write such integers as strings."
                    ) from error
            yield from self._batches(arrays, request, parsed.pieces[number].rows)

    def _batches(
        self, arrays: dict[str, pa.Array], request: Request, rows: int
    ) -> Iterator[AnyBatch]:
        kinds = {name: self._verdicts[name].kind for name in arrays}
        if request.encoded:
            columns = {name: _planned(array, kinds[name]) for name, array in arrays.items()}
            yield PlannedBatch(columns, range(rows), self.file.reading)
        else:
            yield from batches_of(
                pa.table({name: as_type(one, kinds[name]) for name, one in arrays.items()})
            )


def _planned(array: pa.Array, kind: pa.DataType) -> Numbers | pa.Array:
    """The decoder then takes numbers from the spill straight to their place in a batch or pack."""
    if kind not in _PLANNED_TYPES:
        return array
    (bits, data), count, start = array.buffers(), len(array), array.offset
    values = plan.plain(count, data, arrow.numpy_type(array.type), start)
    valid = plan.bits(count, bits, start) if array.null_count else None
    return Numbers(kind, arrow.numpy_type(kind), values, valid)


def open_text(file: SourceFile, options: Format | None) -> TextReader | None:
    """None if neither its name nor the user says that it is text."""
    format = format_by_name(file.name) or format_by_name(file.path)  # the name may be a link's
    if options is not None and format != TSV:
        format = CSV
    return None if format is None else TextReader(TextFile(file, format, options or Format()))


def with_shared_types(readers: Sequence[TextReader]) -> list[TextReader]:
    """New ones, since another filter may put the same files into another table."""
    joined = [TextReader(reader.source) for reader in readers]
    _settle(joined)
    if not any(reader.schema or reader.part_rows for reader in joined):
        skip = joined[0].source.options.skip
        cause = f" after the {skip:,} lines to skip" if skip else ", so its writer may have failed"
        raise FormatError(f"{joined[0].name!r} holds no text{cause}.")
    known = dict.fromkeys(name for reader in joined for name in reader.schema.names)
    for name, _ in joined[0].source.options.types:
        if name not in known:
            raise unknown_name("column", name, known)
    return joined


def _settle(readers: Sequence[TextReader]) -> None:
    table = [reader.source for reader in readers]
    pairs = list(zip(readers, summarise(table), strict=True))
    for is_json in False, True:
        if alike := [pair for pair in pairs if (pair[0].format == JSON_LINES) == is_json]:
            verdicts = _verdicts(alike, is_json)
            for reader, summary in alike:
                reader._adopt(table, summary, verdicts)


def _verdicts(files: Sequence[tuple[TextReader, Summary]], is_json: bool) -> dict[str, Verdict]:
    options = files[0][0].source.options
    columns = merged(
        {name: one.placed(file=reader.name) for name, one in summary.columns.items()}
        for reader, summary in files
    )
    found, named = settle(columns, None if is_json else options), dict(options.types)
    verdicts = {}
    for _, summary in files:
        for name in summary.names:
            verdict = found.get(name) or Verdict(AS_STORED, named.get(name, pa.null()))
            # A separator at the end of each line makes no column.
            if name not in summary.unnamed or verdict.kind != pa.null():
                verdicts[name] = verdict
    return verdicts
