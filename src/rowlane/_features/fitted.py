"""Fitted features, and their file: a checksum, then Arrow IPC with the features as JSON."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from rowlane._errors import FormatError, file_error, unknown_name
from rowlane._features import arrow
from rowlane._features.keys import Vocabulary
from rowlane._features.specs import (
    Column,
    Feature,
    Hashed,
    Lists,
    RowIndex,
    Stack,
    Valid,
    Vocab,
    leaves,
    with_leaves,
)
from rowlane._system.files import replacing, write_at

MAGIC = b"rowlane features"
VERSION = 1
_DIGEST_BYTES = 32
_PREFIX_BYTES = len(MAGIC) + 16 + _DIGEST_BYTES
_KINDS = {
    "column": Column,
    "vocab": Vocab,
    "hashed": Hashed,
    "valid": Valid,
    "row_index": RowIndex,
    "stack": Stack,
    "ragged": Lists,
}
_KIND_NAMES = {kind: name for name, kind in _KINDS.items()}


class Features(Mapping[str, Any]):
    """Features with their columns, types and vocabularies frozen. `Dataset.fit` makes them."""

    def __init__(self, features: Mapping[str, Feature]) -> None:
        self._features = dict(features)

    def __getitem__(self, name: str) -> Any:
        if name not in self._features:
            raise unknown_name("feature", name, self._features)
        return self._features[name]

    def __contains__(self, name: object) -> bool:
        return name in self._features

    def __iter__(self) -> Iterator[str]:
        return iter(self._features)

    def __len__(self) -> int:
        return len(self._features)

    def __repr__(self) -> str:
        return f"<rowlane.Features {list(self._features)}>"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, which `Features.load` reads without the training data."""
        try:
            with replacing(Path(path).resolve()) as descriptor:
                write_at(descriptor, to_bytes(self), 0)
        except OSError as error:
            raise file_error("save features to", path, error) from error

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Features:
        """Reads what `save` wrote."""
        try:
            with open(path, "rb") as file:
                data = file.read(len(MAGIC))
                if data == MAGIC:
                    data += file.read()
        except OSError as error:
            raise file_error("load features from", path, error) from error
        return from_bytes(data, os.fspath(path))


def describe(features: Mapping[str, Feature], found: dict[str, Vocabulary] | None = None) -> str:
    """JSON that is equal for equal features. A vocabulary stands as its digest, and in `found`."""

    def plain(value: Any) -> Any:
        if isinstance(value, Vocabulary):
            if found is not None:
                found[value.digest] = value
            return value.digest
        members = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {"kind": _KIND_NAMES[type(value)], **members}

    return json.dumps(list(features.items()), default=plain)


def definition(feature: Feature) -> str:
    """A digest of what decides a feature's values, which its fitted sizes do not."""
    bare = (
        dataclasses.replace(leaf, size=None) if isinstance(leaf, Column | RowIndex) else leaf
        for leaf in leaves(feature)
    )
    return hashlib.sha256(describe({"": with_leaves(feature, bare)}).encode()).hexdigest()[:16]


def to_bytes(features: Mapping[str, Feature]) -> bytes:
    vocabularies: dict[str, Vocabulary] = {}
    description = describe(features, vocabularies)
    lists = {
        digest: pa.LargeListArray.from_arrays(
            arrow.from_numpy(np.array([0, len(one.values)])), one.values
        )
        for digest, one in vocabularies.items()
    }
    table = pa.table(lists, metadata={"features": description})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    body = sink.getvalue()
    return b"".join([MAGIC, VERSION.to_bytes(16, "little"), hashlib.sha256(body).digest(), body])


def from_bytes(data: bytes, origin: str) -> Features:
    if not data.startswith(MAGIC):
        raise FormatError(f"{origin!r} does not hold rowlane features. Features.save writes them.")
    damaged = FormatError(f"the features in {origin!r} are damaged. Copy or save them again.")
    if len(data) < _PREFIX_BYTES:
        raise damaged
    version = int.from_bytes(data[len(MAGIC) : len(MAGIC) + 16], "little")
    if version != VERSION:
        raise FormatError(
            f"the features in {origin!r} have format version {version}, and this release reads "
            f"version {VERSION}. Upgrade rowlane."
        )
    body = memoryview(data)[_PREFIX_BYTES:]
    if hashlib.sha256(body).digest() != data[_PREFIX_BYTES - _DIGEST_BYTES : _PREFIX_BYTES]:
        raise damaged
    try:
        table = pa.ipc.open_stream(pa.py_buffer(body)).read_all()
        table.validate(full=True)
        known = {name: Vocabulary(table[name].chunk(0).flatten()) for name in table.column_names}

        def build(members: dict[str, Any]) -> Feature:
            kind = _KINDS[members.pop("kind")]
            if members.get("vocabulary") is not None:
                members["vocabulary"] = known[members["vocabulary"]]
            return kind(**{k: tuple(v) if isinstance(v, list) else v for k, v in members.items()})

        return Features(dict(json.loads(table.schema.metadata[b"features"], object_hook=build)))
    except (
        pa.ArrowException,
        OSError,
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
    ) as error:
        raise damaged from error
