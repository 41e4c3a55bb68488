"""Files that appear whole or not at all, and leave nothing behind for good."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import socket
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

_DRAFT = re.compile(r"\.rowlane-(?P<host>[0-9a-f]{8})-[0-9a-f]{16}\.tmp")
_UNLOCKED_GRACE_SECONDS = 60  # a writer locks its draft just after it creates it
_ABANDONED_SECONDS = 24 * 3600


def _host() -> str:
    return f"{zlib.crc32(os.fsencode(socket.gethostname())):08x}"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[int]:
    """Yields the descriptor of a draft, which takes the place of `path` if the block succeeds."""
    with drafting(path.parent) as (descriptor, draft):
        yield descriptor
        os.fsync(descriptor)
        draft.replace(path)


@contextlib.contextmanager
def drafting(folder: Path, mode: int = 0o666) -> Iterator[tuple[int, Path]]:
    """Yields a new file's descriptor and path. It is removed unless the block renames it."""
    remove_dead_drafts(folder)
    draft = folder / f".rowlane-{_host()}-{os.urandom(8).hex()}.tmp"
    descriptor = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
    try:
        mark_in_use(descriptor)
        yield descriptor, draft
    finally:
        os.close(descriptor)
        draft.unlink(missing_ok=True)


def mark_in_use(descriptor: int) -> None:
    """The mark lasts until the descriptor, its copies and its mappings are all gone."""
    with contextlib.suppress(OSError):  # some cluster file systems have no locks
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)


def remove_if_unused(path: Path) -> bool:
    """Whether it did. A file stays if its file system cannot tell that nobody has marked it."""
    try:
        with path.open("r+b") as file:  # NFS grants this lock to writers alone
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(file.fileno()), path.lstat()):
                return False
            path.unlink()
    except OSError:
        return False
    return True


def remove_dead_drafts(folder: Path) -> None:
    """Removes what killed writers left. Failing to is never the caller's problem."""
    for draft in folder.glob(".rowlane-*.tmp"):
        if named := _DRAFT.fullmatch(draft.name):
            with contextlib.suppress(OSError), draft.open("rb") as file:
                status = os.fstat(file.fileno())
                age = time.time() - status.st_mtime
                if age < _ABANDONED_SECONDS:
                    # Another host's lock may not show here, so only age can condemn its draft.
                    if named["host"] != _host():
                        continue
                    if status.st_size == 0 and age < _UNLOCKED_GRACE_SECONDS:
                        continue
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                draft.unlink()


def write_at(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    rest = memoryview(data)
    while rest:
        written = os.pwrite(descriptor, rest, offset)
        rest, offset = rest[written:], offset + written
