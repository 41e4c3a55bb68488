"""Crosses: `rl.hashed` and `rl.vocab` of several features, whose values become one key.

The key is each member in turn: a byte for its sort, and then nothing for a null, eight big-endian
bytes for an integer, or a text's bytes and a zero. In a text 0xFF follows every zero. So keys are
in the order of their members' values, and a cross is null only if all of its members are.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from numba import uint64

from rowlane._compile.addresses import data_of, words_at
from rowlane._compile.hashing import byte_swapped
from rowlane._compile.heap import allocate, release
from rowlane._compile.kernel import always_inline, kernel
from rowlane._compile.lanes import WORD, load_one, store_one
from rowlane._compile.native import NativeFunction
from rowlane._decode.batch import PlannedBatch
from rowlane._errors import ArgumentError, ArgumentTypeError, DataError
from rowlane._features import arrow
from rowlane._features.cast import is_float
from rowlane._features.chunks import Chunk, Scope
from rowlane._features.columns import Columns
from rowlane._features.encode import values_of
from rowlane._features.keys import HUGE_KEY, INTEGER_KEY, NULL_KEY, as_words
from rowlane._features.kinds.base import Feature, Leaf
from rowlane._features.kinds.column import Column
from rowlane._features.kinds.elementwise import Elementwise
from rowlane._features.kinds.hashed import Hashed
from rowlane._features.kinds.nested import Nested
from rowlane._features.kinds.vocab import Vocab
from rowlane._features.learners import Learner
from rowlane._features.steps import INTEGER, KEY, NO_CONTEXT, REGISTER_BYTES, Frame
from rowlane._lazy import cached_property
from rowlane._system.memory import Array, address

if TYPE_CHECKING:
    from rowlane._features.requests.program import RequestProgram

_NULL, _NEGATIVE, _NATURAL, _TEXT = range(4)


@dataclass(frozen=True)
class Key(Hashed, kind="key"):
    """A column as a member of a cross. It freezes what a hashed one does."""

    since_version = 2

    @property
    def formula(self) -> str:
        return self.column

    def keys(self, chunk: Chunk, columns: Columns) -> pa.Array:
        array = arrow.decoded(self.source_values(self, chunk, columns))
        is_null = pa.types.is_null(array.type)
        return array if is_null else arrow.in_unit(array, self.unit or "", self.column)


def members_of(given: Feature | Iterable[str | Feature]) -> tuple[str, tuple[Leaf, ...]]:
    """A name for a cross, and its members."""
    if isinstance(given, set | frozenset):
        raise ArgumentTypeError("a cross needs its members in an order: pass a list, not a set")
    if isinstance(given, bytes) or not isinstance(given, Feature | Iterable):
        raise ArgumentTypeError(f"a column's name must be a string, not {given!r}")
    members: list[Leaf] = []
    for one in [given] if isinstance(given, Feature) else given:
        if not isinstance(one, str | Leaf):
            raise ArgumentTypeError(f"a cross holds names and one-column features, not {one!r}")
        one = Column(str(one)) if isinstance(one, str) else one
        is_bare = isinstance(one, Column) and one == Column(one.column)
        members.append(Key(one.sources[0]) if is_bare else one)
    if not members:
        raise ArgumentError("a cross needs at least one member")
    return " x ".join(one.formula for one in members), tuple(members)


@dataclass(frozen=True)
class Crossed(Nested, Elementwise):
    """What it inherits takes the keys for its `column`."""

    def resolve_in_stack(self, columns: Columns, dtype: str | None, fill: object) -> Iterator[Leaf]:
        members = tuple(_resolved(one, columns) for one in self.inputs)
        yield replace(self, operands=members).for_rows(pa.large_binary())

    def source_type(self, leaf: Leaf, columns: Columns) -> pa.DataType:
        return pa.large_binary() if leaf is self else super().source_type(leaf, columns)

    def source_values(self, leaf: Leaf, chunk: Chunk, columns: Columns) -> pa.Array:
        if leaf is not self:  # but one within it
            return super().source_values(leaf, chunk, columns)
        return joined(
            [
                one.keys(chunk, columns)
                if isinstance(one, Key)
                else arrow.from_numpy(values_of(one, chunk, columns, str(one.dtype)))
                for one in self.inputs
            ]
        )

    def view_of(self, columns: Columns) -> Columns:
        return columns

    def push_keys(self, program: RequestProgram) -> None:
        for member in self.inputs:
            if isinstance(member, Key):
                member.push_keys(program)
            else:
                program.push(member)
                program.add(_tag_integers, NO_CONTEXT, INTEGER, KEY)
        program.add(_join_tile, np.array([len(self.inputs)]), KEY * len(self.inputs), KEY)

    @property
    def formula(self) -> str:
        return f"{self.kind.removesuffix('_cross')}({self.column})"

    def fused(self, batch: PlannedBatch, columns: Columns, dtype: str) -> None:
        return None

    def teach(self, learner: Learner, scope: Scope) -> None:
        learner.add(self.source_values(self, scope.chunk, scope.columns))


def _resolved(member: Leaf, columns: Columns) -> Leaf:
    for name in member.sources:  # a member is no glob
        columns.path(name)
    (leaf,) = member.resolve_in_stack(columns, None, None)
    if leaf.shape:
        raise DataError(f"a cross takes single values, but {leaf.label} has rows of {leaf.shape}")
    if is_float(str(leaf.dtype)):
        raise DataError(f"a cross takes no floats, which {leaf.label} gives. Use rl.bucket.")
    return leaf


@dataclass(frozen=True)
class HashedCross(Crossed, Hashed, kind="hashed_cross"):
    later_members = ("operands",)


@dataclass(frozen=True)
class VocabCross(Crossed, Vocab, kind="vocab_cross"):
    later_members = ("operands",)

    @cached_property
    def values(self) -> pa.Array:
        """The known values in the order of their ids, as structs with a field for each member."""
        rows = [list(_members_in(key)) for key in super().values.to_pylist()]
        fields = [_field(one, [row[at] for row in rows]) for at, one in enumerate(self.inputs)]
        return pa.StructArray.from_arrays(fields, [one.formula for one in self.inputs])

    def shown(self, key: object) -> str:
        return repr(tuple(_members_in(key))) if isinstance(key, bytes) else super().shown(key)


def _members_in(key: bytes) -> Iterator[int | str | bytes | None]:
    at = 0
    while at < len(key):
        sort, start = key[at], at + 1
        if sort != _TEXT:
            at = start + WORD * (sort != _NULL)
            yield None if sort == _NULL else int.from_bytes(key[start:at], signed=sort == _NEGATIVE)
            continue
        while key[(at := key.index(0, at) + 1) :].startswith(b"\xff"):
            pass
        text = key[start : at - 1].replace(b"\0\xff", b"\0")
        try:
            yield text.decode()
        except UnicodeDecodeError:
            yield text


def _field(member: Leaf, values: list[int | str | bytes | None]) -> pa.Array:
    is_huge = any(isinstance(one, int) and one >= 2**63 for one in values)
    if not (isinstance(member, Key) and member.unit):
        return pa.array(values, pa.uint64() if is_huge else None)
    like = pa.timestamp("s", "UTC" if member.zoned else None)
    return pa.array(values, arrow.time_type(member.unit, like))


def given_keys(values: Iterable[object], members: int, name: str) -> pa.Array:
    """From a tuple for each value, or from what a cross's `values` gives."""
    rows = values.to_pylist() if isinstance(values, pa.Array | pa.ChunkedArray) else values
    if isinstance(values, pa.StructArray) and values.type.num_fields == members:
        fields = values.flatten()
    else:
        listed = [[*one.values()] if isinstance(one, Mapping) else one for one in rows]
        if isinstance(values, set | frozenset) or not all(
            isinstance(one, tuple | list) and len(one) == members for one in listed
        ):
            raise ArgumentTypeError(f"the values of {name!r} must be a list of {members}-tuples")
        try:
            fields = [arrow.from_python(one) for one in zip(*listed, strict=True)]
        except (pa.ArrowException, OverflowError) as error:
            raise ArgumentTypeError(f"the values of {name!r} mix types: {error}") from error
    tests = arrow.is_text, pa.types.is_integer, pa.types.is_boolean, pa.types.is_null
    if not all(any(test(one.type) for test in tests) for one in fields):
        raise ArgumentTypeError(f"the values of {name!r} can only be strings and integers")
    return joined(fields) if fields else pa.array([], pa.large_binary())


