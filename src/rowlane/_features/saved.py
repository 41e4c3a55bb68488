"""The saved form of features: a checksum, then Arrow IPC with the features as JSON.

A file with large vocabularies goes on with an appendix, which earlier releases pass over: their
indexes, a directory of those, and a checksum that is fast enough to leave loading almost free.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from rowlane._errors import FormatError
from rowlane._features import arrow
from rowlane._features.kinds import arithmetic, cross, filled  # noqa: F401 - no public name does
from rowlane._features.kinds.base import KINDS, Feature, Leaf
from rowlane._features.vocabulary import mapped
from rowlane._features.vocabulary.vocabulary import Vocabulary
from rowlane._system.mapping import MappedFile
from rowlane._system.memory import ALIGNMENT, Array

MAGIC, APPENDIX_MAGIC = b"rowlane features", b"rowlane index 1\0"
VERSION = 3
_DIGEST_AT = len(MAGIC) + 16
_PREFIX_BYTES = _DIGEST_AT + 32
_WORD = 8
_DAMAGE = pa.ArrowException, OSError, LookupError, TypeError, ValueError, AttributeError

Piece: TypeAlias = "bytes | pa.Buffer | memoryview"


class Saved:
    """JSON that is equal for equal features. A vocabulary stands in it as its digest."""

    def __init__(self, features: Mapping[str, Feature]) -> None:
        self.vocabularies: dict[str, Vocabulary] = {}
        self.version = 1
        """The lowest that holds them, so that earlier releases read what they can."""
        self.text = json.dumps(list(features.items()), default=self._plain)

    def _plain(self, value: Feature | Vocabulary) -> object:
        if isinstance(value, Vocabulary):
            self.vocabularies[value.digest] = value
            return value.digest
        later = [name for name in _later_members(type(value)) if getattr(value, name) is not None]
        self.version = max(self.version, 2 if later else value.since_version)
        members = {name: getattr(value, name) for name in (*value.saved_members, *later)}
        return {"kind": value.kind, **members}

    def to_bytes(self) -> bytes:
        return b"".join(self.pieces(with_indexes=False))

    def pieces(self, *, with_indexes: bool) -> list[Piece]:
        lists = {
            digest: pa.LargeListArray.from_arrays(
                arrow.from_numpy(np.array([0, len(one)])), one.values
            )
            for digest, one in self.vocabularies.items()
        }
        table, body = pa.table(lists, metadata={"features": self.text}), _Pieces()
        with pa.ipc.new_stream(pa.PythonFile(body, "w"), table.schema) as writer:
            writer.write_table(table)
        large = {n: one for n, one in self.vocabularies.items() if len(one) >= mapped.LEAST_KEYS}
        if with_indexes and large:
            _append_indexes(body.pieces, large)
        digest = hashlib.sha256()
        for piece in body.pieces:
            digest.update(piece)
        return [MAGIC, self.version.to_bytes(16, "little"), digest.digest(), *body.pieces]

    def restored(self) -> dict[str, Feature]:
        """What `parse` would give, without copying and checking the vocabularies."""
        known = {name: Vocabulary(one.values, name) for name, one in self.vocabularies.items()}
        return _restored(self.text, known)


def _later_members(kind: type[Feature]) -> tuple[str, ...]:
    return (*kind.later_members, "nan_is_null") if issubclass(kind, Leaf) else kind.later_members


class _Pieces:
    """A file that keeps Arrow's buffers as they are, where a stream in memory would copy them."""

    closed = False

    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self.write = self.pieces.append


def _append_indexes(body: list[Piece], vocabularies: Mapping[str, Vocabulary]) -> None:
    import xxhash

    directory: dict[str, dict[str, tuple[int, int]]] = {digest: {} for digest in vocabularies}
    stop = _PREFIX_BYTES + sum(map(len, body))
    for digest, vocabulary in vocabularies.items():
        for name, array in mapped.index_arrays(vocabulary).items():
            body += bytes(padding := -stop % ALIGNMENT), array.view(np.uint8).data
            directory[digest][name] = stop + padding, (stop := stop + padding + array.nbytes)
    body += json.dumps(directory).encode(), stop.to_bytes(_WORD, "little")
    checksum = xxhash.xxh3_64()
    for piece in body:
        checksum.update(piece)
    body += checksum.digest(), APPENDIX_MAGIC


