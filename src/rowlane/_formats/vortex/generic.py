"""The rules for encodings that hold any type, and for lists and structs."""

from __future__ import annotations

import itertools

import numpy as np
import pyarrow as pa

from rowlane._decode import plan
from rowlane._decode.columns import (
    Chunks,
    Decoded,
    Dictionary,
    Numbers,
    Planned,
    through,
    validity,
)
from rowlane._decode.nested import FixedLists, Struct, VariableLists
from rowlane._decode.plan import DecodePlan
from rowlane._decode.run import ChunkPlan, evaluate
from rowlane._formats.vortex import scalars
from rowlane._formats.vortex.kinds import FLAG, INT64, UINT64, integer_ptype
from rowlane._formats.vortex.numeric import with_nulls
from rowlane._formats.vortex.planner import EncodingRule, TypedNode, as_numbers
from rowlane._formats.vortex.wire import Message


def _by_position(codes: DecodePlan, values: Planned) -> Planned:
    return through(Numbers(INT64.arrow, np.dtype(np.int64), codes), Dictionary(values))


def _scalar(node: TypedNode, length: int) -> Planned:
    scalar = Message(node.buffer().to_pybytes())
    return scalars.repeated(scalar, node.kind, length, node.planner.values)


def _constant(node: TypedNode) -> Planned:
    return _scalar(node, node.length)


def _null(node: TypedNode) -> Planned:
    node.expect(pa.types.is_null(node.kind.arrow))
    return _by_position(plan.sequence(node.length, 0), Decoded(pa.nulls(1)))


def _extension(node: TypedNode) -> Planned:
    node.expect(pa.types.is_temporal(node.kind.arrow))
    return node.child(0)


def _masked(node: TypedNode) -> Planned:
    return with_nulls(node.child(0), node.valid(1))


def _dictionary(node: TypedNode) -> Planned:
    metadata = node.metadata()
    codes = node.operand(0, integer_ptype(metadata[2]))
    return through(codes, Dictionary(node.table(1, None, metadata[1])))


def _run_ends(node: TypedNode) -> Planned:
    metadata = node.metadata()
    count, start = metadata[2], node.offset(metadata[3])
    ends = as_numbers(node.table(0, integer_ptype(metadata[1]), count)).values
    values = node.table(1, None, count)

    def expanded(table: DecodePlan) -> DecodePlan:
        return plan.runs(node.length, ends, table, start)

    if isinstance(values, Numbers):
        return values.with_plans(expanded(values.values), values.valid and expanded(values.valid))
    return _by_position(expanded(plan.sequence(count, 0, 1)), values)


def _sparse(node: TypedNode) -> Planned:
    patches = node.patches(node.metadata().blob(1), 0)
    fill = _scalar(node, node.length)
    if patches is None:
        return fill
    values = patches.values

    def patched(base: DecodePlan, table: DecodePlan) -> DecodePlan:
        return plan.patched(base, patches.rows, table, patches.start)

    if isinstance(fill, Numbers) and isinstance(values, Numbers):
        has_nulls = fill.valid is not None or values.valid is not None
        valid = patched(validity(fill), validity(values)) if has_nulls else None
        return node.numbers(patched(fill.values, values.values), valid)
    count = values.length
    codes = patched(plan.sequence(node.length, count), plan.sequence(count, 0, 1))
    return _by_position(
        codes, Chunks(values.type, count + 1, [(0, values), (count, _scalar(node, 1))])
    )


def _chunked(node: TypedNode) -> Planned:
    count = node.stored.child_count
    bounds = evaluate([ChunkPlan(0, node.operand(0, UINT64, count).values)], range(count)).tolist()
    if bounds[0] != 0 or bounds[-1] != node.length or bounds != sorted(bounds):
        raise node.fault("has chunks that do not add up to its rows")
    pieces = [
        (start, node.child(number, None, stop - start))
        for number, (start, stop) in enumerate(itertools.pairwise(bounds), 1)
    ]
    return pieces[0][1] if len(pieces) == 1 else Chunks(node.kind.arrow, node.length, pieces)


def _struct(node: TypedNode) -> Planned:
    node.expect(pa.types.is_struct(node.kind.arrow))
    count = len(node.kind.children)
    has_nulls = node.stored.child_count > count  # and here the validity comes first
    fields = [node.child(has_nulls + number, node.kind.child(number)) for number in range(count)]
    return Struct(node.kind.arrow, node.length, fields, node.child(0, FLAG) if has_nulls else None)


def _fixed_size_list(node: TypedNode) -> Planned:
    node.expect(pa.types.is_fixed_size_list(node.kind.arrow))
    items = node.child(0, node.kind.child(0), node.length * node.kind.arrow.list_size)
    return FixedLists(node.kind.arrow, node.length, items, node.valid_flags(1))


def _list(node: TypedNode) -> Planned:
    node.expect(pa.types.is_list(node.kind.arrow))
    metadata = node.metadata()
    items = node.child(0, node.kind.child(0), metadata[1])
    offsets = node.operand(1, integer_ptype(metadata[2]), node.length + 1).values
    return VariableLists(node.kind.arrow, items, offsets, None, node.valid_flags(2))


def _list_view(node: TypedNode) -> Planned:
    node.expect(pa.types.is_list(node.kind.arrow))
    metadata = node.metadata()
    items = node.child(0, node.kind.child(0), metadata[1])
    starts, sizes = (node.operand(n, integer_ptype(metadata[n + 1])).values for n in (1, 2))
    return VariableLists(node.kind.arrow, items, starts, sizes, node.valid_flags(3))


RULES: dict[str, EncodingRule] = {
    "vortex.constant": _constant,
    "vortex.null": _null,
    "vortex.ext": _extension,
    "vortex.masked": _masked,
    "vortex.dict": _dictionary,
    "vortex.runend": _run_ends,
    "vortex.sparse": _sparse,
    "vortex.chunked": _chunked,
    "vortex.struct": _struct,
    "vortex.fixed_size_list": _fixed_size_list,
    "vortex.list": _list,
    "vortex.listview": _list_view,
}
