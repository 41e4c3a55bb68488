"""Copies between raw addresses, and the atomics that order them. Nothing is checked."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from rowlane._compile.intrinsics import _element, prefetch
from rowlane._compile.kernel import inline
from rowlane._compile.vector import CACHE_LINE

_VECTOR = 16  # NumPy aligns its arrays to no more than this
_word = types.int64


@intrinsic
def copy_bytes(typing: Any, target: Any, source: Any, size: Any) -> Any:
    """`memmove`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointers = [builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2]]
        cgutils.raw_memmove(builder, *pointers, arguments[2], 1)

    return types.void(_word, _word, _word), generate


def _streamer(size: int) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = ir.VectorType(ir.IntType(64), size // 8).as_pointer()
        target, source = (builder.inttoptr(address, pointer) for address in arguments)
        store = builder.store(builder.load(source, align=1), target, align=size)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return intrinsic(lambda typing, target, source: (types.void(_word, _word), generate))


_stream_vector, _stream_line = _streamer(_VECTOR), _streamer(CACHE_LINE)


@inline
def stream_bytes(target: int, source: int, size: int, upcoming: int) -> None:
    """Copies past the cache, which saves reading the target. Call `fence` after the last one.

    Meanwhile it prefetches as many bytes from `upcoming`.
    """
    done = min(-target & (_VECTOR - 1), size)
    if done:
        copy_bytes(target, source, done)
    prefetch(upcoming)
    while done + _VECTOR <= size:
        if (target + done) & (CACHE_LINE - 1) or done + CACHE_LINE > size:
            _stream_vector(target + done, source + done)
            done += _VECTOR
            continue
        while done + CACHE_LINE <= size:
            prefetch(upcoming + done)
            _stream_line(target + done, source + done)
            done += CACHE_LINE
    prefetch(upcoming + size - 1)
    if done < size:
        copy_bytes(target + done, source + done, size - done)


@intrinsic
def fence(typing: Any) -> Any:
    """Makes all earlier stores visible before any later access."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), generate


@intrinsic
def fetch_add(typing: Any, words: Any, index: Any, amount: Any) -> Any:
    """Adds to `words[index]` of int64, and returns what it was. It is also a fence."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _element(context, builder, signature, arguments)
        return builder.atomic_rmw("add", pointer, arguments[2], "seq_cst")

    return _word(words, _word, _word), generate
