"""Choices that depend on data, made without a branch or a trip through memory."""

from __future__ import annotations

from llvmlite import ir
from numba import boolean, int64
from numba.core import cgutils

from rowlane._compile.lanes import LANES
from rowlane._compile.operation import I32, Call, operation


@operation(int64(boolean, int64, int64))
def choose(call: Call, condition: ir.Value, chosen: ir.Value, other: ir.Value) -> ir.Value:
    """`chosen if condition else other`, which LLVM is told not to turn into a branch."""
    choice = call.builder.select(condition, chosen, other)
    choice.set_metadata("unpredictable", call.builder.module.add_metadata([]))
    return choice


@operation(lambda lanes, places: lanes(lanes, places))
def permute(call: Call, lanes: ir.Value, places: ir.Value) -> ir.Value:
    """`lanes[places]`, for lanes of 32 bits. The places lie within them."""
    builder, result = call.builder, lanes
    if "+avx2" in call.context.codegen().magic_tuple()[2].split(","):
        kind = ir.FunctionType(lanes.type, [lanes.type, places.type])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.avx2.permd")
        return builder.call(function, [lanes, places])
    for lane in map(I32, range(LANES)):
        value = builder.extract_element(lanes, builder.extract_element(places, lane))
        result = builder.insert_element(result, value, lane)
    return result
