"""Finds the files that paths, globs, folders and URLs name, and their `key=value` columns."""

from __future__ import annotations

import collections
import fnmatch
import functools
import itertools
import os
import posixpath
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.fs

from rowlane._errors import ArgumentError, ArgumentTypeError, MissingFileError, file_error
from rowlane._formats import SourceFile

_URL = re.compile(r"(?P<scheme>[a-zA-Z][a-zA-Z0-9+.-]*)://")
_OPTIONS = re.compile(r"\?\w+=[^/]*$")
_WILDCARD = re.compile(r"[*?\[]")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
REMOTE_REQUESTS = 16

Answer = TypeVar("Answer")


def find_files(locations: Sequence[str], filesystem: Any) -> list[SourceFile]:
    """Every file that the locations name, sorted by path."""
    if not locations:
        raise MissingFileError("the list of files is empty")
    files = []
    for location in locations:
        shown = _without_secrets(location)
        try:
            system, pattern, prefix = _locate(location, filesystem)
            paths = list(dict.fromkeys(_matches(system, pattern)))
        except OSError as error:
            raise file_error("list", shown, error) from error
        except (pa.ArrowException, UnicodeError) as error:
            reason = str(error).replace(location, shown)
            raise ArgumentError(f"cannot use {shown!r} as a location: {reason}") from None
        if not paths:
            raise MissingFileError(
                f"no file matches {shown!r}. Check the path; "
                "folders and globs skip names that begin with '_' or '.'."
            )
        files += _side_by_side(system, functools.partial(_found, system, prefix), paths)
    return sorted(files, key=lambda file: file.name)


def _found(system: pa.fs.FileSystem, prefix: str, path: str) -> SourceFile:
    return SourceFile(system, path, prefix + path)


def _without_secrets(location: str) -> str:
    return re.sub(r"://[^/]*@", "://", location)


def _locate(location: str, filesystem: Any) -> tuple[pa.fs.FileSystem, str, str]:
    """The file system, the path within it, and what to put before a path in messages."""
    url = _URL.match(location)
    if filesystem is not None:
        if not isinstance(filesystem, pa.fs.FileSystem):
            if not hasattr(filesystem, "protocol"):
                raise ArgumentTypeError(
                    f"filesystem must be pyarrow's or fsspec's, not {filesystem!r}"
                )
            filesystem = pa.fs.PyFileSystem(pa.fs.FSSpecHandler(filesystem))
        return filesystem, location[url.end() :] if url else location, url[0] if url else ""
    if not url:
        return pa.fs.LocalFileSystem(), os.path.expanduser(location), ""
    # To a URL parser, the glob character "?" would begin the options.
    options = found[0] if (found := _OPTIONS.search(location)) else ""
    root, slash, path = location[url.end() : len(location) - len(options)].partition("/")
    system, base = pa.fs.FileSystem.from_uri(f"{url[0]}{root}/{options}")
    path = base.rstrip("/") + slash + unquote(path)
    return system, path, "" if isinstance(system, pa.fs.LocalFileSystem) else url[0]


def _matches(system: pa.fs.FileSystem, pattern: str) -> Iterator[str]:
    """A path that exists is taken as it is, even with brackets in its name."""
    wildcard = _WILDCARD.search(pattern)
    kind = system.get_file_info(pattern).type if pattern else pa.fs.FileType.NotFound
    if kind == pa.fs.FileType.File:
        yield pattern
    elif kind == pa.fs.FileType.Directory:
        yield from _expand(system, pattern, [])
    elif wildcard:
        cut = pattern.rfind("/", 0, wildcard.start()) + 1
        yield from _expand(
            system, pattern[:cut], [part for part in pattern[cut:].split("/") if part]
        )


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


def folder_columns(files: Sequence[SourceFile]) -> list[dict[str, int | str | None]]:
    """Each file's `key=value` folders. A key is an integer only if every value prints back."""
    found: list[dict[str, Any]] = []
    for file in files:
        pairs = (folder.partition("=") for folder in file.name.split("/")[:-1])
        found.append(
            {
                unquote(key): None if value == _HIVE_NULL else unquote(value)
                for key, equals, value in pairs
                if key and equals
            }
        )
    textual = {key for row in found for key, value in row.items() if not _is_integer(value)}
    return [
        {
            key: value if key in textual or value is None else int(value)
            for key, value in row.items()
        }
        for row in found
    ]


def _is_integer(text: str | None) -> bool:
    if text is None:
        return True
    return re.fullmatch(r"0|-?[1-9][0-9]{0,18}", text) is not None and -(2**63) <= int(text) < 2**63
