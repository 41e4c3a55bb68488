"""A small request and its reply through the ring, with no system call, while the owner spins.

Its state is a word in the cache line before the ring. The ring holds the request's size as a word,
and then the request. The reply's payload takes their place.
"""

from __future__ import annotations

import numpy as np

from rowlane._compile.heap import array_at
from rowlane._compile.intrinsics import compare_and_swap, load_acquire, store_release
from rowlane._compile.kernel import inline
from rowlane._compile.vector import CACHE_LINE
from rowlane._transfer.streaming.cpu import Stream, spins

SHUT, OPEN, POSTED, DIVERTED = range(4)
"""The owner opens and shuts it, and answers what is posted by opening it again. Either side may
divert the reply to the socket."""

_LOOKS = 2048  # about a microsecond


@inline
def change(stream: Stream, old: int, new: int) -> bool:
    return compare_and_swap(array_at(stream.ring - CACHE_LINE, 1, np.int64), 0, old, new)


@inline
def put(stream: Stream, state: int) -> None:
    store_release(array_at(stream.ring - CACHE_LINE, 1, np.int64), 0, state)


@inline
def state_after(stream: Stream, state: int) -> int:
    """Waits a moment for the other side to change it."""
    word = array_at(stream.ring - CACHE_LINE, 1, np.int64)
    for _ in range(_LOOKS):
        if load_acquire(word, 0) != state:
            break
    return load_acquire(word, 0)


@inline
def is_answered(stream: Stream, until: int) -> bool:
    """Waits for the reply to what the peer has posted. If False, it comes on the socket."""
    while state_after(stream, POSTED) == POSTED:
        # After this the state says nothing: the owner opens it again once the reply is sent.
        if not spins(stream.spinner, until) and change(stream, POSTED, DIVERTED):
            return False
    return state_after(stream, POSTED) != DIVERTED
