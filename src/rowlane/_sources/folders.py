"""`key=value` folders, as columns."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias
from urllib.parse import unquote

import pyarrow as pa

from rowlane._features.arrow import is_text, plain_type

Constants: TypeAlias = Mapping[str, int | str | None]
"""A file's value for each column that its folders give."""

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_DUCKDB_NULL = "NULL"
_NUMBER_OR_DATE = re.compile(r"[-+]?\.?\d[\d.eE+:T -]*")


class Folders(NamedTuple):
    """The folders on a file's path."""

    above: Sequence[str] = ()
    """Those that lead to what was opened. They may be about something else, such as a run."""
    inside: Sequence[str] = ()


class FolderColumns:
    def __init__(self, paths: Sequence[Folders], stored: Mapping[str, pa.DataType]) -> None:
        inside = [_pairs(one.inside) for one in paths]
        texts = [
            {key: value for key, value in _pairs(one.above).items() if key not in stored} | own
            for one, own in zip(paths, inside, strict=True)
        ]
        self.constants: list[dict[str, int | str | None]] = [{} for _ in paths]
        self.types: dict[str, pa.DataType] = {}
        """Of the columns that no file stores."""
        for key in dict.fromkeys(key for row in texts for key in row):
            values = {row.get(key) for row in texts} - {None}
            others = {str(value) for value in values - {_DUCKDB_NULL}}
            if key in stored:
                spells_null = not is_text(plain_type(stored[key]))
            else:
                spells_null = bool(others) and all(map(_NUMBER_OR_DATE.fullmatch, others))
            kept = others if spells_null else values
            are_integers = all(isinstance(as_key(value), int) for value in kept)
            for row, constants in zip(texts, self.constants, strict=True):
                if key in row:
                    value = row[key] if row[key] in kept else None
                    constants[key] = as_key(value) if are_integers else value
            if key not in stored:
                self.types[key] = (
                    pa.null() if not kept else pa.int64() if are_integers else pa.string()
                )
        self.only_above = self.types.keys() - {key for row in inside for key in row}


def as_key(text: str | None) -> int | str | None:
    """What a folder's value is taken for, whatever the other folders hold."""
    if text is None or text == _DUCKDB_NULL:
        return None
    prints_back = re.fullmatch(r"0|-?[1-9][0-9]{0,18}", text) and -(2**63) <= int(text) < 2**63
    return int(text) if prints_back else text


def _pairs(folders: Sequence[str]) -> dict[str, str | None]:
    if not folders:
        return {}
    return {
        unquote(key): None if value == _HIVE_NULL else unquote(value)
        for key, equals, value in (folder.partition("=") for folder in folders)
        if key and equals
    }
