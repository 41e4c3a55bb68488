"""Memory by its address, for kernels that serve every type and stride. Nothing is checked."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_I64 = ir.IntType(64)

fill_bytes = types.ExternalFunction("memset", types.int64(types.int64, types.int32, types.int64))


@intrinsic(prefer_literal=True)
def stack_words(typing: Any, count: Any) -> Any:
    """The address of a constant number of 64-bit words, which last until the caller returns."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once(builder, _I64, count.literal_value), _I64)

    return types.int64(count), generate


@intrinsic
def on_stack(typing: Any, words: Any) -> Any:
    """The address of a copy of a tuple of integers, which lasts until the caller returns."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once_value(builder, arguments[0]), _I64)

    return types.int64(types.UniTuple(types.int64, len(words))), generate


@intrinsic
def words_at(typing: Any, address: Any) -> Any:
    """The int64 values at an address, to be indexed like an array."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], _I64.as_pointer())

    return types.CPointer(types.int64)(types.int64), generate
