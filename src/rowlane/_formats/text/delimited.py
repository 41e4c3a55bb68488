"""CSV and TSV: pyarrow splits blocks of rows into cells."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.csv

from rowlane._formats.source_file import SourceFile
from rowlane._formats.text import cells, stream
from rowlane._formats.text.cells import Column, Rules
from rowlane._formats.text.dialect import SAMPLE_BYTES, Dialect, Sniffer
from rowlane._formats.text.evidence import Evidence
from rowlane._formats.text.options import Format
from rowlane._formats.text.pieces import Header, Piece, Work
from rowlane._formats.text.quoting import BACKSLASH, DOUBLED, UNQUOTED, QuoteError, Quoting
from rowlane._formats.text.stream import Block, RowError, Text
from rowlane.trace._spans import stage

_BYTES_A_COLUMN, _MOST_BLOCK_BYTES = 64 << 10, 32 << 20
_TOTALS = "total", "totals", "grand total", "sum"
_ENCODING = "Name its encoding, as in format=rl.csv(encoding='cp1252')."


def work(
    file: SourceFile, options: Format, usual_separator: str, sniffer: Sniffer
) -> Iterator[Header | Work]:
    """If its quotes turn out to follow other rules than its first lines showed, it begins anew."""
    dialect, errors, escapes = None, [], list[str]()
    while True:
        with contextlib.ExitStack() as stack:
            text = Text(file, options.encoding, stack)
            _skip_lines(text, options.skip or 0)
            if dialect is None:
                with stage("sniff"):
                    dialect = sniffer.dialect(_first_lines(text), options, usual_separator)
            _skip_lines(text, dialect.skip)
            try:
                yield from _Table(dialect, options).work(text)
                return
            except QuoteError as error:
                errors.append(error)
        escapes.append(dialect.escape)
        others = [DOUBLED, *[BACKSLASH] * errors[-1].has_backslash]
        others += [UNQUOTED] * (dialect.separator == "\t")  # most logs and corpora are so
        if not (others := [one for one in others if one not in escapes]):
            raise max(errors, key=lambda error: error.line)
        dialect = dialect._replace(escape=others[0])


def _whole_lines(text: Text, count: int) -> bytes:
    """At least so many, unless the text ends sooner or they are over the limit."""
    size = SAMPLE_BYTES
    while size <= len(data := text.peek(size)):
        if size > stream.LONGEST_ROW or stream.count_lines(data) > count:
            return bytes(data[: stream.last_line_end(data) or size])
        size *= 4
    return bytes(data)


def _skip_lines(text: Text, count: int) -> None:
    while count and (lines := _whole_lines(text, 1).splitlines(keepends=True)[:count]):
        text.take(sum(map(len, lines)))
        count -= len(lines)


def _first_lines(text: Text) -> list[str]:
    data = _whole_lines(text, 4)
    if b"\0" in data[:2]:
        raise RowError(text.line, "is not UTF-8. If it is UTF-16, pass format=rl.csv(encoding="
                       f"'utf-16-{'be' if data[0] == 0 else 'le'}').")  # fmt: skip
    Block(memoryview(data), text.line).check_utf8(_ENCODING)
    return [line.decode() for line in data.splitlines()]


class _Table:
    def __init__(self, dialect: Dialect, options: Format) -> None:
        self._separator, self._options = dialect.separator, options
        self._quoting = Quoting(dialect.separator, dialect.escape, is_spaced=dialect.is_spaced)
        self._rules, self._types = Rules(options, dialect.separator), dict(options.types)
        self._names: list[str] = []

    def work(self, text: Text) -> Iterator[Header | Work]:
        blocks = text.blocks(SAMPLE_BYTES, self._quoting.end_of_rows)
        if (block := next(blocks, None)) is None:
            self._names = list(self._options.names or ())
            yield self._header(self._names)
            return
        end = next(self._quoting.rows(block.data)).end()
        first = [cell.strip() for cell in self._first_row(Block(block.data[:end], block.line))]
        names = self._options.names
        if names and len(names) != len(first):
            raise RowError(
                block.line,
                f"has {len(first)} cells between {self._separator!r}, but rl.csv has {len(names)} "
                "names. Name every column, or pass its separator or skip.",
            )
        yield self._header(first if names is None else list(names or [""] * len(first)))
        if names is None:
            block = block._replace(data=block.data[end:], line=block.line_at(end))
        size = max(stream.BLOCK_BYTES, min(len(first) * _BYTES_A_COLUMN, _MOST_BLOCK_BYTES))
        for one in itertools.chain([block], text.blocks(size, self._quoting.end_of_rows)):
            yield Work(functools.partial(self._piece, one), text.stored_bytes_read)

    def _header(self, names: list[str]) -> Header:
        self._names = [name or f"column{number}" for number, name in enumerate(names)]
        pairs = zip(self._names, names, strict=True)
        unnamed = [name for name, given in pairs if not given and self._options.names is None]
        return Header(self._names, unnamed, self._separator)

    def _first_row(self, block: Block) -> list[str]:
        block.check_utf8(_ENCODING)
        options = pyarrow.csv.ReadOptions(use_threads=False, block_size=len(block.data) + 64)
        data = pa.py_buffer(self._quoting.standard(block.data))
        return pyarrow.csv.read_csv(data, options, self._parse_options()).column_names

    def _parse_options(self, **more: object) -> pyarrow.csv.ParseOptions:
        quote = '"' if self._quoting.escape else False
        return pyarrow.csv.ParseOptions(delimiter=self._separator, quote_char=quote, **more)

    def _piece(self, block: Block) -> Piece:
        with stage("parse"):
            block.check_utf8(_ENCODING)
            columns = self._split(block)
        with stage("cast"):
            kept = _filled_rows(columns)
            if kept is not None:
                columns = [column.take(kept) for column in columns]
            if block.is_last and len(columns) > 1 and self._names[0] not in self._types:
                self._refuse_totals(columns[0], block)
            pairs = zip(self._names, columns, strict=False)
            cast = {name: self._column(name, column, block) for name, column in pairs}
        return Piece(len(columns[0]) if columns else 0, cast)

    def _split(self, block: Block) -> list[pa.Array]:
        if not block.data:
            return []
        misfits, numbers = [], [str(number) for number in range(len(self._names))]

        def on_misfit(row: pyarrow.csv.InvalidRow) -> str:
            if self._is_blank(row.text):
                return "skip"
            misfits.append(row)
            return "error"

        data = pa.py_buffer(self._quoting.standard(block.data))
        read = pyarrow.csv.ReadOptions(
            use_threads=False, block_size=data.size + 64, column_names=numbers
        )
        parse = self._parse_options(
            newlines_in_values=True,
            ignore_empty_lines=len(numbers) > 1,  # a lone column's are its nulls
            invalid_row_handler=on_misfit,
        )
        convert = pyarrow.csv.ConvertOptions(
            check_utf8=False, column_types=dict.fromkeys(numbers, pa.string())
        )
        try:
            table = pyarrow.csv.read_csv(data, read, parse, convert)
        except pa.ArrowInvalid:
            if not misfits:
                raise
            raise self._misfit(block, misfits[0]) from None
        if not len(table):
            return []
        return [one.chunk(0) if one.num_chunks == 1 else one.combine_chunks() for one in table]

    def _is_blank(self, row: str) -> bool:
        """Spaces count as nothing only in a line that has too few or too many cells."""
        parts = row.rstrip("\r\n").split(self._separator)
        spaces = "" if len(parts) == len(self._names) and not self._quoting.is_spaced else " \t"
        return all(part.strip(spaces) in ("", '""' * bool(self._quoting.escape)) for part in parts)

    def _misfit(self, block: Block, row: pyarrow.csv.InvalidRow) -> RowError:
        rows = self._quoting.rows(block.data)
        found = (one for one in rows if row.expected_columns == 1 or one[0].strip(b"\r\n"))
        start = next(itertools.islice(found, row.number - 1, None)).start()
        return RowError(
            block.line_at(start),
            f"has {row.actual_columns} cell{'s' * (row.actual_columns != 1)} between "
            f"{self._separator!r}, and not {row.expected_columns}: {row.text[:80]!r}. Mend it, or "
            "pass format=rl.csv(...) with the separator, or with skip for lines above the header.",
        )

    def _column(self, name: str, column: pa.Array, block: Block) -> Column:
        if (kind := self._types.get(name)) is None:
            return cells.examine(column, self._rules)
        convert = functools.partial(cells.cast_to, kind, rules=self._rules)
        try:
            return Column(Evidence(kind, frozenset()), values=convert(column))
        except ValueError:
            row = cells.first_failure(convert, column)
        raise RowError(
            self._line_of(row, block),
            f"has {column[row].as_py()[:80]!r} in column {name!r}, which is not {kind}. Give "
            "rl.csv another type for it, or the file's nulls, decimal or date_format.",
        )

    def _refuse_totals(self, labels: pa.Array, block: Block) -> None:
        """Nothing else tells a report's last line from a row, and it is an outlier if it is one."""
        last = labels[-1].as_py() if len(labels) else ""
        if last.strip(" :").lower() in _TOTALS and last not in labels[:-1].to_pylist():
            raise RowError(
                self._line_of(len(labels) - 1, block),
                f"begins with {last!r}, and may sum up the others. Delete it or, if it is a row, "
                f"pass format=rl.csv(types={{{self._names[0]!r}: 'string'}}).",
            )

    def _line_of(self, row: int, block: Block) -> int:
        rows = self._quoting.rows(block.data)
        if len(self._names) > 1:
            rows = (one for one in rows if not self._is_blank(one[0].decode()))
        return block.line_at(next(itertools.islice(rows, row, None)).start())


def _filled_rows(columns: list[pa.Array]) -> pa.Array | None:
    """None if that is all. A spreadsheet saves a blank row as bare separators."""
    if len(columns) < 2:
        return None
    is_blank = np.ones(len(columns[0]), bool)
    for column in columns:
        offsets = np.frombuffer(column.buffers()[1], np.int32, len(column) + 1)
        is_blank &= offsets[1:] == offsets[:-1]
        if not is_blank.any():
            return None
    return pa.array(np.flatnonzero(~is_blank))
