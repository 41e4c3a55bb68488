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
from rowlane._decode.plan import BLOCK, Plan, Step
from rowlane._decode.run import Piece, evaluate
from rowlane._formats.vortex import scalars
from rowlane._formats.vortex.kinds import INT64, integer_ptype, primitive
from rowlane._formats.vortex.planner import Patches, Rule, Site, as_numbers
from rowlane._formats.vortex.wire import Message, UnsupportedError

_INT64 = np.dtype(np.int64)
_ALP_EXPONENTS = {4: 10, 8: 23}
_TICKS_A_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def _patched(values: Plan, patches: Patches | None) -> Plan:
    if patches is None:
        return values
    return plan.patched(values, patches.rows, as_numbers(patches.values).values, patches.start)


def _primitive(site: Site) -> Planned:
    return site.numbers(plan.plain(site.length, site.buffer(), site.dtype("iuf")), site.valid(0))


def _bool(site: Site) -> Planned:
    site.dtype("b")
    start = site.offset(site.metadata()[1])
    return site.numbers(plan.bits(site.length, site.buffer(), start), site.valid(0))


def _bytebool(site: Site) -> Planned:
    stored = plan.plain(site.length, site.buffer(), site.dtype("b"))
    return site.numbers(plan.masked(plan.sequence(site.length, 1), stored), site.valid(0))


def _sequence(site: Site) -> Planned:
    metadata, dtype = site.metadata(), site.dtype("iu")
    first, step = (scalars.integer(Message(metadata.blob(field))) for field in (1, 2))
    scalars.fitting(first, dtype)
    scalars.fitting(first + step * max(site.length - 1, 0), dtype)
    return site.numbers(plan.sequence(site.length, first, step))


def _bit_packed(site: Site) -> Planned:
    metadata = site.metadata()
    patches = site.patches(metadata.blob(3), 0)
    values = plan.bit_packed(site.length, site.buffer(), site.dtype("iu"), metadata[1], metadata[2])
    return site.numbers(_patched(values, patches), site.valid(patches.children if patches else 0))


def _frame_of_reference(site: Site) -> Planned:
    dtype, encoded = site.dtype("iu"), site.operand(0)
    reference = scalars.fitting(scalars.integer(site.metadata()), dtype)
    return site.numbers(plan.added(encoded.values, reference, dtype), encoded.valid)


def _zigzag(site: Site) -> Planned:
    encoded = site.operand(0, primitive("u", site.dtype("i").itemsize))
    return site.numbers(encoded.values.then(Step(plan.ZIGZAG)), encoded.valid)


def _float_size(site: Site) -> int:
    size = site.dtype("f").itemsize
    site.expect(size > 2)
    return size


def _alp(site: Site) -> Planned:
    size, metadata = _float_size(site), site.metadata()
    if max(metadata[1], metadata[2]) > _ALP_EXPONENTS[size]:
        raise site.fault("has an exponent out of range")
    # Two constants and two roundings, as the writer had. One of each would give other bits.
    up, down = (plan.float_bits(float(f"1e{power}"), size) for power in (metadata[2], -metadata[1]))
    encoded = site.operand(0, primitive("i", size))
    values = encoded.values.then(Step(plan.ALP, size, a=up, b=down))
    return site.numbers(_patched(values, site.patches(metadata.blob(3), 1)), encoded.valid)


def _alp_rd(site: Site) -> Planned:
    size, metadata = _float_size(site), site.metadata()
    right_width, entries, left_kind = metadata[1], metadata.packed(3), integer_ptype(metadata[4])
    entries = entries[: metadata[2]]
    if right_width >= 8 * size or len(entries) > 8 or max(entries, default=0) >> 16:
        raise site.fault("has a malformed dictionary")
    left, right = site.operand(0, left_kind), site.operand(1, primitive("u", size))
    table = sum(entry << 16 * code for code, entry in enumerate(entries))
    parts = left.values.then(Step(plan.SELECT, a=plan.word(table), b=plan.word(table >> 64)))
    parts = _patched(parts, site.patches(metadata.blob(5), 2, left_kind))
    return site.numbers(plan.combined(parts, 1 << right_width, right.values), left.valid)


def _run_lengths(site: Site) -> Planned:
    """Each block has its own dictionary, and `starts` says where."""
    metadata = site.metadata()
    site.dtype("iuf")
    blocks = -(-site.length // BLOCK)
    if metadata[6]:
        raise UnsupportedError("a slice of fastlanes.rle")
    if metadata[2] < site.length or metadata[4] < max(blocks, 1):
        raise site.fault("has too few indices")
    indices = site.operand(1, integer_ptype(metadata[3]), metadata[2])
    starts = as_numbers(site.table(2, integer_ptype(metadata[5]), metadata[4])).values
    starts = plan.added(starts, -int(evaluate([Piece(0, starts)], range(1))[0]), _INT64)
    block_ends = plan.sequence(starts.length, BLOCK, BLOCK)
    codes = plan.combined(indices.values, 1, plan.runs(indices.length, block_ends, starts))
    valid = indices.valid and indices.valid.first(site.length)
    rows = Numbers(INT64.arrow, _INT64, codes.first(site.length), valid)
    return through(rows, Dictionary(site.table(0, None, metadata[1])))


def _datetime_parts(site: Site) -> Planned:
    site.expect(pa.types.is_timestamp(site.kind.arrow))
    metadata = site.metadata()
    days, seconds, ticks = (site.operand(n, integer_ptype(metadata[n + 1])) for n in range(3))
    whole = plan.combined(days.values, 86400, seconds.values)
    values = plan.combined(whole, _TICKS_A_SECOND[site.kind.arrow.unit], ticks.values)
    return site.numbers(values, days.valid)


def _decimal_byte_parts(site: Site) -> Planned:
    site.expect(pa.types.is_decimal(site.kind.arrow))
    metadata = site.metadata()
    if metadata[2]:
        raise UnsupportedError("decimals in several parts")
    unscaled = site.operand(0, integer_ptype(metadata[1]))
    return site.numbers(unscaled.values, unscaled.valid)


def _decimal(site: Site) -> Planned:
    site.expect(pa.types.is_decimal(site.kind.arrow))
    storage, data, valid = site.metadata()[1], site.buffer(), site.valid(0)
    if storage > 5 or data.size < site.length << storage:
        raise site.fault("has too few bytes for its values")
    if storage <= 3:
        return site.numbers(plan.plain(site.length, data, np.dtype(f"i{1 << storage}")), valid)
    count = 1 << storage - 3
    words = np.frombuffer(data, np.int64, site.length * count).reshape(-1, count)
    wide = pa.py_buffer(sign_extended(words, site.kind.arrow.byte_width))
    site.context.held_bytes += wide.size
    values = Decoded(pa.Array.from_buffers(site.kind.arrow, site.length, [None, wide]))
    return with_nulls(values, valid)


def with_nulls(planned: Planned, valid: Plan | None) -> Planned:
    if valid is None:
        return planned
    if isinstance(planned, Numbers):
        return planned.with_plans(planned.values, plan.both(planned.valid, valid))
    each = Numbers(INT64.arrow, _INT64, plan.sequence(planned.length, 0, 1), valid)
    return through(each, Dictionary(planned))


RULES: dict[str, Rule] = {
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