def joined(members: Sequence[pa.Array]) -> pa.Array:
    """The key of each row, as large_binary."""
    rows, kept = len(members[0]), list[Array]()
    pairs = np.zeros((len(members), 2, rows), np.int64)
    for (values, tags), array in zip(pairs, members, strict=True):
        if arrow.is_text(array.type):
            offsets, data = arrow.text_buffers(array)
            kept.append(data)
            values[:], tags[:] = offsets[:-1], np.diff(offsets)
            values += address(data)
        elif not pa.types.is_null(array.type):
            values[:], tags[:] = as_words(arrow.numbers(array)).view(np.int64), INTEGER_KEY
            if array.type == pa.uint64():
                tags[values < 0] = HUGE_KEY
        if (present := arrow.validity(array)) is not None:
            tags[~present] = NULL_KEY
    room = _room_for(len(members) * rows, int(pairs[:, 1].clip(0).sum()))
    offsets, data = np.empty(rows + 1, np.int64), np.empty(room, np.uint8)
    _join_rows(pairs, offsets, data)
    present = (pairs[:, 1] != NULL_KEY).any(axis=0)
    buffers = [arrow.from_numpy(present).buffers()[1], pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), rows, buffers)


@always_inline
def _room_for(members: int, text_bytes: int) -> int:
    return (1 + WORD) * members + 2 * text_bytes + WORD


