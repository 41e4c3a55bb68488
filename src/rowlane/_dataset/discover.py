"""Finds the files that paths, globs, folders and URLs name."""

from __future__ import annotations

import collections
import fnmatch
import itertools
import os
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypeVar
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.fs

from rowlane._dataset.folders import Folders
from rowlane._errors import (
    ArgumentError,
    ArgumentTypeError,
    Error,
    MissingFileError,
    file_error,
    hiding_secrets,
)
from rowlane._formats import SourceFile
from rowlane._secrets import shown, split_url
from rowlane._types import PathName

if TYPE_CHECKING:
    import fsspec

_URL = re.compile(r"(?P<scheme>[a-zA-Z][a-zA-Z0-9+.-]*)://")
_WILDCARD = re.compile(r"[*?\[]")
# "?" is also a wildcard, as in "da?y=1/*". Only some options' values hold a slash.
_OPTIONS = re.compile(r"\?([\w-]+=[^/]*|([\w-]+=[^/]*&)?\w*(key|token|endpoint)\w*=.*)$")
REMOTE_REQUESTS = 16

Answer = TypeVar("Answer")
FileSystem: TypeAlias = "pa.fs.FileSystem | fsspec.AbstractFileSystem"


class Found(NamedTuple):
    file: SourceFile
    folders: Folders


def find_files(source: Iterable[PathName | bytes], filesystem: FileSystem | None) -> list[Found]:
    """The files of each location in turn, sorted by path. Locations without an order are too."""
    is_ordered = not (isinstance(source, set | frozenset) or _lists_a_folder(source))
    try:
        locations = [os.fsdecode(location) for location in source]
    except TypeError as error:
        raise ArgumentTypeError(f"a list for rl.open must hold paths: {error}") from None
    if not locations:
        raise MissingFileError("the list of files is empty")
    found = []
    for location in locations:
        with hiding_secrets(location):
            found += _files_at(location, filesystem)
    return found if is_ordered else sorted(found, key=lambda one: one.file.name)


def _lists_a_folder(source: object) -> bool:
    """Such as `Path.glob`, whose order is whatever the disk gives."""
    if isinstance(source, map):
        module = getattr(source.__reduce__()[1][0], "__module__", None) or ""
    elif (frame := getattr(source, "gi_frame", None)) is not None:
        module = frame.f_globals.get("__name__", "")
    else:
        module = type(source).__module__
    return module.partition(".")[0] in ("pathlib", "glob", "posix")


def _files_at(location: str, filesystem: FileSystem | None) -> list[Found]:
    try:
        system, pattern, prefix = _locate(location, filesystem)
        top, paths = _matches(system, pattern)
    except Error:
        raise
    except OSError as error:
        raise file_error("list", location, error) from error
    except (pa.ArrowException, UnicodeError) as error:
        raise ArgumentError(f"cannot use {shown(location)!r} as a location: {error}") from None
    if not paths:
        raise MissingFileError(
            f"no file matches {shown(location)!r}. Check the path; "
            "folders and globs skip names that begin with '_' or '.'."
        )
    depth, query = top.rstrip("/").count("/"), split_url(location).query

    def found(path: str) -> Found:
        # A file system of the user's takes the secrets as part of the path.
        name = prefix + path if filesystem is None else shown(prefix + path)
        folders = path.removesuffix(query).split("/")[:-1]
        file = SourceFile(system, path, name, location)
        return Found(file, Folders(folders[:depth], folders[depth:]))

    return _side_by_side(system, found, sorted(paths))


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
        return filesystem, location.removeprefix(scheme), scheme
    if not scheme:
        return pa.fs.LocalFileSystem(), os.path.expanduser(location), ""
    if re.match(r"[^/@]*:(?!\d+/)[^/@]*/.*@", rest := location.removeprefix(scheme)):
        raise ArgumentError(f"the password for {shown(location)!r} holds a '/'. Write it as %2F.")
    options = found[0] if (found := _OPTIONS.search(rest)) else ""
    root, slash, path = rest.removesuffix(options).partition("/")
    system, base = pa.fs.FileSystem.from_uri(f"{scheme}{root}/{options}")
    path = base.rstrip("/") + slash + unquote(path)
    return system, path, "" if isinstance(system, pa.fs.LocalFileSystem) else scheme


def _matches(system: pa.fs.FileSystem, pattern: str) -> tuple[str, set[str]]:
    """What is opened, and its files. A path that exists is no glob, even with brackets in it."""
    wildcard = _WILDCARD.search(pattern)
    kind = system.get_file_info(pattern).type if pattern else pa.fs.FileType.NotFound
    if kind == pa.fs.FileType.File:
        return pattern, {pattern}
    if kind == pa.fs.FileType.Directory:
        return pattern, set(_expand(system, pattern, []))
    if not wildcard:
        return pattern, set()
    cut = pattern.rfind("/", 0, wildcard.start()) + 1
    parts = [part for part in pattern[cut:].split("/") if part]
    return pattern[:cut], set(_expand(system, pattern[:cut], parts))


def _expand(system: pa.fs.FileSystem, top: str, pattern: list[str]) -> Iterator[str]:
    """The files that match below a folder. A matched folder stands for all within it."""

    def listing(folder: str) -> list[pa.fs.FileInfo]:
        return system.get_file_info(pa.fs.FileSelector(folder or ".", allow_not_found=True))

    level = {top: {tuple(pattern)}}
    while level:
        deeper = collections.defaultdict(set)
        for folder, entries in zip(level, _side_by_side(system, listing, level), strict=True):
            for entry, parts in itertools.product(entries, level[folder]):
                path = posixpath.join(folder, entry.base_name)
                is_folder = entry.type == pa.fs.FileType.Directory
                for rest in _remainders(entry.base_name, parts):
                    if is_folder and not _loops_back(system, path):
                        deeper[path].add(rest)
                    elif not is_folder and not rest:
                        yield path
        level = deeper


def _remainders(name: str, parts: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """What is left of a pattern after a name, for each way in which the name matches."""
    first, rest = (parts or ("*",))[0], parts[1:]
    if first == "**":
        yield from _remainders(name, rest)
    if name == first or (not name.startswith(("_", ".")) and fnmatch.fnmatchcase(name, first)):
        yield parts if first == "**" else rest


def _side_by_side(
    system: pa.fs.FileSystem, request: Callable[[str], Answer], paths: Collection[str]
) -> list[Answer]:
    """A remote request is nearly all waiting."""
    if len(paths) < 2 or isinstance(system, pa.fs.LocalFileSystem):
        return list(map(request, paths))
    with ThreadPoolExecutor(REMOTE_REQUESTS) as pool:
        return list(pool.map(request, paths))


def _loops_back(system: pa.fs.FileSystem, folder: str) -> bool:
    """Whether a folder is a link to one that the path has already passed through."""
    if not (isinstance(system, pa.fs.LocalFileSystem) and os.path.islink(folder)):
        return False
    return any(os.path.samefile(folder, above) for above in Path(folder).absolute().parents)
