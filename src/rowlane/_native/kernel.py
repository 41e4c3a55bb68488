"""The `@kernel` decorator, and the few machine operations that Numba kernels use by name."""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba import types
from numba.core.caching import FunctionCache
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])


class _KernelCache(FunctionCache):  # type: ignore[misc]
    """Numba's cache, which only ever saves work: a full disk or a torn entry costs a compile."""

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        # Numba watches a kernel's own file, but not this one, whose code is inlined into it.
        return (*super()._index_key(signature, codegen), _own_source())

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(signature, result)


@functools.cache
def _own_source() -> int:
    return zlib.crc32(Path(__file__).read_bytes())


def kernel(function: Function) -> Function:
    """Compiles on first use, runs without the GIL, and checks no bounds."""
    compiled = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)
    with contextlib.suppress(RuntimeError):  # no folder is writable, so every process compiles
        compiled._cache = _KernelCache(function)
    return cast(Function, compiled)


def inline(function: Function) -> Function:
    """A helper for kernels in the same file."""
    return cast(Function, numba.extending.register_jitable(error_model="numpy")(function))


def _loader(bits: int) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(signature.args[0])(context, builder, arguments[0])
        pointer = builder.gep(array.data, [arguments[1]])
        word = builder.load(builder.bitcast(pointer, ir.IntType(bits).as_pointer()), align=1)
        return builder.zext(word, ir.IntType(64))

    return intrinsic(lambda typing, data, offset: (types.uint64(data, types.int64), generate))


load_u32, load_u64 = _loader(32), _loader(64)
"""`load_u64(data, offset)` reads a little-endian word of a uint8 array, at any alignment."""


@intrinsic
def store_u64(typing: Any, data: Any, offset: Any, word: Any) -> Any:
    """Writes a little-endian word into a uint8 array, at any alignment."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array = context.make_array(signature.args[0])(context, builder, arguments[0])
        pointer = builder.bitcast(
            builder.gep(array.data, [arguments[1]]), ir.IntType(64).as_pointer()
        )
        builder.store(arguments[2], pointer, align=1)

    return types.void(data, types.int64, types.uint64), generate


@intrinsic
def item_at(typing: Any, address: Any, index: Any, like: Any) -> Any:
    """Element `index` of the array at `address`, whose type is that of the array `like`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.inttoptr(arguments[0], context.get_data_type(like.dtype).as_pointer())
        return builder.load(builder.gep(first, [arguments[1]]), align=1)

    return like.dtype(types.int64, types.int64, like), generate
