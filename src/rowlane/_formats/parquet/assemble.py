"""Makes planned columns of what the page loop has decoded."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from rowlane._decode import plan
from rowlane._decode.columns import Coded, Decoded, Dictionary, Numbers, Planned, bitmap
from rowlane._decode.nested import FixedLists, Struct, VariableLists
from rowlane._decode.plan import PLAIN, DamagedError, DecodePlan, DecodeStep, Extent
from rowlane._formats.parquet.cpu.records import FLOATS, INTEGERS, TEXT
from rowlane._formats.parquet.cursors import Output
from rowlane._formats.parquet.shapes import Leaf, Shape

_BOOL = np.dtype(bool)
_CODES = {size: (pa.from_numpy_dtype(f"u{size}"), np.dtype(f"u{size}")) for size in (1, 2, 4)}
_NARROW_TEXT = {pa.large_string(): pa.string(), pa.large_binary(): pa.binary()}

Entries = Dictionary | DecodePlan | None
"""A leaf's dictionary of strings or of numbers, if it has one."""


def entries_of(leaf: Leaf, output: Output) -> Entries:
    if output.items == 0:
        return None
    if leaf.form == TEXT:
        strings = _strings(leaf, output, None)
        if leaf.kind in _NARROW_TEXT and output.text_size < 2**31:  # which features look up once
            strings = strings.cast(_NARROW_TEXT[leaf.kind])
        return Dictionary(Decoded(strings))
    numbers = _numbers(leaf, output, 0)
    if len(numbers.steps) == 1:
        # The decoder would copy it to small pages, in which a look-up takes longer.
        numbers.table = output.view(output.values, output.items, "i8")
    return numbers


def column(shape: Shape, outputs: Sequence[Output], entries: Sequence[Entries]) -> Planned:
    """The last two are for each of its leaves."""
    output = outputs[0]
    if not shape.children:
        return flat_column(shape, output, entries[0])
    rows = output.stop - output.start
    levels, valid = output.view(output.row_levels, rows, "u1"), None
    if shape.level is not None and levels.min() < shape.level:
        valid = Numbers(pa.bool_(), _BOOL, plan.from_array(levels >= shape.level))
    if pa.types.is_struct(shape.kind):
        return Struct(shape.kind, rows, list(_fields(shape, outputs, entries)), valid)
    items, offsets = (
        column(shape.children[0], outputs, entries),
        output.view(output.offsets, rows + 1, "i4"),
    )
    if not (size := shape.leaves[0].list_size):
        return VariableLists(shape.kind, items, plan.from_array(offsets), None, valid)
    if (np.diff(offsets) != size).any():
        raise DamagedError(f"not all of its lists have {size} items")
    return FixedLists(shape.kind, rows, items, valid)


def _fields(
    shape: Shape, outputs: Sequence[Output], entries: Sequence[Entries]
) -> Iterator[Planned]:
    first = 0
    for child in shape.children:
        own = slice(first, first := first + len(child.leaves))
        yield column(child, outputs[own], entries[own])


def flat_column(shape: Shape, output: Output, entries: Entries) -> Planned:
    (leaf,), has_nulls = shape.leaves, output.nulls and shape.level is not None
    valid = _plain(output, output.valid, 1) if has_nulls else None
    if not output.is_coded:
        if leaf.form != TEXT:
            return Numbers(leaf.kind, leaf.dtype, _numbers(leaf, output, leaf.sign_bit), valid)
        present = bitmap(output.view(output.valid, output.items, _BOOL)) if has_nulls else None
        return Decoded(_strings(leaf, output, present))
    codes = _plain(output, output.values, output.size)
    if isinstance(entries, DecodePlan):  # even a null has a code that lies within it
        return Numbers(leaf.kind, leaf.dtype, plan.looked_up(codes, entries), valid)
    assert entries is not None
    return Coded(Numbers(*_CODES[output.size], codes, valid), entries)


def arrow_column(shape: Shape, output: Output) -> Planned:
    """As `flat_column`, without codes. Numbers that lie as Arrow has them are not copied."""
    (leaf,), count = shape.leaves, output.items
    if leaf.form not in (INTEGERS, FLOATS) or leaf.kind.byte_width != output.size:
        return flat_column(shape, output, None)
    present = bitmap(output.view(output.valid, count, _BOOL)) if output.nulls else None
    values = output.block.slice(output.values - output.block.address, count * output.size)
    return Decoded(pa.Array.from_buffers(leaf.kind, count, [present, values]))


def _plain(output: Output, place: int, size: int, sign: int = 0) -> DecodePlan:
    step = DecodeStep(PLAIN, size, 0, 0, sign, 0, Extent(place, output.block))
    return DecodePlan(output.items, (step,))


def _numbers(leaf: Leaf, output: Output, sign: int) -> DecodePlan:
    stored = _plain(output, output.values, output.size, sign)
    if leaf.form != INTEGERS or leaf.dtype.itemsize >= leaf.stored_size:
        return stored
    return stored.then(DecodeStep(plan.ADD, leaf.dtype.itemsize, b=plan.sign_bit(leaf.dtype)))


def _strings(leaf: Leaf, output: Output, present: pa.Buffer | None) -> pa.Array:
    assert output.text_block is not None
    # A copy, so that the strings do not keep every other column's memory.
    offsets = output.view(output.values - output.size, output.items + 1, leaf.dtype).copy()
    buffers = [present, pa.py_buffer(offsets), output.text_block.slice(0, output.text_size)]
    return pa.Array.from_buffers(leaf.kind, output.items, buffers)
