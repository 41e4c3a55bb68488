"""Keys: the strings, integers and times that are hashed, counted and looked up."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
from pyarrow import types

from rowlane._errors import ArgumentError, ArgumentTypeError, DataError
from rowlane._features import arrow, cpu
from rowlane._lazy import cached_property
from rowlane._system.memory import Array, frozen
from rowlane._torch.tensors import on_host

ABSENT, NULL = cpu.ABSENT, -2


def key_family(kind: pa.DataType, column: str) -> str:
    """Keys of one family can be compared. Empty for a column that holds only nulls."""
    if arrow.is_text(kind):
        return "text"
    if types.is_integer(kind) or types.is_boolean(kind):
        return "integer"
    if unit := arrow.time_unit(kind):
        return unit.partition("[")[0]
    if types.is_null(kind):
        return ""
    if types.is_floating(kind) or types.is_decimal(kind):
        raise DataError(
            f"column {column!r} is {kind}, and floats and decimals cannot be keys. "
            "Cast it to an integer or a string first."
        )
    raise DataError(f"column {column!r} is {kind}, but keys are strings, integers or times")


def map_keys(keys: pa.Array, function: Callable[[pa.Array], Array], null: int) -> Array:
    """`function(keys)` as int64, with `null` for nulls. It sees a dictionary's values only once."""
    if keys.null_count == len(keys):
        return np.full(len(keys), null, np.int64)
    present = arrow.validity(keys)
    if not types.is_dictionary(keys.type):
        result = function(keys).view(np.int64)
    elif len(keys.dictionary) > len(keys):
        return map_keys(arrow.decoded(keys), function, null)
    else:
        distinct = map_keys(arrow.decoded(keys.dictionary), function, null)
        result = distinct.take(arrow.numbers(keys.indices).astype(np.intp), mode="clip")
    if present is None:
        return result
    # Arithmetic, since scattered nulls would make a branch for each key mispredict.
    return (result - null) * present + null if null else result * present


def hash_keys(keys: pa.Array, seed: int = 0) -> Array:
    """XXH64 of each string's bytes, or of each integer's eight little-endian bytes."""
    if not arrow.is_text(keys.type):
        return hash_words(arrow.numbers(keys), seed)
    out = np.empty(len(keys), np.uint64)
    offsets, data = _texts(keys)
    data = data if len(data) >= 8 else frozen(np.pad(data, (0, 8)))
    cpu.hash_texts(offsets, data, np.uint64(seed), out)
    return out


def hash_words(integers: Array, seed: int) -> Array:
    out = np.empty(len(integers), np.uint64)
    cpu.hash_integers(_words(integers), np.uint64(seed), out)
    return out


def _words(integers: Array) -> Array:
    """Sign- or zero-extended to 64 bits."""
    return frozen(
        integers.view(np.uint64) if integers.itemsize == 8 else integers.astype(np.uint64)
    )


def _texts(keys: pa.Array) -> tuple[Array, Array]:
    offsets, data = arrow.text_buffers(keys)
    return frozen(offsets), frozen(data)


class IntegerIndex:
    """A hash table from distinct integers to their positions."""

    def __init__(self, keys: Array) -> None:
        # Small tables can afford to be sparse, and then a search seldom takes a second step.
        spread = 8 if len(keys) < 2**13 else 2
        self.slots = np.zeros(1 << (spread * len(keys)).bit_length(), cpu.SLOT)
        self.slots["position"] = ABSENT
        cpu.insert_keys(self.slots, _words(keys))

    def find(self, keys: Array) -> Array:
        out = np.empty(len(keys), np.int64)
        cpu.find_integers(self.slots, _words(keys), out)
        return out


class Vocabulary:
    """Distinct, non-null keys in the order of their ids."""

    def __init__(self, values: pa.Array, digest: str | None = None) -> None:
        self.values = values
        if digest is not None and not arrow.has_zone(values.type):  # version 1 left zones out
            self.digest = digest

    @classmethod
    def from_user(cls, given: Iterable[object], column: str) -> Vocabulary:
        if isinstance(given, str | bytes | set | frozenset) or not isinstance(given, Iterable):
            raise ArgumentTypeError(f"the values of {column!r} must be a list or an array")
        try:
            is_arrow = isinstance(given, pa.Array | pa.ChunkedArray)
            values = given if is_arrow else arrow.from_python(on_host(given))
        except (pa.ArrowException, OverflowError) as error:
            raise ArgumentTypeError(
                f"the values of {column!r} are not of one type: {error}"
            ) from error
        values = arrow.decoded(pa.chunked_array([values]).combine_chunks())
        if values.type in (pa.string_view(), pa.binary_view()):
            values = values.cast(
                pa.large_string() if values.type == pa.string_view() else pa.large_binary()
            )
        key_family(values.type, column)
        if values.null_count or len(values.unique()) < len(values):
            raise ArgumentError(f"the values of {column!r} must be distinct, and not null")
        return cls(pa.concat_arrays([values]))  # a copy, which the caller cannot change

    def positions(self, keys: pa.Array, column: str) -> Array:
        """Each key's position in `values`, or ABSENT, or NULL."""
        return map_keys(keys, functools.partial(self._find, column=column), NULL)

    def _find(self, keys: pa.Array, column: str) -> Array:
        if len(self.values) == 0:
            return np.full(len(keys), ABSENT, np.int64)
        if arrow.is_text(keys.type):
            out = np.empty(len(keys), np.int64)
            cpu.find_texts(self._index.slots, self._known_texts, hash_keys(keys), _texts(keys), out)
            return out
        if arrow.time_unit(keys.type):
            keys = arrow.in_unit(keys, arrow.time_unit(self.values.type), column)
        integers = arrow.numbers(keys)
        found = self._index.find(integers)
        if (keys.type == pa.uint64()) != (self.values.type == pa.uint64()):
            found[integers.astype(np.int64) < 0] = ABSENT  # -1 and 2**64 - 1 share their bits
        return found

    @cached_property
    def _known_texts(self) -> tuple[Array, Array]:
        return _texts(self.values)

    @cached_property
    def _index(self) -> IntegerIndex:
        if arrow.is_text(self.values.type):
            return IntegerIndex(hash_keys(self.values))
        return IntegerIndex(
            arrow.numbers(arrow.in_unit(self.values, arrow.time_unit(self.values.type), ""))
        )

    @cached_property
    def digest(self) -> str:
        """Equal for equal values, however wide their type."""
        kind = self.values.type
        digest = hashlib.sha256()
        if len(self.values) == 0:
            return digest.hexdigest()
        digest.update(f"{key_family(kind, '')} {arrow.time_unit(kind)} {len(self.values)}".encode())
        digest.update(b" zoned" if arrow.has_zone(kind) else b"")
        if arrow.is_text(kind):
            offsets, data = self._known_texts
            digest.update((offsets - offsets[0]).data)
            digest.update(data[offsets[0] : offsets[-1]].data)
        else:
            integers = arrow.numbers(self.values)
            digest.update(bytes([int(integers.min() < 0)]))
            digest.update(_words(integers).data)
        return digest.hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocabulary) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __reduce__(self) -> tuple[object, ...]:
        return Vocabulary, (self.values,)

    def __repr__(self) -> str:
        return f"<{len(self.values)} values>"
