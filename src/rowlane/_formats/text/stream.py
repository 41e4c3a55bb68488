"""A file's text as UTF-8, in blocks of whole rows."""

from __future__ import annotations

import codecs
import contextlib
import io
import itertools
import lzma
import zipfile
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple, Protocol, cast

import numpy as np
import pyarrow as pa

from rowlane._errors import FormatError
from rowlane._formats.ranges import Ranges
from rowlane._formats.source_file import SourceFile

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

BLOCK_BYTES = 4 << 20
LONGEST_ROW = 256 << 20
_READ_AHEAD, _SEARCHED_AT_ONCE = 1 << 20, 1 << 12
_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x50\x2a\x4d\x18": "zstd"}
_CODECS |= {b"BZh%d" % level: "bz2" for level in range(1, 10)}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class RowError(Exception):
    """What is wrong with a line, worded to follow its number."""

    def __init__(self, line: int, problem: str, kind: type[FormatError] = FormatError) -> None:
        self.line, self._problem, self._kind = line, problem, kind

    def about(self, file: SourceFile) -> FormatError:
        return self._kind(f"line {self.line:,} of {file.name!r} {self._problem}")


class Block(NamedTuple):
    data: memoryview
    line: int
    """The number of its first one."""
    is_last: bool = False

    def line_at(self, offset: int) -> int:
        return self.line + count_lines(self.data[:offset])

    def check_utf8(self, remedy: str) -> None:
        try:
            as_one_value(self.data, pa.large_string()).validate(full=True)
        except pa.ArrowInvalid:  # it does not say where
            try:
                str(self.data, "utf-8")
            except UnicodeDecodeError as error:
                raise RowError(self.line_at(error.start), f"is not UTF-8. {remedy}") from None


def as_one_value(data: memoryview, kind: pa.DataType) -> pa.Array:
    offsets = pa.py_buffer(np.array([0, len(data)], np.int64))
    return pa.Array.from_buffers(kind, 1, [None, offsets, pa.py_buffer(data)])


def count_byte(data: memoryview, byte: bytes) -> int:
    """Unlike `bytes.count`, it lets other threads run."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == byte[0]))


def count_lines(data: memoryview) -> int:
    return count_byte(data, b"\n") or count_byte(data, b"\r")


def _after_last(data: memoryview, wanted: bytes) -> int:
    for stop in range(len(data), 0, -_SEARCHED_AT_ONCE):
        start = max(0, stop - _SEARCHED_AT_ONCE)
        if (at := bytes(data[start:stop]).rfind(wanted)) >= 0:
            return start + at + 1
    return 0


def last_line_end(data: memoryview) -> int:
    """0 if there is none. A last "\\r" does not count, since "\\n" may follow."""
    return _after_last(data, b"\n") or _after_last(data[:-1], b"\r")


class Text:
    """Reads a file once, from its start."""

    def __init__(self, file: SourceFile, encoding: str | None, stack: contextlib.ExitStack) -> None:
        self._stored = _Stored(stack.enter_context(file.ranges()), file.size)
        stream = _decompressed(file, io.BufferedReader(self._stored, _READ_AHEAD), stack)
        self._stream: _Readable | _Recoded = stream
        self._pending, self._has_ended, self.line = memoryview(b""), False, 1
        head = bytes(self.peek(4))
        marked = (name for mark, name in _MARKS.items() if head.startswith(mark))
        if (encoding := encoding or next(marked, "utf-8")) != "utf-8":
            self._stream = _Recoded(file, head, stream, encoding)
            self._pending, self._has_ended = memoryview(b""), False
        if bytes(self.peek(3)) == codecs.BOM_UTF8:
            self.take(3)

    @property
    def stored_bytes_read(self) -> int:
        return self._stored.tell()

    def peek(self, size: int) -> memoryview:
        """Less only where the text ends."""
        if (filled := len(self._pending)) < size and not self._has_ended:
            # Arrow's pool seldom has pages to fault in.
            larger = memoryview(pa.allocate_buffer(size)).cast("B")
            larger[:filled] = self._pending
            while filled < size and (count := self._stream.readinto(larger[filled:])):
                filled += count
            self._pending, self._has_ended = larger[:filled], filled < size
        return self._pending[:size]

    def take(self, size: int) -> Block:
        block = Block(self._pending[:size], self.line)
        self._pending, self.line = self._pending[size:], block.line_at(size)
        return block

    def blocks(self, size: int, end_of_rows: Callable[[Block], int]) -> Iterator[Block]:
        """`end_of_rows` gets the text so far, and says how much of it is whole rows."""
        wanted = size
        while data := self.peek(wanted):
            if is_last := len(data) < wanted:
                data = self._pending = memoryview(bytes(data).rstrip(b"\r\n") + b"\n")
            if end := end_of_rows(Block(data, self.line, is_last)):
                yield self.take(end)._replace(is_last=not self.peek(1))
                wanted = size
            elif wanted >= LONGEST_ROW:
                raise RowError(
                    self.line,
                    f"begins a row of over {LONGEST_ROW >> 20} MiB. It may lack a closing quote.",
                )
            else:
                wanted *= 2


class _Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...

    def readinto(self, buffer: memoryview, /) -> int: ...


class _Stored(io.RawIOBase):
    """The bytes as they are stored. A read that fails is tried again where it was."""

    def __init__(self, ranges: Ranges, size: int) -> None:
        self._ranges, self._size, self._at = ranges, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, (0, self._at, self._size)[whence] + offset)
        return self._at

    def readinto(self, buffer: WriteableBuffer) -> int:
        target = np.frombuffer(memoryview(buffer), np.uint8)
        if size := max(0, min(len(target), self._size - self._at)):
            target[:size] = np.frombuffer(self._ranges.buffer_at(self._at, size), np.uint8)
            self._at += size
        return size


def _decompressed(
    file: SourceFile, stored: io.BufferedReader[_Stored], stack: contextlib.ExitStack
) -> _Readable:
    head = stored.peek(8)[:8]
    for magic, codec in _CODECS.items():
        if head.startswith(magic):
            return stack.enter_context(pa.CompressedInputStream(stored, codec))
    if head.startswith(b"\xfd7zXZ\0"):
        return stack.enter_context(lzma.LZMAFile(stored))
    if not head.startswith(b"PK\3\4"):
        return stored
    archive = stack.enter_context(zipfile.ZipFile(stored))
    names = [name for name in archive.namelist() if not name.endswith("/")]
    if len(names := [name for name in names if not name.startswith("__MACOSX/")]) != 1:
        raise FormatError(
            f"{file.name!r} is a ZIP archive of {len(names)} files. Unpack it or, if it is a "
            "workbook, export its sheet as CSV."
        )
    return cast(_Readable, stack.enter_context(archive.open(names[0])))


class _Recoded:
    """Text of another encoding, as UTF-8."""

    def __init__(self, file: SourceFile, head: bytes, rest: _Readable, encoding: str) -> None:
        pieces = itertools.chain([head], iter(lambda: rest.read(_READ_AHEAD), b""))
        self._texts, self._piece = codecs.iterdecode(pieces, encoding), io.BytesIO()
        self._name, self._encoding = file.name, encoding

    def readinto(self, buffer: memoryview) -> int:
        if count := self._piece.readinto(buffer):
            return count
        try:
            self._piece = io.BytesIO(next(self._texts, "").encode())
        except UnicodeError as error:
            raise FormatError(
                f"{self._name!r} is not in {self._encoding}: {getattr(error, 'reason', error)}. "
                "Name its encoding with format=rl.csv(encoding=...)."
            ) from None
        return self._piece.readinto(buffer)
