"""The machine operations that Numba lacks, for kernels to use by name. Nothing is checked."""

from __future__ import annotations

from time import CLOCK_MONOTONIC
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_I64 = ir.IntType(64)

sleep_microseconds = types.ExternalFunction("usleep", types.int32(types.uint32))
yield_core = types.ExternalFunction("sched_yield", types.int32())


def _element(context: Any, builder: Any, signature: Any, arguments: Any, kind: Any = _I64) -> Any:
    """A pointer to `array[index]`, from the first two arguments."""
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.bitcast(builder.gep(array.data, [arguments[1]]), kind.as_pointer())


def _loader(bits: int) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _element(context, builder, signature, arguments, ir.IntType(bits))
        return builder.zext(builder.load(pointer, align=1), _I64)

    return intrinsic(lambda typing, data, offset: (types.uint64(data, types.int64), generate))


load_u32, load_u64 = _loader(32), _loader(64)
"""`load_u64(data, offset)` reads a little-endian word of a uint8 array, at any alignment."""


@intrinsic
def store_u64(typing: Any, data: Any, offset: Any, word: Any) -> Any:
    """Writes a little-endian word into a uint8 array, at any alignment."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _element(context, builder, signature, arguments), align=1)

    return types.void(data, types.int64, types.uint64), generate


@intrinsic
def item_at(typing: Any, address: Any, index: Any, like: Any) -> Any:
    """Element `index` of the array at `address`, whose type is that of `like`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.inttoptr(arguments[0], context.get_data_type(like).as_pointer())
        return builder.load(builder.gep(first, [arguments[1]]), align=1)

    return like(types.int64, types.int64, like), generate


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Asks for a cache line in L2. Any address is safe."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, word = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
        builder.call(function, [builder.inttoptr(arguments[0], pointer), word(0), word(2), word(1)])

    return types.void(types.int64), generate


@intrinsic
def load_acquire(typing: Any, words: Any, index: Any) -> Any:
    """`words[index]` of int64, and with it all that was written before its `store_release`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(_element(context, builder, signature, arguments), "acquire", 8)

    return types.int64(words, types.int64), generate


@intrinsic
def store_release(typing: Any, words: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = _element(context, builder, signature, arguments)
        builder.store_atomic(arguments[2], pointer, "release", 8)

    return types.void(words, types.int64, types.int64), generate


@intrinsic
def compare_and_swap(typing: Any, words: Any, index: Any, expected: Any, value: Any) -> Any:
    """Sets `words[index]` if it is still `expected`, and says whether it did."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _element(context, builder, signature, arguments)
        outcome = builder.cmpxchg(pointer, arguments[2], arguments[3], "acq_rel", "acquire")
        return builder.extract_value(outcome, 1)

    return types.boolean(words, types.int64, types.int64, types.int64), generate


@intrinsic
def clock(typing: Any) -> Any:
    """The monotonic clock, in nanoseconds."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        time, word = cgutils.alloca_once(builder, _I64, size=2), ir.IntType(32)
        kind = ir.FunctionType(word, [word, time.type])
        function = cgutils.get_or_insert_function(builder.module, kind, "clock_gettime")
        builder.call(function, [word(CLOCK_MONOTONIC), time])
        seconds, rest = builder.load(time), builder.load(builder.gep(time, [word(1)]))
        return builder.add(builder.mul(seconds, _I64(10**9)), rest)

    return types.int64(), generate


@intrinsic
def call_program(typing: Any, address: Any, arguments: Any) -> Any:
    """Calls a compiled `vector.Program` with a tuple of integers."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(_I64, [_I64] * len(arguments))
        words = [builder.extract_value(values[1], at) for at in range(len(arguments))]
        return builder.call(builder.inttoptr(values[0], kind.as_pointer()), words)

    return types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), generate
