"""Columns of any type, made of plans. Each decodes just the rows that are asked for."""

from __future__ import annotations

import bisect
import operator
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import pyarrow as pa

from rowlane._decode import plan
from rowlane._decode.plan import DamagedError, DecodePlan
from rowlane._decode.run import ChunkPlan, ChunkPlans, KernelPieces, RowNumbers, evaluate
from rowlane._lock import Lock
from rowlane._queue.parallel import map_parts
from rowlane._system.memory import Array

TEXTS = pa.string(), pa.binary()
Piece = TypeVar("Piece", bound="Planned")
_start = operator.itemgetter(0)


class Planned:
    def __init__(self, kind: pa.DataType, length: int) -> None:
        self.type, self.length = kind, length

    def to_arrow(self, rows: RowNumbers, encoded: bool = False) -> pa.Array:
        """Some of the rows. With `encoded`, strings may come with a dictionary, at any depth."""
        raise NotImplementedError

    def pieces(self) -> Sequence[tuple[int, Planned]]:
        return [(0, self)]

    def cuts(self, rows: RowNumbers) -> list[slice]:
        """Slices of the rows that decode apart, where joining their values would take a copy."""
        return [slice(0, len(rows))]


class Numbers(Planned):
    """Anything that fits in a lane: integers, floats, bools, times and short decimals."""

    def __init__(
        self,
        kind: pa.DataType,
        dtype: np.dtype,
        values: DecodePlan,
        valid: DecodePlan | None = None,
    ) -> None:
        self.type, self.length, self.dtype, self.values = kind, values.length, dtype, values
        self.valid = None if valid is None or valid.constant == 1 else valid

    def to_arrow(self, rows: RowNumbers, encoded: bool = False) -> pa.Array:
        return numbers_to_arrow([(0, self)], rows)


def numbers_to_arrow(
    pieces: Sequence[tuple[int, Numbers]], rows: RowNumbers, span: int = 1
) -> pa.Array:
    values, valid = [ChunkPlan(start, one.values) for start, one in pieces], None
    if any(one.valid is not None for _, one in pieces):
        valid = [ChunkPlan(start, validity(one)) for start, one in pieces]
    return _to_arrow(pieces[0][1], values, valid, rows, span)


class NumberChunks(Planned):
    """As `Chunks` of `Numbers`, from a kernel that planned them."""

    def __init__(
        self, kind: pa.DataType, dtype: np.dtype, length: int, plans: KernelPieces
    ) -> None:
        self.type, self.dtype, self.length, self.plans = kind, dtype, length, plans

    def pieces(self) -> Sequence[tuple[int, Planned]]:
        return [
            (start, Numbers(self.type, self.dtype, values, valid))
            for start, values, valid in self.plans
        ]

    def to_arrow(self, rows: RowNumbers, encoded: bool = False) -> pa.Array:
        valid = self.plans.validity() if self.plans.has_nulls() else None
        return _to_arrow(self, self.plans, valid, rows, 1)


def _to_arrow(
    like: Numbers | NumberChunks,
    plans: ChunkPlans,
    valid: ChunkPlans | None,
    rows: RowNumbers,
    span: int,
) -> pa.Array:
    kind, dtype = like.type, like.dtype
    values = evaluate(plans, rows, dtype, span)
    present = None if valid is None else bitmap(evaluate(valid, rows, bool, span))
    if dtype.kind == "b":
        data = bitmap(values)
    elif pa.types.is_decimal(kind):
        data = pa.py_buffer(sign_extended(values[:, None], kind.byte_width))
    else:
        data = pa.py_buffer(values)
    return pa.Array.from_buffers(kind, len(values), [present, data])


def validity(numbers: Numbers) -> DecodePlan:
    return numbers.valid or plan.sequence(numbers.length, 1)


