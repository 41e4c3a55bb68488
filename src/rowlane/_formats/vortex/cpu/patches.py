"""Patches: exceptions that overwrite decoded values. A field of the metadata describes them."""

from __future__ import annotations

from rowlane._compile.routine import routine
from rowlane._decode import cpu_plan as plans
from rowlane._decode.cpu_plan import Plan
from rowlane._formats.vortex.cpu import nodes, types, wire
from rowlane._formats.vortex.cpu.nodes import Node, Outline
from rowlane._formats.vortex.cpu.types import Kind
from rowlane._formats.vortex.cpu.wire import Span

COUNT, OFFSET, ROWS_TYPE, BLOCKS_TYPE = 1, 2, 3, 5


@routine
def described_at(node: Node, key: int) -> Span:
    return wire.blob(nodes.metadata_of(node), key)


@routine
def child_count(described: Span) -> int:
    """A third child says where each block's patches begin. A search finds that as fast."""
    if not described.size:
        return 0
    return 3 if wire.find(described, BLOCKS_TYPE, wire.NUMBER).kind else 2


@routine
def rows(node: Node, described: Span, place: int) -> Plan:
    kind = types.integer_kind(node.walk.basic_kinds, wire.count(described, ROWS_TYPE))
    return nodes.as_numbers(nodes.table(node, place, kind, wire.count(described, COUNT))).values


@routine
def values(node: Node, described: Span, place: int, kind: Kind) -> Outline:
    return nodes.table(node, place + 1, kind, wire.count(described, COUNT))


@routine
def start(described: Span) -> int:
    return nodes.first_row(wire.count(described, OFFSET))


@routine
def applied(node: Node, key: int, place: int, kind: Kind, base: Plan) -> Plan:
    """`base` with the patches, if there are any, in the children from `place` on."""
    described = described_at(node, key)
    if not described.size:
        return base
    where, new = rows(node, described, place), values(node, described, place, kind)
    return plans.patched(base, where, nodes.as_numbers(new).values, start(described))