def _restored(text: str | bytes, known: Mapping[str, Vocabulary]) -> dict[str, Feature]:
    def build(saved: dict[str, object]) -> Feature:
        kind = KINDS[str(saved["kind"])]
        members = {name: saved[name] for name in kind.saved_members}
        members |= {name: saved.get(name) for name in _later_members(kind)}
        if members.get("vocabulary") is not None:
            members["vocabulary"] = known[str(members["vocabulary"])]
        return kind(**{k: tuple(v) if isinstance(v, list) else v for k, v in members.items()})  # type: ignore[arg-type]

    return dict(json.loads(text, object_hook=build))


def holds_features(path: Path) -> bool:
    with contextlib.suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(MAGIC)) == MAGIC
    return False


def load(path: Path) -> dict[str, Feature]:
    with path.open("rb") as file:
        if (data := file.read(len(MAGIC))) != MAGIC:
            return parse(data, str(path))
        last = os.fstat(file.fileno()).st_size - len(APPENDIX_MAGIC)
        if last > 0 and os.pread(file.fileno(), len(APPENDIX_MAGIC), last) == APPENDIX_MAGIC:
            return _parse_mapped(MappedFile(file.fileno()).bytes, str(path))
        return parse(data + file.read(), str(path))


def parse(data: bytes, origin: str) -> dict[str, Feature]:
    _check_prefix(data, origin)
    body = memoryview(data)[_PREFIX_BYTES:]
    if hashlib.sha256(body).digest() != data[_DIGEST_AT:_PREFIX_BYTES]:
        raise _damaged(origin)
    try:
        text, values = _stream(body)
        return _restored(text, {name: _checked(name, one) for name, one in values.items()})
    except _DAMAGE as error:
        raise _damaged(origin) from error


def _parse_mapped(data: Array, origin: str) -> dict[str, Feature]:
    import xxhash

    _check_prefix(data[:_PREFIX_BYTES].tobytes(), origin)
    canary, end = data[_DIGEST_AT:][:_WORD].view(np.int64), len(data) - len(APPENDIX_MAGIC) - _WORD
    expected = int(canary[0])
    if xxhash.xxh3_64_digest(data[_PREFIX_BYTES:end].data) != data[end:][:_WORD].tobytes():
        raise _damaged(origin)
    try:
        start = int.from_bytes(data[end - _WORD : end].tobytes(), "little")
        directory = json.loads(data[start : end - _WORD].tobytes())
        (text, values), known = _stream(data[_PREFIX_BYTES:].data), dict[str, Vocabulary]()
        for name, stored in values.items():
            if name in directory:
                arrays = {key: data[slice(*span)] for key, span in directory[name].items()}
                known[name] = mapped.MappedVocabulary(stored, name, arrays, canary, origin)
            else:
                known[name] = _checked(name, stored, copies=True)
        if int(canary[0]) != expected:
            raise ValueError("the file changed while it was loaded")
        return _restored(text, known)
    except _DAMAGE as error:
        raise _damaged(origin) from error


def _stream(body: memoryview) -> tuple[bytes, dict[str, pa.Array]]:
    """The JSON and the vocabularies, whose values are still to be validated."""
    table = pa.ipc.open_stream(pa.py_buffer(body)).read_all()
    table.validate()
    values = {name: table[name].chunk(0).flatten() for name in table.column_names}
    return table.schema.metadata[b"features"], values


def _checked(digest: str, values: pa.Array, *, copies: bool = False) -> Vocabulary:
    values.validate(full=True)
    return Vocabulary(pa.concat_arrays([values]) if copies else values, digest)


def _check_prefix(data: bytes, origin: str) -> None:
    if not data.startswith(MAGIC):
        raise FormatError(f"{origin!r} does not hold rowlane features. Features.save writes them.")
    if len(data) < _PREFIX_BYTES:
        raise _damaged(origin)
    if not 1 <= (version := int.from_bytes(data[len(MAGIC) : _DIGEST_AT], "little")) <= VERSION:
        raise FormatError(
            f"the features in {origin!r} have format version {version}, and this release reads "
            f"versions up to {VERSION}. Upgrade rowlane."
        )


def _damaged(origin: str) -> FormatError:
    return FormatError(f"the features in {origin!r} are damaged. Copy or save them again.")
