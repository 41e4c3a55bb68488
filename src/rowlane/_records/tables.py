"""The dictionaries and exceptions of some layouts, as a generated unpack reads them."""

from __future__ import annotations

import numpy as np

from rowlane._records.layout import Field, Record


class Tables:
    """All tables, end to end, once each, and as narrow as they can be: they share the cache."""

    def __init__(self, *records: Record) -> None:
        self.places: dict[Field, tuple[int, int]] = {}
        """Each table's first byte, and the size of its entries."""
        firsts: dict[bytes, int] = {}
        size = 0
        each = ([field for group in one.groups for field in group.fields] for one in records)
        for alike in zip(*each, strict=True):
            kind = np.min_scalar_type(max(field.table.max(initial=0) for field in alike))
            for field in alike:
                piece = field.table.astype(kind).tobytes()
                piece += bytes(-len(piece) % 8)
                if piece not in firsts:
                    firsts[piece], size = size, size + len(piece)
                self.places[field] = firsts[piece], kind.itemsize
        # A pack without a table where others have one still loads an entry, and drops it.
        self.bytes = np.frombuffer(b"".join(firsts) + bytes(8), np.uint8)
