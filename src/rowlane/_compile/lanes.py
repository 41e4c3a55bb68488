"""Eight values at once, as a type that kernels compute with. Nothing is checked.

Numba's auto-vectoriser gives up on many loops, silently. These operations are LLVM's vector
instructions, one each, on every CPU. Integer arithmetic wraps, `>>` brings in zeros, and a scalar
operand goes to every lane. Floats round after each operation.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence

from llvmlite import ir
from numba import int64, types, void
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from rowlane._compile.operation import I32, I64, Call, Operation, operation

LANES = 8
WORD = 8
VECTOR = WORD * LANES
"""The bytes of a lane, and of all of them."""


class Lanes(types.Type):  # type: ignore[misc]
    def __init__(self, element: types.Type) -> None:
        self.element = element
        super().__init__(f"Lanes({element})")


@register_model(Lanes)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: models.DataModelManager, kind: Lanes) -> None:
        super().__init__(manager, kind, _vector(manager.lookup(kind.element).get_value_type()))


WORDS, FLAGS = Lanes(int64), Lanes(types.boolean)


def _vector(element: ir.Type) -> ir.Type:
    return ir.VectorType(element, LANES)


def _in_every_lane(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    first = builder.insert_element(_vector(scalar.type)(None), scalar, I32(0))
    return builder.shuffle_vector(first, first, _vector(I32)([0] * LANES))


def _define(
    function: Operation, on_integers: Operation, on_floats: Operation | None = None
) -> None:
    """Gives lanes a binary operator. Each instruction takes a builder and the two operands."""

    def result_type(left: types.Type, right: types.Type) -> types.Type | None:
        if not isinstance(left, Lanes) or not (right == left or isinstance(right, types.Number)):
            return None
        return FLAGS if function in (operator.eq, operator.lt, operator.gt) else left

    def emit(call: Call, operands: Sequence[ir.Value]) -> ir.Value:
        (left, right), (kind, other) = operands, call.signature.args
        if other != kind:
            scalar = call.context.cast(call.builder, right, other, kind.element)
            right = _in_every_lane(call.builder, scalar)
        if on_floats and isinstance(kind.element, types.Float):
            return on_floats(call.builder, left, right)
        return on_integers(call.builder, left, right)

    type_callable(function)(lambda context: result_type)
    lower_builtin(function, Lanes, types.Any)(
        lambda context, builder, used, operands: emit(Call(context, builder, used), operands)
    )


_define(operator.add, ir.IRBuilder.add, ir.IRBuilder.fadd)
_define(operator.sub, ir.IRBuilder.sub, ir.IRBuilder.fsub)
_define(operator.mul, ir.IRBuilder.mul, ir.IRBuilder.fmul)
_define(operator.truediv, ir.IRBuilder.sdiv, ir.IRBuilder.fdiv)
_define(operator.and_, ir.IRBuilder.and_)
_define(operator.or_, ir.IRBuilder.or_)
_define(operator.xor, ir.IRBuilder.xor)
_define(operator.lshift, ir.IRBuilder.shl)
_define(operator.rshift, ir.IRBuilder.lshr)
_define(operator.eq, lambda builder, left, right: builder.icmp_signed("==", left, right))
_define(operator.lt, lambda builder, left, right: builder.icmp_signed("<", left, right))
_define(operator.gt, lambda builder, left, right: builder.icmp_signed(">", left, right))


def _each_size(builder: ir.IRBuilder, size: ir.Value) -> Iterator[ir.Type]:
    """Enters a branch for integers of 1, 2, 4 and 8 bytes in turn. A constant size leaves one."""
    if isinstance(size, ir.Constant):  # which saves compiling the others
        yield ir.IntType(8 * size.constant)
        return
    done, cases = builder.append_basic_block(), [builder.append_basic_block() for _ in range(4)]
    switch = builder.switch(size, cases[-1])
    for count, block in zip((1, 2, 4, 8), cases, strict=True):
        switch.add_case(I64(count), block)
        builder.position_at_end(block)
        yield ir.IntType(8 * count)
        builder.branch(done)
    builder.position_at_end(done)


def _memory_access(
    kind: types.Type, shape: Callable[[ir.Type], ir.Type]
) -> tuple[Operation, Operation]:
    @operation(kind(int64, int64))
    def load(call: Call, address: ir.Value, size: ir.Value) -> ir.Value:
        builder, result = call.builder, cgutils.alloca_once(call.builder, shape(I64))
        for element in _each_size(builder, size):
            loaded = builder.load(builder.inttoptr(address, shape(element).as_pointer()), align=1)
            builder.store(builder.zext(loaded, shape(I64)), result)
        return builder.load(result)

    @operation(void(int64, int64, kind))
    def store(call: Call, address: ir.Value, size: ir.Value, value: ir.Value) -> None:
        for element in _each_size(call.builder, size):
            low = call.builder.trunc(value, shape(element))
            call.builder.store(low, call.builder.inttoptr(address, low.type.as_pointer()), align=1)

    return load, store


load, store = _memory_access(WORDS, _vector)
"""`load(address, size)` widens integers of `size` bytes with zeros, and `store` narrows them."""
load_one, store_one = _memory_access(int64, lambda element: element)


@operation(lambda address, lanes: void(int64, lanes))
def stream(call: Call, address: ir.Value, lanes: ir.Value) -> None:
    """Stores them past the cache, at a multiple of their size. `fence` follows the last."""
    size = LANES * call.signature.args[1].element.bitwidth // 8
    stored = call.builder.store(
        lanes, call.builder.inttoptr(address, lanes.type.as_pointer()), size
    )
    stored.set_metadata("nontemporal", call.builder.module.add_metadata([I32(1)]))


@operation(WORDS(int64))
def repeat(call: Call, word: ir.Value) -> ir.Value:
    return _in_every_lane(call.builder, word)


@operation(WORDS())
def lane_numbers(call: Call) -> ir.Value:
    return _vector(I64)(list(range(LANES)))


@operation(lambda flags, chosen, other: chosen(FLAGS, chosen, chosen))
def where(call: Call, flags: ir.Value, chosen: ir.Value, other: ir.Value) -> ir.Value:
    return call.builder.select(flags, chosen, other)


@operation(int64(FLAGS))
def count_lanes(call: Call, flags: ir.Value) -> ir.Value:
    """How many are true."""
    mask = call.builder.bitcast(flags, ir.IntType(LANES))
    return call.builder.zext(call.builder.ctpop(mask), I64)


def _extremum(comparison: str) -> Operation:
    @operation(lambda first, second: first(first, first))
    def choose(call: Call, first: ir.Value, second: ir.Value) -> ir.Value:
        builder, is_signed = call.builder, call.signature.return_type.element.signed
        compare = builder.icmp_signed if is_signed else builder.icmp_unsigned
        return builder.select(compare(comparison, first, second), first, second)

    return choose


minimum, maximum = _extremum("<"), _extremum(">")
"""Of integers, lane by lane."""


def _reduction(name: str) -> Operation:
    @operation(int64(WORDS))
    def reduce(call: Call, words: ir.Value) -> ir.Value:
        kind, intrinsic = ir.FunctionType(I64, [words.type]), f"llvm.vector.reduce.{name}.v8i64"
        function = cgutils.get_or_insert_function(call.builder.module, kind, intrinsic)
        return call.builder.call(function, [words])

    return reduce


least_lane, greatest_lane = _reduction("smin"), _reduction("smax")


@operation(lambda lanes, dtype: Lanes(dtype.instance_type)(lanes, dtype))
def convert(call: Call, lanes: ir.Value, dtype: ir.Value) -> ir.Value:
    """As NumPy's `astype`, except from floats to integers."""
    source, target = call.signature.args[0].element, call.signature.return_type.element
    builder, narrows = call.builder, target.bitwidth < source.bitwidth
    if isinstance(source, types.Float):
        emit = builder.fptrunc if narrows else builder.fpext
    elif isinstance(target, types.Float):
        emit = builder.sitofp if source.signed else builder.uitofp
    else:
        emit = builder.trunc if narrows else builder.sext if source.signed else builder.zext
    return emit(lanes, call.result_type)


