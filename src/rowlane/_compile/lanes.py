"""Eight values at once, as a type that kernels compute with. Nothing is checked.

Numba's auto-vectoriser gives up on many loops, silently. These operations are LLVM's vector
instructions, one each, on every CPU. Integer arithmetic wraps, `>>` brings in zeros, and a scalar
operand goes to every lane. Floats round after each operation.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 8
_I32, _I64 = ir.IntType(32), ir.IntType(64)


class Lanes(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"Lanes({element})")


@register_model(Lanes)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Lanes) -> None:
        element = manager.lookup(kind.element).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, LANES))


WORDS, FLAGS = Lanes(types.int64), Lanes(types.boolean)


def _shuffle(builder: Any, first: Any, second: Any, picks: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_I32, LANES)(picks))


def _as_lanes(context: Any, builder: Any, value: Any, kind: Any, wanted: Lanes) -> Any:
    if isinstance(kind, Lanes):
        return value
    scalar = context.cast(builder, value, kind, wanted.element)
    first = builder.insert_element(context.get_value_type(wanted)(None), scalar, _I32(0))
    return _shuffle(builder, first, first, [0] * LANES)


def _define(function: Any, emit: Callable[..., Any], result: Lanes | None = None) -> None:
    """Gives lanes a binary operator. `emit(builder, is_float)` picks the instruction."""

    @type_callable(function)
    def typing(context: Any) -> Any:
        def typer(left: Any, right: Any) -> Any:
            suits = isinstance(left, Lanes) and (right == left or isinstance(right, types.Number))
            return (result or left) if suits else None

        return typer

    @lower_builtin(function, Lanes, types.Any)
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind, other = signature.args
        right = _as_lanes(context, builder, arguments[1], other, kind)
        return emit(builder, isinstance(kind.element, types.Float))(arguments[0], right)


def _comparison(symbol: str) -> Callable[..., Any]:
    return lambda builder, _: lambda left, right: builder.icmp_signed(symbol, left, right)


_define(operator.add, lambda builder, is_float: builder.fadd if is_float else builder.add)
_define(operator.sub, lambda builder, is_float: builder.fsub if is_float else builder.sub)
_define(operator.mul, lambda builder, is_float: builder.fmul if is_float else builder.mul)
_define(operator.truediv, lambda builder, _: builder.fdiv)
_define(operator.and_, lambda builder, _: builder.and_)
_define(operator.or_, lambda builder, _: builder.or_)
_define(operator.xor, lambda builder, _: builder.xor)
_define(operator.lshift, lambda builder, _: builder.shl)
_define(operator.rshift, lambda builder, _: builder.lshr)
_define(operator.eq, _comparison("=="), FLAGS)
_define(operator.lt, _comparison("<"), FLAGS)
_define(operator.gt, _comparison(">"), FLAGS)


def _by_size(builder: Any, size: Any, emit: Callable[[Any], None]) -> None:
    """Branches on 1, 2, 4 or 8 bytes. Where the size is a constant, only one branch remains."""
    done, cases = (
        builder.append_basic_block(),
        {n: builder.append_basic_block() for n in (1, 2, 4, 8)},
    )
    switch = builder.switch(size, cases[8])
    for count, block in cases.items():
        switch.add_case(_I64(count), block)
        builder.position_at_end(block)
        emit(ir.IntType(8 * count))
        builder.branch(done)
    builder.position_at_end(done)


def _memory_access(returns: Any, shape: Callable[[Any], Any]) -> tuple[Any, Any]:
    def generate_load(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, size = arguments
        result = cgutils.alloca_once(builder, shape(_I64))

        def emit(element: Any) -> None:
            loaded = builder.load(builder.inttoptr(address, shape(element).as_pointer()), align=1)
            builder.store(loaded if element == _I64 else builder.zext(loaded, shape(_I64)), result)

        _by_size(builder, size, emit)
        return builder.load(result)

    def generate_store(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, size, value = arguments

        def emit(element: Any) -> None:
            low = value if element == _I64 else builder.trunc(value, shape(element))
            builder.store(low, builder.inttoptr(address, low.type.as_pointer()), align=1)

        _by_size(builder, size, emit)

    loading = returns(types.int64, types.int64), generate_load
    storing = types.void(types.int64, types.int64, returns), generate_store
    return (
        intrinsic(lambda typing, address, size: loading),
        intrinsic(lambda typing, address, size, value: storing),
    )


load, store = _memory_access(WORDS, lambda element: ir.VectorType(element, LANES))
"""`load(address, size)` widens integers of `size` bytes with zeros, and `store` narrows them."""
load_one, store_one = _memory_access(types.int64, lambda element: element)


@intrinsic
def repeat(typing: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _as_lanes(context, builder, arguments[0], types.int64, WORDS)

    return WORDS(types.int64), generate


@intrinsic
def lane_numbers(typing: Any) -> Any:
    return WORDS(), lambda *_: ir.VectorType(_I64, LANES)(list(range(LANES)))


@intrinsic
def where(typing: Any, flags: Any, chosen: Any, other: Any) -> Any:
    return chosen(FLAGS, chosen, chosen), lambda context, builder, _, values: builder.select(
        *values
    )


@intrinsic
def count_lanes(typing: Any, flags: Any) -> Any:
    """How many are true."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        mask = builder.bitcast(arguments[0], ir.IntType(LANES))
        return builder.zext(builder.ctpop(mask), _I64)

    return types.int64(FLAGS), generate


@intrinsic
def convert(typing: Any, lanes: Any, dtype: Any) -> Any:
    """As NumPy's `astype`, except from floats to integers."""
    source, target = lanes.element, dtype.instance_type

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        narrows = target.bitwidth < source.bitwidth
        if isinstance(source, types.Float):
            emit = builder.fptrunc if narrows else builder.fpext
        elif isinstance(target, types.Float):
            emit = builder.sitofp if source.signed else builder.uitofp
        else:
            emit = builder.trunc if narrows else builder.sext if source.signed else builder.zext
        return emit(arguments[0], context.get_value_type(Lanes(target)))

    return Lanes(target)(lanes, dtype), generate


@intrinsic
def view(typing: Any, lanes: Any, dtype: Any) -> Any:
    """The same bits, as another type of their size."""
    result = Lanes(dtype.instance_type)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(result))

    return result(lanes, dtype), generate


@intrinsic
def transpose(
    typing: Any, source: Any, source_stride: Any, target: Any, target_stride: Any, size: Any
) -> Any:
    """Turns a square of 64-bit words on its side, and narrows each to `size` bytes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        source, source_stride, target, target_stride, size = arguments

        def line(start: Any, stride: Any, number: int, element: Any) -> Any:
            address = builder.add(start, builder.mul(stride, _I64(number)))
            return builder.inttoptr(address, ir.VectorType(element, LANES).as_pointer())

        def emit(element: Any) -> None:
            lines = [
                builder.load(line(source, source_stride, n, _I64), align=8) for n in range(LANES)
            ]
            lines = [builder.trunc(one, ir.VectorType(element, LANES)) for one in lines]
            for block in 1, 2, 4:  # each round swaps the off-diagonal blocks of this size
                low = [n + LANES - block if n & block else n for n in range(LANES)]
                high = [n + block for n in low]
                lines = [
                    _shuffle(
                        builder, lines[n & ~block], lines[n | block], high if n & block else low
                    )
                    for n in range(LANES)
                ]
            for number, values in enumerate(lines):
                builder.store(values, line(target, target_stride, number, element), align=1)

        _by_size(builder, size, emit)

    return types.void(*[types.int64] * 5), generate
