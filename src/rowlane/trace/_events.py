"""What a trace is made of, before any encoding."""

from __future__ import annotations

import enum
import functools
import itertools
import numbers
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rowlane._secrets import redacted

MAX_TEXT, MAX_ITEMS, MAX_DEPTH = 4096, 32, 3

now = functools.partial(time.clock_gettime_ns, time.CLOCK_MONOTONIC)
"""The clock of every event, which kernels read too."""


class Kind(enum.IntEnum):
    """Numbered as in Perfetto's TrackEvent."""

    BEGIN, END, INSTANT, COUNTER = 1, 2, 3, 4


class Track(NamedTuple):
    """A thread; a queue's commands on one thread; or, with no thread, a counter."""

    name: str
    thread: int = 0
    is_queue: bool = False


class Mark(NamedTuple):
    kind: Kind
    time: int
    track: Track
    name: str = ""
    arguments: Mapping[str, object] | None = None
    """Each from `snapshot`."""
    arrows_out: Sequence[int] = ()
    arrows_in: Sequence[int] = ()
    value: int = 0
    """A counter's."""


class Series(NamedTuple):
    """Many marks that differ only in time and, for a counter, value."""

    kind: Kind
    times: NDArray[np.int64]
    track: Track
    name: str = ""
    values: NDArray[np.int64] | None = None


TraceEvent: TypeAlias = Mark | Series


def snapshot(value: object, depth: int = 0) -> object:
    """A bounded, immutable copy of an argument, in the types that a trace has."""
    if type(value) in (bool, float) or (type(value) is int and -(2**63) <= value < 2**64):
        return value
    try:
        shape = getattr(value, "shape", None)
        if shape is not None and hasattr(value, "dtype"):
            if len(shape) == 0 and depth <= MAX_DEPTH and hasattr(value, "item"):
                return snapshot(value.item(), MAX_DEPTH + 1)
            return text(f"{value.dtype}{list(shape)}")  # formatting the values would be slow
        if isinstance(value, numbers.Real) and not isinstance(value, numbers.Rational):
            return float(value)
        if isinstance(value, Mapping | list | tuple) and len(value):
            if depth >= MAX_DEPTH:
                return f"{type(value).__name__} of {len(value)}"
            if isinstance(value, Mapping):
                pairs = itertools.islice(value.items(), MAX_ITEMS)
                return {text(key): snapshot(item, depth + 1) for key, item in pairs}
            return [snapshot(item, depth + 1) for item in value[:MAX_ITEMS]]
        return text(value)
    except Exception as error:  # a broken __str__ must not end the traced job
        return f"<{type(value).__name__}: {type(error).__name__}>"


def text(value: object) -> str:
    return (
        redacted(str(value)[: 8 * MAX_TEXT])[:MAX_TEXT].encode(errors="backslashreplace").decode()
    )
