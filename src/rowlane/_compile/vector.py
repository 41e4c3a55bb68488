"""A small language for vector code whose shifts, masks and shuffles are constants.

Calling a method of `Program` emits LLVM IR, and `Program.compile` makes a function of it. That
skips Numba's front end, so a short function takes milliseconds and needs no cache on disk.
Addresses are plain 64-bit integers, and nothing is checked.
"""

from __future__ import annotations

import array
import ctypes
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from time import CLOCK_MONOTONIC
from typing import NamedTuple, TypeAlias

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core.codegen import get_host_cpu_features
from numba.core.compiler_lock import global_compiler_lock

CACHE_LINE = 64
OVERREAD = 64
"""How many bytes `load_words` may touch past the end of what it is asked for."""
SHUFFLED_BYTES = 16
TIMED_ROWS_APART = 256
EXACT_INTEGERS = 2**51
"""`Value.to_float` is exact below this magnitude."""
EXACT_SINGLES = 2**24
"""And below this, in lanes of four bytes."""

_I8, _I32, _I64, _POINTER = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.PointerType()
# A small integer added to the bits of this double lands in its mantissa. AVX2 has no instruction
# that converts 64-bit lanes.
_CARRIER, _CARRIER_BITS = 1.5 * 2**52, 0x4338 << 48

Operand: TypeAlias = "Value | int | Sequence[int]"


class VectorShape(NamedTuple):
    """In lanes of eight bytes. Every shape runs on every CPU; one is the fastest."""

    lanes: int
    lanes_per_load: int


class Compiled(NamedTuple):
    call: Callable[..., int]
    """Releases the GIL."""
    address: int
    engine: llvm.ExecutionEngine
    """Owns the code."""


ANY_BYTE_SHUFFLE = VectorShape(lanes=8, lanes_per_load=8)  # AVX-512 VBMI
SIXTEEN_BYTE_SHUFFLE = VectorShape(lanes=4, lanes_per_load=2)  # AVX2, NEON


@functools.cache
def host_shape() -> VectorShape:
    wide = "+avx512vbmi" in get_host_cpu_features().split(",")
    return ANY_BYTE_SHUFFLE if wide else SIXTEEN_BYTE_SHUFFLE


@functools.cache
def shuffles_bytes() -> bool:
    """Whether this CPU can `pick_bytes`."""
    return "+avx2" in get_host_cpu_features().split(",")


