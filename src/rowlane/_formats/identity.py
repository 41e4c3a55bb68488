"""What tells one file, on any file system, from another and from its own later versions."""

from __future__ import annotations

import json
import os
import time
from typing import TYPE_CHECKING, NamedTuple

import pyarrow as pa
import pyarrow.fs

if TYPE_CHECKING:
    import fsspec

COARSE_SECONDS = 2.0  # FAT's times are even seconds
_S3_VERSION = "ETag", "Last-Modified"
_ACCOUNT_OPTIONS = "account_name", "blob_storage_authority", "endpoint_override", "host", "port"
# Every fsspec file system names these as it likes.
_FSSPEC_DIGESTS = {"etag", "md5hash", "crc32c", "generation", "versionid", "version_id", "blob_id"}
_FSSPEC_TIMES = {"mtime", "lastmodified", "last_modified", "modified", "updated", "created"}


class Stamp(NamedTuple):
    size: int
    version: tuple[object, ...]
    """Its times or digests. Empty if the file system gives none."""
    coarse_time: float | None = None
    """When it was written, if the version would not show a second write in the same second."""

    @property
    def is_sure(self) -> bool:
        is_recent = self.coarse_time and time.time() - self.coarse_time < COARSE_SECONDS
        return bool(self.version) and not is_recent


def innermost(system: pa.fs.FileSystem, path: str) -> tuple[pa.fs.FileSystem, str]:
    """The same file, without the wrappers that only rename it."""
    while isinstance(system, pa.fs.SubTreeFileSystem):
        system, path = system.base_fs, system.base_path + path.lstrip("/")
    if _class_name(_fsspec(system)) == "fsspec.implementations.local.LocalFileSystem":
        return pa.fs.LocalFileSystem(), os.path.expanduser(path)
    return system, path


def stamp_of(system: pa.fs.FileSystem, path: str) -> Stamp:
    if isinstance(system, pa.fs.LocalFileSystem):
        return local_stamp(os.stat(path))
    if system.type_name == "s3":
        with system.open_input_file(path) as stream:
            head = stream.metadata()
            return Stamp(
                stream.size(), tuple(head[key].decode() for key in _S3_VERSION if key in head)
            )
    if (inner := _fsspec(system)) is not None:
        inner.invalidate_cache(path)
        facts = {key.lower(): value for key, value in inner.info(path).items() if value is not None}
        digests, times = (sorted(facts.keys() & keys) for keys in (_FSSPEC_DIGESTS, _FSSPEC_TIMES))
        version = tuple(str(facts[key]) for key in (*digests, *times))
        if not digests and times == ["mtime"] and isinstance(facts["mtime"], int | float):
            return _timed(facts["size"], int(facts["mtime"] * 10**9))
        if not digests and times and hasattr(facts[times[0]], "timestamp"):
            return _timed(facts["size"], int(facts[times[0]].timestamp() * 10**6) * 1000)
        return Stamp(facts["size"], version)
    info = system.get_file_info(path)
    if not info.is_file:
        raise FileNotFoundError("no such file")
    return _timed(info.size, info.mtime_ns) if info.mtime_ns else Stamp(info.size, ())


def local_stamp(status: os.stat_result) -> Stamp:
    return _timed(status.st_size, status.st_ctime_ns, status.st_mtime_ns)


def is_as_stamped(path: str, stamp: Stamp) -> bool:
    """Of a local file. False if it cannot be asked about."""
    try:
        return fits_stamp(os.stat(path), stamp)
    except OSError:
        return False


def fits_stamp(status: os.stat_result, stamp: Stamp) -> bool:
    return status.st_size == stamp[0] and (status.st_ctime_ns, status.st_mtime_ns) == stamp[1]


def _timed(size: int, nanoseconds: int, *more: int) -> Stamp:
    seconds, fraction = divmod(nanoseconds, 10**9)
    return Stamp(size, (nanoseconds, *more), None if fraction else seconds)


def name_of(system: pa.fs.FileSystem) -> str | None:
    """Equal only for file systems in which one path is one file. None if that cannot be known."""
    if system.type_name in ("local", "s3", "gcs", "abfs", "hdfs"):
        (options, *_) = system.__reduce__()[1]
        # S3's digests are of the content, and ranks may reach one store at several addresses.
        known = options if isinstance(options, dict) and system.type_name != "s3" else {}
        return json.dumps([system.type_name, *(known.get(name) for name in _ACCOUNT_OPTIONS)])
    inner = _fsspec(system)
    if inner is None or is_inside_another(system):
        return None
    try:
        return json.dumps([_class_name(inner), inner.storage_args, inner.storage_options])
    except (TypeError, ValueError):  # an object, which may stand for anything
        return None


def is_inside_another(system: pa.fs.FileSystem) -> bool:
    """As an archive or a cache is, whose own file may have been replaced."""
    return any(hasattr(_fsspec(system), name) for name in ("fo", "fs"))


def _fsspec(system: pa.fs.FileSystem) -> fsspec.AbstractFileSystem | None:
    handler = getattr(system, "handler", None)
    return handler.fs if isinstance(handler, pa.fs.FSSpecHandler) else None


def _class_name(thing: object) -> str:
    return f"{type(thing).__module__}.{type(thing).__qualname__}"
