"""The machine operations that hashes and their tables need. Nothing is checked."""

from __future__ import annotations

from llvmlite import ir
from numba import boolean, int32, int64, types, uint64

from rowlane._compile.intrinsics import element_at
from rowlane._compile.operation import I32, I64, Call, operation

LINE_SLOTS = 16
"""How many uint32 a cache line holds."""

compare_bytes = types.ExternalFunction("memcmp", int32(int64, int64, int64))


@operation(uint64(uint64))
def byte_swapped(call: Call, word: ir.Value) -> ir.Value:
    return call.builder.bswap(word)


@operation(uint64(uint64))
def trailing_zeros(call: Call, word: ir.Value) -> ir.Value:
    """64 for zero."""
    return call.builder.cttz(word, ir.IntType(1)(0))


@operation(int64(uint64))
def bit_length(call: Call, word: ir.Value) -> ir.Value:
    return call.builder.sub(I64(64), call.builder.ctlz(word, ir.IntType(1)(0)))


@operation(uint64(uint64, uint64))
def high_product(call: Call, first: ir.Value, second: ir.Value) -> ir.Value:
    """The upper 64 of a product's 128 bits."""
    builder, wide = call.builder, ir.IntType(128)
    product = builder.mul(builder.zext(first, wide), builder.zext(second, wide))
    return builder.trunc(builder.lshr(product, wide(64)), I64)


@operation(lambda slots, first, mask, wanted: uint64(slots, uint64, uint64, uint64))
def slots_matching(
    call: Call, slots: ir.Value, first: ir.Value, mask: ir.Value, wanted: ir.Value
) -> ir.Value:
    """A bit for each of the LINE_SLOTS from `slots[first]` on, set if `slot & mask == wanted`."""
    builder, line = call.builder, ir.VectorType(I32, LINE_SLOTS)

    def repeated(word: ir.Value) -> ir.Value:
        one = builder.insert_element(line(ir.Undefined), builder.trunc(word, I32), I32(0))
        return builder.shuffle_vector(one, one, line(None))

    loaded = builder.load(element_at(call, slots, first, line), align=4)
    flags = builder.icmp_unsigned("==", builder.and_(loaded, repeated(mask)), repeated(wanted))
    return builder.zext(builder.bitcast(flags, ir.IntType(LINE_SLOTS)), I64)


@operation(lambda slots, index, value: boolean(slots, uint64, uint64))
def claim_slot(call: Call, slots: ir.Value, index: ir.Value, value: ir.Value) -> ir.Value:
    """Sets `slots[index]` of uint32 if it is still zero, and says whether it did."""
    slot, builder = element_at(call, slots, index, I32), call.builder
    outcome = builder.cmpxchg(slot, I32(0), builder.trunc(value, I32), "acq_rel", "acquire")
    return builder.extract_value(outcome, 1)
