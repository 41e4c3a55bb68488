"""What `rl.open` was given, as the members of one table."""

from __future__ import annotations

import functools
import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import TYPE_CHECKING, Protocol, TypeAlias, cast

from rowlane._errors import ArgumentError
from rowlane._formats import Format, Reader
from rowlane._formats.memory import readers_of
from rowlane._sources.discover import find_members, loaded_delta_members
from rowlane._sources.member import Member
from rowlane._sources.places import FileSystem
from rowlane._types import PathName
from rowlane.trace._spans import stage

if TYPE_CHECKING:
    import datasets
    import deltalake
    import polars
    import pyarrow.dataset


class ArrowStream(Protocol):
    def __arrow_c_stream__(self) -> object: ...


Source: TypeAlias = (
    "PathName | Iterable[object] | ArrowStream | Mapping[str, object] | datasets.Dataset"
    " | deltalake.DeltaTable | polars.LazyFrame | pyarrow.dataset.Dataset"
)
_PATH_TYPES = str, bytes, os.PathLike


def members_of(
    source: Source, filesystem: FileSystem | None, format: Format | None
) -> list[Member]:
    if isinstance(source, _PATH_TYPES):
        return find_members(source, filesystem)
    if isinstance(source, getattr(sys.modules.get("deltalake"), "DeltaTable", ())):
        return loaded_delta_members(source, filesystem)
    is_arrow = hasattr(source, "__arrow_c_stream__")
    if not is_arrow and isinstance(source, list | tuple | Set | Iterator):
        is_ordered = has_an_order(source)
        first = list(itertools.islice(rest := iter(source), 1))
        items = itertools.chain(first, rest)
        if all(isinstance(one, _PATH_TYPES) for one in first):
            return find_members(cast(Iterable[PathName], items), filesystem, is_ordered=is_ordered)
        source = items
    if filesystem is not None or format is not None:
        raise ArgumentError("filesystem and format apply to paths, not to data in memory")
    with stage("open"):
        readers = readers_of(source)
    return [Member(reader.name, functools.partial(_opened, reader)) for reader in readers]


def _opened(reader: Reader, format: Format | None) -> Reader:
    return reader


def has_an_order(source: object) -> bool:
    """A set has none, nor has such as `Path.glob`, which gives whatever the disk does."""
    if isinstance(source, set | frozenset):
        return False
    if isinstance(source, map):
        module = getattr(source.__reduce__()[1][0], "__module__", None) or ""
    elif (frame := getattr(source, "gi_frame", None)) is not None:
        module = frame.f_globals.get("__name__", "")
    else:
        module = type(source).__module__
    return module.partition(".")[0] not in ("pathlib", "glob", "posix")
