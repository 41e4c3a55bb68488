"""`rl.open_packed`: the packs that paths, globs and folders name."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterable
from pathlib import Path

from rowlane._dataset.opening import has_an_order
from rowlane._errors import FormatError, MissingFileError, file_error
from rowlane._records.container import is_pack
from rowlane._sources.matching import Matcher
from rowlane._sources.places import Place
from rowlane._stores.concat import end_to_end
from rowlane._stores.rows import PackedRows, Rows, open_pack
from rowlane._system.files import local_path
from rowlane._types import PathName


def open_packed(path: PathName | Iterable[PathName]) -> Rows:
    """Maps a pack, or several as `rl.concat` would. A block's checksum is checked at its first use.

    Args:
        path: A file that `Dataset.pack` wrote, or a glob, a folder or a list of them. A list keeps
            its order, and the rest is sorted.

    Example:
        >>> rl.open({"x": [7, 8, 9]}).pack(["x"], path="day1.rowlane").close()
        >>> rl.open({"x": [10]}).pack(["x"], path="day2.rowlane").close()
        >>> len(rl.open_packed("day1.rowlane")), len(rl.open_packed("day*.rowlane"))
        (3, 4)
    """
    paths = [path] if isinstance(path, str | bytes) or not isinstance(path, Iterable) else path
    named = [local_path(one, "rl.open_packed") for one in paths]
    if not named:
        raise MissingFileError("the list of packs is empty")
    files = [file for one in named for file in _files(one)]
    if not has_an_order(path):
        files.sort(key=str)
    packs = [open_pack(named[0])] if files == named[:1] else list(map(_open_match, files))
    if len(packs) == 1:
        return packs[0]
    stores = [one._store for one in packs]
    return Rows(end_to_end(stores, [one.origin for one in stores]))


def _files(path: Path) -> list[Path]:
    if os.path.exists(path) and not os.path.isdir(path):
        return [path]
    with (place := Place(str(path), None)).listing():
        _, found = Matcher(place, lambda *folder: False).matches()
    if not found:
        cause = FileNotFoundError(errno.ENOENT, "No such file")
        remedy = "Folders and globs skip names that begin with '_' or '.'."
        raise file_error("open the pack", path, cause, remedy)
    return list(map(Path, sorted(found)))


def _open_match(file: Path) -> PackedRows:
    try:
        return open_pack(file)
    except FormatError as error:
        if is_pack(file):
            raise
        raise FormatError(
            f"{str(file)!r} is not a pack. If it merely lies among yours, choose them with a glob "
            "such as '*.rowlane'."
        ) from error
