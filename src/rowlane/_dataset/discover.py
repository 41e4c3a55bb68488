"""Finds the files that paths, globs, folders and URLs name, and their `key=value` columns."""

from __future__ import annotations

import fnmatch
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.fs

from rowlane._errors import ArgumentError, ArgumentTypeError, MissingFileError, file_error
from rowlane._formats import SourceFile

_URL = re.compile(r"(?P<scheme>[a-zA-Z][a-zA-Z0-9+.-]*)://")
_OPTIONS = re.compile(r"\?\w+=[^/]*$")
_WILDCARD = re.compile(r"[*?\[]")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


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
        files += [SourceFile(system, path, prefix + path) for path in paths]
    return sorted(files, key=lambda file: file.name)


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


def _expand(system: pa.fs.FileSystem, folder: str, parts: list[str]) -> Iterator[str]:
    """The files that `parts` match below a folder. A matched folder stands for all within it."""
    first, *rest = parts or ["*"]
    if first == "**":
        if not rest:
            yield from _expand(system, folder, [])
            return
        yield from _expand(system, folder, rest)
    for entry in system.get_file_info(pa.fs.FileSelector(folder or ".", allow_not_found=True)):
        name = entry.base_name
        path = posixpath.join(folder, name)
        if name != first and (name.startswith(("_", ".")) or not fnmatch.fnmatchcase(name, first)):
            continue
        if entry.type == pa.fs.FileType.Directory:
            if _loops_back(system, path):
                continue
            yield from _expand(system, path, parts if first == "**" else rest)
        elif not rest:
            yield path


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