def bitmap(flags: Array) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def sign_extended(words: Array, size: int) -> Array:
    """Rows of little-endian int64 words, as integers of `size` bytes."""
    wide = np.empty((len(words), size // 8), np.int64)
    wide[:, : words.shape[1]] = words[:, : size // 8]
    wide[:, words.shape[1] :] = words[:, -1:] >> 63
    return wide


def positions(rows: RowNumbers) -> Array:
    return np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows


def indices(values: Array, present: Array | None = None) -> pa.Array:
    buffers = [None if present is None else bitmap(present), pa.py_buffer(values)]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


class Decoded(Planned):
    def __init__(self, array: pa.Array) -> None:
        super().__init__(array.type, len(array))
        self._array = array

    def to_arrow(self, rows: RowNumbers, encoded: bool = False) -> pa.Array:
        if isinstance(rows, range):
            return self._array.slice(rows.start, len(rows))
        return self._array.take(indices(rows))


class Dictionary:
    """Values that the chunks of a column share, decoded at most once."""

    def __init__(self, values: Planned) -> None:
        self.values = values
        self.derived: dict[object, DecodePlan | None] = {}
        """What callers have computed for each value, such as its hash."""
        self._array, self.lock = None, Lock()

    @property
    def array(self) -> pa.Array:
        with self.lock:
            if self._array is None:
                self._array = self.values.to_arrow(range(self.values.length))
            return self._array


class Coded(Planned):
    """Values that are not numbers, by their position in a dictionary."""

    def __init__(self, codes: Numbers, dictionary: Dictionary) -> None:
        super().__init__(dictionary.values.type, codes.length)
        self.codes, self.valid = plan.masked(codes.values, codes.valid), codes.valid
        self.dictionary = dictionary
        self.derived: dict[object, DecodePlan | None] = {}

    def to_arrow(self, rows: RowNumbers, encoded: bool = False) -> pa.Array:
        values, codes = self.dictionary.array, evaluate([ChunkPlan(0, self.codes)], rows)
        if codes.view(np.uint64).max(initial=0) >= len(values):
            raise DamagedError("a code lies beyond its dictionary")
        present = None if self.valid is None else evaluate([ChunkPlan(0, self.valid)], rows, bool)
        if not (encoded and self.type in TEXTS):
            return values.take(indices(codes, present))
        if values.null_count:  # Arrow cannot unite dictionaries that hold nulls
            bits = np.unpackbits(np.frombuffer(values.buffers()[0], np.uint8), bitorder="little")
            is_known = bits.view(bool)[codes + values.offset]
            present = is_known if present is None else present & is_known
            buffers = [None, *values.buffers()[1:]]
            values = pa.Array.from_buffers(self.type, len(values), buffers, offset=values.offset)
        return pa.DictionaryArray.from_arrays(
            indices(codes.astype(np.int32), present), values, safe=False
        )


class Chunks(Planned):
    """Columns end to end. Those that hold none of the rows to be asked for may be missing."""

    def __init__(
        self, kind: pa.DataType, length: int, pieces: Sequence[tuple[int, Planned]]
    ) -> None:
        super().__init__(kind, length)
        self._pieces: list[tuple[int, Planned]] = []
        for start, piece in pieces:
            if type(piece) is Chunks:
                self._pieces += [(start + inner, one) for inner, one in piece._pieces]
            elif piece.length:
                self._pieces.append((start, piece))

    def pieces(self) -> Sequence[tuple[int, Planned]]:
        return self._pieces

    def to_arrow(self, rows: RowNumbers, encoded: bool = False) -> pa.Array:
        if len(rows) == 0:
            return pa.nulls(0, self.type)
        if (numbers := all_of(Numbers, self)) is not None:
            return numbers_to_arrow(numbers, rows)

        def decode_chunk(share: tuple[int, Planned, slice]) -> pa.Array:
            start, piece, cut = share
            own = rows[cut]
            if isinstance(own, range):
                return piece.to_arrow(range(own.start - start, own.stop - start), encoded)
            return piece.to_arrow(own - start, encoded)

        arrays = map_parts(decode_chunk, self._shares(rows))
        if any(array.type != arrays[0].type for array in arrays):
            arrays = [array.cast(self.type) for array in arrays]
        return arrays[0] if len(arrays) == 1 else pa.concat_arrays(arrays)

    def cuts(self, rows: RowNumbers) -> list[slice]:
        if all_of(Numbers, self):
            return super().cuts(rows)
        return [cut for _, _, cut in self._shares(rows)]

    def _shares(self, rows: RowNumbers) -> list[tuple[int, Planned, slice]]:
        if len(rows) == 0:
            return []
        low, high = (bisect.bisect(self._pieces, row, key=_start) for row in (rows[0], rows[-1]))
        pieces = self._pieces[max(low - 1, 0) : high]
        stops = [start + piece.length for start, piece in pieces]
        if isinstance(rows, range):
            ends = [min(stop - rows.start, len(rows)) for stop in stops]
        else:
            ends = rows.searchsorted(stops).tolist()
        spans = zip(pieces, [0, *ends], ends, strict=False)
        return [(*piece, slice(first, last)) for piece, first, last in spans if first < last]


def all_of(kind: type[Piece], column: Planned) -> Sequence[tuple[int, Piece]] | None:
    """The pieces of a column, if there are some and all are of one class."""
    pieces = column.pieces()
    found = [(start, piece) for start, piece in pieces if type(piece) is kind]
    return found if found and len(found) == len(pieces) else None
