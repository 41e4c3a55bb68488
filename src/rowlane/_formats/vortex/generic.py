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
from rowlane._decode.nested import FixedLists, Lists, Struct
from rowlane._decode.plan import Plan
from rowlane._decode.run import Piece, evaluate
from rowlane._formats.vortex import scalars
from rowlane._formats.vortex.kinds import FLAG, INT64, UINT64, integer_ptype
from rowlane._formats.vortex.numeric import with_nulls
from rowlane._formats.vortex.planner import Rule, Site, as_numbers
from rowlane._formats.vortex.wire import Message


def _by_position(codes: Plan, values: Planned) -> Planned:
    return through(Numbers(INT64.arrow, np.dtype(np.int64), codes), Dictionary(values))


def _scalar(site: Site, length: int) -> Planned:
    scalar = Message(site.buffer().to_pybytes())
    return scalars.repeated(scalar, site.kind, length, site.context.values)


def _constant(site: Site) -> Planned:
    return _scalar(site, site.length)


def _null(site: Site) -> Planned:
    site.expect(pa.types.is_null(site.kind.arrow))
    return _by_position(plan.sequence(site.length, 0), Decoded(pa.nulls(1)))


def _extension(site: Site) -> Planned:
    site.expect(pa.types.is_temporal(site.kind.arrow))
    return site.child(0)


def _masked(site: Site) -> Planned:
    return with_nulls(site.child(0), site.valid(1))


def _dictionary(site: Site) -> Planned:
    metadata = site.metadata()
    codes = site.operand(0, integer_ptype(metadata[2]))
    return through(codes, Dictionary(site.table(1, None, metadata[1])))


def _run_ends(site: Site) -> Planned:
    metadata = site.metadata()
    count, start = metadata[2], site.offset(metadata[3])
    ends = as_numbers(site.table(0, integer_ptype(metadata[1]), count)).values
    values = site.table(1, None, count)

    def expanded(table: Plan) -> Plan:
        return plan.runs(site.length, ends, table, start)

    if isinstance(values, Numbers):
        return values.with_plans(expanded(values.values), values.valid and expanded(values.valid))
    return _by_position(expanded(plan.sequence(count, 0, 1)), values)


def _sparse(site: Site) -> Planned:
    patches = site.patches(site.metadata().blob(1), 0)
    fill = _scalar(site, site.length)
    if patches is None:
        return fill
    values = patches.values

    def patched(base: Plan, table: Plan) -> Plan:
        return plan.patched(base, patches.rows, table, patches.start)

    if isinstance(fill, Numbers) and isinstance(values, Numbers):
        has_nulls = fill.valid is not None or values.valid is not None
        valid = patched(validity(fill), validity(values)) if has_nulls else None
        return site.numbers(patched(fill.values, values.values), valid)
    count = values.length
    codes = patched(plan.sequence(site.length, count), plan.sequence(count, 0, 1))
    return _by_position(
        codes, Chunks(values.type, count + 1, [(0, values), (count, _scalar(site, 1))])
    )


def _chunked(site: Site) -> Planned:
    count = site.node.child_count
    bounds = evaluate([Piece(0, site.operand(0, UINT64, count).values)], range(count)).tolist()
    if bounds[0] != 0 or bounds[-1] != site.length or bounds != sorted(bounds):
        raise site.fault("has chunks that do not add up to its rows")
    pieces = [
        (start, site.child(number, None, stop - start))
        for number, (start, stop) in enumerate(itertools.pairwise(bounds), 1)
    ]
    return pieces[0][1] if len(pieces) == 1 else Chunks(site.kind.arrow, site.length, pieces)


def _struct(site: Site) -> Planned:
    site.expect(pa.types.is_struct(site.kind.arrow))
    count = len(site.kind.children)
    has_nulls = site.node.child_count > count  # and here the validity comes first
    fields = [site.child(has_nulls + number, site.kind.child(number)) for number in range(count)]
    return Struct(site.kind.arrow, site.length, fields, site.child(0, FLAG) if has_nulls else None)


def _fixed_size_list(site: Site) -> Planned:
    site.expect(pa.types.is_fixed_size_list(site.kind.arrow))
    items = site.child(0, site.kind.child(0), site.length * site.kind.arrow.list_size)
    return FixedLists(site.kind.arrow, site.length, items, site.valid_flags(1))


def _list(site: Site) -> Planned:
    site.expect(pa.types.is_list(site.kind.arrow))
    metadata = site.metadata()
    items = site.child(0, site.kind.child(0), metadata[1])
    offsets = site.operand(1, integer_ptype(metadata[2]), site.length + 1).values
    return Lists(site.kind.arrow, items, offsets, None, site.valid_flags(2))


def _list_view(site: Site) -> Planned:
    site.expect(pa.types.is_list(site.kind.arrow))
    metadata = site.metadata()
    items = site.child(0, site.kind.child(0), metadata[1])
    starts, sizes = (site.operand(n, integer_ptype(metadata[n + 1])).values for n in (1, 2))
    return Lists(site.kind.arrow, items, starts, sizes, site.valid_flags(3))


RULES: dict[str, Rule] = {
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
