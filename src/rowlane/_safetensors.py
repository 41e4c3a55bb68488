"""The header of a safetensors file: its size in eight bytes, and JSON. A pack is such a file."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import NamedTuple

LENGTH_BYTES = 8
MAX_HEADER_BYTES = 100_000_000  # as in safetensors' own library
PACK_SIGNATURE = b'{"__metadata__":{"format":"rowlane",'


class Entry(NamedTuple):
    """One array. Its bytes count from the header's end."""

    dtype: str
    shape: tuple[int, ...]
    start: int
    stop: int


def header_size(start: bytes) -> int:
    """With the length itself, of a file that begins so."""
    return LENGTH_BYTES + int.from_bytes(start[:LENGTH_BYTES], "little")


def parse(header: bytes) -> tuple[dict[str, str], dict[str, Entry]]:
    """The writer's notes, and the arrays in the header's order. Damage is a ValueError."""
    try:
        described = json.loads(header[LENGTH_BYTES:])
        notes = described.pop("__metadata__", None) or {}
        entries = {
            name: Entry(one["dtype"], tuple(one["shape"]), *one["data_offsets"])
            for name, one in described.items()
        }
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError("its header is malformed") from error
    for name, (dtype, shape, *span) in entries.items():
        if type(dtype) is not str or any(type(n) is not int or n < 0 for n in (*shape, *span)):
            raise ValueError(f"its header's entry for {name!r} is malformed")
    return notes, entries


def body_size(entries: Iterable[Entry]) -> int:
    """What follows the header. The format allows neither gaps nor overlaps."""
    size = 0
    for start, stop in sorted((one.start, one.stop) for one in entries):
        if start != size or stop < start:
            raise ValueError("its arrays overlap, or leave gaps")
        size = stop
    return size
