"""Copies between raw addresses, and the atomics that order them. Nothing is checked."""

from __future__ import annotations

from llvmlite import ir
from numba import int64, void
from numba.core import cgutils

from rowlane._compile.intrinsics import element_at, prefetch
from rowlane._compile.kernel import inline
from rowlane._compile.operation import I32, I64, Call, Operation, operation
from rowlane._compile.vector import CACHE_LINE

_VECTOR = 16  # NumPy aligns its arrays to no more than this


@operation(void(int64, int64, int64))
def copy_bytes(call: Call, target: ir.Value, source: ir.Value, size: ir.Value) -> None:
    """`memmove`."""
    pointers = [call.builder.inttoptr(address, cgutils.voidptr_t) for address in (target, source)]
    cgutils.raw_memmove(call.builder, *pointers, size, 1)


def _streamer(size: int) -> Operation:
    @operation(void(int64, int64))
    def stream(call: Call, target: ir.Value, source: ir.Value) -> None:
        builder, pointer = call.builder, ir.VectorType(I64, size // 8).as_pointer()
        vector = builder.load(builder.inttoptr(source, pointer), align=1)
        store = builder.store(vector, builder.inttoptr(target, pointer), align=size)
        store.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))

    return stream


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


@operation(void())
def fence(call: Call) -> None:
    """Makes all earlier stores visible before any later access."""
    call.builder.fence("seq_cst")


@operation(lambda words, index, amount: int64(words, int64, int64))
def fetch_add(call: Call, words: ir.Value, index: ir.Value, amount: ir.Value) -> ir.Value:
    """Adds to `words[index]` of int64, and returns what it was. It is also a fence."""
    return call.builder.atomic_rmw("add", element_at(call, words, index), amount, "seq_cst")
