"""The ways to read an open file."""

from __future__ import annotations

import os
from collections.abc import Callable

import pyarrow as pa

from rowlane._formats.outages import StoreError
from rowlane.trace import _recorder
from rowlane.trace._events import now
from rowlane.trace._spans import past_span

# pyarrow's S3 client puts an error's text where the data would go, and loses one that is longer.
_ANSWER_DID_NOT_FIT, _ANSWER_BYTES = "Failed to flush response stream", 1 << 13


def trace_read(start: int, stop: int, size: int) -> None:
    if (recorder := _recorder.active) is not None:
        past_span(recorder, "read", start, stop, bytes=size)
        recorder.count("bytes read", size)


class Ranges:
    """Reads at any offset, from any thread."""

    def __init__(
        self,
        stream: pa.NativeFile,
        size: int,
        request: Callable[[Callable[[], pa.Buffer]], pa.Buffer],
    ) -> None:
        self._stream, self._size, self._request = stream, size, request
        self.failure: OSError | None = None
        """Of a request. A library that made it may have worded it as damage."""

    def size(self) -> int:
        return self._size

    def read_at(self, offset: int, length: int) -> bytes:
        return self.buffer_at(offset, length).to_pybytes()

    def buffer_at(self, offset: int, length: int) -> pa.Buffer:
        """In memory from Arrow's pool, which seldom has pages to fault in."""
        if not 0 <= offset <= offset + length <= self._size:
            raise ValueError("it ends before its data does")
        try:
            return self._request(lambda: self._buffer_at(offset, length))
        except OSError as error:
            self.failure = error
            raise

    def _buffer_at(self, offset: int, length: int) -> pa.Buffer:
        try:
            return self._read(offset, length)
        except OSError as error:
            if length >= _ANSWER_BYTES or _ANSWER_DID_NOT_FIT not in str(error):
                raise
        start = max(0, min(offset, self._size - _ANSWER_BYTES))
        wider = self._read(start, min(_ANSWER_BYTES, self._size - start))
        return wider.slice(offset - start, length)

    def _read(self, offset: int, length: int) -> pa.Buffer:
        window = self._stream.get_stream(offset, length)
        is_traced = _recorder.active is not None
        data = (TracedFile(window) if is_traced else window).read_buffer(length)
        if data.size != length:
            raise StoreError(f"a read of {length:,} bytes gave {data.size:,}")
        return data


class RangedFile:
    """A file whose every read is a request of its own, which can be made again."""

    def __init__(self, ranges: Ranges) -> None:
        self._ranges, self._position, self.closed = ranges, 0, False

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._ranges.size())[whence]
        return self._position

    def read_buffer(self, size: int | None = None) -> pa.Buffer:
        start, left = self._position, self._ranges.size() - self._position
        if (size := left if size is None or size < 0 else min(size, left)) <= 0:
            return pa.py_buffer(b"")
        data, self._position = self._ranges.buffer_at(start, size), start + size
        return data

    def read(self, size: int | None = None) -> bytes:
        return self.read_buffer(size).to_pybytes()

    def close(self) -> None:
        self.closed = True


class TracedFile:
    """Times the reads that a format's library makes."""

    def __init__(self, stream: pa.NativeFile) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    def read_buffer(self, size: int | None = None) -> pa.Buffer:
        start = now()
        data = self._stream.read_buffer(size)
        trace_read(start, now(), data.size)
        return data

    def read(self, size: int | None = None) -> bytes:
        return self.read_buffer(size).to_pybytes()
