"""Anything that exports an Arrow stream, such as a DuckDB query."""

from __future__ import annotations

from collections.abc import Iterator

import pyarrow as pa

from rowlane._errors import DataError
from rowlane._formats.memory import arrow_tables
from rowlane._formats.reader import Reader


def accepts(source: object) -> bool:
    return hasattr(source, "__arrow_c_stream__")


def pieces(source: object) -> Iterator[Reader]:
    try:
        stream = pa.RecordBatchReader.from_stream(source)
        yield arrow_tables.open_held(pa.Table.from_batches([], stream.schema))  # it may be all
        yield from map(arrow_tables.open_held, stream)
    except Exception as error:  # a producer that fails at once raises its own kind
        raise DataError(
            f"cannot read the {type(source).__name__} as Arrow: {error}. Drop or convert that."
        ) from error
