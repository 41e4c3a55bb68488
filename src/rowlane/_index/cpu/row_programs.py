"""Extends `vector.Program` with vectors of numbers, for loops over the rows of a table."""

from __future__ import annotations

import platform
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from llvmlite import ir
from llvmlite.binding import get_host_cpu_name
from numba.core.codegen import get_host_cpu_features

from rowlane._compile.vector import CACHE_LINE, Program, Value
from rowlane._errors import DeviceError
from rowlane._torch.tensors import BFLOAT16, storage_dtype

LARGEST_PIECE = 256
"""The bytes of a row that stay in registers at once: half of AVX2's."""
PREFETCH_LEVEL = 1 if get_host_cpu_name().startswith("znver") else 2
"""AMD's L1 cache can wait for many lines at once, and Intel's for few."""

_FLOATS = {"float16": ir.HalfType(), "float32": ir.FloatType(), "float64": ir.DoubleType()}
_I32 = ir.IntType(32)


class NumberVector:
    """A vector of numbers. Integers wrap, booleans add as `or`, and no float operation is fused."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value, dtype: str) -> None:
        self._builder, self.ir, self._dtype = builder, value, dtype

    def like(self, value: ir.Value) -> NumberVector:
        return NumberVector(self._builder, value, self._dtype)

    def __add__(self, other: NumberVector) -> NumberVector:
        builder = self._builder
        exact = builder.or_ if self._dtype == "bool" else builder.add
        return self.like((builder.fadd if "float" in self._dtype else exact)(self.ir, other.ir))

    def scaled(self, factor: Value) -> NumberVector:
        """Times the float64 that has these bits, rounded to the type of the numbers first."""
        double = self._builder.bitcast(factor.ir, ir.DoubleType())
        scalar = self._builder.fptrunc(double, self.ir.type.element)
        return self.like(self._builder.fmul(self.ir, _spread(self._builder, scalar, self.ir.type)))

    def divided(self, count: Value) -> NumberVector:
        scalar = self._builder.sitofp(count.ir, self.ir.type.element)
        return self.like(self._builder.fdiv(self.ir, _spread(self._builder, scalar, self.ir.type)))


def _spread(builder: ir.IRBuilder, scalar: ir.Value, kind: ir.VectorType) -> ir.Value:
    first = builder.insert_element(kind(ir.Undefined), scalar, _I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_I32, kind.count)(None))


class RowProgram(Program):
    """A program on rows of one type. float16 and bfloat16 are float32 while in registers."""

    def __init__(self, argument_count: int, dtype: str) -> None:
        super().__init__(argument_count)
        is_x86 = platform.machine() == "x86_64"
        if dtype == "float16" and is_x86 and "+f16c" not in get_host_cpu_features().split(","):
            raise DeviceError("this CPU cannot convert float16. Use float32 or bfloat16.")
        self._dtype, self.item_size = dtype, storage_dtype(dtype).itemsize
        self._stored = _FLOATS.get(dtype, ir.IntType(8 * self.item_size))
        self._is_half = dtype in ("float16", BFLOAT16)

    def when(self, condition: Value) -> AbstractContextManager[None]:
        return self._builder.if_then(condition.ir)

    @contextmanager
    def case(self, condition: Value) -> Iterator[None]:
        """`if condition`, ending with `return 0`."""
        with self.when(condition):
            yield
            self.leave(0)

    def leave(self, result: int) -> None:
        self._builder.ret(self.integer(result).ir)

    def fold(
        self,
        start: Value,
        stop: Value,
        first: NumberVector,
        step: Callable[[NumberVector, Value], NumberVector],
    ) -> NumberVector:
        """`for at in range(start, stop): total = step(total, at)`, with the total in registers."""
        builder, entry = self._builder, self._builder.block
        with self.loop(start, stop) as at:
            body = builder.block
            builder.position_after(at.ir)
            total = builder.phi(first.ir.type)
            builder.position_at_end(body)
            total.add_incoming(first.ir, entry)
            total.add_incoming(step(first.like(total), at).ir, builder.block)
        return first.like(total)

    def pieces(self, size: Value | int) -> Iterator[tuple[Value | int, int]]:
        """Covers `size` bytes exactly, with (offset, constant size) pieces that are powers of two.

        For a size that is not constant, the caller's loop body is emitted once for each size of
        piece, and runs for the pieces that exist.
        """
        largest = LARGEST_PIECE // (1 + self._is_half)
        smaller = [largest >> shift for shift in range(1, (largest // self.item_size).bit_length())]
        if isinstance(size, int):
            yield from ((offset, largest) for offset in range(0, size & -largest, largest))
            yield from ((size & -2 * piece, piece) for piece in smaller if size & piece)
            return
        with self.loop(0, size & -largest, largest) as offset:
            yield offset, largest
        lines = [piece for piece in smaller if piece >= CACHE_LINE]
        for group in lines, smaller[len(lines) :]:
            with self.when((size & sum(group)).exceeds(0)):
                for piece in group:
                    with self.when((size & piece).exceeds(0)):
                        yield size & -2 * piece, piece

    def unrolled(self, stop: Value, times: int) -> Iterator[Value]:
        """`for at in range(stop)`, with the caller's loop body emitted `times` times in a row."""
        with self.loop(0, stop & -times, times) as first:
            yield from (first + step for step in range(times))
        with self.loop(stop & -times, stop) as at:
            yield at

    def all_equal(self, address: Value, count: int) -> Value:
        """Whether `count` adjacent 64-bit words are equal."""
        kind = ir.VectorType(ir.IntType(64), count)
        words = self._builder.load(self._pointer(address), typ=kind, align=1)
        first = _spread(self._builder, self.load(address).ir, kind)
        return (self._new(words) - self._new(first)).exceeds(0).any().equals(0)

    def prefetch_lines(self, address: Value, size: int) -> None:
        """Asks for a piece of a row. Its last line, if unaligned, comes with the next piece."""
        for offset in range(0, size, CACHE_LINE):
            self.prefetch(address + offset, level=PREFETCH_LEVEL)

    def stream(self, target: Value, source: Value, size: int, *, unit: int) -> None:
        """Copies around the cache, to a target that is aligned to `unit`. End with `fence`."""
        builder, unit = self._builder, min(unit, size)
        kind = ir.VectorType(ir.IntType(8), unit)
        for offset in range(0, size, unit):
            value = builder.load(self._pointer(source + offset), typ=kind, align=1)
            store = builder.store(value, self._pointer(target + offset), align=unit)
            store.set_metadata("nontemporal", self._module.add_metadata([_I32(1)]))

    def fence(self) -> None:
        self._builder.fence("seq_cst")

    def zeros(self, size: int) -> NumberVector:
        element = ir.FloatType() if self._is_half else self._stored
        return NumberVector(self._builder, self._vector(element, size)(None), self._dtype)

    def numbers(self, address: Value, size: int) -> NumberVector:
        """The numbers in `size` bytes, at any alignment."""
        builder, floats = self._builder, self._vector(ir.FloatType(), size)
        value = builder.load(self._pointer(address), typ=self._vector(self._stored, size), align=1)
        if self._dtype == BFLOAT16:
            words = self._new(builder.zext(value, self._vector(_I32, size)))
            value = builder.bitcast((words * 0x10000).ir, floats)
        elif self._is_half:
            value = builder.fpext(value, floats)
        return NumberVector(builder, value, self._dtype)

    def put(self, address: Value, numbers: NumberVector) -> None:
        """Stores numbers, rounded to the nearest even."""
        builder, value = self._builder, numbers.ir
        if self._dtype == BFLOAT16:
            bits = self._new(builder.bitcast(value, ir.VectorType(_I32, value.type.count)))
            is_nan = self._new(builder.fcmp_unordered("uno", value, value))
            rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
            value = rounded.replace(is_nan, 0x7FC0).narrow(2).ir
        elif self._is_half:
            value = builder.fptrunc(value, ir.VectorType(self._stored, value.type.count))
        self.store(address, self._new(value))

    def _vector(self, element: ir.Type, size: int) -> ir.VectorType:
        return ir.VectorType(element, size // self.item_size)
