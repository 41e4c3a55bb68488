"""One module for each kind of folder whose files must not be read as they lie."""

from __future__ import annotations

import functools
import os
import posixpath
from collections.abc import Collection, Iterator

from rowlane._errors import Error
from rowlane._sources.matching import is_hidden, is_key_folder
from rowlane._sources.places import Place
from rowlane._sources.tables.delta import Delta
from rowlane._sources.tables.hugging_face import SavedDataset, SavedSplits
from rowlane._sources.tables.refused import Hudi, Iceberg, Lance, Paimon
from rowlane._sources.tables.spark_stream import SparkStream
from rowlane._sources.tables.table import Table

KINDS: tuple[type[Table], ...] = (
    Delta,  # first, since it may keep other formats' metadata too
    Iceberg,
    Hudi,
    Lance,
    Paimon,
    SparkStream,
    SavedDataset,
    SavedSplits,
)


class Tables:
    """Finds them, and asks about no folder twice."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, str, type[Table]], Table | None] = {}
        self._possible = functools.cache(_possible_tables)

    def at(self, place: Place, folder: str, names: Collection[str] | None = None) -> Table | None:
        """The table in this very folder, whose entries have these `names`."""
        root = place.canonical(folder)
        for kind in KINDS:
            if names is not None and kind.marker not in names:
                self._known[_key(place, root, kind)] = None
        return next(filter(None, (self._find(place, root, kind) for kind in KINDS)), None)

    def around(self, place: Place, path: str) -> tuple[Table | None, str]:
        """The nearest table that a file lies in, and the file's path within it."""
        folder, name = posixpath.split(path)
        candidates = [
            (root, kind, between + name)
            for root, kind, between in self._possible(place.canonical(folder), place.is_local)
            if kind.may_hold(between + name)
        ]
        if not candidates:
            return None, ""
        unknown = [one[:2] for one in candidates if _key(place, *one[:2]) not in self._known]
        place.side_by_side(lambda one: self._find(place, *one), unknown)
        for root, kind, inside in candidates:
            if (table := self._find(place, root, kind)) is not None:
                return table, inside
        return None, ""

    def _find(self, place: Place, root: str, kind: type[Table]) -> Table | None:
        if (key := _key(place, root, kind)) not in self._known:
            table = kind(place, root)
            try:
                self._known[key] = table if table.exists() else None
            except Error:
                raise
            except OSError:  # the user may read just the folder that they named
                self._known[key] = None
        return self._known[key]


def _key(place: Place, root: str, kind: type[Table]) -> tuple[str, str, type[Table]]:
    return place.name(root), place.query, kind


def _possible_tables(folder: str, is_local: bool) -> list[tuple[str, type[Table], str]]:
    """Those that a folder may lie in: each one's root and kind, and the path from it to there."""
    return [
        (root, kind, between)
        for root, between in _folders_above(folder)
        # A list of files may lie in thousands of those, and each would cost requests.
        if is_local or not is_key_folder(posixpath.basename(root))
        for kind in KINDS
        if not is_local or os.path.lexists(f"{root}/{kind.marker}")
    ]


def _folders_above(folder: str) -> Iterator[tuple[str, str]]:
    """No table counts what lies in its hidden folders."""
    inside = ""
    while (name := posixpath.basename(folder)) or folder:
        yield folder, inside
        if not name or (is_hidden(name) and not is_key_folder(name)):
            return
        folder, inside = posixpath.dirname(folder), f"{name}/{inside}"