class Value:
    """An unsigned integer or a vector of them. Arithmetic wraps; a sequence is one int a lane."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self._builder, self.ir = builder, value

    def _lift(self, other: Operand) -> ir.Value:
        if isinstance(other, Value):
            return other.ir
        kind = self.ir.type
        if not isinstance(kind, ir.VectorType):
            return kind(other)
        lanes = [other] * kind.count if isinstance(other, int) else other
        return kind([lane % 2**kind.element.width for lane in lanes])

    def _new(self, value: ir.Value) -> Value:
        return Value(self._builder, value)

    def _shaped(self, element: ir.Type) -> ir.Type:
        kind = self.ir.type
        return ir.VectorType(element, kind.count) if isinstance(kind, ir.VectorType) else element

    def __add__(self, other: Operand) -> Value:
        return self._new(self._builder.add(self.ir, self._lift(other)))

    def __sub__(self, other: Operand) -> Value:
        return self._new(self._builder.sub(self.ir, self._lift(other)))

    def __mul__(self, other: Operand) -> Value:
        return self._new(self._builder.mul(self.ir, self._lift(other)))

    def __floordiv__(self, other: Operand) -> Value:
        return self._new(self._builder.udiv(self.ir, self._lift(other)))

    def __and__(self, other: Operand) -> Value:
        return self._new(self._builder.and_(self.ir, self._lift(other)))

    def __rshift__(self, other: Operand) -> Value:
        return self._new(self._builder.lshr(self.ir, self._lift(other)))

    def exceeds(self, other: Operand) -> Value:
        return self._new(self._builder.icmp_unsigned(">", self.ir, self._lift(other)))

    def equals(self, other: Operand) -> Value:
        return self._new(self._builder.icmp_unsigned("==", self.ir, self._lift(other)))

    def any(self) -> Value:
        """Whether a vector of conditions holds in some lane."""
        return self._new(self._builder.bitcast(self.ir, ir.IntType(self.ir.type.count))).exceeds(0)

    def at_most(self, other: Operand) -> Value:
        return self.replace(self.exceeds(other), other)

    def replace(self, where: Value | Sequence[bool], other: Operand) -> Value:
        condition = where.ir if isinstance(where, Value) else self._shaped(ir.IntType(1))(where)
        return self._new(self._builder.select(condition, self._lift(other), self.ir))

    def with_lane(self, lane: int, scalar: Value) -> Value:
        return self._new(self._builder.insert_element(self.ir, scalar.ir, _I32(lane)))

    def lane(self, lane: int) -> Value:
        return self._new(self._builder.extract_element(self.ir, _I32(lane)))

    def narrow(self, size: int) -> Value:
        """The low `size` bytes."""
        return self._new(self._builder.trunc(self.ir, self._shaped(ir.IntType(8 * size))))

    def widen(self, size: int) -> Value:
        return self._new(self._builder.zext(self.ir, self._shaped(ir.IntType(8 * size))))

    def to_float(self, divisors: Operand, size: int) -> Value:
        """The bits of signed lanes over the floats with these bits, rounded to `size` bytes.

        The divisors are as wide as the lanes.
        """
        builder, doubles = self._builder, self._shaped(ir.DoubleType())
        if self.ir.type.element == _I32:
            singles = self._shaped(ir.FloatType())
            value = builder.sitofp(self.ir, singles)
            value = builder.fdiv(value, builder.bitcast(self._lift(divisors), singles))
            return self._new(builder.bitcast(value, self.ir.type))
        carried = builder.bitcast((self + _CARRIER_BITS).ir, doubles)
        value = builder.fsub(carried, doubles([_CARRIER] * doubles.count))
        value = builder.fdiv(value, builder.bitcast(self._lift(divisors), doubles))
        if size == 4:
            value = builder.fptrunc(value, self._shaped(ir.FloatType()))
        return self._new(builder.bitcast(value, self._shaped(ir.IntType(8 * size))))


class Program:
    """One function of integer arguments, which returns an integer."""

    def __init__(self, argument_count: int, shape: VectorShape | None = None) -> None:
        self.shape = shape or host_shape()
        self._module = ir.Module()
        signature = ir.FunctionType(_I64, [_I64] * argument_count)
        self._function = ir.Function(self._module, signature, "run")
        self._builder = ir.IRBuilder(self._function.append_basic_block())
        self.arguments = [self._new(argument) for argument in self._function.args]
        self._loop_entries: list[ir.Block] = []
        self.is_rare = False
        """Whether what is now emitted lies within `rarely`."""

    def _new(self, value: ir.Value) -> Value:
        return Value(self._builder, value)

    def _pointer(self, address: Value) -> ir.Value:
        return self._builder.inttoptr(address.ir, _POINTER)

    def _call(self, name: str, returns: ir.Type, *arguments: ir.Value) -> ir.Value:
        signature = ir.FunctionType(returns, [argument.type for argument in arguments])
        function = self._module.globals.get(name) or ir.Function(self._module, signature, name)
        return self._builder.call(function, arguments)

    def integer(self, value: Value | int) -> Value:
        return value if isinstance(value, Value) else self._new(_I64(value))

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        """`for value in range(start, stop, step)`."""
        builder, entry = self._builder, self._builder.block
        head, body, done = (self._function.append_basic_block() for _ in range(3))
        builder.branch(head)
        builder.position_at_end(head)
        counter = builder.phi(_I64)
        counter.add_incoming(self.integer(start).ir, entry)
        builder.cbranch(builder.icmp_signed("<", counter, self.integer(stop).ir), body, done)
        builder.position_at_end(body)
        self._loop_entries.append(entry)
        yield self._new(counter)
        self._loop_entries.pop()
        counter.add_incoming(builder.add(counter, self.integer(step).ir), builder.block)
        builder.branch(head)
        builder.position_at_end(done)

    @contextmanager
    def each(self, numbers: Sequence[int]) -> Iterator[tuple[Value, Value]]:
        """`for turn, number in enumerate(numbers)`."""
        if len(numbers) == 1:
            yield self.integer(0), self.integer(numbers[0])
            return
        table = self.constant(array.array("q", numbers).tobytes())
        with self.loop(0, len(numbers)) as turn:
            yield turn, self.load(table + turn * 8)

    def before_loop(self) -> AbstractContextManager[None]:
        """What this block emits runs once, ahead of the innermost loop."""
        return self._builder.goto_block(self._loop_entries[-1])

    def when(self, condition: Value) -> AbstractContextManager[object]:
        return self._builder.if_then(condition.ir)

    @contextmanager
    def rarely(self, condition: Value) -> Iterator[None]:
        """`if condition`, laid out away from the hot path."""
        with self._builder.if_then(condition.ir, likely=False):
            was_rare, self.is_rare = self.is_rare, True
            yield
            self.is_rare = was_rare

    def scratch(self, size: int) -> Value:
        """The address of `size` bytes on the stack."""
        with self._builder.goto_entry_block():
            block = self._builder.alloca(ir.ArrayType(_I8, size))
            block.align = CACHE_LINE
            return self._new(self._builder.ptrtoint(block, _I64))

    def constant(self, data: bytes) -> Value:
        """The address of a copy of `data`, which lasts as long as the code."""
        kind = ir.ArrayType(_I8, len(data))
        copy = ir.GlobalVariable(self._module, kind, self._module.get_unique_name("constant"))
        copy.initializer, copy.global_constant = kind(bytearray(data)), True
        return self._new(self._builder.ptrtoint(copy, _I64))

    def call(self, function: Value, *arguments: Value) -> None:
        """Calls the compiled program at an address."""
        signature = ir.FunctionType(_I64, [_I64] * len(arguments))
        pointer = self._builder.inttoptr(function.ir, signature.as_pointer())
        self._builder.call(pointer, [argument.ir for argument in arguments])

    def load(self, address: Value, size: int = 8) -> Value:
        """An unsigned integer of `size` bytes, at any alignment."""
        loaded = self._builder.load(self._pointer(address), typ=ir.IntType(8 * size), align=1)
        return self._new(self._builder.zext(loaded, _I64))

    def load_lanes(self, address: Value, count: int, size: int = 8) -> Value:
        """A vector of adjacent unsigned integers of `size` bytes."""
        kind = ir.VectorType(ir.IntType(8 * size), count)
        return self._new(self._builder.load(self._pointer(address), typ=kind, align=1))

    def store(self, address: Value, value: Value) -> None:
        self._builder.store(value.ir, self._pointer(address), align=1)

    def vector_of(self, scalars: Sequence[Value]) -> Value:
        vector = self._new(ir.VectorType(scalars[0].ir.type, len(scalars))(None))
        for lane, scalar in enumerate(scalars):
            vector = vector.with_lane(lane, scalar)
        return vector

    def joined(self, first: Value, second: Value) -> Value:
        """The lanes of two vectors that are alike."""
        return self._shuffled(first, second, range(2 * first.ir.type.count))

    def _shuffled(self, first: Value, second: Value, picks: Sequence[int]) -> Value:
        order = ir.VectorType(_I32, len(picks))(list(picks))
        return self._new(self._builder.shuffle_vector(first.ir, second.ir, order))

    def gather_words(self, addresses: Sequence[Value]) -> Value:
        """Eight bytes from each address, one word to a lane."""
        return self.vector_of(list(map(self.load, addresses)))

    def load_words(
        self, addresses: Sequence[Value], starts: Sequence[Sequence[int]], size: int
    ) -> Value:
        """Words of `size` bytes, at rising offsets from one or two addresses.

        It takes a load for each address, and a byte shuffle.
        """
        picks = [[start - own[0] + byte for start in own for byte in range(size)] for own in starts]
        window = max(size, 1 << max(map(max, picks)).bit_length())
        loads = [
            self.load_lanes(address + own[0], window, 1)
            for address, own in zip(addresses, starts, strict=True)
        ]
        order = [pick + window * load for load, own in enumerate(picks) for pick in own]
        words = ir.VectorType(ir.IntType(8 * size), len(order) // size)
        return self._new(
            self._builder.bitcast(self._shuffled(loads[0], loads[-1], order).ir, words)
        )

    def pick_bytes(self, low: Value, high: Value, picks: Value) -> Value:
        """Each byte in each half of `picks` chooses among SHUFFLED_BYTES at that half's address."""
        both = self.joined(*(self.load_lanes(at, SHUFFLED_BYTES, 1) for at in (low, high))).ir
        order = self._builder.bitcast(picks.ir, both.type)
        picked = self._call("llvm.x86.avx2.pshuf.b", both.type, both, order)
        return self._new(self._builder.bitcast(picked, picks.ir.type))

    def copy(self, target: Value, source: Value, size: Value | int) -> None:
        arguments = self._pointer(target), self._pointer(source), self.integer(size).ir
        self._call("llvm.memcpy.p0.p0.i64", ir.VoidType(), *arguments, ir.IntType(1)(0))

    def prefetch(self, address: Value, size: int = 1, *, level: int = 2) -> None:
        """Asks for every cache line of a range. Far more misses can be in flight to L2 than L1."""
        for offset in itertools.chain(range(0, size - 1, CACHE_LINE), [size - 1]):
            flags = _I32(0), _I32(4 - level), _I32(1)
            self._call("llvm.prefetch.p0", ir.VoidType(), self._pointer(address + offset), *flags)

    def clock(self) -> Value:
        """The monotonic clock, in nanoseconds."""
        time = self.scratch(16)
        self._call("clock_gettime", _I32, _I32(CLOCK_MONOTONIC), self._pointer(time))
        return self.load(time) * 10**9 + self.load(time + 8)

    def compile(self, result: Value | int = 0) -> Compiled:
        self._builder.ret(self.integer(result).ir)
        return _compiled(str(self._module), len(self.arguments))