@always_inline
def _append(at: int, value: int, tag: int) -> int:
    """Writes a member at an address, and returns the next."""
    if tag == NULL_KEY:
        store_one(at, 1, _NULL)
        return at + 1
    if tag < 0:
        store_one(at, 1, _NEGATIVE if value < 0 and tag != HUGE_KEY else _NATURAL)
        store_one(at + 1, WORD, byte_swapped(uint64(value)))
        return at + 1 + WORD
    store_one(at, 1, _TEXT)
    at += 1
    for source in range(value, value + tag):
        byte = load_one(source, 1)
        store_one(at, 2, byte | 0xFF00)
        at += 1 + (byte == 0)
    store_one(at, 1, 0)
    return at + 1


@kernel
def _join_rows(pairs: Array, offsets: Array, data: Array) -> None:
    at, offsets[0] = data_of(data), 0
    for row in range(len(offsets) - 1):
        for member in range(len(pairs)):
            at = _append(at, pairs[member, 0, row], pairs[member, 1, row])
        offsets[row + 1] = at - data_of(data)


@NativeFunction
def _tag_integers(context: int, values: int, count: int, frame: int) -> int:
    for at in range(count):
        words_at(values + REGISTER_BYTES)[at] = INTEGER_KEY
    return 0


@NativeFunction
def _join_tile(context: int, values: int, count: int, frame: int) -> int:
    """The keys last until the next cross's."""
    members, own, text_bytes = words_at(context)[0], Frame(frame), 0
    registers = range(values, values + 2 * members * REGISTER_BYTES, 2 * REGISTER_BYTES)
    for member in registers:
        for row in range(count):
            text_bytes += max(words_at(member + REGISTER_BYTES)[row], 0)
    room = _room_for(members * count, text_bytes)
    if room > own.text_size:
        release(own.text)
        own.text, own.text_size = allocate(room), room
    at = own.text
    if not at:
        return 1
    for row in range(count):
        start = at
        for member in registers:
            at = _append(at, words_at(member)[row], words_at(member + REGISTER_BYTES)[row])
        is_null = at - start == members  # any other member takes more than a byte
        words_at(values)[row] = 0 if is_null else start
        words_at(values + REGISTER_BYTES)[row] = NULL_KEY if is_null else at - start
    return 0
