"""A file system as the user named it, and the requests that finding files makes of it."""

from __future__ import annotations

import contextlib
import functools
import os
import posixpath
import re
import stat
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeAlias, TypeVar
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.fs

from rowlane._errors import (
    ArgumentError,
    ArgumentTypeError,
    Error,
    FileError,
    file_error,
    hiding_secrets,
)
from rowlane._formats import Format, Reader, SourceFile, identity, open_file
from rowlane._formats.fsspec_files import reporting_failures
from rowlane._formats.outages import patiently
from rowlane._secrets import shown, split_url
from rowlane._sources.trees import Trees

if TYPE_CHECKING:
    import fsspec

_URL = re.compile(r"(?P<scheme>[a-zA-Z][a-zA-Z0-9+.-]*)://")
# "?" is also a wildcard, as in "da?y=1/*". Only some options' values hold a slash.
_OPTIONS = re.compile(r"\?([\w-]+=[^/]*|([\w-]+=[^/]*&)?\w*(key|token|endpoint)\w*=.*)$")
REMOTE_REQUESTS = 16
GOOGLE_RETRY_SECONDS = 15  # by itself that client goes on for 15 minutes, deaf to Ctrl-C

Question = TypeVar("Question")
Answer = TypeVar("Answer")
FileSystem: TypeAlias = "pa.fs.FileSystem | fsspec.AbstractFileSystem"
Entries: TypeAlias = dict[str, pa.fs.FileInfo]


class Place:
    def __init__(
        self,
        location: str,
        filesystem: FileSystem | None,
        real_folder: Callable[[str], str] = os.path.realpath,
    ) -> None:
        """`real_folder` may remember its answers, for the thousands of files that share one."""
        self.location, self._is_users = location, filesystem is not None
        self._real_folder = real_folder
        with self.listing():
            system, self.pattern, self._scheme = _locate(location, filesystem)
        self.system = reporting_failures(system)
        self.is_local = isinstance(self.system, pa.fs.LocalFileSystem)
        is_google = identity.innermost(system, "")[0].type_name == "gcs"
        self._trees = Trees(functools.partial(self._list, recursive=True)) if is_google else None
        self.query = split_url(location).query
        # pyarrow takes a relative path with a colon for a URL, and the process may move on.
        self._base = os.getcwd() if self.is_local and not os.path.isabs(self.pattern) else ""

    def name(self, path: str) -> str:
        """For messages. A file system of the user's takes the secrets as part of the path."""
        return shown(self._scheme + path) if self._is_users else self._scheme + path

    def absolute(self, path: str) -> str:
        return posixpath.join(self._base, path) if self._base else path

    def canonical(self, folder: str) -> str:
        return self._real_folder(self.absolute(folder)) if self.is_local else folder.rstrip("/")

    def info(self, path: str) -> pa.fs.FileInfo:
        info = patiently(self.name(path), lambda: self.system.get_file_info(self.absolute(path)))
        # Google's client takes a folder for absent if listing it fails.
        if self._trees and info.type == pa.fs.FileType.NotFound and self.entries(path):
            return pa.fs.FileInfo(path, pa.fs.FileType.Directory)
        return info

    def _list(self, folder: str, recursive: bool = False) -> list[pa.fs.FileInfo]:
        here = "" if isinstance(self.system, pa.fs.SubTreeFileSystem) else "."  # a key, in a store
        selector = pa.fs.FileSelector(
            self.absolute(folder) or here, allow_not_found=True, recursive=recursive
        )
        return patiently(self.name(folder), lambda: self.system.get_file_info(selector))

    def entries(self, folder: str) -> Entries:
        """Empty if there is no such folder."""
        listed = self._trees.children(folder) if self._trees else self._list(folder)
        if self.is_local:
            listed += _broken_links(self.absolute(folder) or ".")
        # Some stores keep an empty object under each folder's name. The folder wins.
        return {one.base_name: one for one in sorted(listed, key=lambda one: not one.is_file)}

    def is_folder(self, path: str) -> bool:
        return self.info(path).type == pa.fs.FileType.Directory

    def file(self, path: str) -> SourceFile:
        with hiding_secrets(self.location):
            return SourceFile(self.system, self.absolute(path), self.name(path), self.location)

    def _local_file(self, path: str) -> SourceFile:
        """As `file`, with one question to the system unless it is a link or an error."""
        folder, slash, name = path.rpartition("/")
        real = f"{self.canonical(folder or slash).rstrip('/')}/{name}"
        with contextlib.suppress(OSError):
            if stat.S_ISREG((status := os.lstat(real)).st_mode):
                return SourceFile(self.system, real, self.name(path), self.location, status)
        return self.file(path)

    def read(self, path: str) -> bytes:
        with (file := self.file(path)).reading(), file.ranges() as ranges:
            return ranges.read_at(0, file.size) if file.size else b""

    def opener(
        self, path: str, listed: pa.fs.FileInfo | None = None
    ) -> Callable[[Format | None], Reader]:
        """Opens a file later on, if it is still as it was `listed`. Only a local one is touched."""
        if self.is_local and listed is not None:
            return functools.partial(_open_unchanged, self._local_file(path))
        is_described = listed is not None and listed.size is not None  # a page of links is not
        return functools.partial(
            self._open, path, _size_and_second(listed) if is_described else None
        )

    def _open(self, path: str, listed: object, format: Format | None) -> Reader:
        file = self.file(path)
        with file.reading():
            if listed is not None and listed != _size_and_second(self.info(path)):
                raise FileError(f"{file.name!r} changed after rl.open. Open it again.")
        return open_file(file, format)

    def side_by_side(
        self, request: Callable[[Question], Answer], questions: Collection[Question]
    ) -> list[Answer]:
        """A remote request is nearly all waiting."""
        if len(questions) < 2 or self.is_local:
            return list(map(request, questions))
        with ThreadPoolExecutor(REMOTE_REQUESTS) as pool:
            return list(pool.map(request, questions))

    @contextlib.contextmanager
    def listing(self) -> Iterator[None]:
        """Words what goes wrong as an error that names the location, and none of its secrets."""
        with hiding_secrets(self.location):
            try:
                yield
            except Error:
                raise
            except OSError as error:
                raise file_error("list", self.location, error) from error
            except (pa.ArrowException, UnicodeError) as error:
                where = shown(self.location)
                raise ArgumentError(f"cannot use {where!r} as a location: {error}") from None


