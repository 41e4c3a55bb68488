"""Where packs are kept, and when one is reused."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import json
import os
import re
import tempfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from rowlane._errors import Error, ExistingFileError, FileError, file_error
from rowlane._native.files import remove_dead_drafts, replacing
from rowlane._packed import container
from rowlane._packed.rows import PackedRows, open_packed

SUFFIX = ".rowlane"
_CACHED = re.compile(rf"[0-9a-f]{{32}}{re.escape(SUFFIX)}")


def cache_folder() -> Path:
    if setting := os.environ.get("ROWLANE_CACHE"):
        return Path(setting).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("rowlane")


def cached_packs() -> list[Path]:
    """The packs that rowlane itself named. Users may keep other files in the folder."""
    return sorted(path for path in cache_folder().glob("*") if _CACHED.fullmatch(path.name))


def clear_cache() -> None:
    """Packs that are open stay readable, since their mappings outlive their names."""
    try:
        for path in [*cached_packs(), *cache_folder().glob(".rowlane-*.lock")]:
            path.unlink(missing_ok=True)
    except OSError as error:
        raise file_error("clear the cache", cache_folder(), error) from error
    remove_dead_drafts(cache_folder())


def key_of(*facts: object) -> str:
    return hashlib.sha256(json.dumps([container.VERSION, *facts]).encode()).hexdigest()[:32]


def find_or_write(
    key: str | None, path: str | os.PathLike[str] | None, write: Callable[[int], None]
) -> PackedRows:
    """The pack with this key, which `write(descriptor)` makes if there is none yet."""
    if path is None and key is None:
        with _writing(tempfile.gettempdir(), "TMPDIR"), tempfile.TemporaryFile() as file:
            write(file.fileno())
            return PackedRows(container.Container(file.fileno(), None))
    # A link is followed, so that the pack lands on the disk that it points to.
    target = cache_folder() / f"{key}{SUFFIX}" if path is None else Path(path).expanduser()
    target = Path(os.path.realpath(target))
    if (rows := _reusable(target, key)) is not None:
        return rows
    with _writing(target, "ROWLANE_CACHE" if path is None else "path"):
        if path is not None:
            _refuse_to_destroy(target)
        target.parent.mkdir(parents=True, exist_ok=True)
        with _taking_turns(target):
            if (rows := _reusable(target, key)) is not None:
                return rows
            with replacing(target) as descriptor:
                write(descriptor)
                if path is not None:
                    _refuse_to_destroy(target)
                # Not opened by name: another process may put other rows there at any time.
                return PackedRows(container.Container(descriptor, target))


def find(key: str) -> PackedRows | None:
    return _reusable(_path_of(key), key)


def adopt(key: str, descriptor: int, draft: Path) -> None:
    """Makes a finished draft the pack with this key, unless there is one by now.

    On NFS, replacing a pack would take it from under the other hosts that have it mapped.
    """
    os.fsync(descriptor)
    with _taking_turns(_path_of(key)):
        if find(key) is None:
            draft.replace(_path_of(key))


def _path_of(key: str) -> Path:
    return Path(os.path.realpath(cache_folder() / f"{key}{SUFFIX}"))


def _reusable(path: Path, key: str | None) -> PackedRows | None:
    if key is None:
        return None
    try:
        rows = open_packed(path)
    except FileError:
        return None
    return rows if rows._store.container.metadata.get("key") == key else None


def _refuse_to_destroy(path: Path) -> None:
    if path.exists() and not container.is_pack(path):
        raise ExistingFileError(
            f"{str(path)!r} exists and is not a pack, so it is left alone. Choose another path."
        )


@contextlib.contextmanager
def _writing(place: object, setting: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = f"{'Free some space, or set' if is_full else 'Set'} {setting} to another place."
        raise file_error("write a pack to", place, error, remedy) from error


@contextlib.contextmanager
def _taking_turns(target: Path) -> Iterator[None]:
    """Lets one process pack while the others wait. That only saves work, so it may fail."""
    import filelock

    path = target.with_name(f".rowlane-{zlib.crc32(os.fsencode(target.name)):08x}.lock")
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, NotImplementedError):
            held.enter_context(filelock.UnixFileLock(path))
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                path.unlink()
