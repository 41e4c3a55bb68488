"""A file in any file system: its bytes, its identity, and the wording of its failures."""

from __future__ import annotations

import hashlib
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import pyarrow as pa
import pyarrow.fs

from rowlane._errors import Error, FileError, FormatError, file_error, hiding_secrets
from rowlane._formats import identity
from rowlane._formats.fsspec_files import reporting_failures
from rowlane._formats.outages import StoreError, patiently, requested
from rowlane._formats.ranges import RangedFile, Ranges, TracedFile, trace_read
from rowlane._lazy import cached_property
from rowlane.trace import _recorder
from rowlane.trace._events import now

_FOOTER_BYTES = 1 << 16

Result = TypeVar("Result")


def changed_since_opening(name: str) -> FileError:
    return FileError(f"{name!r} changed or vanished after rl.open. Open it again.")


class SourceFile:
    """A file, as it was when it was found. No descriptor is held between reads."""

    def __init__(
        self,
        filesystem: pa.fs.FileSystem,
        path: str,
        name: str,
        location: str,
        status: os.stat_result | None = None,
    ) -> None:
        """`location` is what the user opened, which may hold secrets. `name` holds none.

        With a `status`, the file is local and its path has no links.
        """
        self.name, self._location = name, location
        if status is not None:
            self.filesystem, self.path, self.is_local = filesystem, path, True
            self.stamp, self._content = identity.local_stamp(status), ""
        else:
            self.filesystem, path = identity.innermost(reporting_failures(filesystem), path)
            self.is_local = isinstance(self.filesystem, pa.fs.LocalFileSystem)
            self.path = os.path.realpath(path) if self.is_local else path
            try:
                self.stamp, self._content = self._request(self._current_state)
            except Error:
                raise
            except OSError as error:
                raise file_error("read", name, error) from error
        self.size, self._is_stamp_sure = self.stamp.size, self.stamp.is_sure

    def _current_state(self) -> tuple[identity.Stamp, str]:
        """Without a time or a version, only the footer can show that a file has changed."""
        stamp = identity.stamp_of(self.filesystem, self.path)
        is_told = stamp.version or identity.is_inside_another(self.filesystem)
        return stamp, "" if is_told else self._read_footer_digest(stamp.size)

    def _read_footer_digest(self, size: int) -> str:
        with self._open() as stream:
            length = min(size, _FOOTER_BYTES)
            tail = Ranges(stream, size, self._request).read_at(size - length, length)
        return hashlib.sha256(tail).hexdigest()

    @contextmanager
    def open(self, *, reads_ahead: bool = False) -> Iterator[pa.NativeFile]:
        """Each read outlasts an outage, and while tracing becomes a span.

        But a library that `reads_ahead` gets pyarrow's own stream, whose requests run side by side.
        """
        # Not a mapping: if the file shrank, reading one would kill the process.
        if self.is_local or (reads_ahead and not isinstance(self.filesystem, pa.fs.PyFileSystem)):
            with self._open() as stream:
                yield stream if _recorder.active is None else pa.PythonFile(TracedFile(stream), "r")
        else:
            with self.ranges() as ranges:
                yield pa.PythonFile(RangedFile(ranges), "r")

    @contextmanager
    def ranges(self) -> Iterator[Ranges]:
        with self._open() as stream:
            ranges = Ranges(stream, self.size, self._request)
            try:
                yield ranges
            except Exception:
                if ranges.failure is None:
                    raise
                raise ranges.failure from ranges.failure.__cause__

    def read_at(self, offset: int, length: int) -> bytes:
        """A few bytes. A local file is read without pyarrow, which takes longer to open it."""
        if not self.is_local:
            with self.ranges() as ranges:
                return ranges.read_at(offset, length)
        descriptor, start = os.open(self.path, os.O_RDONLY), now()
        try:
            data = os.pread(descriptor, length, offset)
        finally:
            os.close(descriptor)
        trace_read(start, now(), len(data))
        return data

    def first_bytes(self, count: int, known: bytes = b"") -> bytes:
        """Fewer if the file is shorter. Nothing is read if the `known` first bytes are enough."""
        count = min(count, self.size)
        return known[:count] if count <= len(known) else self.read_at(0, count)

    def _request(self, request: Callable[[], Result]) -> Result:
        return (patiently if self.is_local else requested)(self.name, request)

    def _open(self) -> pa.NativeFile:
        return self._request(self._open_once)

    def _open_once(self) -> pa.NativeFile:
        stream = self.filesystem.open_input_file(self.path)
        if stream.closed:  # how Google's client says that a download failed. The other way says why
            self.filesystem.open_input_stream(self.path).close()
            raise ConnectionError("its download did not begin")
        return stream

    def check_unchanged(self) -> None:
        if self.is_local and identity.is_as_stamped(self.path, self.stamp):
            return
        with hiding_secrets(self._location):
            try:
                state = self._request(self._current_state)
            except FileNotFoundError:
                state = None
            except Error:
                raise
            except OSError as error:
                raise file_error("read", self.name, error) from error
        if state != (self.stamp, self._content):
            raise changed_since_opening(self.name)

    @cached_property
    def footer_digest(self) -> str:
        with self.reading():
            digest = self._read_footer_digest(self.size)
        self.check_unchanged()
        return digest

    def identity(self) -> list[object] | None:
        """What a cache key knows of the file. None if another file could pass for it."""
        self.check_unchanged()
        if (system := identity.name_of(self.filesystem)) is None or not self._is_stamp_sure:
            return None
        return [system, self.path, *self.stamp, self.footer_digest]

    @contextmanager
    def reading(self, column: str | None = None) -> Iterator[None]:
        """Words whatever a format's parser raises as an error that names this file."""
        with hiding_secrets(self._location), self._wording(column):
            yield

    @contextmanager
    def _wording(self, column: str | None) -> Iterator[None]:
        try:
            yield
        except (Error, KeyboardInterrupt, SystemExit, GeneratorExit):
            raise
        except BaseException as error:  # a Rust panic is not an Exception
            self.check_unchanged()
            if isinstance(error, StoreError | FileNotFoundError) or (
                isinstance(error, OSError) and error.errno is not None
            ):
                raise file_error("read", self.name, error) from error
            reason = str(error).strip().partition("\n")[0][:300].rstrip(".") or type(error).__name__
            if isinstance(error, struct.error):
                reason = "its metadata points outside itself"
            where = "" if column is None else f"column {column!r} of "
            raise FormatError(
                f"cannot read {where}{self.name!r}: {ascii(reason)[1:-1]}. "
                "If it is truncated or damaged, copy or write it again."
            ) from error
