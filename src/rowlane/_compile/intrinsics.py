"""The machine operations that Numba lacks, for kernels to use by name. Nothing is checked."""

from __future__ import annotations

from time import CLOCK_MONOTONIC

from llvmlite import ir
from numba import boolean, int32, int64, types, uint32, uint64, void
from numba.core import cgutils

from rowlane._compile.operation import I32, I64, Call, operation

sleep_microseconds = types.ExternalFunction("usleep", int32(uint32))
yield_core = types.ExternalFunction("sched_yield", int32())


def element_at(call: Call, array: ir.Value, index: ir.Value, kind: ir.Type = I64) -> ir.Value:
    """A pointer to `array[index]`, where the array is the call's first argument."""
    data = call.context.make_array(call.signature.args[0])(call.context, call.builder, array).data
    return call.builder.bitcast(call.builder.gep(data, [index]), kind.as_pointer())


@operation(lambda data, offset: uint64(data, int64))
def load_u64(call: Call, data: ir.Value, offset: ir.Value) -> ir.Value:
    """A little-endian word of a uint8 array, at any alignment."""
    return call.builder.load(element_at(call, data, offset), align=1)


@operation(lambda data, offset: uint64(data, int64))
def load_u32(call: Call, data: ir.Value, offset: ir.Value) -> ir.Value:
    return call.builder.zext(call.builder.load(element_at(call, data, offset, I32), align=1), I64)


@operation(lambda data, offset, word: void(data, int64, uint64))
def store_u64(call: Call, data: ir.Value, offset: ir.Value, word: ir.Value) -> None:
    call.builder.store(word, element_at(call, data, offset), align=1)


@operation(lambda address, index, like: like(int64, int64, like))
def item_at(call: Call, address: ir.Value, index: ir.Value, like: ir.Value) -> ir.Value:
    """Element `index` of the array at `address`, whose type is that of `like`."""
    kind = call.context.get_data_type(call.signature.return_type)
    first = call.builder.inttoptr(address, kind.as_pointer())
    return call.builder.load(call.builder.gep(first, [index]), align=1)


@operation(void(int64))
def prefetch(call: Call, address: ir.Value) -> None:
    """Asks for a cache line in L2. Any address is safe."""
    pointer = call.builder.inttoptr(address, ir.IntType(8).as_pointer())
    kind = ir.FunctionType(ir.VoidType(), [pointer.type, I32, I32, I32])
    function = call.builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
    to_read, in_level_2, as_data = I32(0), I32(2), I32(1)
    call.builder.call(function, [pointer, to_read, in_level_2, as_data])


@operation(lambda words, index: int64(words, int64))
def load_acquire(call: Call, words: ir.Value, index: ir.Value) -> ir.Value:
    """`words[index]` of int64, and with it all that was written before its `store_release`."""
    return call.builder.load_atomic(element_at(call, words, index), "acquire", 8)


@operation(lambda words, index, value: void(words, int64, int64))
def store_release(call: Call, words: ir.Value, index: ir.Value, value: ir.Value) -> None:
    call.builder.store_atomic(value, element_at(call, words, index), "release", 8)


@operation(lambda words, index, old, new: boolean(words, int64, int64, int64))
def compare_and_swap(
    call: Call, words: ir.Value, index: ir.Value, old: ir.Value, new: ir.Value
) -> ir.Value:
    """Sets `words[index]` to `new` if it is still `old`, and says whether it did."""
    outcome = call.builder.cmpxchg(element_at(call, words, index), old, new, "acq_rel", "acquire")
    return call.builder.extract_value(outcome, 1)


@operation(int64())
def clock(call: Call) -> ir.Value:
    """The monotonic clock, in nanoseconds."""
    builder, time = call.builder, cgutils.alloca_once(call.builder, I64, size=2)
    kind = ir.FunctionType(I32, [I32, time.type])
    function = cgutils.get_or_insert_function(builder.module, kind, "clock_gettime")
    builder.call(function, [I32(CLOCK_MONOTONIC), time])
    seconds, nanoseconds = builder.load(time), builder.load(builder.gep(time, [I32(1)]))
    return builder.add(builder.mul(seconds, I64(10**9)), nanoseconds)


@operation(lambda address, arguments: int64(int64, types.UniTuple(int64, len(arguments))))
def call_program(call: Call, address: ir.Value, arguments: ir.Value) -> ir.Value:
    """Calls a compiled `vector.Program` with a tuple of integers."""
    words = cgutils.unpack_tuple(call.builder, arguments)
    kind = ir.FunctionType(I64, [I64] * len(words))
    return call.builder.call(call.builder.inttoptr(address, kind.as_pointer()), words)
