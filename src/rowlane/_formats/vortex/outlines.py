"""Makes columns of the kernel's outlines, for the chunks that hold more than numbers."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from rowlane._decode import plan
from rowlane._decode.columns import (
    Chunks,
    Coded,
    Decoded,
    Dictionary,
    Numbers,
    Planned,
    sign_extended,
)
from rowlane._decode.lifting import Lifter
from rowlane._decode.nested import FixedLists, Struct, VariableLists
from rowlane._formats.vortex.cpu import nodes
from rowlane._formats.vortex.cpu.nodes import Outline
from rowlane._formats.vortex.cpu.strings import FRAMES
from rowlane._formats.vortex.kinds import FLAG, VortexType
from rowlane._formats.vortex.texts import Texts

_CODES = pa.int64(), np.dtype(np.int64)


def following(outline: Outline) -> Iterator[Outline]:
    while outline:
        yield outline
        outline = outline.following


class ColumnMaker:
    """For one chunk."""

    def __init__(self, lift: Lifter, shared: dict[int, Dictionary]) -> None:
        """`shared` has the dictionaries in other chunks, by the address of their outlines."""
        self._lift, self._shared = lift, shared
        self.on_host: set[str] = set()
        """What the fused pass does not decode, in words."""

    def column(self, outline: Outline, kind: VortexType) -> Planned:
        lift, length, form = self._lift, outline.length, outline.form
        if form == nodes.NUMBERS:
            assert kind.dtype is not None
            return Numbers(kind.arrow, kind.dtype, lift(outline.values), lift.maybe(outline.valid))
        if form == nodes.CODED:
            codes = Numbers(*_CODES, lift(outline.values), lift.maybe(outline.valid))
            shared = self._shared.get(outline.inner.address)
            return Coded(codes, shared or Dictionary(self.column(outline.inner, kind)))
        if form == nodes.CHUNKS:
            pieces, start = [], 0
            for inner in following(outline.inner):
                pieces.append((start, self.column(inner, kind)))
                start += inner.length
            return Chunks(kind.arrow, length, pieces)
        if form == nodes.TEXT:
            self.on_host.add("zstd, by frame" if outline.text.form == FRAMES else "by string")
            return Texts(kind.arrow, length, [0], [outline.text.address], lift.memory)
        if form in (nodes.STRUCT, nodes.FIXED_LISTS, nodes.LISTS):
            return self._nested(outline, kind)
        if form == nodes.NULLS:
            codes = Numbers(*_CODES, plan.sequence(length, 0))
            return Coded(codes, Dictionary(Decoded(pa.nulls(1, kind.arrow))))
        return Decoded(_decimals(outline, kind.arrow))

    def _nested(self, outline: Outline, kind: VortexType) -> Planned:
        lift, valid = self._lift, None
        if outline.valid:
            valid = Numbers(FLAG.arrow, np.dtype(bool), lift(outline.valid))
        if outline.form == nodes.STRUCT:
            fields = list(map(self.column, following(outline.inner), kind.children))
            return Struct(kind.arrow, outline.length, fields, valid)
        items = self.column(outline.inner, kind.children[0])
        if outline.form == nodes.FIXED_LISTS:
            return FixedLists(kind.arrow, outline.length, items, valid)
        return VariableLists(
            kind.arrow, items, lift(outline.values), lift.maybe(outline.sizes), valid
        )


def _decimals(outline: Outline, kind: pa.DataType) -> pa.Array:
    stored = pa.foreign_buffer(outline.data, outline.length * outline.size, None)
    words = np.frombuffer(stored, np.int64).reshape(-1, outline.size // 8)
    wide = pa.py_buffer(sign_extended(words, kind.byte_width))
    return pa.Array.from_buffers(kind, outline.length, [None, wide])