def _broken_links(folder: str) -> list[pa.fs.FileInfo]:
    """pyarrow leaves them out, so a shard that was moved or never fetched would go unnoticed."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        broken = [one for one in entries if one.is_symlink() and not os.path.exists(one)]
        return [pa.fs.FileInfo(one.path, pa.fs.FileType.File) for one in broken]
    return []


def _open_unchanged(file: SourceFile, format: Format | None) -> Reader:
    file.check_unchanged()
    return open_file(file, format)


def _size_and_second(info: pa.fs.FileInfo) -> tuple[int, int]:
    """Stores give finer times in a listing than for one object."""
    return info.size, (info.mtime_ns or 0) // 10**9


def _locate(location: str, filesystem: FileSystem | None) -> tuple[pa.fs.FileSystem, str, str]:
    """The file system, the path within it, and what to put before a path in messages."""
    scheme = found[0] if (found := _URL.match(location)) else ""
    if filesystem is not None:
        if not isinstance(filesystem, pa.fs.FileSystem):
            if not hasattr(filesystem, "protocol"):
                raise ArgumentTypeError(
                    f"filesystem must be pyarrow's or fsspec's, not {filesystem!r}"
                )
            filesystem = pa.fs.PyFileSystem(pa.fs.FSSpecHandler(filesystem))
        if "'http'" in filesystem.type_name:  # fsspec's, whose paths are whole URLs
            scheme = ""
        return filesystem, location.removeprefix(scheme), scheme
    if not scheme:
        return pa.fs.LocalFileSystem(), os.path.expanduser(location), ""
    if re.match(r"[^/@]*:(?!\d+/)[^/@]*/.*@", rest := location.removeprefix(scheme)):
        raise ArgumentError(f"the password for {shown(location)!r} holds a '/'. Write it as %2F.")
    options = found[0] if (found := _OPTIONS.search(rest)) else ""
    root, slash, path = rest.removesuffix(options).partition("/")
    if scheme in ("gs://", "gcs://") and "retry_limit_seconds=" not in options:
        options += f"{'&' if options else '?'}retry_limit_seconds={GOOGLE_RETRY_SECONDS}"
    system, base = pa.fs.FileSystem.from_uri(f"{scheme}{root}/{options}")
    path = base.rstrip("/") + slash + unquote(path)
    return system, path, "" if isinstance(system, pa.fs.LocalFileSystem) else scheme
