"""Makes planned columns of what the page loop has decoded."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from rowlane._decode import plan
from rowlane._decode.columns import Coded, Decoded, Dictionary, Numbers, Planned, bitmap
from rowlane._decode.nested import FixedLists, Struct, VariableLists
from rowlane._decode.plan import DamagedError, DecodePlan, DecodeStep
from rowlane._formats.parquet.cpu.records import INTEGERS, TEXT
from rowlane._formats.parquet.cursors import Output
from rowlane._formats.parquet.shapes import Shape

_BOOL, _INT32 = np.dtype(bool), np.dtype(np.int32)
_CODES = {size: (pa.from_numpy_dtype(f"u{size}"), np.dtype(f"u{size}")) for size in (1, 2, 4)}
_NARROW_TEXT = {pa.large_string(): pa.string(), pa.large_binary(): pa.binary()}

Decodings = list[tuple[Output, Dictionary | None]]
"""For each leaf, with its dictionary."""


def column(shape: Shape, leaves: Decodings) -> Planned:
    output, dictionary = leaves[0]
    if not shape.children:
        return _values(output, dictionary, is_nullable=shape.level is not None)
    rows = len(output.rows)
    levels = output.view(output.row_levels, rows, "u1")
    valid = None
    if shape.level is not None and levels.min() < shape.level:
        valid = Numbers(pa.bool_(), _BOOL, plan.from_array(levels >= shape.level))
    if pa.types.is_struct(shape.kind):
        return Struct(shape.kind, rows, list(_fields(shape, leaves)), valid)
    items = column(shape.children[0], leaves)
    if not (size := output.leaf.list_size):
        starts = plan.plain(rows + 1, output.block, _INT32, output.offsets // 4)
        return VariableLists(shape.kind, items, starts, None, valid)
    if (np.diff(output.view(output.offsets, rows + 1, _INT32)) != size).any():
        raise DamagedError(f"not all of its lists have {size} items")
    return FixedLists(shape.kind, rows, items, valid)


def _fields(shape: Shape, leaves: Decodings) -> Iterator[Planned]:
    first = 0
    for child in shape.children:
        yield column(child, leaves[first : (first := first + len(child.leaves))])


def dictionary_of(entries: Output) -> Dictionary:
    values = _values(entries, None, is_nullable=False)
    if isinstance(values, Numbers) and len(values.values.steps) == 1:
        # The decoder would copy it to small pages, on which a look-up takes twice as long.
        values.values.table = entries.view(entries.values, entries.items, "i8")
    elif values.type in _NARROW_TEXT and entries.text_size < 2**31:  # which features look up once
        values = Decoded(values.to_arrow(range(values.length)).cast(_NARROW_TEXT[values.type]))
    return Dictionary(values)


def _values(output: Output, dictionary: Dictionary | None, *, is_nullable: bool) -> Planned:
    leaf, count, block = output.leaf, output.items, output.block
    valid = plan.plain(count, block, _BOOL, output.valid) if output.nulls and is_nullable else None
    if output.is_coded:
        assert dictionary is not None
        kind, dtype = _CODES[output.size]
        codes = plan.plain(count, block, dtype, output.values // output.size)
        if not isinstance(dictionary.values, Numbers):
            return Coded(Numbers(kind, dtype, codes, valid), dictionary)
        # Even a null has a code that lies within the dictionary.
        return Numbers(
            leaf.kind, leaf.dtype, plan.looked_up(codes, dictionary.values.values), valid
        )
    if leaf.form != TEXT:
        return Numbers(leaf.kind, leaf.dtype, _numbers(output), valid)
    present = None if valid is None else bitmap(output.view(output.valid, count, _BOOL))
    # A copy, so that the strings do not keep every other column's memory.
    offsets = output.view(output.values - output.size, count + 1, leaf.dtype).copy()
    buffers = [present, pa.py_buffer(offsets), output.text.slice(0, output.text_size)]
    return Decoded(pa.Array.from_buffers(leaf.kind, count, buffers))


def _numbers(output: Output) -> DecodePlan:
    leaf = output.leaf
    stored = plan.plain(output.items, output.block, leaf.stored_dtype, output.values // leaf.size)
    if leaf.form != INTEGERS or leaf.dtype.itemsize >= leaf.stored_size:
        return stored
    return stored.then(DecodeStep(plan.ADD, leaf.dtype.itemsize, b=plan.sign_bit(leaf.dtype)))
