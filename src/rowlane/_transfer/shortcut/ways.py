"""The shortcut to one region, without the tens of microseconds that a queued transfer takes.

It opens once a second small transfer has gone the long way. Where it declines, nothing has changed,
and the long way takes over, also to word an error.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from rowlane._compile.cpython import compile_for_objects
from rowlane._system.memory import Array, address
from rowlane._torch import objects
from rowlane._torch.tensors import dtype_name, is_tensor, mark_written
from rowlane._transfer.buffers import layout_of
from rowlane._transfer.lists.blocks import Blocks
from rowlane._transfer.shortcut import cpu
from rowlane._transfer.shortcut.cpu import DECLINED, END_TO_END, MOVED
from rowlane._transfer.streaming.channel import Channel
from rowlane._transfer.wire import Description
from rowlane._types import Tensor


@functools.cache
def _compiled() -> Callable[..., int]:
    return compile_for_objects(cpu.move, 4, integers=6)


@functools.cache
def _compiled_notify() -> Callable[..., int]:
    return compile_for_objects(cpu.notify, 2)


class Shortcut:
    """Each method gives an outcome of `cpu`. `unfinished` holds the events of the peer's queue."""

    __slots__ = ("_address", "_kept", "_layout", "_move")

    def __init__(
        self,
        channel: Channel,
        region: Description,
        mapping: Array | None = None,
        page: Array | None = None,
        epoch: int = 0,
        may_overlap: bool = False,
    ) -> None:
        target = cpu.Target.new(
            stream=channel.stream.address,
            known_types=objects.KNOWN_TYPES,
            number=int(np.uint64(region.number).view(np.int64)),
            nbytes=min(region.nbytes, 2**62),
            is_writable=region.is_writable,
            mapping=0 if mapping is None else address(mapping),
            page=0 if page is None else address(page),
            epoch=epoch,
            may_overlap=may_overlap,
        )
        self._address, self._kept = target.address, (target, channel, mapping, page)
        self._layout, self._move = region.layout, _compiled()

    def move_bytes(
        self, is_write: bool, remote: Blocks, buffer: object, at: Blocks | None, unfinished: object
    ) -> int:
        is_array = type(buffer) is np.ndarray
        if not is_array and type(buffer) in (bytes, bytearray):
            buffer, is_array = np.frombuffer(buffer, np.uint8), True  # type: ignore[call-overload]
        if not (is_array or _is_known_tensor(buffer)):
            return DECLINED
        length, local = (END_TO_END, None) if at is None else (at.length, at.table)
        outcome = self._move(
            self._address,
            is_write,
            0,
            remote.length,
            length,
            0,
            remote.table,
            local,
            buffer,
            unfinished,
        )
        if not is_array and not is_write and outcome == MOVED:
            mark_written(buffer)
        return outcome

    def move_rows(
        self, is_write: bool, indices: Array, buffer: Tensor, at: Array | None, unfinished: object
    ) -> int:
        if is_array := type(buffer) is np.ndarray:
            layout = layout_of(buffer.dtype, buffer.shape[1:])
        elif _is_known_tensor(buffer):
            try:
                layout = layout_of(dtype_name(buffer.dtype), tuple(buffer.shape[1:]))
            except RuntimeError:  # a nested one has no shape
                return DECLINED
        else:
            return DECLINED
        if layout != self._layout:
            return DECLINED
        length = END_TO_END if at is None else 1
        outcome = self._move(
            self._address, is_write, 1, 1, length, 0, indices, at, buffer, unfinished
        )
        if not is_array and not is_write and outcome == MOVED:
            mark_written(buffer)
        return outcome

    def move_granted(
        self, is_write: bool, length: int, remote: Array, slot: int, own: Array, unfinished: object
    ) -> int:
        """Two tables of `Blocks`. The second lies over the region whose grant is in `slot`."""
        return self._move(
            self._address, is_write, 0, length, length, slot, remote, own, None, unfinished
        )

    def notify(self, message: bytes, unfinished: object) -> int:
        return _compiled_notify()(self._address, message, unfinished)


def _is_known_tensor(buffer: object) -> bool:
    if not objects.tensor_types and is_tensor(buffer):
        objects.learn_tensors()
    return type(buffer) in objects.tensor_types
