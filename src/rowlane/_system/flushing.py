"""Lets a new file be used while it is still on its way to the disk.

Until it has arrived it bears a mark, so that whoever finds it after a crash knows to check it.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from pathlib import Path

LEAST_BYTES = 1 << 20
"""A smaller file is flushed in the time that a thread takes to start."""
_MARK = "user.rowlane.unflushed"


def is_on_local_disk(descriptor: int) -> bool:
    """False where that is not known. Network and memory file systems have no block device."""
    return sys.platform == "linux" and os.major(os.fstat(descriptor).st_dev) != 0


def mark(descriptor: int) -> None:
    """Only on a local disk, where every reader sees what has been written."""
    if sys.platform == "linux" and is_on_local_disk(descriptor):
        with contextlib.suppress(OSError):
            os.setxattr(descriptor, _MARK, b"")


def is_marked(file: int | Path) -> bool:
    with contextlib.suppress(OSError):
        return sys.platform == "linux" and _MARK in os.listxattr(file)
    return False


def flush(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "linux" and is_marked(descriptor):
        with contextlib.suppress(OSError):  # another may have done so
            os.removexattr(descriptor, _MARK)


def flush_later(path: Path) -> None:
    """The interpreter waits for it before it exits. If it fails, the mark stays."""

    def run() -> None:
        with file, contextlib.suppress(OSError):
            flush(file.fileno())

    file = path.open("rb", buffering=0)
    try:
        threading.Thread(target=run, name="rowlane-flush", daemon=False).start()
    except RuntimeError:  # there are too many threads, or the interpreter is exiting
        run()