@operation(lambda lanes, dtype: Lanes(dtype.instance_type)(lanes, dtype))
def view(call: Call, lanes: ir.Value, dtype: ir.Value) -> ir.Value:
    """The same bits, as another type of their size."""
    return call.builder.bitcast(lanes, call.result_type)


@operation(void(int64, int64, int64, int64, int64))
def transpose(
    call: Call,
    source: ir.Value,
    source_stride: ir.Value,
    target: ir.Value,
    target_stride: ir.Value,
    size: ir.Value,
) -> None:
    """Turns a square of 64-bit words on its side, and narrows each to `size` bytes."""
    builder = call.builder

    def line(start: ir.Value, stride: ir.Value, number: int, element: ir.Type) -> ir.Value:
        address = builder.add(start, builder.mul(stride, I64(number)))
        return builder.inttoptr(address, _vector(element).as_pointer())

    for element in _each_size(builder, size):
        lines = [builder.load(line(source, source_stride, n, I64), align=8) for n in range(LANES)]
        lines = [builder.trunc(one, _vector(element)) for one in lines]
        for block in 1, 2, 4:  # each round swaps the off-diagonal blocks of this size
            low = [n + LANES - block if n & block else n for n in range(LANES)]
            halves = _vector(I32)(low), _vector(I32)([n + block for n in low])
            lines = [
                builder.shuffle_vector(lines[n & ~block], lines[n | block], halves[bool(n & block)])
                for n in range(LANES)
            ]
        for number, values in enumerate(lines):
            builder.store(values, line(target, target_stride, number, element), align=1)
