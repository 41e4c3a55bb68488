"""Some columns of a dataset, as Arrow batches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import pyarrow as pa

from rowlane._errors import ArgumentTypeError
from rowlane._features.chunks import Part
from rowlane._formats.reader import BATCH_ROWS

if TYPE_CHECKING:
    from rowlane._dataset.dataset import Dataset


class Projection:
    def __init__(self, dataset: Dataset, columns: Iterable[str] | None) -> None:
        if isinstance(columns, str) or not isinstance(columns, Iterable | None):
            raise ArgumentTypeError(f"columns must be a list of names, not {columns!r}")
        self._dataset, self._columns = dataset, None if columns is None else list(columns)

    def schema(self) -> pa.Schema:
        whole, names = self._dataset.schema, self._dataset._names
        fields = [
            whole.field(name)
            if names.path(name) == (name,) and whole.get_field_index(name) >= 0
            else pa.field(name, names.type(name))
            for name in (whole.names if self._columns is None else self._columns)
        ]
        return pa.schema(fields, whole.metadata)

    def key(self) -> str | None:
        return self._dataset._key_for([(field.name, str(field.type)) for field in self.schema()])

    def parts(self) -> list[Part]:
        return self._dataset._select(self._stored(self.schema())).parts(encoded=False)

    def _stored(self, schema: pa.Schema) -> list[str]:
        return list(dict.fromkeys(self._dataset._names.path(name)[0] for name in schema.names))

    def batches(self, part: Part, rows: int = BATCH_ROWS) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Each with the position of its first row."""
        schema, names = self.schema(), self._dataset._names
        for chunk in part.read(self._stored(schema), batch_rows=rows):
            arrays = [names.select(chunk.batch, name) for name in schema.names]
            batch = pa.record_batch(arrays, schema=schema) if arrays else chunk.batch
            yield int(chunk.positions[0]), batch
