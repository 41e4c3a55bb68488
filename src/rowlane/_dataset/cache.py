"""Where packs are kept, when one is reused, and when one has to go."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import json
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from rowlane._errors import ArgumentError, Error, ExistingFileError, FileError, file_error
from rowlane._records import container
from rowlane._stores.rows import PackedRows, open_packed
from rowlane._system.files import remove_dead_drafts, remove_if_unused, replacing

SUFFIX = ".rowlane"
_CACHED = re.compile(rf"[0-9a-f]{{32}}{re.escape(SUFFIX)}")
_SIZE = re.compile(r"(?P<number>\d+\.?\d*|inf) *(?:(?P<prefix>[kmgtp])(?P<binary>i)?)?b?")


def cache_folder() -> Path:
    if setting := os.environ.get("ROWLANE_CACHE"):
        return Path(setting).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("rowlane")


def cached_packs() -> list[Path]:
    """The packs that rowlane itself put there. Users may keep their own in the folder."""
    return sorted(filter(_is_cached, cache_folder().glob("*")))


def _is_cached(path: Path) -> bool:
    if not _CACHED.fullmatch(path.name) or path.is_symlink() or not path.is_file():
        return False
    try:
        return not container.lacks_key(path, path.stem)
    except OSError:
        return False


def size_limit(used: int) -> float:
    """The setting, or else half of the room that the cache could have, if it takes `used` now."""
    setting = os.environ.get("ROWLANE_CACHE_SIZE", "").strip()
    if not setting:
        return (used + shutil.disk_usage(cache_folder()).free) // 2
    if not (size := _SIZE.fullmatch(setting.lower())):
        raise ArgumentError(
            f"ROWLANE_CACHE_SIZE must be a size such as 200GB or 1.5TiB, or inf; not {setting!r}"
        )
    power = " kmgtp".index(size["prefix"] or " ")
    return float(size["number"]) * (1024 if size["binary"] else 1000) ** power


def trim() -> None:
    """Removes the packs that were used longest ago, until the rest is within the limit."""
    found = []
    for path in cached_packs():
        with contextlib.suppress(FileNotFoundError):  # another process is trimming too
            found.append((path.stat(), path))
    used = sum(status.st_size for status, _ in found)
    limit = size_limit(used)
    for status, path in sorted(found, key=lambda one: one[0].st_mtime_ns):
        if used > limit and (remove_if_unused(path) or not path.exists()):
            used -= status.st_size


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
            with _within_limit(path is None), replacing(target) as descriptor:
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
    trim()


def _path_of(key: str) -> Path:
    return Path(os.path.realpath(cache_folder() / f"{key}{SUFFIX}"))


def _reusable(path: Path, key: str | None) -> PackedRows | None:
    if key is None:
        return None
    try:
        rows = open_packed(path)
    except FileError:
        return None
    if rows._store.container.metadata.get("key") != key:
        return None
    if path.name == f"{key}{SUFFIX}":
        with contextlib.suppress(OSError):  # it may be another user's
            container.note_use(path)  # access times are seldom kept
    return rows


@contextlib.contextmanager
def _within_limit(is_cached: bool) -> Iterator[None]:
    """Makes room before a pack is written, and again once its size is known."""
    if is_cached:
        trim()
    yield
    if is_cached:
        trim()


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
