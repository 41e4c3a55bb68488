"""The dictionaries and exceptions of some layouts, as a generated unpack reads them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rowlane._records.codecs.field import Field
from rowlane._records.layout import Record


class TablePlace(NamedTuple):
    start: int
    entry_size: int


class Tables:
    """All tables, end to end, once each, and as narrow as they can be: they share the cache."""

    def __init__(self, *records: Record) -> None:
        self.places: dict[Field, TablePlace] = {}
        starts: dict[bytes, int] = {}
        size = 0
        for alike in zip(*(record.fields for record in records), strict=True):
            kind = np.min_scalar_type(max(field.table.max(initial=0) for field in alike))
            for field in alike:
                piece = field.table.astype(kind).tobytes()
                piece += bytes(-len(piece) % 8)
                if piece not in starts:
                    starts[piece], size = size, size + len(piece)
                self.places[field] = TablePlace(starts[piece], kind.itemsize)
        # A pack without a table where others have one still loads an entry, and drops it.
        self.bytes = np.frombuffer(b"".join(starts) + bytes(8), np.uint8)