@functools.lru_cache(maxsize=64)  # the heaps of many ragged features, above all, repeat each other
def _compiled(source: str, argument_count: int) -> Compiled:
    with global_compiler_lock:  # LLVM's context is shared with Numba
        machine_code = _host_machine().emit_object(llvm.parse_assembly(source))
        # An engine frees its machine, so it gets a blank one, and only loads the code.
        blank = llvm.Target.from_default_triple().create_target_machine(jit=True)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), blank)
        engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
        engine.finalize_object()
        address = engine.get_function_address("run")
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * argument_count)
    return Compiled(signature(address), address, engine)


@functools.cache
def _host_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=get_host_cpu_features(), jit=True
    )


class Stopwatch:
    """Estimates the nanoseconds in a block that is run for each tile of rows, if it is `enabled`.

    A short tile takes little longer than the clock, so only some are timed.
    """

    def __init__(self, code: Program, enabled: Value) -> None:
        self._code, self._enabled = code, enabled.exceeds(0)
        self._time, self._rows = code.scratch(8), code.scratch(8)
        code.store(self._time, code.integer(0))
        code.store(self._rows, code.integer(0))

    @contextmanager
    def running(self, first: Value, stop: Value) -> Iterator[None]:
        code = self._code
        is_timed = self._enabled & (stop - first).exceeds(first & TIMED_ROWS_APART - 1)
        with code.rarely(is_timed):
            code.store(self._time, code.load(self._time) - code.clock())
        yield
        with code.rarely(is_timed):
            code.store(self._time, code.load(self._time) + code.clock())
            code.store(self._rows, code.load(self._rows) + stop - first)

    def total(self, rows: Value) -> Value:
        timed = self._code.load(self._rows)
        return self._code.load(self._time) * rows // timed.replace(timed.equals(0), 1)
