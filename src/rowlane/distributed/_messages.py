"""Values as bytes, without pickle: JSON, and then the arrays that it refers to."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import pyarrow as pa

from rowlane._system.memory import Array

_LENGTH_BYTES = 8
_ALIGNMENT = 8


def encode(value: object) -> bytes:
    blobs: list[bytes | pa.Buffer] = []
    size = 0

    def refer(array: Array | pa.Array) -> object:
        nonlocal size
        if isinstance(array, np.ndarray):
            kind, blob = array.dtype.str, array.tobytes()
        else:
            kind, blob = "arrow", _as_stream(array)
        start = size
        blobs.extend([blob, bytes(-len(blob) % _ALIGNMENT)])
        size += len(blob) + len(blobs[-1])
        return {"": [kind, start, len(blob)]}

    text = json.dumps(value, default=refer).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    return b"".join([len(text).to_bytes(_LENGTH_BYTES, "little"), text, *blobs])


def decode(message: bytes | Array) -> Any:
    """The arrays are views of `message`."""
    data = memoryview(message if isinstance(message, bytes) else message.data)
    stop = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")

    def resolve(members: dict[str, tuple[str, int, int]]) -> object:
        if "" not in members:
            return members
        kind, start, size = members[""]
        blob = data[stop + start : stop + start + size]
        if kind != "arrow":
            return np.frombuffer(blob, kind)
        return pa.ipc.open_stream(pa.py_buffer(blob)).read_next_batch().column(0)

    return json.loads(data[_LENGTH_BYTES:stop].tobytes(), object_hook=resolve)


def _as_stream(array: pa.Array) -> pa.Buffer:
    batch, sink = pa.record_batch([array], ["values"]), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue()
