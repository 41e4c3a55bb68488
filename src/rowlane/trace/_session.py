"""Trace files: `record`, `ROWLANE_TRACE`, and a file of its own for every other process."""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from rowlane._errors import Error, ExistingFileError, MissingPackageError, file_error
from rowlane._types import PathName
from rowlane.trace import _recorder
from rowlane.trace._events import TraceEvent

_TAKEN = "_ROWLANE_TRACE_TAKEN"  # tells child processes that the plain name is their parent's
# A packet's tag and size, its sequence id, and the tag of a track descriptor.
_SIGNATURE = re.compile(rb"\x0a[\x80-\xff]?[\x00-\x7f]\x50[\x80-\xff]{0,4}[\x00-\x7f]\xe2\x03")


class TraceFile:
    """Once open, it never raises: the job matters more than its trace."""

    def __init__(self, path: PathName, *, is_first_process: bool) -> None:
        self.path, self._is_first_process = (
            Path(os.path.abspath(os.path.expanduser(path))),
            is_first_process,
        )
        self._descriptor: int | None = None
        self._size, self._is_over = 0, False

    def open(self) -> None:
        try:
            from rowlane.trace._perfetto import Encoder
        except ImportError as error:
            raise MissingPackageError("tracing needs the package perfetto. Install it.") from error
        try:
            if not (self._is_first_process and self._claim(self.path)):
                rank = (
                    f"rank{os.environ['RANK']}." if os.environ.get("RANK", "").isdecimal() else ""
                )
                self._claim(
                    self.path.with_suffix(f".{rank}{os.getpid()}{self.path.suffix}"), alone=True
                )
            self._encoder = Encoder()
            self._append(self._encoder.header())
        except OSError as error:
            self.close()
            if isinstance(error, Error):
                raise
            raise file_error(
                "write a trace to", self.path, error, "Choose another path."
            ) from error

    def _claim(self, path: Path, *, alone: bool = False) -> bool:
        """Opens and empties a trace, unless a running process is writing it."""
        self._descriptor = descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # anything else means that the file system has no locks
            if isinstance(error, BlockingIOError) and not alone:
                os.close(descriptor)
                self._descriptor = None
                return False
        start = os.pread(descriptor, 16, 0)
        if start and not _SIGNATURE.match(start):
            raise ExistingFileError(
                f"{str(path)!r} exists and is not a trace. Choose another path."
            )
        if start:
            os.ftruncate(descriptor, 0)
        return True

    def write(self, events: list[TraceEvent]) -> None:
        if self._is_over:
            return
        try:
            if self._descriptor is None:
                self.open()
            self._append(self._encoder.encode(events))
        except (OSError, Error) as error:
            self.close()
            _warn(f"the trace {str(self.path)!r} ends here: {error}")

    def _append(self, data: bytes) -> None:
        """Whole packets or none, so that the file stays readable on a full disk."""
        assert self._descriptor is not None
        try:
            rest = memoryview(data)
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]
        except OSError:
            with contextlib.suppress(OSError):
                os.ftruncate(self._descriptor, self._size)
            raise
        self._size += len(data)

    def close(self) -> None:
        descriptor, self._descriptor, self._is_over = self._descriptor, None, True
        if descriptor is not None:
            os.close(descriptor)


@contextlib.contextmanager
def record(path: PathName) -> Iterator[None]:
    """Traces all threads of this process, for as long as the block runs.

    Args:
        path: A new file or an earlier trace, for ui.perfetto.dev. Other processes add their
            rank and id to its name.

    Example:
        >>> with rl.trace.record("epoch.pftrace"):
        ...     rows = rl.open({"x": [1, 2]}).pack(["x"])
    """
    file = TraceFile(path, is_first_process=_is_first_rank())
    file.open()
    try:
        with _recorder.attached(file):
            yield
    finally:
        file.close()


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _warn(message: str) -> None:
    logging.getLogger("rowlane").warning("rowlane: %s", message)


def _record_whole_process(path: str) -> None:
    is_child = os.environ.get(_TAKEN) == path
    file = TraceFile(path, is_first_process=_is_first_rank() and not is_child)
    os.environ[_TAKEN] = path
    try:
        if not is_child:  # a child may never trace anything, and then leaves no file
            file.open()
    except Error as error:
        _warn(f"ROWLANE_TRACE is ignored: {error}")
    else:
        _recorder.attach(file)


def _restart_in_child() -> None:
    sinks = _recorder.active.sinks if _recorder.active else []
    files = [sink for sink in sinks if isinstance(sink, TraceFile)]
    for file in files:
        file.close()
    _recorder.restart_in_child([TraceFile(file.path, is_first_process=False) for file in files])


@atexit.register
def _flush_at_exit() -> None:
    if _recorder.active is not None:
        _recorder.active.finish()


os.register_at_fork(after_in_child=_restart_in_child)
if os.environ.get("ROWLANE_TRACE"):
    _record_whole_process(os.environ["ROWLANE_TRACE"])
