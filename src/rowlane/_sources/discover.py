"""Finds the files that paths, globs, folders and URLs name."""

from __future__ import annotations

import functools
import itertools
import os
import posixpath
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.fs

from rowlane._errors import ArgumentError, ArgumentTypeError, MissingFileError
from rowlane._secrets import shown
from rowlane._sources.folders import Folders
from rowlane._sources.matching import Matcher
from rowlane._sources.member import Member
from rowlane._sources.places import FileSystem, Place
from rowlane._sources.tables import Tables
from rowlane._sources.tables.delta import Delta
from rowlane._sources.tables.table import Table
from rowlane._types import PathName

if TYPE_CHECKING:
    import deltalake


class Match(NamedTuple):
    place: Place
    top: str
    """What was opened: the file itself, a folder, or the folder in which a glob begins."""
    path: str
    listed: pa.fs.FileInfo | None
    """None if it is the whole folder of a table."""
    table: Table | None = None
    inside: str = ""
    """Its path within the table."""


def find_members(
    source: PathName | bytes | Iterable[PathName | bytes],
    filesystem: FileSystem | None,
    *,
    is_ordered: bool = True,
) -> list[Member]:
    """The files of each location in turn, sorted by path. Locations without an order are too."""
    is_single = isinstance(source, str | bytes | os.PathLike)
    tables, matches, real_folder = Tables(), list[Match](), functools.cache(os.path.realpath)
    for location in _locations(source):
        with (place := Place(location, filesystem, real_folder)).listing():
            matches += _matches(place, tables, is_single)
    if not is_ordered:
        matches.sort(key=lambda one: one.place.name(one.path))
    chosen: dict[Table, list[str]] = {}
    for match in matches:
        if match.table is not None and match.listed is not None:
            chosen.setdefault(match.table, []).append(match.inside)
    ignored = {table for table, paths in chosen.items() if not table.governs(paths)}
    members: list[Member] = []
    for place, own in itertools.groupby(matches, lambda one: one.place):
        with place.listing():
            for match in own:
                is_ignored = match.table in ignored
                members += _members(match._replace(table=None) if is_ignored else match)
    if not members:
        raise next(iter(chosen)).not_current("no file that matches is")
    return members


def loaded_delta_members(
    table: deltalake.DeltaTable, filesystem: FileSystem | None
) -> list[Member]:
    """In the version that the user has loaded."""
    url = table.table_uri.rstrip("/")
    if filesystem is None and not url.startswith("file://"):
        raise ArgumentError(
            f"the storage options of the DeltaTable {shown(url)!r} are its own. "
            "Pass a filesystem= that reaches its files."
        )
    with (place := Place(url if filesystem is None else unquote(url), filesystem)).listing():
        root = place.pattern
        return list(_members(Match(place, root, root, None, Delta(place, root, table))))


def _locations(source: PathName | bytes | Iterable[PathName | bytes]) -> list[str]:
    if isinstance(source, str | bytes | os.PathLike):
        return [os.fsdecode(source)]
    try:
        locations = [os.fsdecode(location) for location in source]
    except TypeError as error:
        raise ArgumentTypeError(f"a list for rl.open must hold paths: {error}") from None
    if not locations:
        raise MissingFileError("the list of files is empty")
    return locations


def _matches(place: Place, tables: Tables, is_single: bool) -> Iterator[Match]:
    top, found = Matcher(place, lambda *folder: tables.at(place, *folder) is not None).matches()
    if not found:
        raise MissingFileError(
            f"no file matches {shown(place.location)!r}. Check the path; "
            "folders and globs skip names that begin with '_' or '.'."
        )
    for path, listed in sorted(found.items()):
        if listed is None:
            yield Match(place, top, path, None, tables.at(place, path))
        elif is_single and path == top:  # nobody takes one file for its table
            yield Match(place, top, path, listed)
        else:
            yield Match(place, top, path, listed, *tables.around(place, path))


def _members(match: Match) -> Iterator[Member]:
    place, top, path, listed, table, inside = match
    if table is None:
        member = Member(place.name(path), place.opener(path, listed), is_local=place.is_local)
        yield _in_folders(member, match)
    elif listed is None:
        for inside, member in table.whole().items():
            own = match._replace(path=posixpath.join(path, inside), inside=inside)
            yield _in_folders(member, own)
    elif inside in table.files:
        yield _in_folders(table.files[inside], match)
    elif path == top:
        raise table.not_current(f"{place.name(path)!r} is not")


def _in_folders(member: Member, match: Match) -> Member:
    if "=" not in match.path:
        return member
    folders = match.path.removesuffix(match.place.query).split("/")[:-1]
    if match.table is not None and not match.table.has_key_folders:
        folders = folders[: max(0, len(folders) - match.inside.count("/"))]
    depth = match.top.rstrip("/").count("/")
    return member._replace(folders=Folders(folders[:depth], folders[depth:]))
