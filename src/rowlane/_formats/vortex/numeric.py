"""The rules for encodings of numbers. Each checks its node, and returns a plan."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from rowlane._decode import plan
from rowlane._decode.columns import (
    Decoded,
    Dictionary,
    Numbers,
    Planned,
    sign_extended,
    through,
)
from rowlane._decode.plan import BLOCK, DecodePlan, DecodeStep
from rowlane._decode.run import ChunkPlan, evaluate
from rowlane._formats.vortex import scalars
from rowlane._formats.vortex.kinds import INT64, integer_ptype, primitive
from rowlane._formats.vortex.planner import EncodingRule, Patches, TypedNode, as_numbers
from rowlane._formats.vortex.wire import Message, UnsupportedError

_INT64 = np.dtype(np.int64)
_ALP_EXPONENTS = {4: 10, 8: 23}
_TICKS_A_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def _patched(values: DecodePlan, patches: Patches | None) -> DecodePlan:
    if patches is None:
        return values
    return plan.patched(values, patches.rows, as_numbers(patches.values).values, patches.start)


def _primitive(node: TypedNode) -> Planned:
    return node.numbers(plan.plain(node.length, node.buffer(), node.dtype("iuf")), node.valid(0))


def _bool(node: TypedNode) -> Planned:
    node.dtype("b")
    start = node.offset(node.metadata()[1])
    return node.numbers(plan.bits(node.length, node.buffer(), start), node.valid(0))


def _bytebool(node: TypedNode) -> Planned:
    stored = plan.plain(node.length, node.buffer(), node.dtype("b"))
    return node.numbers(plan.masked(plan.sequence(node.length, 1), stored), node.valid(0))


def _sequence(node: TypedNode) -> Planned:
    metadata, dtype = node.metadata(), node.dtype("iu")
    first, step = (scalars.integer(Message(metadata.blob(field))) for field in (1, 2))
    scalars.fitting(first, dtype)
    scalars.fitting(first + step * max(node.length - 1, 0), dtype)
    return node.numbers(plan.sequence(node.length, first, step))


def _bit_packed(node: TypedNode) -> Planned:
    metadata = node.metadata()
    patches = node.patches(metadata.blob(3), 0)
    values = plan.bit_packed(node.length, node.buffer(), node.dtype("iu"), metadata[1], metadata[2])
    return node.numbers(_patched(values, patches), node.valid(patches.children if patches else 0))


def _frame_of_reference(node: TypedNode) -> Planned:
    dtype, encoded = node.dtype("iu"), node.operand(0)
    reference = scalars.fitting(scalars.integer(node.metadata()), dtype)
    return node.numbers(plan.added(encoded.values, reference, dtype), encoded.valid)


def _zigzag(node: TypedNode) -> Planned:
    encoded = node.operand(0, primitive("u", node.dtype("i").itemsize))
    return node.numbers(encoded.values.then(DecodeStep(plan.ZIGZAG)), encoded.valid)


def _float_size(node: TypedNode) -> int:
    size = node.dtype("f").itemsize
    node.expect(size > 2)
    return size


def _alp(node: TypedNode) -> Planned:
    size, metadata = _float_size(node), node.metadata()
    if max(metadata[1], metadata[2]) > _ALP_EXPONENTS[size]:
        raise node.fault("has an exponent out of range")
    # Two constants and two roundings, as the writer had. One of each would give other bits.
    up, down = (plan.float_bits(float(f"1e{power}"), size) for power in (metadata[2], -metadata[1]))
    encoded = node.operand(0, primitive("i", size))
    values = encoded.values.then(DecodeStep(plan.ALP, size, a=up, b=down))
    return node.numbers(_patched(values, node.patches(metadata.blob(3), 1)), encoded.valid)


def _alp_rd(node: TypedNode) -> Planned:
    size, metadata = _float_size(node), node.metadata()
    right_width, entries, left_kind = metadata[1], metadata.packed(3), integer_ptype(metadata[4])
    entries = entries[: metadata[2]]
    if right_width >= 8 * size or len(entries) > 8 or max(entries, default=0) >> 16:
        raise node.fault("has a malformed dictionary")
    left, right = node.operand(0, left_kind), node.operand(1, primitive("u", size))
    table = sum(entry << (16 * code) for code, entry in enumerate(entries))
    parts = left.values.then(DecodeStep(plan.SELECT, a=plan.word(table), b=plan.word(table >> 64)))
    parts = _patched(parts, node.patches(metadata.blob(5), 2, left_kind))
    return node.numbers(plan.combined(parts, 1 << right_width, right.values), left.valid)


def _run_lengths(node: TypedNode) -> Planned:
    """Each block has its own dictionary, and `starts` says where."""
    metadata = node.metadata()
    node.dtype("iuf")
    blocks = -(-node.length // BLOCK)
    if metadata[6]:
        raise UnsupportedError("a slice of fastlanes.rle")
    if metadata[2] < node.length or metadata[4] < max(blocks, 1):
        raise node.fault("has too few indices")
    indices = node.operand(1, integer_ptype(metadata[3]), metadata[2])
    starts = as_numbers(node.table(2, integer_ptype(metadata[5]), metadata[4])).values
    starts = plan.added(starts, -int(evaluate([ChunkPlan(0, starts)], range(1))[0]), _INT64)
    block_ends = plan.sequence(starts.length, BLOCK, BLOCK)
    codes = plan.combined(indices.values, 1, plan.runs(indices.length, block_ends, starts))
    valid = indices.valid and indices.valid.first(node.length)
    rows = Numbers(INT64.arrow, _INT64, codes.first(node.length), valid)
    return through(rows, Dictionary(node.table(0, None, metadata[1])))


def _datetime_parts(node: TypedNode) -> Planned:
    node.expect(pa.types.is_timestamp(node.kind.arrow))
    metadata = node.metadata()
    days, seconds, ticks = (node.operand(n, integer_ptype(metadata[n + 1])) for n in range(3))
    whole = plan.combined(days.values, 86400, seconds.values)
    values = plan.combined(whole, _TICKS_A_SECOND[node.kind.arrow.unit], ticks.values)
    return node.numbers(values, days.valid)


def _decimal_byte_parts(node: TypedNode) -> Planned:
    node.expect(pa.types.is_decimal(node.kind.arrow))
    metadata = node.metadata()
    if metadata[2]:
        raise UnsupportedError("decimals in several parts")
    unscaled = node.operand(0, integer_ptype(metadata[1]))
    return node.numbers(unscaled.values, unscaled.valid)


def _decimal(node: TypedNode) -> Planned:
    node.expect(pa.types.is_decimal(node.kind.arrow))
    storage, data, valid = node.metadata()[1], node.buffer(), node.valid(0)
    if storage > 5 or data.size < node.length << storage:
        raise node.fault("has too few bytes for its values")
    if storage <= 3:
        return node.numbers(plan.plain(node.length, data, np.dtype(f"i{1 << storage}")), valid)
    count = 1 << (storage - 3)
    words = np.frombuffer(data, np.int64, node.length * count).reshape(-1, count)
    wide = pa.py_buffer(sign_extended(words, node.kind.arrow.byte_width))
    node.planner.held_bytes += wide.size
    values = Decoded(pa.Array.from_buffers(node.kind.arrow, node.length, [None, wide]))
    return with_nulls(values, valid)


def with_nulls(planned: Planned, valid: DecodePlan | None) -> Planned:
    if valid is None:
        return planned
    if isinstance(planned, Numbers):
        return planned.with_plans(planned.values, plan.both(planned.valid, valid))
    each = Numbers(INT64.arrow, _INT64, plan.sequence(planned.length, 0, 1), valid)
    return through(each, Dictionary(planned))


RULES: dict[str, EncodingRule] = {
    "vortex.primitive": _primitive,
    "vortex.bool": _bool,
    "vortex.bytebool": _bytebool,
    "vortex.sequence": _sequence,
    "fastlanes.bitpacked": _bit_packed,
    "fastlanes.for": _frame_of_reference,
    "fastlanes.rle": _run_lengths,
    "vortex.zigzag": _zigzag,
    "vortex.alp": _alp,
    "vortex.alprd": _alp_rd,
    "vortex.datetimeparts": _datetime_parts,
    "vortex.decimal_byte_parts": _decimal_byte_parts,
    "vortex.decimal": _decimal,
}
