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

from rowlane._errors import ArgumentError, Error, FileError, file_error
from rowlane._features.fitted import Features
from rowlane._formats import remembered
from rowlane._records import container
from rowlane._stores.rows import PackedRows, open_pack
from rowlane._system import flushing
from rowlane._system.cache_folder import cache_folder, is_own, made_folder
from rowlane._system.files import refuse_to_destroy, remove_dead_drafts, remove_if_unused, replacing

SUFFIX = ".rowlane"
RULES = 2
"""It rises whenever the same data and features give other rows, so that no older pack is served."""
_CACHED = re.compile(rf"(?P<key>[0-9a-f]{{32}})(-\d+)?{re.escape(SUFFIX)}")
_SIZE = re.compile(r"(?P<number>\d+\.?\d*|inf) *(?:(?P<prefix>[kmgtp])(?P<binary>i)?)?b?")


def cached_packs() -> list[Path]:
    """The packs that rowlane itself put there for this user, who may keep others in the folder."""
    return sorted(filter(_is_cached, cache_folder().glob("*")))


def _is_cached(path: Path) -> bool:
    if not (named := _CACHED.fullmatch(path.name)) or path.is_symlink() or not path.is_file():
        return False
    try:
        return is_own(path) and not container.lacks_key(path, named["key"])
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
    """Removes what was used longest ago, until the rest is within the limit."""
    found = []
    for path in [*cached_packs(), *remembered.files()]:
        with contextlib.suppress(FileNotFoundError):  # another process is trimming too
            found.append((status := path.stat(), path))
            if status.st_mode & 0o077 and "-" not in path.name:  # as an earlier release left it
                with contextlib.suppress(PermissionError):
                    path.chmod(0o600)
    used = sum(status.st_size for status, _ in found)
    limit = size_limit(used)
    for status, path in sorted(found, key=lambda one: one[0].st_mtime_ns):
        if used > limit and (remove_if_unused(path) or not path.exists()):
            used -= status.st_size


def clear_cache() -> None:
    """Packs that are open stay readable, since their mappings outlive their names."""
    try:
        for path in [*cached_packs(), *filter(is_own, cache_folder().glob(".rowlane-*.lock"))]:
            path.unlink(missing_ok=True)
        remembered.forget_all()
    except OSError as error:
        raise file_error("clear the cache", cache_folder(), error) from error
    remove_dead_drafts(cache_folder())


def key_of(*facts: object) -> str:
    return hashlib.sha256(json.dumps([container.VERSION, RULES, *facts]).encode()).hexdigest()[:32]


def spill_folder(key: str | None, path: Path | None) -> Path | None:
    """Beside the pack. Data without a key is mostly in memory, and is cheaper to read again."""
    if key is None:
        return None
    return cache_folder() if path is None else Path(os.path.realpath(path)).parent


def find_or_write(
    key: str | None, path: Path | None, write: Callable[[int], Features]
) -> PackedRows:
    """The pack with this key, which `write(descriptor)` makes if there is none yet."""
    if path is None and key is None:
        with writing(tempfile.gettempdir(), "TMPDIR"), tempfile.TemporaryFile() as file:
            features = write(file.fileno())
            return PackedRows(container.Container(file.fileno(), None, is_fresh=True), features)
    # A link is followed, so that the pack lands on the disk that it points to.
    target = _path_of(str(key)) if path is None else Path(os.path.realpath(path))
    is_placed = path is not None or not _CACHED.fullmatch(target.name)

    def reusable() -> PackedRows | None:
        return find(key) if path is None else _reusable(target, key)

    if (rows := reusable()) is not None:
        return rows
    with writing(target, "ROWLANE_CACHE" if path is None else "path"):
        if is_placed:
            _refuse_to_destroy(target)
        (made_folder() if path is None else target.parent).mkdir(parents=True, exist_ok=True)
        with _taking_turns(target):
            if (rows := reusable()) is not None:
                return rows
            is_cached = path is None
            with (
                _within_limit(is_cached),
                replacing(target, is_private=is_cached, is_checksummed=True) as descriptor,
            ):
                features = write(descriptor)
                if is_placed:
                    _refuse_to_destroy(target)
                # Not opened by name: another process may put other rows there at any time.
                return PackedRows(container.Container(descriptor, target, is_fresh=True), features)


def find(key: str | None) -> PackedRows | None:
    if key is None or not is_own(path := _path_of(key)):
        return None
    if (rows := _reusable(path, key)) is not None and _CACHED.fullmatch(path.name):
        with contextlib.suppress(OSError):
            container.note_use(path)  # access times are seldom kept
    return rows


def adopt(key: str, descriptor: int, draft: Path) -> None:
    """Makes a finished draft the pack with this key, unless there is one by now.

    On NFS, replacing a pack would take it from under the other hosts that have it mapped.
    """
    os.fsync(descriptor)
    with _taking_turns(_path_of(key)):
        if find(key) is None:
            if not _CACHED.fullmatch(_path_of(key).name):
                _refuse_to_destroy(_path_of(key))
            draft.replace(_path_of(key))
    trim()


def _path_of(key: str) -> Path:
    """Each user has a name of their own for it, so that none is in another's way."""
    path = Path(os.path.realpath(cache_folder()), f"{key}-{os.geteuid()}{SUFFIX}")
    return Path(os.path.realpath(path)) if is_own(path) else path


def _reusable(path: Path, key: str | None) -> PackedRows | None:
    try:
        rows = None if key is None else open_pack(path)
        if rows is None or rows._pack.container.metadata.get("key") != key:
            return None
        if flushing.is_marked(path):  # its machine may have crashed
            rows._pack.container.verify()
            flushing.flush_later(path)
    except (FileError, FileNotFoundError):
        return None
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
    if not (container.is_pack(path) or flushing.is_marked(path)):
        refuse_to_destroy(path, "a pack")


@contextlib.contextmanager
def writing(place: object, setting: str) -> Iterator[None]:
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
